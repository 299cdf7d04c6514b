"""Reserves a thread for a write that is a plain function, before that write is claimed.

If a write queued for a thread after its claim, a crash would leave it uncertain though it had never
begun.
"""

import asyncio

from purra.engine.wakeups import Signal
from purra.process.threads import Slot


class ThreadReservation:
    """A driver needs only one, since its tree makes one write at a time."""

    def __init__(self, wake: Signal) -> None:
        self._wake = wake
        self._slot: Slot | None = None
        self._queueing: asyncio.Task[Slot] | None = None

    @property
    def is_reserved(self) -> bool:
        """Whether it holds a thread, or a place in the queue for one."""
        return self._slot is not None

    def reserve(self) -> bool:
        """Whether it holds a thread now. If not, it queues, and wakes the driver when it does."""
        slot = self._slot = self._slot or Slot()
        if self._queueing is None and not slot.try_acquire():
            self._queueing = asyncio.create_task(slot.acquire(), name="purra thread queue")
            self._queueing.add_done_callback(self._wake.set)
        return slot.held

    def take(self) -> Slot | None:
        """Hand the thread over to the write, which must release it."""
        slot, self._slot, self._queueing = self._slot, None, None
        return slot

    async def cancel(self) -> None:
        """Give up the thread, or the place in the queue, of a write that was not claimed."""
        if self._queueing and self._queueing.cancel():
            await asyncio.wait([self._queueing])
        if slot := self.take():
            slot.release()
