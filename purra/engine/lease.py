"""A lease as its owner sees it, by the owner's own clock.

The store keeps a replaced owner from committing, but it cannot keep one from making a write. So the
owner counts from the moment that it *asked* for the lease, which is never later than the store
does, and stops its write a little before the lease can lapse.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from purra.engine.wakeups import Signal
from purra.repositories.protocol import Lease

T = TypeVar("T")

# Fractions of a lease's length. The last tenth is for a cancelled write to clean up, and for drift.
_RENEW_AFTER = 1 / 3
_SAFE_FOR = 0.9
_WATCH_EVERY = 0.1
# A timer that is this late shows that the process was paused, or its event loop was blocked.
_STALL = 0.25


class HeldLease:
    """Tracks the age of a driver's lease. It is safe until nine tenths of it have passed."""

    def __init__(self, lease: Lease, lease_s: float, asked_at: float, wake: Signal) -> None:
        """`wake` asks the driver to renew."""
        self.lease, self.lease_s = lease, lease_s
        self.wake = wake
        self._renewal: asyncio.Event | None = None
        self.renewed(asked_at)

    def renewed(self, asked_at: float) -> None:
        """Note a grant that was asked for at this monotonic time."""
        self._asked_at = asked_at
        self._asked_at_by_wall = time.time() - (time.monotonic() - asked_at)
        if self._renewal:
            self._renewal.set()
            self._renewal = None

    @property
    def age_s(self) -> float:
        """The seconds since the lease was last asked for, by whichever clock says more.

        The monotonic clock stops during a suspend, and SQLite's leases go by the wall clock.
        """
        return max(time.monotonic() - self._asked_at, time.time() - self._asked_at_by_wall)

    @property
    def renew_in_s(self) -> float:
        return self.lease_s * _RENEW_AFTER - self.age_s

    @property
    def safe(self) -> bool:
        """Whether nobody else can have the Run, now or in the next moment."""
        return self.age_s < self.lease_s * _SAFE_FOR

    @property
    def lapsed(self) -> bool:
        return self.age_s >= self.lease_s

    async def wait_until_safe(self) -> None:
        """Wait until the lease is safe. If it never is again, the driver cancels the caller."""
        while not self.safe:
            self._renewal = self._renewal or asyncio.Event()
            self.wake.set()
            await self._renewal.wait()

    @types.coroutine
    def guard(
        self, work: Coroutine[Any, Any, T], is_over: Callable[[], bool]
    ) -> Generator[Any, None, T]:
        """Await `work` one step at a time, and pause it at each await while the lease is unsafe.

        After a stall nobody knows whether the Run has a new owner. Holding the work until the store
        says so loses nothing if it has not. Work that `is_over` is left to clean up.
        """
        error: BaseException | None = None
        while True:
            try:
                awaited = work.send(None) if error is None else work.throw(error)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            error = None
            try:
                try:
                    yield awaited
                except Exception as failure:
                    error = failure
                if not (self.safe or is_over()):
                    yield from self.wait_until_safe().__await__()
            except BaseException as interruption:
                error = interruption

    @contextmanager
    def watching(self, stop: Callable[[], object]) -> Iterator[None]:
        """Call `stop` when the lease is about to lapse, even if the driver is stuck on the store.

        This stops work that `guard` cannot hold, such as a task that the work has started.
        It ignores the wall clock, whose jumps are no reason to cancel a write.
        """
        loop, lease_s = asyncio.get_running_loop(), self.lease_s
        spared_until = 0.0
        timer: asyncio.TimerHandle

        def check(due: float) -> None:
            nonlocal timer, spared_until
            now = time.monotonic()
            # After a stall, give the driver a chance to renew. `guard` holds the work meanwhile.
            if now - due > lease_s * _STALL:
                spared_until = now + lease_s * _RENEW_AFTER
            if self.renew_in_s <= 0:  # the driver's own timer does not see the wall clock jump
                self.wake.set()
            pause_s = lease_s * _WATCH_EVERY
            if (left_s := lease_s * _SAFE_FOR - (now - self._asked_at)) > 0:
                pause_s = min(pause_s, left_s + 0.001)
            elif now >= spared_until:
                stop()
            timer = loop.call_later(pause_s, check, now + pause_s)

        timer = loop.call_later(0, check, time.monotonic())
        try:
            yield
        finally:
            timer.cancel()
