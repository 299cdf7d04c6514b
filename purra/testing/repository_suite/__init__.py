"""The tests that every `RunRepository` passes. They need pytest and pytest-asyncio."""

import pytest

from purra.repositories import RunRepository

# pytest explains a failed assert only in modules that it was told of before their import.
for _part in "steps", "journals", "leases", "sessions", "listings", "watching", "runs", "timers":
    pytest.register_assert_rewrite(f"{__name__}.{_part}")

from purra.testing.repository_suite.journals import Journals  # noqa: E402
from purra.testing.repository_suite.leases import Leases  # noqa: E402
from purra.testing.repository_suite.listings import Listings  # noqa: E402
from purra.testing.repository_suite.runs import Runs  # noqa: E402
from purra.testing.repository_suite.sessions import Sessions  # noqa: E402
from purra.testing.repository_suite.timers import Timers  # noqa: E402
from purra.testing.repository_suite.watching import Watching  # noqa: E402

__all__ = ["RepositoryConformance", "TimerConformance"]


@pytest.mark.asyncio
class RepositoryConformance(Journals, Leases, Sessions, Listings, Watching, Runs):
    """Subclass this as `Test...`, with a `repository` fixture that gives an empty store.

    If processes can share your store, override the `peer` fixture too.
    """

    @pytest.fixture
    def peer(self, repository: RunRepository) -> RunRepository:
        """A second handle on the same store, which stands for another process."""
        return repository


@pytest.mark.asyncio
class TimerConformance(Timers):
    """The tests of `SupportsTimers`. Subclass this as you do `RepositoryConformance`."""

    @pytest.fixture
    def peer(self, repository: RunRepository) -> RunRepository:
        """A second handle on the same store, which stands for another process."""
        return repository
