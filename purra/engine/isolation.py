"""Driving a Run apart from the others when it may be what kills the process.

A crash interrupts every Run in the process, so it does not show which one was at fault. Each Run
that has crashed twice in a row therefore takes a turn alone, until some work of it finishes.
"""

import time

from purra.engine.signal import Signal

SUSPECT_AFTER = 2
# The longest that a suspect waits for other Runs to end, and that they wait for its turn to.
PATIENCE_S = 30.0


class Isolation:
    """Says which of an Agent's drivers may work. Each is known by the signal that wakes it."""

    def __init__(self) -> None:
        self._together: set[Signal] = set()
        self._alone: Signal | None = None
        self._alone_until = 0.0
        # Those that wait. A suspect has the time at which it will stop waiting for company to go.
        self._suspects: dict[Signal, float] = {}
        self._others: dict[Signal, None] = {}

    @property
    def in_use(self) -> bool:
        """Whether a suspect has its turn or waits for it. No more Runs are claimed meanwhile."""
        return bool(self._suspects) or self._turn_is_taken

    @property
    def _turn_is_taken(self) -> bool:
        return self._alone is not None and time.monotonic() < self._alone_until

    def admit(self, driver: Signal, *, suspect: bool) -> bool:
        """Whether the driver may start work. If not, it should ask again when woken, or soon."""
        if suspect:
            return self._admit_suspect(driver)
        if self._turn_is_taken:
            self._others[driver] = None
            return False
        self._suspects.pop(driver, None)
        self._others.pop(driver, None)
        self._together.add(driver)
        return True

    def _admit_suspect(self, driver: Signal) -> bool:
        now = time.monotonic()
        patient = now < self._suspects.setdefault(driver, now + PATIENCE_S)
        is_next = next(iter(self._suspects)) is driver and not self._others
        if self._turn_is_taken or not is_next or (self._together and patient):
            return False
        if self._alone:  # it has had its time
            self._together.add(self._alone)
        del self._suspects[driver]
        self._alone, self._alone_until = driver, now + PATIENCE_S
        return True

    def clear(self, driver: Signal) -> None:
        """Some of the driver's work has finished, so its Run is no longer a suspect."""
        if self._alone is driver:
            self.leave(driver)
            self._together.add(driver)

    def leave(self, driver: Signal) -> None:
        self._together.discard(driver)
        self._suspects.pop(driver, None)
        self._others.pop(driver, None)
        if self._alone is driver:
            self._alone = None
        for waiting in *self._others, *self._suspects:
            waiting.set()
