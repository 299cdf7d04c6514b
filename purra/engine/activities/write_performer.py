"""Performs a write under the Run's lease, and checks on one that stopped with no known outcome."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from purra.core.journal.private_events import (
    ReportedOutcome,
    ToolCleared,
    ToolDetached,
    ToolDoubted,
    ToolReported,
)
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Call, RunState
from purra.core.values.errors import ToolError
from purra.core.values.later import Later
from purra.core.values.messages import Content
from purra.core.values.result_json import Steps
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.tool_results import to_content
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.detached import may_have_detached_work
from purra.engine.activities.jobs import Job
from purra.engine.activities.result_filters import LONGEST_CAUSE, filtered
from purra.engine.activities.result_reader import ResultReader
from purra.engine.activities.tool_performer import ToolPerformer, due_time, result_in
from purra.process import threads
from purra.tools.base import Tool

_log = logging.getLogger("purra")

# Each task or thread of a write that is still running, with its process id and call id. This is
# global, since they can outlive their driver and their Agent. The process id is needed because a
# forked child inherits the entries, but not the work.
_running_writes: dict[asyncio.Future[None], tuple[int, str]] = {}


class WritePerformer(ToolPerformer):
    """One attempt at a write. It runs only while the lease is safe, and tracks how far it got.

    `perform` has the Tool bind its function to the arguments. The Tool passes that back to
    `_call_under_lease`, which adds the timeout and the lease's guard. `_execute` then calls it.
    """

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        call, self._lease = self._call, assignment.lease
        self._slot = assignment.thread.take() if self._tool._is_plain else None
        # These are copied, since the driver's state may move on before they are needed.
        self._attempt, self._repeatable = call.attempts, is_repeatable(self._tool, self._run, call)
        self._earlier_may_have_happened = call.may_have_happened_before
        self._lost_lease = self._detached_work = False
        self._outcome: ToolReported | None = None
        is_filtered = assignment.tree.has_hook(self._run, "on_result")
        self._hooks = assignment.hooks if is_filtered else None

    @property
    def is_writing(self) -> bool:
        return self.began

    async def perform(self, job: Job) -> list[Payload]:
        reader = await self._invoke(job, partial(self._call_under_lease, job))
        self._outcome = self._reported_result(reader)
        return self._returned(reader, self._outcome.until)

    async def _call_under_lease(self, job: Job, function: Callable[[], Any]) -> ResultReader:
        """Call the tool's function, but pause or cancel it if the lease stops being safe."""
        await self._lease.wait_until_safe()
        self._track(job.task)

        def stop() -> None:
            # A thread cannot be stopped, and its result may yet be recorded.
            if self.began and not (self.thread or self._lost_lease or job.halted):
                self._lost_lease = True
                job.task.cancel()

        def is_over() -> bool:
            return self._lost_lease or job.halted or self._thread_outcome() is not None

        with self._lease.watching(stop):
            work = self._lease.guard(self._execute(function, self._slot), is_over)
            return await self._with_timeout(work)

    async def _execute(
        self, function: Callable[[], Any], slot: threads.Slot | None
    ) -> ResultReader:
        try:
            return await super()._execute(function, slot)
        except BaseException as error:
            self._detached_work = self.thread is None and may_have_detached_work(error)
            raise
        finally:
            if self.thread and self.is_on_a_thread:
                self._track(self.thread.ended)

    def _reader(self) -> ResultReader:
        """Each item may have an effect. So all are read, but only while the lease is safe."""
        return ResultReader(
            lambda value: self._convert(result_in(value), to_the_end=True),
            may_go_on=lambda: self._lease.safe,
        )

    def failed(self, error: BaseException) -> list[Payload]:
        self._free_slot()
        if self._lost_lease and isinstance(error, asyncio.CancelledError):
            code, cause = "interrupted", "It was stopped, as its lease could not be renewed."
        else:
            code, cause = self._explain(error)
        # A ToolError from the tool says that none of its attempts had an effect.
        refused = self.began and code == "tool_error"
        never_called = not (self.began or self._earlier_may_have_happened)
        if refused or never_called:
            self._outcome = self._reported("failed", to_content(cause, self._run.agent))
            return self._fail(code, cause)
        # A hook must see it whole, or it could miss a secret that had been cut in two.
        doubted = ToolDoubted(self._call.id, cause if self._hooks else cause[:LONGEST_CAUSE])
        return [ToolDetached(self._call.id), doubted] if self._detached_work else [doubted]

    def halted(self) -> list[Payload]:
        self._free_slot()
        if self.began:
            return (
                self._call.uncertain_events()
                if self._detached_work and not self._repeatable
                else []
            )
        return [ToolCleared(self._call.id, self._earlier_may_have_happened)]

    def report(self) -> ToolReported | None:
        """The late report: what this process can tell the next owner, once the job has stopped."""
        if not self.began:
            return self._reported("not_begun")
        if outcome := self._outcome or self._thread_outcome():
            return outcome
        may_go_on = self._detached_work or _still_running(self._call.id)
        return self._reported("running") if may_go_on and not self._repeatable else None

    async def report_to_store(self) -> ToolReported | None:
        """The late report as it may be stored, which is after any `on_result`."""
        event = self.report()
        return (
            await filtered(self._hooks, self._tool.name, event) if event and self._hooks else event
        )

    def _thread_outcome(self) -> ToolReported | None:
        """A thread's outcome is kept, even if its job has stopped waiting for it."""
        if not ((thread := self.thread) and thread.outcome.done()):
            return None
        agent, error = self._run.agent, thread.outcome.exception()
        if isinstance(error, ToolError):
            return self._reported("failed", to_content(self._explain(error)[1], agent))
        reader = None if error else thread.outcome.result()
        if isinstance(reader, ResultReader) and reader.is_done:
            return self._reported_result(reader)
        return None

    def _reported_result(self, reader: ResultReader) -> ToolReported:
        outcome: ReportedOutcome = "deferred" if isinstance(reader.value, Later) else "returned"
        until = due_time(reader.value)
        return ToolReported(self._call.id, self._attempt, outcome, reader.content, until)

    def _reported(self, outcome: ReportedOutcome, content: Content = "") -> ToolReported:
        return ToolReported(self._call.id, self._attempt, outcome, content)

    def _free_slot(self) -> None:
        if self._slot:
            self._slot.release()

    def _track(self, work: asyncio.Future[None]) -> None:
        _running_writes[work] = os.getpid(), self._call.id
        work.add_done_callback(_running_writes.pop)


