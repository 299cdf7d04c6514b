"""Spaces out the commits of streamed text when many Runs stream at once.

A commit costs far more than a delta. With few streams, each delta is committed as it arrives. With
many, their deltas wait for a shared moment, and each Run then commits several together. The first
delta of a reply never waits, and neither does any other kind of event.
"""

import asyncio
import time

from purra.engine.wakeups import Signal

# Each commit of deltas puts off the next shared moment by this long, up to the longest delay.
SPACING_S = 0.0005
LONGEST_DELAY_S = 0.25


class Pacer:
    """Shared by the drivers of one Agent."""

    __slots__ = ("_drivers", "_due_at", "_timer_loop")

    def __init__(self) -> None:
        # The latest shared moment, in monotonic time, and the drivers that commit at it.
        self._due_at = 0.0
        self._drivers: list[Signal] = []
        # The event loop that has yet to wake them. The time cannot tell: a timer may ring early.
        self._timer_loop: asyncio.AbstractEventLoop | None = None

    def wake_in_turn(self, driver: Signal) -> None:
        """Wake a driver that has only deltas to commit: now, or at the next shared moment."""
        if (loop := asyncio.get_running_loop()) is self._timer_loop:
            self._drivers.append(driver)
            return
        now, spacing_s = time.monotonic(), min(len(self._drivers) * SPACING_S, LONGEST_DELAY_S)
        self._due_at, self._drivers = max(now, min(now, self._due_at) + spacing_s), [driver]
        if self._due_at > now:
            self._timer_loop = loop
            loop.call_later(self._due_at - now, self._wake_all)
        else:
            self._wake_all()

    def _wake_all(self) -> None:
        self._timer_loop = None
        for driver in self._drivers:
            driver.set()
