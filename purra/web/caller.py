"""`Caller`: who is making a request, as the host's `authorize` has found."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from purra.core.values import jsontext
from purra.core.values.checks import check_name, check_type
from purra.core.values.errors import invalid
from purra.core.values.labels import check_labels


@dataclass(frozen=True)
class Caller:
    """The authenticated user of a web request, as your `authorize` function returns it.

    - `name` is recorded with the caller's decisions.
    - `labels`, such as the tenant, must not be empty. The caller sees only the Runs that have all
      of them, and its new Runs are given them.
    - `scope` is given to its new Runs.
    - `may_decide` lets it approve, reject and resolve tool calls.

    Sessions and idempotency keys belong to the name and labels together, so keep both the same from
    one request to the next.
    """

    name: str
    _: KW_ONLY
    labels: Mapping[str, str]
    scope: Any = field(default=None, repr=False)
    may_decide: bool = False

    def __post_init__(self) -> None:
        check_name("A Caller's name", self.name)
        check_type("may_decide", self.may_decide, bool, "True or False")
        if not (labels := check_labels(self.labels)):
            raise invalid("A Caller needs a label, such as its tenant, or it would see every Run.")
        object.__setattr__(self, "labels", labels)
        try:
            jsontext.encode(self.scope)
        except (TypeError, ValueError, RecursionError) as error:
            raise invalid(f"A Caller's scope must be JSON data: {error}.") from None
