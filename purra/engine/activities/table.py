"""The table from each announcing event to its performer, and the code that starts one."""

from collections.abc import Callable
from contextvars import Context

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.workflow_events import WorkflowResumed
from purra.core.machine.state import Call, RunState, Tree
from purra.engine.activities import hook_performers as hooks
from purra.engine.activities import workflow_performers as workflows
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.host_performers import (
    CompactionPerformer,
    GatheringPerformer,
    PlanningPerformer,
)
from purra.engine.activities.jobs import Jobs, Performer
from purra.engine.activities.model_performer import ModelPerformer
from purra.engine.activities.model_queue import QueuePerformer
from purra.engine.activities.model_tasks import ModelTasks
from purra.engine.activities.result_filters import ChildResultPerformer, FilteredPerformer
from purra.engine.activities.review_performer import ReviewPerformer
from purra.engine.activities.thread_reservation import ThreadReservation
from purra.engine.activities.tool_performer import ToolPerformer
from purra.engine.activities.write_performer import WriteCheckPerformer, WritePerformer
from purra.engine.executions.execution import Execution
from purra.engine.lease import HeldLease
from purra.engine.runtime import AgentRuntime
from purra.engine.wakeups import Signal
from purra.hooks import Setup
from purra.repositories.protocol import RunRepository


def _tool_performer(assignment: Assignment) -> Performer | None:
    call = assignment.tree.calls[assignment.announcement.call_id]
    if call.child:
        return None  # its child Run does the work
    return WritePerformer(assignment) if call.is_write else ToolPerformer(assignment)


# `task.requested` has no entry, since the agent loop performs it with a model call.
PERFORMERS: dict[type[Payload], Callable[[Assignment], Performer | None]] = {
    private.ModelStarted: ModelPerformer,
    private.ModelDeferred: QueuePerformer,
    public.ToolStarted: _tool_performer,
    private.ToolChecking: WriteCheckPerformer,
    private.ContextGathering: GatheringPerformer,
    private.ContextCompacting: CompactionPerformer,
    public.PlanningStarted: PlanningPerformer,
    private.ToolReviewing: ReviewPerformer,
    private.SetupStarted: hooks.SetupPerformer,
    private.InputChecking: hooks.InputPerformer,
    private.ToolFiltering: ChildResultPerformer,
    private.OutputChecking: hooks.OutputPerformer,
    private.PendingNotifying: hooks.NotificationPerformer,
    WorkflowResumed: workflows.FunctionPerformer,
    public.StepStarted: workflows.step_performer,
}


class Performers:
    """Starts the activities that one driver's commits announce."""

    def __init__(
        self,
        runtime: AgentRuntime,
        repository: RunRepository,
        jobs: Jobs,
        lease: HeldLease,
        wake: Signal,
    ) -> None:
        self._runtime, self._jobs, self._lease = runtime, jobs, lease
        self._repository = repository
        self._model_tasks: dict[str, ModelTasks] = {}
        self.setups: dict[str, Setup] = {}
        self._executions: dict[str, Execution] = {}
        self.thread = ThreadReservation(wake)
        # Kept for a late report, in case the driver stops before this write's outcome is committed.
        self.last_write: WritePerformer | None = None

    def can_start_write(self, tree: Tree, call: Call) -> bool:
        """Whether the write could begin at once. If not, the driver is woken when it can."""
        tool = self._runtime.for_run(tree, tree.runs[call.run_id]).tool_for(call)
        return not tool._is_plain or self.thread.reserve()

    def on_commit(self, tree: Tree, run: RunState, event: Payload, context: Context | None) -> None:
        """Start the activity that a committed event announces, if it announces one."""
        if make := PERFORMERS.get(type(event)):
            root, setups = self._runtime, self.setups
            shared = self._repository, self._lease, self.thread, self._model_tasks, root, setups
            # Any Agent may end a Run, even one that lacks its sub-agent.
            is_known = not run.stop or root.reaches(tree, run)
            runtime = root.for_run(tree, run, setups) if is_known else root
            assignment = Assignment(runtime, tree, run, event, *shared, self._executions)
            performer = make(assignment)
            if isinstance(performer, WritePerformer):
                self.last_write = performer
            if isinstance(performer, ToolPerformer) and tree.has_hook(run, "on_result"):
                performer = FilteredPerformer(performer, assignment.hooks, performer.tool_name)
            if self._executions and performer and type(event) is public.ToolStarted:
                performer = workflows.delivering(performer, assignment)
            if performer and (not run.stop or performer.starts_despite_a_stop):
                self._jobs.start(run.id, performer, context)
        elif run.id in self._model_tasks:
            self._model_tasks[run.id].on_commit(event)

    async def aclose(self) -> None:
        """Let go of what has outlived the jobs."""
        await self.thread.cancel()
        for execution in self._executions.values():
            await execution.aclose()
