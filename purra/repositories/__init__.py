"""The repositories that store Runs, and the interfaces and values for writing your own."""

from os import PathLike
from typing import TYPE_CHECKING

from purra.core.journal.segments import Segment, Summary
from purra.core.values.quotas import Reservation, Settlement
from purra.process.lazy import on_first_use
from purra.repositories.labels import SupportsLabels
from purra.repositories.locations import is_postgres_url
from purra.repositories.priorities import SupportsPriorities
from purra.repositories.protocol import Commit, Head, Lease, NewRun, RunRepository
from purra.repositories.pruning import SupportsPruning
from purra.repositories.queues import SupportsQueues
from purra.repositories.quotas import SupportsQuotas
from purra.repositories.timers import SupportsTimers

if TYPE_CHECKING:
    from purra.repositories.memory import MemoryRepository
    from purra.repositories.postgres import PostgresRepository as PostgresRepository
    from purra.repositories.sqlite import SqliteRepository
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "MemoryRepository": "memory",
            "PostgresRepository": "postgres",
            "SqliteRepository": "sqlite",
        },
    )

__all__ = [
    "Commit",
    "Head",
    "Lease",
    "MemoryRepository",
    "NewRun",
    "Reservation",
    "RunRepository",
    "Segment",
    "Settlement",
    "SqliteRepository",
    "Summary",
    "SupportsLabels",
    "SupportsPriorities",
    "SupportsPruning",
    "SupportsQueues",
    "SupportsQuotas",
    "SupportsTimers",
    "open_repository",
]


def open_repository(location: str | PathLike[str], *, create: bool = True) -> RunRepository:
    """Return a `PostgresRepository` for a postgresql:// URL, or a `SqliteRepository` for a path.

    With `create=False`, using a store that does not exist raises `store_missing`.
    """
    if is_postgres_url(location):
        from purra.repositories.postgres import PostgresRepository

        return PostgresRepository(str(location), create=create)
    from purra.repositories.sqlite import SqliteRepository

    return SqliteRepository(location, create=create)
