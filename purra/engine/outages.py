"""Giving owners time to come back after an outage.

While the store is away, every lease lapses though no owner has died. Whoever reached the store
first would then take the others' Runs, and find their work in flight.
"""

import time

# Owners try the store again at least once a second.
RETURN_S = 2.0
_SHORTEST_OUTAGE_S = 0.25


class Outages:
    """What one Agent has seen of its store. A stall of its own process looks just the same."""

    def __init__(self, lease_s: float) -> None:
        # A lease that is renewed every third of its length outlasts anything shorter.
        self._long_s = max(lease_s * 2 / 3, _SHORTEST_OUTAGE_S)
        self._over_at = -RETURN_S

    def note(self) -> None:
        self._over_at = time.monotonic()

    def note_silence(self, since: float) -> None:
        """The store has answered, for the first time since this monotonic time."""
        if time.monotonic() - since > self._long_s:
            self.note()

    @property
    def grace_left_s(self) -> float:
        """For how much longer a lapsed lease may belong to an owner that is on its way back."""
        return max(0.0, self._over_at + RETURN_S - time.monotonic())
