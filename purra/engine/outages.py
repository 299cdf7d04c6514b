"""Gives owners time to come back after an outage.

While the store is away, every lease lapses though no owner has died. Whoever reached the store
first would then take the others' Runs, and find their work in flight.
"""

import math
import time

from purra.core.values.errors import PurraError

# How long owners get to renew after an outage. They retry at least once a second.
RETURN_S = 2.0
_SHORTEST_OUTAGE_S = 0.25


def is_transient(error: Exception) -> bool:
    """Whether to retry a call to the store. A host's own repository may raise a plain OSError."""
    return (
        error.code == "storage_failed"
        if isinstance(error, PurraError)
        else isinstance(error, OSError)
    )


class Outages:
    """When one Agent last saw an outage of its store. A stall of its own process counts as one."""

    def __init__(self, lease_s: float) -> None:
        # A lease that is renewed every third of its length outlasts anything shorter.
        self._shortest_s = max(lease_s * 2 / 3, _SHORTEST_OUTAGE_S)
        self._lease_s = lease_s
        self._ended_at = -math.inf

    def note(self) -> None:
        """Record that there has been an outage, up to now."""
        self._ended_at = time.monotonic()

    def note_silence(self, since: float) -> None:
        """The store has just answered. If it was long silent before, that was an outage."""
        if time.monotonic() - since > self._shortest_s:
            self.note()

    @property
    def recent(self) -> bool:
        """Whether a Run that has lost its owner most likely lost it to an outage, not a crash."""
        return time.monotonic() < self._ended_at + self._lease_s + 2 * RETURN_S

    @property
    def grace_left_s(self) -> float:
        """For how much longer a lapsed lease may belong to an owner that is on its way back."""
        return max(0.0, self._ended_at + RETURN_S - time.monotonic())
