"""Runs plain functions on a bounded number of threads.

Each call gets a daemon thread of its own. The pools of asyncio and anyio both wait for their
threads at exit, so one tool that timed out and never returned would hang the process.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Generic, Self, TypeVar

import anyio

T = TypeVar("T")

# The limit for each event loop. A thread that nobody waits for any more does not count, or a few
# calls that never return would hold up every plain function for good.
MOST_THREADS = 128
_NAME = "purra callback"
_RETRY_S = 0.05

# A plain function may run another Agent on the same loop, and wait for it. If that one's functions
# queued behind their callers, neither would ever end. So each level has a bound of its own.
_level = ContextVar("purra thread level", default=0)


@cache
def _limiters() -> "anyio.lowlevel.RunVar[dict[tuple[int, int], anyio.CapacityLimiter]]":
    """By process and level. It is made at first use, since that loads much of anyio."""
    from anyio.lowlevel import RunVar

    return RunVar("purra threads")


class Slot:
    """The right to run one thread. Leaving a `with` block gives it back."""

    def __init__(self) -> None:
        if (limiters := _limiters().get(None)) is None:
            _limiters().set(limiters := {})
        if (key := (os.getpid(), _level.get())) not in limiters:
            limiters[key] = anyio.CapacityLimiter(MOST_THREADS)
        self._limiter = limiters[key]
        self.held = False

    def try_acquire(self) -> bool:
        if not self.held:
            with suppress(anyio.WouldBlock):
                self._limiter.acquire_on_behalf_of_nowait(self)
                self.held = True
        return self.held

    async def acquire(self) -> Self:
        if not self.try_acquire():
            await self._limiter.acquire_on_behalf_of(self)
            self.held = True
        return self

    def release(self) -> None:
        if self.held:
            self.held = False
            self._limiter.release_on_behalf_of(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


class ThreadCall(Generic[T]):
    """A function running on a thread. It cannot be stopped, so it may outlive its caller."""

    def __init__(self, function: Callable[[], T]) -> None:
        loop = asyncio.get_running_loop()
        self.outcome: Future[T] = Future()
        self.ended: asyncio.Future[None] = loop.create_future()

        def run() -> None:
            _level.set(_level.get() + 1)
            try:
                self.outcome.set_result(function())
            except BaseException as error:
                self.outcome.set_exception(error)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self.ended.set_result, None)

        threading.Thread(target=copy_context().run, args=[run], name=_NAME, daemon=True).start()

    async def result(self) -> T:
        await asyncio.shield(self.ended)
        return self.outcome.result()


async def start(function: Callable[[], T]) -> ThreadCall[T]:
    """Start the function. If the system has no thread to give, wait for one of ours to end."""
    had_threads = True
    while True:
        try:
            return ThreadCall(function)
        except RuntimeError:
            if not had_threads:
                raise
        had_threads = any(thread.name == _NAME for thread in threading.enumerate())
        await asyncio.sleep(_RETRY_S)
