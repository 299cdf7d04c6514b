"""Lists all of a store's Runs that match, a page at a time."""

from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo, Status
from purra.repositories.protocol import RunRepository

_PAGE = 1000


async def list_all(
    repository: RunRepository,
    *,
    status: Status | None = None,
    agent: str | None = None,
    after: str | None = None,
) -> list[RunInfo]:
    """Newest first. If the last Run of a page is deleted, it goes on from the one before that."""
    infos: list[RunInfo] = []
    while True:
        last = infos[-1].run_id if infos else after
        try:
            page = await repository.list_runs(status=status, agent=agent, limit=_PAGE, after=last)
        except PurraError as error:
            if error.code != "unknown_run" or not infos:
                raise
            infos.pop()
            continue
        if not page:
            return infos
        infos += page
