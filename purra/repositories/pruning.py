"""The optional interface of a store that can delete its old Runs."""

from collections.abc import Callable, Mapping
from typing import Protocol


class SupportsPruning(Protocol):
    """The optional interface of a repository that can delete old Runs, for data retention.

    `purra.testing.PruningConformance` tests an implementation.
    """

    @property
    def supports_pruning(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...

    async def prune(
        self,
        *,
        older_than_s: float,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete old Runs, free their space, and return how many were deleted.

        A Run qualifies if it has ended, has nothing pending, has all of the `labels`, and has not
        changed for `older_than_s`. Runs that share a session, or are retries, forks or undos of one
        another, are deleted together, atomically, and only if all of them qualify.

        `on_progress` is called with the count so far. `dry_run=True` only counts. If the call is
        cancelled, the Runs that were already deleted stay deleted.
        """
        ...
