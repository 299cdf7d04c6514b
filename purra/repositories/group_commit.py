"""Group commit: all the work that arrives during one transaction shares the next."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Generic, TypeVar

from purra.core.values.errors import PurraError, invalid
from purra.repositories import rules

Job = TypeVar("Job")


class Group(Generic[Job]):
    """Runs jobs in batches, one batch at a time, in a task that no caller's cancellation reaches.

    `perform` gives each job's result, or the exception that fails it alone. The task ends
    when the queue is empty, so an idle repository belongs to no event loop.
    """

    def __init__(self, perform: Callable[[list[Job]], Awaitable[list[Any]]]) -> None:
        self._perform = perform
        self._queue: list[tuple[Job, asyncio.Future[Any], Callable[[Any], object] | None]] = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def submit(self, job: Job, then: Callable[[Any], object] | None = None) -> asyncio.Future[Any]:
        """`then` is given the result even if the caller has stopped waiting for it."""
        if self._closed:
            raise rules.closed()
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if self._task is None or self._task.get_loop() is not loop:
            if self._task and self._task.get_loop().is_running():
                raise invalid("A repository serves one event loop at a time. Make one for each.")
            self._queue = []
            self._start(loop)
        self._queue.append((job, future, then))
        return future

    def close(self) -> None:
        """Refuse new jobs."""
        self._closed = True

    async def aclose(self) -> None:
        """Refuse new jobs, and finish the others."""
        self.close()
        while self._task and self._task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not by the loop's factory: an eager task would begin before the batch had gathered.
        drain = self._drain()
        self._task = asyncio.Task(drain, loop=loop, name="purra repository", context=Context())
        self._task.add_done_callback(self._recover)

    def _recover(self, task: asyncio.Task[None]) -> None:
        """A loop that is shutting down cancels every task. Serve those that clean up after it."""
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
            for (_, future, then), result in zip(batch, results, strict=True):
                if isinstance(result, Exception):
                    if not future.done():
                        future.set_exception(result)
                    continue
                if then:
                    then(result)
                if not future.done():
                    future.set_result(result)
        self._task = None


def _copy(error: BaseException) -> Exception:
    """Each waiter gets its own error, or their tracebacks would pile up on one."""
    if isinstance(error, PurraError):
        return PurraError(error.code, error.message)
    if isinstance(error, Exception):
        return error
    return PurraError("storage_failed", "The event loop stopped during a commit. Resume the Run.")
