"""The optional interface of a store that can delete its old Runs."""

from collections.abc import Callable, Mapping
from typing import Protocol


class SupportsPruning(Protocol):
    """A repository with `prune`. `purra.testing.PruneConformance` tests this."""

    @property
    def can_prune(self) -> bool:
        """True. It is how a caller tells that `prune` is there."""
        ...

    async def prune(
        self,
        *,
        older_than_s: float,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete the expired Runs, give their space back, and return their number.

        A Run has expired if it has ended, has nothing pending, has all of the `labels`, and its
        last commit is at least `older_than_s` old. Runs that share a session or a lineage go
        together, in one atomic step, and only if all of them have expired.

        `on_progress` is called with the number so far. A `dry_run` counts, and changes nothing.
        If the caller is cancelled, the Runs that have been deleted stay deleted.
        """
        ...
