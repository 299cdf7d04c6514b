"""A workflow's steps: opening, starting, canceling and settling each kind.

A "call" or a "run" is a tool call, which `tool_calls.py` moves. A "step" is an activity, and a
"sleep" is a timer. `undos.py` has the fifth kind.
"""

from bisect import insort
from datetime import UTC, datetime

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.workflow_events import StepRequest, StepResult
from purra.core.machine import approvals, repeats, tool_calls, waits
from purra.core.machine.state import Activity, Changes, RunState, Tree, Wait
from purra.core.machine.workflow.state import Outcome, Step, WorkflowRunState, WorkflowState
from purra.core.values import prompts
from purra.core.values.messages import Content

# A shorter sleep than this, for each step so far, keeps its driver. Or else a loop that polls would
# be replayed after each sleep, and take quadratic time.
_SHORT_SLEEP_S_PER_STEP = 0.001


class StepActivity(Activity):
    """An attempt at the function of a `flow.step`. It only reads, so it can be made again."""

    def interrupt(self, tree: Tree, run: RunState[WorkflowState]) -> None:
        del run.activities[self.key]
        run.program.ready[self.key] = run.program.open[self.key]


# Decisions


def start(tree: Tree, run: WorkflowRunState) -> list[Payload]:
    """Start each function and each sleep that is ready."""
    events: list[Payload] = []
    for step in run.program.ready.values():
        if step.request.method == "sleep":
            until = datetime.fromtimestamp(step.due_at or tree.now + step.request.seconds, UTC)
            events.append(public.RunSleeping(until, "workflow", step.id))
        elif step.attempts >= run.agent.limits.tool_attempts:
            text = f"The step {step.request.name} was interrupted {step.attempts} times."
            events += failure_events(step.id, "interrupted", text)
        elif step.request.method == "step":
            events.append(public.StepStarted(step.id, step.request.name))
    return events


def withdraw(tree: Tree, run: WorkflowRunState) -> list[Payload]:
    """Stop the canceled steps. One that is running, or may have had an effect, runs to its end."""
    events: list[Payload] = []
    undoing = run.program.undoing
    for step in run.program.canceled.values():
        if undoing and undoing.step is step:
            events += tool_calls.withdraw(run, undoing.call) if undoing.call else []
        elif step.call:
            events += tool_calls.withdraw(run, step.call)
        elif step.id not in run.activities:
            events += [public.RunWoken(step.id)] if step.id in tree.waits else []
            events.append(StepResult(step.id, prompts.NOT_RUN, "stopped"))
            events += [public.StepFailed(step.id)] if step.attempts else []
    return events


def success_events(step_id: str, content: Content) -> list[Payload]:
    return [StepResult(step_id, content), public.StepCompleted(step_id)]


def failure_events(step_id: str, code: str, content: Content) -> list[Payload]:
    return [StepResult(step_id, content, code), public.StepFailed(step_id)]


# Changes


def add(tree: Tree, run: WorkflowRunState, request: StepRequest) -> Step:
    """Open a new step."""
    state = run.program
    tree.step_count += 1
    order = state.reserved_orders.pop(request.branch, tree.next_order)
    step = Step(request.call_id or f"step-{tree.step_count}", request, len(state.steps), order)
    state.open[step.id] = step
    if request.method in ("call", "run"):
        tool = next((it for it in run.agent.tools if it.name == request.name), None)
        if tool is None:
            raise ValueError("a step calls a tool that is not there")
        checked = private.CheckedCall(
            step.id, tool.name, request.arguments, fault=request.fault, key=request.key
        )
        step.call = tool_calls.add(tree, run, checked, None if request.fault else tool)
        if not isinstance(step.call.arguments, dict):
            raise ValueError("a call's arguments are not an object")
        is_plain = not (
            request.fault or request.key or approvals.needs_review(tree, run, step.call)
        )
        if repeats.follows_a_tried_call(tree, step.call):  # or each would wait for the other
            step.order = step.call.order
        elif step.call.order != order:
            step.call.order = order
            run.calls.sort(key=lambda it: it.order)
            repeats.put_in_order(tree, step.call)
        if tool.policy == "write" and is_plain:
            state.plain_writes.add(step.id)
    elif request.method == "undo":
        insort(state.undos, step, key=lambda it: it.order)
    else:
        state.ready[step.id] = step
    return step


def cancel(state: WorkflowState, step: Step) -> None:
    """The function will never take this step's result."""
    state.undelivered.pop(step.number, None)
    if step.outcome is None:
        state.canceled[step.id] = step
    if state.undoing and state.undoing.step is step:
        state.undoing.todo = []


def settle(state: WorkflowState, step: Step, outcome: Outcome) -> None:
    step.outcome = outcome
    del state.open[step.id]
    state.ready.pop(step.id, None)
    state.plain_writes.discard(step.id)
    if state.canceled.pop(step.id, None):
        step.may_repeat = step.has_failed
    else:
        state.undelivered[step.number] = step


def _result(tree: Tree, run: WorkflowRunState, event: StepResult) -> None:
    state = run.program
    step = state.open_step(event.step_id)
    if run.activities.pop(step.id, None):
        tree.crashes = 0
    waits.end(tree, step.id)
    if step.request.method == "undo":
        state.undos.remove(step)
        if state.undoing and state.undoing.step is step:
            state.undoing = None
    settle(state, step, Outcome(event.content, event.code))


def started(run: WorkflowRunState, step: Step) -> None:
    if not run.program.ready.pop(step.id, None):
        raise ValueError("a step is started, though it is not ready")
    run.activities[step.id] = StepActivity(step.id)


def _sleeping(tree: Tree, run: WorkflowRunState, event: public.RunSleeping) -> None:
    """A tool that returns `Sleep` has this event too, but has begun its own wait."""
    if step := run.program.ready.pop(event.call_id or "", None):
        woken = public.RunWoken(step.id), StepResult(step.id)
        step.due_at = event.until.timestamp()
        is_short = step.request.seconds < _SHORT_SLEEP_S_PER_STEP * len(run.program.steps)
        is_pause = is_short and run.request.budgets.deadline_s is None  # a pause would use that up
        waits.begin(tree, Wait(step.id, run.id, None, step.due_at, woken, is_sleep=not is_pause))


def _tool_failed(tree: Tree, run: WorkflowRunState, event: public.ToolFailed) -> None:
    """It follows the call's `tool.result`, which has no code."""
    tool_calls.CHANGES[public.ToolFailed](tree, run, event)
    step = next(reversed(run.program.undelivered.values()), None)
    if step and step.id == event.call_id and step.outcome:
        step.outcome = step.outcome._replace(code=event.code)


CHANGES: Changes = {
    StepResult: _result,
    public.RunSleeping: _sleeping,
    public.ToolFailed: _tool_failed,
}
