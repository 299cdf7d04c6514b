"""Ways to wake one waiting task: a signal, and an alarm that sets one."""

import asyncio
import time

# An alarm rings this much late, since the event loop may run a timer slightly before its time.
_SLACK_S = 0.001


class Signal:
    """Like an `asyncio.Event` that clears itself, with a timeout that is cheap and never raises."""

    __slots__ = ("_raised", "_waiter")

    def __init__(self) -> None:
        self._raised = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self, *_: object) -> None:
        self._raised = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout_s: float | None = None) -> None:
        """Return once `set` has been called since the last wait, or the time is up."""
        if not self._raised:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None if timeout_s is None else loop.call_later(timeout_s, self.set)
            try:
                await self._waiter
            finally:
                self._waiter = None
                if timer:
                    timer.cancel()
        self._raised = False


class Alarm:
    """Sets a signal after a pause. It may ring early, so its waiter must check the time."""

    __slots__ = ("_due_at", "_signal", "_timer")

    def __init__(self, signal: Signal) -> None:
        self._signal = signal
        self._timer: asyncio.TimerHandle | None = None
        self._due_at = 0.0

    def ring_within(self, pause_s: float) -> None:
        """A timer that is already due sooner is kept, so a fast stream sets few new ones."""
        due_at = time.monotonic() + pause_s
        if self._timer is None or due_at < self._due_at - _SLACK_S:
            self.cancel()
            self._due_at = due_at
            self._timer = asyncio.get_running_loop().call_later(pause_s + _SLACK_S, self._ring)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        self._signal.set()
