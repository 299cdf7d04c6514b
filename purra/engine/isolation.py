"""Isolation: driving a Run apart from the others, when it may be what kills the process.

A crash interrupts every Run in the process, so it does not show which one was at fault. Each Run
that has crashed twice in a row is a suspect, and is driven alone until some of its work ends.
"""

import asyncio
import os
import time
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from purra.engine.lease import HeldLease

SUSPECT_AFTER = 2
# The longest that a suspect waits for other Runs to end, and that it is then driven alone.
PATIENCE_S = 30.0

# The isolated suspect that the current task belongs to. Its tools may start other Runs and wait for
# them, so those must be admitted.
_suspect_of_task: ContextVar[HeldLease | None] = ContextVar("purra suspect", default=None)


class Isolation:
    """Decides which drivers may work now. Each driver is identified by its lease."""

    def __init__(self) -> None:
        self._together: set[HeldLease] = set()
        self._alone: HeldLease | None = None
        self._alone_until = 0.0
        # The drivers that wait. With each suspect is the time at which it stops waiting for others.
        self._suspects: dict[HeldLease, float] = {}
        self._others: dict[HeldLease, None] = {}

    @property
    def in_use(self) -> bool:
        """Whether a suspect is alone, or waits to be. No more Runs are claimed meanwhile."""
        return any(not it.lapsed for it in self._suspects) or self._one_is_alone

    @property
    def _one_is_alone(self) -> bool:
        return bool(self._alone and not self._alone.lapsed) and time.monotonic() < self._alone_until

    def admit(self, lease: HeldLease, *, suspect: bool) -> bool:
        """Whether the driver may start work. If not, it should ask again when woken, or soon."""
        if suspect:
            return self._admit_suspect(lease)
        self._suspects.pop(lease, None)
        if self._one_is_alone and _suspect_of_task.get() is not self._alone:
            self._others[lease] = None
            return False
        self._others.pop(lease, None)
        self._together.add(lease)
        return True

    def _admit_suspect(self, lease: HeldLease) -> bool:
        now = time.monotonic()
        patient = now < self._suspects.setdefault(lease, now + PATIENCE_S)
        # A driver whose lease has lapsed is stuck on its store, and is not worth waiting for.
        ahead = next((it for it in (*self._others, *self._suspects) if not it.lapsed), lease)
        must_wait_for_others = patient and not all(it.lapsed for it in self._together)
        if self._one_is_alone or ahead is not lease or must_wait_for_others:
            return False
        if self._alone:  # its time alone has run out
            self._together.add(self._alone)
        del self._suspects[lease]
        self._alone, self._alone_until = lease, now + PATIENCE_S
        _suspect_of_task.set(lease)
        return True

    def acquit(self, lease: HeldLease) -> None:
        """Some of the driver's work has finished, so its Run is no longer a suspect."""
        if self._alone is lease:
            self.leave(lease)
            self._together.add(lease)

    def leave(self, lease: HeldLease) -> None:
        self._together.discard(lease)
        self._suspects.pop(lease, None)
        self._others.pop(lease, None)
        if self._alone is lease:
            self._alone = None
        for waiting in *self._others, *self._suspects:
            waiting.wake.set()


_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, Isolation]] = WeakKeyDictionary()


def current() -> Isolation:
    """The one for this process and event loop. Agents share it, since a crash takes them all."""
    by_process = _by_loop.setdefault(asyncio.get_running_loop(), {})
    if (pid := os.getpid()) not in by_process:
        by_process[pid] = Isolation()
    return by_process[pid]
