"""The program of a workflow: the host's function asks for steps, and is given their results.

The function is not pure, so it runs as an activity. In each *activation* it is given some results,
and runs until it can only wait for more. `workflow.advanced` records what it was given and what it
asked for. A new driver *replays* those activations, to bring the function back to where it was.

`advance` makes these checks, and the first that applies wins.

1. Nothing starts while the function is running, or is owed a result. It may cancel a step on
   learning that another has failed, and after a deploy it may not want the open ones at all.
2. It stops the steps that were canceled, before any of them can start.
3. It starts functions and sleeps, and goes on with the children that a retry has asked for again.
4. It moves the first undo, and the tool calls that need not wait for that.
5. Once the function has returned and no step is open, it has the output checked.
"""

from typing import ClassVar

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal import workflow_events as events
from purra.core.journal.public_events import Payload
from purra.core.machine import tool_calls
from purra.core.machine.state import Activity, Changes, Tree
from purra.core.machine.undo import calls as undo_calls
from purra.core.machine.workflow import agents, rewinds, steps, undos
from purra.core.machine.workflow.rewind_points import RewindPoint
from purra.core.machine.workflow.state import (
    FUNCTION,
    Activation,
    Outcome,
    WorkflowRunState,
    WorkflowState,
)
from purra.core.values import jsontext
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError

_OUTPUT_CHECK = "on_output"

# Changes


def _unloaded(tree: Tree, run: WorkflowRunState, event: events.WorkflowUnloaded) -> None:
    run.program.is_loaded = False


def _resumed(tree: Tree, run: WorkflowRunState, event: events.WorkflowResumed) -> None:
    run.activities[FUNCTION] = Activity(FUNCTION)


def _paused(tree: Tree, run: WorkflowRunState, event: events.WorkflowPaused) -> None:
    run.activities.pop(FUNCTION, None)
    run.program.is_loaded = True


def _advanced(tree: Tree, run: WorkflowRunState, event: events.WorkflowAdvanced) -> None:
    state = run.program
    state.activations.append(Activation(event, len(state.steps)))
    for number in event.delivered:
        if not state.undelivered.pop(number, None):
            raise ValueError("the function is given a result that it is not owed")
    for number in event.canceled:
        steps.cancel(state, state.step_at(number))
    for request in event.asked:
        state.steps.append(rewinds.reuse(state, request) or steps.add(tree, run, request))
    if state.redeliveries:
        rewinds.end_redelivery(state)
    # Here, and not as each is settled, or many calls side by side would take quadratic time.
    run.calls = [call for call in run.calls if call.result is None]
    agents.share_what_was_kept(tree, run)
    tree.crashes = 0


def _returned(tree: Tree, run: WorkflowRunState, event: events.WorkflowReturned) -> None:
    state = run.program
    state.ending, state.output = event, event.output
    last = state.activations[-1]
    awaited = [step for step in state.open.values() if step.id not in state.canceled]
    last.event = replace(last.event, canceled=tuple(it.number for it in awaited))  # for a retry
    for step in awaited:
        steps.cancel(state, step)
    state.redeliveries.clear()


def _raised(tree: Tree, run: WorkflowRunState, event: events.WorkflowRaised) -> None:
    state = run.program
    failures = {*event.causes, *event.handled}
    delivered = {number for it in state.activations for number in it.event.delivered}
    if not (state.activations and failures <= delivered):
        raise ValueError("the function raises, because of a result that it was not given")
    if (event.activation or 0) not in range(len(state.activations)):
        raise ValueError("the function raises in an activation that it never had")
    state.ending = event


def _step_started(tree: Tree, run: WorkflowRunState, event: public.StepStarted) -> None:
    step = run.program.open_step(event.step_id)
    step.attempts += 1
    if step.request.method == "undo":
        undos.begin(tree, run, step)
    else:
        steps.started(run, step)


def _tool_result(tree: Tree, run: WorkflowRunState, event: private.ToolResult) -> None:
    state, call = run.program, tree.calls[event.call_id]
    undo_calls.record_result(tree, event)
    if (undoing := state.undoing) and undoing.call is call:
        if not (event.is_error or run.stop):
            undos.open_next(tree, run, undoing)
    elif step := state.open.get(call.id):  # or else an uncertain write was reconciled after a stop
        if event.is_error and step.may_repeat and step.id not in state.canceled:
            rewinds.reopen_child(state, step)
        else:
            code = "tool_error" if event.is_error else None
            steps.settle(state, step, Outcome(event.content, code))


def _output_checking(tree: Tree, run: WorkflowRunState, event: private.OutputChecking) -> None:
    run.activities[_OUTPUT_CHECK] = Activity(_OUTPUT_CHECK)


def _output_checked(tree: Tree, run: WorkflowRunState, event: private.OutputChecked) -> None:
    run.activities.pop(_OUTPUT_CHECK, None)
    run.program.is_output_checked = True
    if event.text is not None:
        run.program.output = jsontext.decode(event.text)


