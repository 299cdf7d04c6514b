"""Batching, as for group commit: the jobs that arrive during one batch form the next."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Generic, TypeVar

from purra.core.values.errors import PurraError
from purra.repositories import rules

Job = TypeVar("Job")
OnResult = Callable[[Any], object]


class BatchQueue(Generic[Job]):
    """Runs jobs in batches, one batch at a time. Cancelling a caller does not cancel its job.

    `perform` returns, for each job, its result or the exception that it failed with. The queue's
    task ends when the queue is empty, so an idle repository is tied to no event loop.
    """

    def __init__(self, perform: Callable[[list[Job]], Awaitable[list[Any]]]) -> None:
        self._perform = perform
        self._queue: list[tuple[Job, asyncio.Future[Any], OnResult | None]] = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def submit(self, job: Job, on_result: OnResult | None = None) -> asyncio.Future[Any]:
        """Queue a job. `on_result` is called on success, even if the caller was cancelled."""
        if self._closed:
            raise rules.closed()
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if self._task is None or self._task.get_loop() is not loop:
            if self._task and self._task.get_loop().is_running():
                raise rules.second_loop()
            self._queue = []
            self._start(loop)
        self._queue.append((job, future, on_result))
        return future

    def close(self) -> None:
        """Refuse new jobs."""
        self._closed = True

    async def aclose(self) -> None:
        """Refuse new jobs, and wait for the queued ones to finish."""
        self.close()
        while self._task and self._task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        # Bypasses the loop's task factory: an eager task would start before any job was queued.
        drain = self._drain()
        self._task = asyncio.Task(drain, loop=loop, name="purra repository", context=Context())
        self._task.add_done_callback(self._restart_if_cancelled)

    def _restart_if_cancelled(self, task: asyncio.Task[None]) -> None:
        """A loop's shutdown cancels every task, but other tasks may commit as they clean up."""
        if self._task is task:
            self._task = None
            self._queue = [entry for entry in self._queue if not entry[1].done()]
            if self._queue:
                self._start(task.get_loop())

    async def _drain(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, []
            try:
                results = await self._perform([job for job, _, _ in batch])
            except (Exception, asyncio.CancelledError) as error:
                for _, future, _ in batch:
                    if not future.done():
                        future.set_exception(_copy(error))
                if not isinstance(error, Exception):
                    raise
                continue
            for (_, future, on_result), result in zip(batch, results, strict=True):
                if isinstance(result, Exception):
                    if not future.done():
                        future.set_exception(result)
                    continue
                if on_result:
                    on_result(result)
                if not future.done():
                    future.set_result(result)
        self._task = None


def _copy(error: BaseException) -> Exception:
    """Copy an error for one caller. A shared exception would collect every caller's traceback."""
    if isinstance(error, PurraError):
        return PurraError(error.code, error.message)
    if isinstance(error, Exception):
        return error
    return PurraError("storage_failed", "The event loop stopped during a commit. Resume the Run.")
