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

    __slots__ = ("_drivers", "_due_at")

    def __init__(self) -> None:
        # The latest shared moment, in monotonic time, and the drivers that commit at it.
        self._due_at = 0.0
        self._drivers: list[Signal] = []

    def wake_in_turn(self, driver: Signal) -> None:
        """Wake a driver that has only deltas to commit: now, or at the next shared moment."""
        if (now := time.monotonic()) < self._due_at:
            self._drivers.append(driver)
            return
        self._due_at += min(len(self._drivers) * SPACING_S, LONGEST_DELAY_S)
        self._drivers = [driver]
        if now < self._due_at:
            asyncio.get_running_loop().call_later(self._due_at - now, _wake_all, self._drivers)
        else:
            self._due_at = now
            driver.set()


def _wake_all(drivers: list[Signal]) -> None:
    for driver in drivers:
        driver.set()
