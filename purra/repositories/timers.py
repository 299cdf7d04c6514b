"""The optional interface of a store that keeps due times."""

from collections.abc import Collection
from typing import Protocol

from purra.repositories.protocol import Lease


class SupportsTimers(Protocol):
    """The optional interface of a repository that stores when sleeping Runs are due.

    Without it, a sleeping Run keeps its lease and a task in some process.
    `purra.testing.TimerConformance` tests an implementation.
    """

    @property
    def supports_timers(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...

    async def put_to_sleep(self, lease: Lease, *, seq: int, until: float) -> bool:
        """End the lease, and let nobody claim the Run before the Unix time `until`.

        Return False, and change nothing, if the journal's last event is no longer `seq`. Raises
        `lease_lost` unless the lease is current. `until` is measured by the caller's clock.

        Until the Run is claimed, listings give that time as `wake_at`, and its `Head` has a
        `wake_in_s` and no `lease_left_s`. A decision, such as an approval, wakes it at once.
        """
        ...

    async def list_due(
        self, agent: str, *, until: float, limit: int, skip: Collection[str] = ()
    ) -> list[str]:
        """Return the ids of the agent's Runs whose last `Summary.due_at` is `until` or earlier.

        The earliest come first, and the ids in `skip` are left out. Only a waiting Run has a
        `due_at`.
        """
        ...