def _output_refused(tree: Tree, run: WorkflowRunState, event: private.OutputRefused) -> None:
    run.activities.pop(_OUTPUT_CHECK, None)
    run.program.output_refusal = event.reason


class WorkflowProgram(WorkflowState):
    changes: ClassVar[Changes] = {
        **steps.CHANGES,
        **agents.CHANGES,
        events.WorkflowUnloaded: _unloaded,
        events.WorkflowResumed: _resumed,
        events.WorkflowPaused: _paused,
        events.WorkflowAdvanced: _advanced,
        events.WorkflowReturned: _returned,
        events.WorkflowRaised: _raised,
        public.StepStarted: _step_started,
        private.ToolResult: _tool_result,
        private.OutputChecking: _output_checking,
        private.OutputChecked: _output_checked,
        private.OutputRefused: _output_refused,
    }
    calls_a_model: ClassVar[bool] = False

    @classmethod
    def begin(cls, tree: Tree, request: private.RunRequest) -> "WorkflowProgram":
        if tree.session is not None or not request.input:
            raise ValueError("a workflow's Run must have an input, and no session")
        return cls(messages=list(request.input))

    @property
    def holds_back_children(self) -> bool:
        return self.ending is None and (bool(self.redeliveries) or not self.is_loaded)

    def after_takeover(self) -> list[Payload]:
        return [events.WorkflowUnloaded()] if self.is_loaded and self.ending is None else []

    def conclude(self, tree: Tree, run: WorkflowRunState) -> list[Payload]:
        if (ending := self.ending) is None:
            return []
        if isinstance(ending, events.WorkflowRaised):
            # A stop would give a write only its grace, and could leave it uncertain.
            if tree.open_write and tree.open_write.phase == "running":
                return []
            return [private.RunStopping(ending.code, ending.message, detail=ending.detail)]
        if self.output_refusal is not None:
            message = "The hook on_output refused the workflow's output."
            return [private.RunStopping("invalid_output", message, detail=self.output_refusal)]
        if self.open or run.activities or self._is_unchecked(run):
            return []
        return [public.OutputFinal(self.output, private=False), public.RunCompleted(run.usage)]

    def advance(self, tree: Tree, run: WorkflowRunState, may_write: bool) -> list[Payload]:
        has_raised = isinstance(self.ending, events.WorkflowRaised)
        if FUNCTION in run.activities or has_raised or tree.blocked:  # 1
            return []
        if self.ending is None and (self.undelivered or self.holds_back_children):
            return [events.WorkflowResumed()]
        return (
            steps.withdraw(tree, run)  # 2
            or steps.start(tree, run)  # 3
            or agents.reopen(run)
            or self._advance_calls(tree, run, may_write)  # 4
            or self._check_output(run)  # 5
        )

    def _advance_calls(self, tree: Tree, run: WorkflowRunState, may_write: bool) -> list[Payload]:
        calls = run.calls
        if self.undos:
            if undo_events := undos.advance(tree, run, may_write):
                return undo_events
            open_steps = (self.open.get(call.id) for call in run.calls)
            calls = [it.call for it in open_steps if it and it.call and not self.waits_for_undo(it)]
        if len(self.plain_writes) > 1:  # only the first can move, and each look at one takes time
            first = next((it.id for it in calls if it.id in self.plain_writes), None)
            calls = [it for it in calls if it.id not in self.plain_writes or it.id == first]
        return tool_calls.advance(tree, run, may_write, calls=calls, start_children=agents.start)

    def _check_output(self, run: WorkflowRunState) -> list[Payload]:
        is_due = self.ending and not (self.open or run.activities) and self._is_unchecked(run)
        return [private.OutputChecking()] if is_due else []

    def _is_unchecked(self, run: WorkflowRunState) -> bool:
        return "on_output" in run.agent.hooks and not self.is_output_checked

    def reconfigure(self, tree: Tree, run: WorkflowRunState, former: AgentSpec) -> None:
        """It has nothing to change: each call takes today's tool when it is opened."""

    def check_may_retry(self, tree: Tree) -> None:
        has_raised = isinstance(self.ending, events.WorkflowRaised)
        if has_raised and (read := RewindPoint(self).ambiguous_read()):
            raise PurraError(
                "retry_unsafe",
                f"Run {tree.id} went on after its failure, to read {read.request.name} and then "
                "make a write. A retry could repeat that write. Submit a new Run for what is left.",
            )

    def reset_for_retry(self, run: WorkflowRunState) -> None:
        if isinstance(self.ending, events.WorkflowRaised) or self.output_refusal is not None:
            rewinds.rewind(self)
        self.is_loaded, self.output_refusal = False, None
        # A retry ends every timer. Each sleep begins again, and keeps the time at which it is due.
        self.ready |= {id: it for id, it in self.open.items() if it.request.method == "sleep"}

    def needed_to_finish(self, run: WorkflowRunState) -> Allowance:
        return Allowance()
