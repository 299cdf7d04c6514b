"""The optional interface of a store that keeps the counts of quotas."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage


class SupportsQuotas(Protocol):
    """A repository whose Runs can share a `Quota`. `purra.testing.QuotaConformance` tests this.

    It keeps one count for each name, `per` and period. `append` makes a commit's `quota_changes`
    in order, in the same transaction, and only if it appends the events.

    - A `Reservation` is made in all of its quotas, or in none. It is made if, in each, the used and
      the reserved amounts and its own charge add up to no more than that `Quota`'s limits. The
      events are appended either way. Repeating one that is open changes nothing.
    - A `Settlement` ends its call's reservation, and adds its charge to what has been used in the
      periods of that reservation, even past a limit. With no such reservation it changes nothing.
    - Once its `expires_at` has passed, or its Run is deleted, a reservation is settled at its own
      charge.

    A store may drop the counts of old periods, but never one with an open reservation.
    """

    @property
    def keeps_quotas(self) -> bool:
        """True. It is how the engine tells that the store has these methods."""
        ...

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        """The quota's count in the period that holds `at`, or else in the present one."""
        ...

    async def list_quotas(self) -> list[QuotaUsage]:
        """Every count that is kept, in order of name, `per` and time."""
        ...

    # The rest is for the engine.

    async def change_quotas(self, changes: Sequence[QuotaChange]) -> None:
        """Make the changes in a transaction of their own, for a Run that is not in this store."""
        ...

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        """Whether that call's reservation was made, and is still open."""
        ...
