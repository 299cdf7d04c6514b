"""Today's Run. It is stored nowhere, and performs an activity only when its player says so."""

import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal.errors import damaged
from purra.core.journal.public_events import Payload, PlanningStarted
from purra.core.journal.workflow_events import WorkflowResumed
from purra.core.machine.agent_loop.host_activities import MODEL_TASK
from purra.core.machine.apply import apply
from purra.core.machine.decide import decide
from purra.core.machine.state import Activity, RunState, Tree
from purra.core.values.errors import PurraError
from purra.core.values.model import ModelCapabilities, ModelRequest, ReplyPart
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Jobs, Performer
from purra.engine.activities.model_performer import ModelPerformer
from purra.engine.activities.model_tasks import ModelTasks
from purra.engine.activities.table import PERFORMERS
from purra.engine.activities.thread_reservation import ThreadReservation
from purra.engine.executions.execution import Execution
from purra.engine.lease import HeldLease
from purra.engine.pacing import Pacer
from purra.engine.runtime import AgentRuntime
from purra.engine.wakeups import Signal
from purra.hooks import Setup
from purra.repositories.memory import MemoryRepository
from purra.repositories.protocol import Lease
from purra.testing.playback import filters, outcomes
from purra.testing.playback.actions import Action, actions_in
from purra.testing.playback.comparison import Comparison, diverged

Stream = Callable[[ModelRequest], AsyncIterator[ReplyPart]]

# The activities that run the Agent's own logic. No other performer is ever made, so no tool,
# `reconcile`, `undo`, `flow.step`, context provider or `on_pending` can be reached.
_TODAYS_CODE = frozenset(
    {private.SetupStarted, private.InputChecking, private.OutputChecking, private.ToolReviewing}
    | {private.ToolFiltering, private.ContextCompacting, PlanningStarted, WorkflowResumed}
)
# These are held in the same way, but have no performer.
_SKIPPED = frozenset({private.ContextGathering, private.PendingNotifying})
# As in the driver, this guards against a damaged journal that makes `decide` loop for ever.
_MOST_DECIDED = 64


class Key(NamedTuple):
    """Names an activity in both Runs, by the kind of event that announces it."""

    run_id: str
    kind: type[Payload]
    call_id: str | None = None


