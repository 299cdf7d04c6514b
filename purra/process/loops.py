"""Closing an event loop's connections when that loop shuts down.

asyncio has no shutdown callback. But before `asyncio.run` closes its loop, it calls
`loop.shutdown_asyncgens()`, which closes every suspended async generator while the loop can still
run. So a generator that is suspended inside `try ... finally` serves as that callback.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import Context

from purra.process import fork

# A loop holds its tasks and generators only weakly, so hooks wait here after `run_soon`.
_scheduled: set["ShutdownHook"] = set()


class ShutdownHook:
    """Awaits `cleanup()` on the running event loop when that loop shuts down.

    Keep a reference to the hook. `cleanup` must be safe to repeat: if the shutdown cancels an early
    run of it, it runs again. It never runs in a forked child, where it would close the parent's
    connections, nor on a loop that is closed without `loop.shutdown_asyncgens()`.
    """

    def __init__(self, cleanup: Callable[[], Awaitable[object]]) -> None:
        self._cleanup = cleanup
        self._loop = asyncio.get_running_loop()
        self._armed = True
        self._early_run: asyncio.Task[None] | None = None
        self._generator = self._wait_for_shutdown()
        _step(self._generator.asend(None))  # the first step registers it with the loop
        fork.register(self)

    def run_soon(self) -> None:
        """Clean up now instead, in a task. Safe from any thread, and from `weakref.finalize`."""
        if self._armed:
            _scheduled.add(self)
            try:
                self._loop.call_soon_threadsafe(self._start_early_run, context=Context())
            except RuntimeError:  # the loop has closed
                _scheduled.discard(self)

    def cancel(self) -> None:
        """Do not clean up after all. Call it on the loop's thread, or once the loop has stopped."""
        _scheduled.discard(self)
        if self._armed:
            self._armed = False
            _step(self._generator.aclose())

    def _start_early_run(self) -> None:
        if self._armed and not self._early_run:
            self._early_run = self._loop.create_task(self._run_early(), name="purra cleanup")

    async def _run_early(self) -> None:
        await self._cleanup()
        self.cancel()

    async def _wait_for_shutdown(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self._armed:
                self._armed = False
                _scheduled.discard(self)
                if self._early_run:
                    await asyncio.wait([self._early_run])
                await self._cleanup()

    def _after_fork(self) -> None:
        fork.keep(self)
        self._armed = False


def _step(step: Awaitable[None]) -> None:
    """Run a step of an async generator that is known to await nothing."""
    with suppress(StopIteration):
        step.__await__().send(None)
