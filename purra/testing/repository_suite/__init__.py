"""The tests that every `RunRepository` passes. They need pytest and pytest-asyncio."""

import pytest

from purra.repositories import RunRepository

# pytest explains a failed assert only in modules that it was told of before their import.
_REQUIRED = "journals", "leases", "sessions", "listings", "watching", "runs"
_OPTIONAL = "timers", "labels", "priorities", "queues", "keys", "quotas", "pruning"
pytest.register_assert_rewrite(*(f"{__name__}.{it}" for it in ("steps", *_REQUIRED, *_OPTIONAL)))

from purra.testing.repository_suite.journals import Journals  # noqa: E402
from purra.testing.repository_suite.keys import Keys  # noqa: E402
from purra.testing.repository_suite.labels import Labels  # noqa: E402
from purra.testing.repository_suite.leases import Leases  # noqa: E402
from purra.testing.repository_suite.listings import Listings  # noqa: E402
from purra.testing.repository_suite.priorities import Priorities  # noqa: E402
from purra.testing.repository_suite.pruning import Ages, Units  # noqa: E402
from purra.testing.repository_suite.queues import Queues  # noqa: E402
from purra.testing.repository_suite.quotas import Commits, Periods, Reservations  # noqa: E402
from purra.testing.repository_suite.runs import Runs  # noqa: E402
from purra.testing.repository_suite.sessions import Sessions  # noqa: E402
from purra.testing.repository_suite.timers import Timers  # noqa: E402
from purra.testing.repository_suite.watching import Watching  # noqa: E402

__all__ = [
    "LabelConformance",
    "PriorityConformance",
    "PruningConformance",
    "QueueConformance",
    "QuotaConformance",
    "RepositoryConformance",
    "TimerConformance",
]


class _Peer:
    @pytest.fixture
    def peer(self, repository: RunRepository) -> RunRepository:
        """A fixture for a second connection to the same store, which stands for another process."""
        return repository


@pytest.mark.asyncio
class RepositoryConformance(Journals, Leases, Sessions, Listings, Watching, Runs, _Peer):
    """The pytest suite that checks a `RunRepository` of your own. It needs pytest-asyncio.

    Subclass it as `Test...`, with a `repository` fixture that returns an empty store. If processes
    can share your store, override the `peer` fixture too.
    """


@pytest.mark.asyncio
class TimerConformance(Timers, _Peer):
    """The tests of `SupportsTimers`. Subclass this as you do `RepositoryConformance`."""


@pytest.mark.asyncio
class LabelConformance(Labels, _Peer):
    """The tests of `SupportsLabels`. Subclass this as you do `RepositoryConformance`."""


@pytest.mark.asyncio
class PriorityConformance(Priorities, _Peer):
    """The tests of `SupportsPriorities`. Subclass this as you do `RepositoryConformance`."""


@pytest.mark.asyncio
class PruningConformance(Ages, Units, _Peer):
    """The tests of `SupportsPruning`. Subclass this as you do `RepositoryConformance`."""


@pytest.mark.asyncio
class QueueConformance(Queues, Keys, _Peer):
    """The tests of `SupportsQueues`. Subclass this as you do `RepositoryConformance`."""


@pytest.mark.asyncio
class QuotaConformance(Reservations, Periods, Commits, _Peer):
    """The tests of `SupportsQuotas`. Subclass this as you do `RepositoryConformance`."""
