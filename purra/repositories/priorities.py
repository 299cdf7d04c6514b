"""The optional interface of a store that gives some Runs to workers before others."""

from typing import Protocol


class SupportsPriorities(Protocol):
    """The optional interface of a repository whose `claim_next` takes higher priorities first.

    Among Runs of equal `priority`, the one that has waited longest comes first. Listings include
    the priority. `purra.testing.PriorityConformance` tests an implementation.
    """

    @property
    def supports_priorities(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...
