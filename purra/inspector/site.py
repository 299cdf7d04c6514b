"""What the pages are about, and the address of each."""

from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlencode

from starlette.requests import Request

from purra.operations.loading import as_workflow
from purra.repositories.protocol import RunRepository
from purra.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Site:
    """`target` is the Agent or Workflow that was loaded, and `by` the name that decisions record.

    A site that is read-only has no `target`. `store_name` is shown on every page, so it must hold
    no password.
    """

    repository: RunRepository
    target: Runner[Any] | None = None
    read_only: bool = False
    by: str | None = None
    store_name: str = ""

    @property
    def has_workflow(self) -> bool:
        return self.target is not None and as_workflow(self.target) is not None


def site_of(request: Request) -> Site:
    return cast(Site, request.app.state.site)


def url(path: str, /, **query: object) -> str:
    """An address with a query. A value that is None or empty is left out, and a list is repeated.

    Ids go in the query, since one may be `..` or hold a slash, which a path cannot keep.
    """
    given = {name: value for name, value in query.items() if value not in (None, "", [], ())}
    return f"{path}?{urlencode(given, doseq=True, errors='backslashreplace')}" if given else path


def run_url(run_id: str, view: str = "", **query: object) -> str:
    """The address of a Run's page, or of another `view` of it, such as its timeline."""
    return url(f"/run/{view}" if view else "/run", id=run_id, **query)
