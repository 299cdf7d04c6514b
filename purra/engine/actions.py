"""Starting the action that each committed event announces."""

import asyncio
from contextvars import Context
from functools import partial

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.state import Call, RunState, Tree
from purra.engine.chores import Chore
from purra.engine.errands import Errand
from purra.engine.jobs import Jobs
from purra.engine.kit import Kit
from purra.engine.lease import HeldLease
from purra.engine.model_call import ModelCall
from purra.engine.signal import Signal
from purra.engine.tool_call import ToolRun
from purra.engine.write import Write, WriteCheck
from purra.tools.threads import Slot

_ANNOUNCING = frozenset(
    {
        private.ModelStarted,
        public.ToolStarted,
        private.ToolChecking,
        private.ContextGathering,
        private.ContextCompacting,
        public.PlanningStarted,
    }
)


class Actions:
    def __init__(self, jobs: Jobs, kit: Kit, lease: HeldLease, wake: Signal) -> None:
        self._jobs, self._kit, self._lease, self._wake = jobs, kit, lease, wake
        self._chores: dict[str, Chore] = {}
        self.last_write: Write | None = None
        # A thread for the next write, and the task that queues for it.
        self._slot: Slot | None = None
        self._queueing: asyncio.Task[Slot] | None = None

    def reserve(self, tree: Tree, call: Call) -> bool:
        """Whether this write could begin at once. If not, the driver is woken when it can.

        A write queues for its thread before it is claimed, or a crash would leave it uncertain.
        """
        if not self._kit.of(tree, tree.runs[call.run_id]).tools[call.request.tool]._is_plain:
            return True
        slot = self._slot = self._slot or Slot()
        if self._queueing is None and not slot.try_acquire():
            self._queueing = asyncio.create_task(slot.acquire(), name="purra thread queue")
            self._queueing.add_done_callback(self._wake.set)
        return slot.held

    async def unreserve(self) -> None:
        """Give up the thread, or the place in the queue, of a write that was not claimed."""
        if self._queueing and self._queueing.cancel():
            await asyncio.wait([self._queueing])
        if self._slot:
            self._slot.release()
        self._slot = self._queueing = None

    def follow(
        self, tree: Tree, run: RunState, event: public.Payload, context: Context | None
    ) -> None:
        if type(event) in _ANNOUNCING:
            # A stop in the same commit leaves nothing to start but a write, which is claimed.
            if not run.stop or isinstance(event, public.ToolStarted):
                self._start(self._kit.of(tree, run), tree, run, event, context)
        elif self._chores and (errand := self._errand(run)):
            if type(event) is private.ModelCompleted:
                errand.outcome.set_result(event.text)
            elif type(event) is private.TaskFailed:
                errand.outcome.set_result(event)

    def _start(
        self, kit: Kit, tree: Tree, run: RunState, event: public.Payload, context: Context | None
    ) -> None:
        start = partial(self._jobs.start, run.id, context=context)
        if isinstance(event, private.ModelStarted):
            model = ModelCall(kit, tree, run, self._errand(run) if run.task else None)
            start(model.perform, model.failed, on_halt=model.halted)
        elif isinstance(event, public.ToolStarted):
            call = tree.calls[event.call_id]
            if call.writes:
                write = self.last_write = Write(
                    kit, run, call, self._lease, self._take_slot(kit, call)
                )
                start(
                    write.perform,
                    write.failed,
                    on_halt=write.halted,
                    is_writing=lambda: write.began,
                )
            elif call.child is None:
                read = ToolRun(kit, run, call)
                start(read.perform, read.failed)
        elif isinstance(event, private.ToolChecking):
            check = WriteCheck(kit, run, tree.calls[event.call_id])
            start(check.perform, check.failed)
        else:
            chore = self._chores[run.id] = Chore(kit, tree, run)
            if isinstance(event, private.ContextCompacting):
                compact = partial(chore.compact, forced=event.forced)
                start(compact, partial(chore.failed, "internal_error"))
            elif isinstance(event, public.PlanningStarted):
                start(chore.plan, partial(chore.failed, "planner_failed"))
            else:
                start(chore.gather, partial(chore.failed, "context_failed"))

    def _take_slot(self, kit: Kit, call: Call) -> Slot | None:
        if not kit.tools[call.request.tool]._is_plain:
            return None
        slot, self._slot, self._queueing = self._slot, None, None
        return slot

    def _errand(self, run: RunState) -> Errand | None:
        """The task that the Run's chore is waiting on."""
        chore = self._chores.get(run.id)
        errand = chore.tasks.errand if chore and chore.tasks else None
        return errand if errand and not errand.outcome.done() else None
