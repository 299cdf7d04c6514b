"""Running one tool call, and finding out what became of a write that was interrupted."""

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeVar

from purra.core import prompts
from purra.core.errors import ToolError, describe, message_of
from purra.core.payloads import Payload, ToolProgress
from purra.core.records import ToolCleared, ToolDoubted
from purra.core.results import to_content
from purra.core.snapshot import Happened, NotHappened
from purra.core.state import Call, RunState, failed, succeeded, uncertain
from purra.engine.jobs import Job
from purra.engine.kit import Kit
from purra.tools import callbacks
from purra.tools.context import ToolContext

T = TypeVar("T")

_log = logging.getLogger("purra")

# The call id of each task and thread of a write that is still going. They can outlive their driver
# and their Agent, so this belongs to the process.
_writing: dict[asyncio.Future[None], str] = {}


class _TimedOut(Exception):
    """The tool's own `timeout_s` passed, as opposed to any TimeoutError that it raised."""


class ToolRun:
    def __init__(self, kit: Kit, run: RunState, call: Call) -> None:
        self._kit, self._run, self._call = kit, run, call
        self._id = call.request.call_id
        self._tool = kit.tools[call.request.tool]

    async def perform(self, job: Job) -> list[Payload]:
        try:
            keywords = self._tool._bind(self._call.arguments)
        except ValueError as error:  # its validators have changed since the call was checked
            if self._call.attempts > 1:
                raise
            raise ToolError(f"Invalid arguments: {error}") from None
        strays: list[asyncio.Future[None]] = []
        callbacks.strays.set(strays)
        self._track(job.task)
        try:
            result = await self._in_time(self._tool._invoke(self._context(job), keywords))
        finally:
            for thread in strays:
                self._track(thread)
        return succeeded(self._call, to_content(result, self._run.agent))

    def _track(self, work: asyncio.Future[None]) -> None:
        if self._call.writes:
            _writing[work] = self._id
            work.add_done_callback(_writing.pop)

    def _still_writing(self) -> list[asyncio.Future[None]]:
        # A copy, since an event loop on another thread may change it.
        return [work for work, id in _writing.copy().items() if id == self._id and not work.done()]

    def failed(self, error: BaseException) -> list[Payload]:
        if isinstance(error, ToolError):
            return self._fail("tool_error", message_of(error) or describe(error))
        if isinstance(error, _TimedOut):
            code, cause = "timeout", f"It timed out after {self._tool._timeout_s} s."
        else:
            _log.warning(
                "The tool %s of Run %s raised", self._tool.name, self._run.id, exc_info=error
            )
            code, cause = "tool_crashed", describe(error)
        if self._call.writes:
            return [ToolDoubted(self._id, cause[:2000])]
        return self._fail(code, cause)

    async def check(self, job: Job) -> list[Payload]:
        """Settle a doubt by the tool's own means, or else leave it to the host."""
        tool, call, limits = self._tool, self._call, self._run.agent.limits
        may_repeat = call.attempts < limits.tool_attempts
        # It must have been idempotent for the attempt that was made, and still be.
        if may_repeat and tool._idempotent and call.tool and call.tool.idempotent:
            await asyncio.sleep(self._run.agent.retries.backoff_s * (call.attempts - 1))
            return [ToolCleared(self._id, may_have_happened=True)]
        if tool._reconcile is None:
            return uncertain(call)
        # While an earlier attempt goes on, "it did not happen" may stop being true.
        if earlier := self._still_writing():
            await asyncio.wait(earlier, timeout=limits.stop_grace_s)
        if self._still_writing():
            return uncertain(call)
        keywords = tool._bind(call.arguments)
        verdict = await self._in_time(
            callbacks.call(tool._reconcile, self._context(job), **keywords)
        )
        if isinstance(verdict, Happened):
            return succeeded(call, to_content(verdict.result, self._run.agent))
        if not isinstance(verdict, NotHappened):
            return uncertain(call)
        if may_repeat:
            return [ToolCleared(self._id)]
        return self._fail("interrupted", f"{prompts.DID_NOT_HAPPEN} Tried {call.attempts} times.")

    def check_failed(self, error: BaseException) -> list[Payload]:
        _log.warning(
            "reconcile of %s in Run %s raised", self._tool.name, self._run.id, exc_info=error
        )
        return uncertain(self._call)

    def _fail(self, code: str, text: str) -> list[Payload]:
        return failed(self._call, code, to_content(text, self._run.agent))

    async def _in_time(self, work: Awaitable[T]) -> T:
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
            run_id=run.id, call_id=self._id, scope=run.order.scope, deps=self._kit.deps
        )
        context._report = partial(self._report, job)
        return context

    async def _report(self, job: Job, message: str, fraction: float | None) -> None:
        if job.post_from_anywhere(ToolProgress(self._id, self._tool.name, message, fraction)):
            await job.drained()
