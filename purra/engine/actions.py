"""Starting the action that each committed event announces."""

from contextvars import Context
from functools import partial

from purra.core import payloads as p
from purra.core import records as r
from purra.core.state import RunState, Tree
from purra.engine.chores import Chore
from purra.engine.errands import Errand
from purra.engine.jobs import Jobs
from purra.engine.kit import Kit
from purra.engine.model_call import ModelCall
from purra.engine.tool_call import ToolRun

_ANNOUNCING = frozenset(
    {
        r.ModelStarted,
        p.ToolStarted,
        r.ToolChecking,
        r.ContextGathering,
        r.ContextCompacting,
        p.PlanningStarted,
    }
)


class Actions:
    def __init__(self, jobs: Jobs, kit: Kit) -> None:
        self._jobs, self._kit = jobs, kit
        self._chores: dict[str, Chore] = {}

    def follow(self, tree: Tree, run: RunState, event: p.Payload, context: Context | None) -> None:
        if type(event) in _ANNOUNCING:
            # A stop in the same commit leaves nothing to start but a write, which is claimed.
            if not run.stop or isinstance(event, p.ToolStarted):
                self._start(self._kit.of(tree, run), tree, run, event, context)
        elif self._chores and (errand := self._errand(run)):
            if type(event) is r.ModelCompleted:
                errand.outcome.set_result(event.text)
            elif type(event) is r.TaskFailed:
                errand.outcome.set_result(event)

    def _start(
        self, kit: Kit, tree: Tree, run: RunState, event: p.Payload, context: Context | None
    ) -> None:
        start = partial(self._jobs.start, run.id, context=context)
        if isinstance(event, r.ModelStarted):
            model = ModelCall(kit, tree, run, self._errand(run) if run.task else None)
            start(model.perform, model.failed)
        elif isinstance(event, p.ToolStarted):
            call = tree.calls[event.call_id]
            if call.child is None:
                tool = ToolRun(kit, run, call)
                start(tool.perform, tool.failed, writes=call.writes)
        elif isinstance(event, r.ToolChecking):
            tool = ToolRun(kit, run, tree.calls[event.call_id])
            start(tool.check, tool.check_failed)
        else:
            chore = self._chores[run.id] = Chore(kit, tree, run)
            if isinstance(event, r.ContextCompacting):
                compact = partial(chore.compact, forced=event.forced)
                start(compact, partial(chore.failed, "internal_error"))
            elif isinstance(event, p.PlanningStarted):
                start(chore.plan, partial(chore.failed, "planner_failed"))
            else:
                start(chore.gather, partial(chore.failed, "context_failed"))

    def _errand(self, run: RunState) -> Errand | None:
        """The task that the Run's chore is waiting on."""
        chore = self._chores.get(run.id)
        errand = chore.tasks.errand if chore and chore.tasks else None
        return errand if errand and not errand.outcome.done() else None
