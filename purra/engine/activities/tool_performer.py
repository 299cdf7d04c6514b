"""Performs one attempt at a tool call. `write_performer.py` adds what a write needs."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from purra.core.journal.public_events import Payload, ToolProgress
from purra.core.values.errors import ToolError, describe, message_of
from purra.core.values.tool_results import to_content
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Job, Performer
from purra.process import threads
from purra.tools.context import ToolContext

T = TypeVar("T")

_log = logging.getLogger("purra")


class _TimedOut(Exception):
    """The tool's own `timeout_s` passed, as opposed to any TimeoutError that it raised."""


class ToolPerformer(Performer):
    """Performs a read. `WritePerformer` and `WriteCheckPerformer` extend it."""

    # This matters for writes: once claimed, only the performer can say that one never began.
    starts_despite_a_stop = True

    def __init__(self, assignment: Assignment) -> None:
        self._runtime, self._run = assignment.runtime, assignment.run
        self._call = assignment.tree.calls[assignment.announcement.call_id]
        self._tool = self._runtime.tools[self._call.tool_name]
        # Whether the tool's function has been called.
        self.began = False
        # The thread of a plain function. It is cleared if that returns an awaitable to go on with.
        self.thread: threads.ThreadCall[Any] | None = None

    async def perform(self, job: Job) -> list[Payload]:
        return self._succeed(await self._invoke(job, self._call_with_timeout))

    def failed(self, error: BaseException) -> list[Payload]:
        return self._fail(*self._explain(error))

    async def _invoke(
        self, job: Job, run_function: Callable[[Callable[[], Any]], Awaitable[object]]
    ) -> object:
        try:
            keywords = self._tool._bind(self._call.arguments)
        except ValueError as error:  # its validators have changed since the call was checked
            raise ToolError(f"Invalid arguments: {error}") from None
        return await self._tool._invoke(self._context(job), keywords, run_function)

    async def _call_with_timeout(self, function: Callable[[], Any]) -> object:
        if inspect.iscoroutinefunction(function):
            return await self._with_timeout(self._execute(function, None))
        # The wait for a thread is no part of the tool's own time.
        with await threads.Slot().acquire() as slot:
            return await self._with_timeout(self._execute(function, slot))

    async def _execute(self, function: Callable[[], Any], slot: threads.Slot | None) -> object:
        """Call the function: on a thread, if it is given a slot for one."""
        if slot is None:
            self.began = True
            return await function()
        with slot:
            self.thread = await threads.start(function)
            self.began = True
            value = await self.thread.result()
        if not inspect.isawaitable(value):
            return value
        self.thread = None
        return await value

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """The code for `tool.failed`, and the text for the model."""
        if isinstance(error, ToolError):
            return "tool_error", message_of(error) or describe(error)
        if isinstance(error, _TimedOut):
            return "timeout", f"It timed out after {self._tool._timeout_s} s."
        _log.warning("The tool %s of Run %s raised", self._tool.name, self._run.id, exc_info=error)
        return "tool_crashed", describe(error)

    def _succeed(self, result: object) -> list[Payload]:
        return self._call.success_events(to_content(result, self._run.agent))

    def _fail(self, code: str, text: str) -> list[Payload]:
        return self._call.failure_events(code, to_content(text, self._run.agent))

    async def _with_timeout(self, work: Awaitable[T]) -> T:
        if self._tool._timeout_s is None:
            return await work
        # Not an anyio scope, which would cancel the tool's own `finally: await rollback()` too.
        try:
            async with asyncio.timeout(self._tool._timeout_s) as timeout:
                return await work
        except TimeoutError:
            if timeout.expired():
                raise _TimedOut from None
            raise

    def _context(self, job: Job) -> ToolContext[Any]:
        run = self._run
        context: ToolContext[Any] = ToolContext(
            run_id=run.id, call_id=self._call.id, scope=run.request.scope, deps=self._runtime.deps
        )
        context._report = partial(self._progress, job)
        return context

    async def _progress(self, job: Job, message: str, fraction: float | None) -> None:
        if job.queue_threadsafe(ToolProgress(self._call.id, self._tool.name, message, fraction)):
            await job.drained()
