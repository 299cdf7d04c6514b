"""Making a write under its lease, and finding out what became of one that was interrupted."""

import asyncio
import inspect
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from purra.core.journal.private_events import ToolCleared, ToolDetached, ToolDoubted, ToolReported
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Call, RunState, succeeded, uncertain
from purra.core.values.errors import ToolError
from purra.core.values.messages import Content
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.tool_results import to_content
from purra.engine.detached import may_have_detached_work
from purra.engine.jobs import Job
from purra.engine.kit import Kit
from purra.engine.lease import HeldLease
from purra.engine.tool_call import ToolRun
from purra.tools import threads

_log = logging.getLogger("purra")

# The process and call id of each task and thread of a write that is still going. They can outlive
# their driver and their Agent. A forked child inherits the entries, but not the work.
_going: dict[asyncio.Future[None], tuple[int, str]] = {}


class Write(ToolRun):
    """One attempt. A plain function comes with its `slot`, which was taken before the claim."""

    def __init__(
        self, kit: Kit, run: RunState, call: Call, lease: HeldLease, slot: threads.Slot | None
    ) -> None:
        super().__init__(kit, run, call)
        self._lease, self._slot = lease, slot
        # The driver's state may move on, or be thrown away, before these are needed.
        self._attempt, self._repeatable = call.attempts, _is_repeatable(kit, run, call)
        self._earlier_may_have_happened = call.may_have_happened_before
        self._lost_lease = self._detached_work = False
        self._ending: ToolReported | None = None

    @property
    def is_on_a_thread(self) -> bool:
        return self.thread is not None and not self.thread.ended.done()

    async def perform(self, job: Job) -> list[Payload]:
        result = await self._invoke(job, partial(self._call_under_lease, job))
        content = to_content(result, self._run.agent)
        self._ending = self._reported("returned", content)
        return succeeded(self._call, content)

    async def _call_under_lease(self, job: Job, function: Callable[[], Any]) -> object:
        await self._lease.confirm()
        self._track(job.task)

        def stop() -> None:
            # A thread cannot be stopped, and its result may yet be recorded.
            if self.began and not (self.thread or self._lost_lease or job.halted):
                self._lost_lease = True
                job.task.cancel()

        def is_over() -> bool:
            return self._lost_lease or job.halted or self._thread_ending() is not None

        with self._lease.watching(stop):
            work = self._lease.guard(self._execute(function, self._slot), is_over)
            return await self._in_time(work)

    async def _execute(self, function: Callable[[], Any], slot: threads.Slot | None) -> object:
        try:
            return await super()._execute(function, slot)
        except BaseException as error:
            self._detached_work = self.thread is None and may_have_detached_work(error)
            raise
        finally:
            if self.thread and self.is_on_a_thread:
                self._track(self.thread.ended)

    def failed(self, error: BaseException) -> list[Payload]:
        self._free_slot()
        if self._lost_lease and isinstance(error, asyncio.CancelledError):
            code, cause = "interrupted", "It was stopped, as its lease could not be renewed."
        else:
            code, cause = self._explain(error)
        # A tool's own ToolError speaks for all of its attempts. Our failure to call it does not.
        if (code == "tool_error") if self.began else not self._earlier_may_have_happened:
            self._ending = self._reported("failed", to_content(cause, self._run.agent))
            return self._fail(code, cause)
        doubted = ToolDoubted(self._id, cause[:2000])
        return [ToolDetached(self._id), doubted] if self._detached_work else [doubted]

    def halted(self) -> list[Payload]:
        self._free_slot()
        if self.began:
            return uncertain(self._call) if self._detached_work and not self._repeatable else []
        return [ToolCleared(self._id, self._earlier_may_have_happened)]

    def report(self) -> ToolReported | None:
        """What this process can tell the next owner, once the job has stopped."""
        if not self.began:
            return self._reported("not_begun")
        if ending := self._ending or self._thread_ending():
            return ending
        may_go_on = self._detached_work or _still_going(self._id)
        return self._reported("running") if may_go_on and not self._repeatable else None

    def _thread_ending(self) -> ToolReported | None:
        """A thread's outcome is kept, even if its job has stopped waiting for it."""
        if not ((thread := self.thread) and thread.outcome.done()):
            return None
        agent, error = self._run.agent, thread.outcome.exception()
        if isinstance(error, ToolError):
            return self._reported("failed", to_content(self._explain(error)[1], agent))
        if error or inspect.isawaitable(value := thread.outcome.result()):
            return None
        return self._reported("returned", to_content(value, agent))

    def _reported(self, outcome: Any, content: Content = "") -> ToolReported:
        return ToolReported(self._id, self._attempt, outcome, content)

    def _free_slot(self) -> None:
        if self._slot:
            self._slot.release()

    def _track(self, work: asyncio.Future[None]) -> None:
        _going[work] = os.getpid(), self._id
        work.add_done_callback(_going.pop)


class WriteCheck(ToolRun):
    """Settles a doubt by the tool's own means, or else leaves it to the host."""

    async def perform(self, job: Job) -> list[Payload]:
        tool, call, agent = self._tool, self._call, self._run.agent
        if _is_repeatable(self._kit, self._run, call):
            await asyncio.sleep(agent.retries.backoff_s * (call.attempts - 1))
            return [ToolCleared(self._id, may_have_happened=True)]
        if tool._reconcile is None:
            return uncertain(call)
        # While an earlier attempt goes on, "it did not happen" may stop being true.
        if earlier := _still_going(self._id):
            await asyncio.wait(earlier, timeout=agent.limits.stop_grace_s)
        if _still_going(self._id):
            return uncertain(call)
        keywords = tool._bind(call.arguments)
        verdict = await self._call_in_time(partial(tool._reconcile, self._context(job), **keywords))
        if isinstance(verdict, Happened):
            return self._succeed(verdict.result)
        # We cannot tell when detached work ends, so only `Happened` is sure to stay true.
        if call.left_work or not isinstance(verdict, NotHappened):
            return uncertain(call)
        return [ToolCleared(self._id)]

    def failed(self, error: BaseException) -> list[Payload]:
        _log.warning(
            "reconcile of %s in Run %s raised", self._tool.name, self._run.id, exc_info=error
        )
        return uncertain(self._call)


def _is_repeatable(kit: Kit, run: RunState, call: Call) -> bool:
    """It must have been idempotent for the attempt that was made, and still be."""
    was, still_is = call.tool and call.tool.idempotent, kit.tools[call.request.tool]._idempotent
    return bool(was and still_is) and call.attempts < run.agent.limits.tool_attempts


def _still_going(call_id: str) -> list[asyncio.Future[None]]:
    key = os.getpid(), call_id
    # A copy, since an event loop on another thread may change it.
    return [work for work, its in _going.copy().items() if its == key and not work.done()]