class Announced:
    """The activities of a tree that a rerun holds until they are due."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._activities = tree, dict[Key, Activity]()

    def note(self, run: RunState, event: Payload) -> Key | None:
        """Call it just after the event has been applied."""
        if type(event) not in _TODAYS_CODE and type(event) not in _SKIPPED:
            return None
        key = Key(run.id, type(event), getattr(event, "call_id", None))
        self._activities[key] = next(reversed(run.activities.values()))
        return key

    def __contains__(self, key: Key) -> bool:
        if (activity := self._activities.get(key)) is None:
            return False
        return self._tree.runs[key.run_id].activities.get(activity.key) is activity

    def in_flight(self) -> list[Key]:
        self._activities = {key: it for key, it in self._activities.items() if key in self}
        return list(self._activities)


class _Job:
    """A performer that begins only when its events are first asked for."""

    def __init__(self, run_id: str, performer: Performer) -> None:
        self._wake = Signal()
        self.jobs = Jobs(self._wake, Pacer())
        self._unstarted = [(run_id, performer)]

    async def advance(self) -> list[Payload]:
        """Its events, until it ends or asks for a model task."""
        if self._unstarted:
            self.jobs.start(*self._unstarted.pop(), None)
        events: list[Payload] = []
        while True:
            queued = [event for _, event in self.jobs.take_queued()]
            events += queued
            if self.jobs.idle or private.TaskRequested in map(type, queued):
                return events
            await self._wake.wait()


@dataclasses.dataclass
class _Gateway:
    """One is made for each call, so that no other Run learns of its failures."""

    capabilities: ModelCapabilities
    stream: Stream


class Rerun:
    def __init__(self, runtime: AgentRuntime, tree: Tree, comparison: Comparison) -> None:
        self.runtime, self.tree = _described_copy(runtime), tree
        self.on_action: Callable[[Action], None] = comparison.add_rerun
        self.announced = Announced(tree)
        self.setups: dict[str, Setup] = {}
        # The Runs whose `setup` has been called since the recorded Run last changed its driver.
        self.set_up: set[str] = set()
        self.executions: dict[str, Execution] = {}
        self._model_tasks: dict[str, ModelTasks] = {}
        self._jobs: dict[Key, _Job] = {}
        self._to_prepare: list[tuple[Key, Payload]] = []
        lease, wake = Lease(tree.id, 0, ""), Signal()
        self._unused = MemoryRepository(), HeldLease(lease, 1, 0, wake), ThreadReservation(wake)

    def add(self, run_id: str, event: Payload) -> None:
        if run_id not in self.tree.runs:
            return
        apply(self.tree, stored := self.tree.wrap(run_id, event))
        run, event = self.tree.unwrap(stored)
        for action in actions_in(self.tree, run, event):
            self.on_action(action)
        if key := self.announced.note(run, event):
            self._to_prepare.append((key, event))
        elif tasks := self._model_tasks.get(run.id):
            tasks.on_commit(event)

    async def decide(self, *, may_write: bool = True) -> None:
        """Go as far as it can with no activity performed, as one of a driver's commits does."""
        tree, decided = self.tree, 0
        while events := decide(tree, may_write=may_write, set_up=self.set_up):
            decided += len(events)
            if decided > _MOST_DECIDED * (len(tree.runs) + len(tree.calls) + tree.step_count):
                raise damaged(tree.id, "its events leave it going in circles")
            for event in events:
                self.add(tree.id, event)
        while self._to_prepare:
            key, event = self._to_prepare.pop()
            if interrupted := self._jobs.pop(key, None):
                await interrupted.jobs.aclose(0)
            if key.kind in _TODAYS_CODE:
                performer = PERFORMERS[key.kind](self.assignment(key.run_id, event))
                assert performer is not None
                self._jobs[key] = _Job(key.run_id, performer)

    def can_perform(self, key: Key) -> bool:
        """A planner or a compaction cannot move while it waits for the model."""
        has_tasks = key.kind in (PlanningStarted, private.ContextCompacting)
        return key in self.announced and not (
            has_tasks and MODEL_TASK in self.tree.runs[key.run_id].activities
        )

    async def perform(self, key: Key) -> list[Payload]:
        """The activity's next events, which the caller is to `add`."""
        if key.kind is private.PendingNotifying:
            return [private.PendingNotified(key.call_id or "")]
        if key.kind is private.ContextGathering:
            return [private.ContextGathered()]
        if (job := self._jobs.get(key)) is None:  # it has failed, and its Run is stopping
            return [private.RunInterrupted()]
        events = await job.advance()
        if job.jobs.idle:
            del self._jobs[key]
        for event in events:
            self._check(self.tree.runs[key.run_id], event)
        if key.kind is private.SetupStarted:
            self.set_up.add(key.run_id)
        return events

    def _check(self, run: RunState, event: Payload) -> None:
        if isinstance(event, private.SetupFailed):
            message = f"The hook setup raised in the replay of Run {run.id}. See the log."
            raise PurraError("hook_failed", message)
        if isinstance(event, private.RunBlocked):
            raise diverged(run, "the workflow", "goes on", f"is blocked: {event.message}")

    async def call_model(self, run: RunState[Any], stream: Stream | None) -> list[Payload]:
        """The events for the announced call. With no `stream`, the Agent's own gateway gets it."""
        assignment = self.assignment(run.id, None)
        runtime = assignment.runtime
        gateways = tuple(_Gateway(it.capabilities, stream or it.stream) for it in runtime.gateways)
        assignment = replace(
            assignment,
            runtime=dataclasses.replace(runtime, gateways=gateways),
            tree=replace(self.tree, uses_quotas=False),  # so that it reserves nothing
        )
        job = _Job(run.id, ModelPerformer(assignment))
        try:
            return await job.advance()
        finally:
            await job.jobs.aclose(0)

    def assignment(self, run_id: str, announcement: Payload | None) -> Assignment:
        tree, run = self.tree, self.tree.runs[run_id]
        runtime = self.runtime.for_run(tree, run, self.setups)
        shared = *self._unused, self._model_tasks, self.runtime, self.setups, self.executions
        return Assignment(runtime, tree, run, announcement, *shared)

    async def steer(self, run_id: str, stored: private.MessageStored) -> None:
        if run := self.tree.runs.get(run_id):
            runtime = self.runtime.for_run(self.tree, run)
            text = stored.messages, stored.is_filtered
            messages = await filters.of_input(runtime, run.agent, self.tree, run, *text)
            self.add(run_id, replace(stored, messages=messages))

    async def give(self, recorded: Tree, call_id: str, event: Payload) -> None:
        """Add an event that came from a call's tool, or from the host."""
        call = self.tree.calls[call_id]
        assignment = self.assignment(call.run_id, None)
        run, hooks = assignment.run, assignment.hooks
        if call.phase == "checking":
            outcomes.check_doubt_ends_alike(run, call, assignment.runtime.tool_for(call), event)
        was = recorded.runs[recorded.calls[call_id].run_id]
        had_hook = recorded.has_hook(was, "on_result")
        self.add(call.run_id, await filters.of_result(hooks, call, event, was.agent, had_hook))

    async def unload(self) -> None:
        """Put a workflow's function out of memory."""
        while self.executions:
            await self.executions.popitem()[1].aclose()

    async def aclose(self) -> None:
        while self._jobs:
            await self._jobs.popitem()[1].jobs.aclose(0)
        await self.unload()


def _described_copy(runtime: AgentRuntime) -> AgentRuntime:
    """Describing an Agent freezes its tools and its sub-agents', which a replay must not do."""
    were_frozen = {it: it.is_frozen for it in runtime.with_sub_agents()}
    copy = dataclasses.replace(runtime, adopts=True)
    _ = copy.agents  # which it caches
    for it, was_frozen in were_frozen.items():
        it.is_frozen = was_frozen
    return copy
