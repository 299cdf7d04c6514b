"""The optional interface of a store that keeps the counts of quotas."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage


class SupportsQuotas(Protocol):
    """The optional interface of a repository that counts usage for a shared `Quota`.

    It keeps one count for each name, `per` and period. `append` applies a commit's `quota_changes`
    in order, in the same transaction, and only if it appends the events.

    - A `Reservation` is made in all of its quotas, or in none. It is made if, in each quota, the
      used amount, the reserved amount and its own charge together are within the limits. The events
      are appended either way. Repeating an open reservation changes nothing.
    - A `Settlement` ends its call's reservation, and adds its charge to the used amount in that
      reservation's periods, even past a limit. With no such reservation it changes nothing.
    - Once its `expires_at` has passed, or its Run is deleted, a reservation is settled at its own
      charge.

    A store may drop the counts of old periods, but never one with an open reservation.
    `purra.testing.QuotaConformance` tests an implementation.
    """

    @property
    def supports_quotas(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        """Return the quota's usage in the current period, or in the period that contains `at`."""
        ...

    async def list_quotas(self) -> list[QuotaUsage]:
        """Return each quota's usage in each stored period, sorted by name, `per` and time."""
        ...

    # The rest is for the engine.

    async def change_quotas(self, changes: Sequence[QuotaChange]) -> None:
        """Apply the changes in a transaction of their own, for a Run that is not in this store."""
        ...

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        """Return whether that model call's reservation was made, and is still open."""
        ...
