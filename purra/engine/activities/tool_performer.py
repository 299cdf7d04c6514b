"""Performs one attempt at a tool call. `write_performer.py` adds what a write needs."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

from purra.core.journal.public_events import Payload, ToolProgress
from purra.core.machine import delayed_results
from purra.core.values.errors import ToolError, describe, message_of
from purra.core.values.later import Later, Sleep
from purra.core.values.messages import Content
from purra.core.values.result_json import Steps
from purra.core.values.tool_results import convert, to_content
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Job, Performer
from purra.engine.activities.result_reader import ResultReader
from purra.process import clock, threads
from purra.tools import typed_json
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
        self._tool = self._runtime.tool_for(self._call)
        # Whether the tool's function has been called.
        self.began = False
        # The thread of a plain function or iterator. It is cleared if the work goes on without it.
        self.thread: threads.ThreadCall[Any] | None = None

    @property
    def tool_name(self) -> str:
        return self._tool.name

    @property
    def is_on_a_thread(self) -> bool:
        return self.thread is not None and not self.thread.ended.done()

    async def perform(self, job: Job) -> list[Payload]:
        reader = await self._invoke(job, self._call_with_timeout)
        return self._returned(reader, due_time(reader.value))

    def _returned(self, reader: ResultReader, until: float | None) -> list[Payload]:
        if isinstance(reader.value, Later):
            return delayed_results.deferred(self._call, until)
        return delayed_results.returned(self._call, reader.content, until)

    def failed(self, error: BaseException) -> list[Payload]:
        return self._fail(*self._explain(error))

    async def _invoke(
        self, job: Job, run_function: Callable[[Callable[[], Any]], Awaitable[ResultReader]]
    ) -> ResultReader:
        try:
            keywords = self._tool._bind(self._call.arguments)
        except ValueError as error:  # its validators have changed since the call was checked
            raise ToolError(f"Invalid arguments: {error}") from None
        reader = await self._tool._invoke(self._context(job), keywords, run_function)
        return cast(ResultReader, reader)

    async def _call_with_timeout(self, function: Callable[[], Any]) -> ResultReader:
        if _is_async(function):
            return await self._with_timeout(self._execute(function, None))
        # The wait for a thread is no part of the tool's own time.
        with await threads.Slot().acquire() as slot:
            return await self._with_timeout(self._execute(function, slot))

    async def _execute(
        self, function: Callable[[], Any], slot: threads.Slot | None
    ) -> ResultReader:
        """Call the function, on a thread if it is plain, and read its result.

        A generator does its work as it is read, so the reading is part of the call.
        """
        reader = self._reader()
        try:
            if slot is None or _is_async(function):
                if slot:
                    slot.release()
                self.began = True
                value = function()
            else:
                value = await self._on_thread(partial(_call_and_read, function, reader), slot)
            if ran_on_loop := value is not reader:
                self.thread = None
                reader.begin(await value if inspect.isawaitable(value) else value)
            while not reader.is_done:
                self.thread = None
                await reader.read_on_loop(plain_too=ran_on_loop)
                if not reader.is_done:
                    await self._on_thread(reader.read_on_thread, await threads.Slot().acquire())
            return reader
        finally:
            reader.abandon()
            if self.thread and self.is_on_a_thread:
                # The thread closes its generators itself, unless it had paused just before this.
                self.thread.ended.add_done_callback(lambda _: reader.close_plain())
            else:
                await reader.aclose()

    async def _on_thread(self, function: Callable[[], object], slot: threads.Slot) -> object:
        with slot:
            self.thread = await threads.start(function)
            self.began = True
            return await self.thread.result()

    def _reader(self) -> ResultReader:
        return ResultReader(lambda value: self._convert(result_in(value)))

    def _convert(self, result: object, *, to_the_end: bool = False) -> Steps[Content]:
        agent = self._run.agent
        result = typed_json.for_a_workflow(result) if agent.is_workflow else result
        return convert(result, agent, to_the_end=to_the_end)

    def _explain(self, error: BaseException) -> tuple[str, str]:
        """The code for `tool.failed`, and the text for the model."""
        if isinstance(error, ToolError):
            return "tool_error", message_of(error) or describe(error)
        if isinstance(error, _TimedOut):
            return "timeout", f"It timed out after {self._tool._timeout_s} s."
        _log.warning("The tool %s of Run %s raised", self._tool.name, self._run.id, exc_info=error)
        return "tool_crashed", describe(error)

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
        context._first_run_id = self._call.first_run_id
        context._report = partial(self._progress, job)
        return context

    async def _progress(self, job: Job, message: str, fraction: float | None) -> None:
        if job.queue_threadsafe(ToolProgress(self._call.id, self._tool.name, message, fraction)):
            await job.drained()


def result_in(value: object) -> object:
    """The part of a tool's return value that the model is to read."""
    return value.result if isinstance(value, Sleep) else "" if isinstance(value, Later) else value


def due_time(value: object) -> float | None:
    """The Unix time at which a `Sleep` ends, or a `Later` times out."""
    if isinstance(value, Sleep):
        return clock.now() + value.seconds
    return clock.now() + value.timeout_s if isinstance(value, Later) and value.timeout_s else None


def _is_async(function: Callable[[], Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _call_and_read(function: Callable[[], Any], reader: ResultReader) -> object:
    """Both on one thread, since a cursor may belong to the thread that made it."""
    if inspect.isawaitable(value := function()):
        return value
    reader.begin(value)
    return reader.read_on_thread()
