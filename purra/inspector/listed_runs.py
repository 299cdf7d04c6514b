"""Remembers the lines of lists, so that an update reads only the Runs that have changed."""

from typing import cast

from starlette.requests import Request

from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo
from purra.inspector.open_runs import OpenRuns
from purra.inspector.recent import remember
from purra.operations import listing
from purra.operations.listing import Listed
from purra.repositories.protocol import RunRepository

_MOST_LINES = 2000


class ListedRuns:
    def __init__(self, repository: RunRepository, open_runs: OpenRuns) -> None:
        self._repository, self._open_runs = repository, open_runs
        self._known: dict[str, tuple[RunInfo, Listed]] = {}

    async def complete(self, info: RunInfo) -> Listed:
        """As `listing.complete`."""
        known = self._known.get(info.run_id)
        listed = known[1] if known and known[0] == info else await self._read(info)
        remember(self._known, info.run_id, (info, listed), most=_MOST_LINES)
        return listed

    async def _read(self, info: RunInfo) -> Listed:
        root = None
        if info.status == "running":  # so its journal is needed whole, and will soon be again
            try:
                root = await self._open_runs.get(info.run_id)
            except PurraError as error:
                if error.code != "unknown_run":  # which means that it has just been deleted
                    raise
        return await listing.complete(self._repository, info, root)


def listed_runs(request: Request) -> ListedRuns:
    return cast(ListedRuns, request.app.state.listed_runs)