class WriteCheckPerformer(ToolPerformer):
    """Finds out whether a write may run again, from the tool's `idempotent` or `reconcile`.

    If neither can tell, the write becomes uncertain, and waits for the host.
    """

    starts_despite_a_stop = False

    async def perform(self, job: Job) -> list[Payload]:
        tool, call, agent = self._tool, self._call, self._run.agent
        if is_repeatable(tool, self._run, call):
            await asyncio.sleep(agent.retries.backoff_s * (call.attempts - 1))
            return [ToolCleared(self._call.id, may_have_happened=True)]
        if tool._reconcile is None:
            return call.uncertain_events()
        # While an earlier attempt goes on, "it did not happen" may stop being true.
        if earlier := _still_running(self._call.id):
            await asyncio.wait(earlier, timeout=agent.limits.stop_grace_s)
        if _still_running(self._call.id):
            return call.uncertain_events()
        keywords = tool._bind(call.arguments)
        reader = await self._call_with_timeout(
            partial(tool._reconcile, self._context(job), **keywords)
        )
        if isinstance(verdict := reader.value, Happened):
            return call.success_events(reader.content)
        # We cannot tell when detached work ends, so only `Happened` is sure to stay true.
        if call.left_work_running or not isinstance(verdict, NotHappened):
            return call.uncertain_events()
        return [ToolCleared(self._call.id)]

    def _reader(self) -> ResultReader:
        def steps(verdict: object) -> Steps[Content]:
            return self._convert(verdict.result if isinstance(verdict, Happened) else "")

        return ResultReader(steps)

    def failed(self, error: BaseException) -> list[Payload]:
        _log.warning(
            "reconcile of %s in Run %s raised", self._tool.name, self._run.id, exc_info=error
        )
        return self._call.uncertain_events()


def is_repeatable(tool: Tool, run: RunState, call: Call) -> bool:
    """It must have been idempotent for the attempt that was made, and still be."""
    was_idempotent = call.tool is not None and call.tool.idempotent
    return was_idempotent and tool._idempotent and call.attempts < run.agent.limits.tool_attempts


def _still_running(call_id: str) -> list[asyncio.Future[None]]:
    key = os.getpid(), call_id
    # A copy, since an event loop on another thread may change it.
    return [work for work, its in _running_writes.copy().items() if its == key and not work.done()]
