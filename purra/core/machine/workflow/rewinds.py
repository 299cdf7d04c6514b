"""How a retry goes on from the step that failed.

A function cannot be made to forget an exception. So a retry takes back the history from the
activation that was given the failure, and the function takes another path from there.

No step that succeeded may run again on that path. Each step that was taken back is kept as
*reusable*, and an equal request is given that step, with its outcome. A step that failed is
repeated, unless the function may have made up for it with a write.

The other branches must take the same paths as before, whichever of their steps won a race. So the
results are delivered again in their old order, before any work starts.
"""

from collections.abc import Iterable

from purra.core.journal.workflow_events import StepRequest
from purra.core.machine.workflow import steps
from purra.core.machine.workflow.rewind_points import RewindPoint
from purra.core.machine.workflow.state import Step, WorkflowState

# Decisions


def next_delivery(state: WorkflowState) -> list[Step]:
    """The steps whose results the next activation is to be given, in order."""
    if not state.redeliveries:
        return list(state.undelivered.values())
    return [it for it in state.redeliveries[0] if state.undelivered.get(it.number) is it]


def must_be_asked_again(state: WorkflowState, request: StepRequest) -> bool:
    """Whether this request's step was taken back after it had made a write."""
    candidates = state.reusable.get(request.identity, {}).values()
    # A step keeps the id of its first request, and is given each later one that reuses it.
    own = (it for it in candidates if request.call_id in (it.id, it.request.call_id))
    return any(it.has_written for it in own)


# Changes


def rewind(state: WorkflowState) -> None:
    point = RewindPoint(state)
    start = point.start
    first, activations = state.activations[start].first, state.activations[start:]
    deliveries = [_steps(state, it.event.delivered) for it in activations]
    canceled = _steps(state, (number for it in activations for number in it.event.canceled))
    owed = [*(step for it in deliveries for step in it), *state.undelivered.values()]
    for step in *owed, *canceled:
        step.may_repeat = point.may_repeat(step)

    state.undelivered = {step.number: step for step in owed}
    taken_back = {it.number for it in owed if it.may_repeat} | {it.number for it in canceled}
    for step in _steps(state, sorted(taken_back.union(range(first, len(state.steps))))):
        steps.cancel(state, step)
        state.steps[step.number], step.keeps_its_branch = None, point.keeps_its_branch(step)
        if step.request.method != "undo":
            state.reusable.setdefault(step.request.identity, {})[step.id] = step
        is_agent = step.call and step.call.child  # which goes on as the same step
        if (step.may_repeat and not is_agent) or step.request.method == "undo":
            state.reserved_orders.setdefault(step.request.branch, step.order)
    state.redeliveries.extendleft(reversed(deliveries))
    del state.activations[start:], state.steps[first:]
    state.ending = None


def reuse(state: WorkflowState, request: StepRequest) -> Step | None:
    """The step that answers this request, unless that needs a new one."""
    candidates = state.reusable.get(request.identity, {})
    if (step := _best_match(candidates.values(), request)) is None:
        return None
    del candidates[step.id]
    if not candidates:
        del state.reusable[request.identity]
    child = step.call.child if step.call else None
    if step.may_repeat and child is None:
        return None
    step.number, step.request = len(state.steps), request
    if step.outcome is None:
        del state.canceled[step.id]
        step.may_repeat = child is not None and child.stop is not None
    elif step.may_repeat:
        reopen_child(state, step)
    else:
        state.undelivered[step.number] = step
    return step


def _best_match(candidates: Iterable[Step], request: StepRequest) -> Step | None:
    """Equal requests come from other branches and from `finally` blocks, and all lambdas are equal.

    A write matches wherever it is asked for, so that it is never made again.
    """
    fallback = None
    for step in candidates:
        old = step.request
        needs_its_site = (old.is_cleanup or old.name == "<lambda>") and not step.may_write
        if needs_its_site and old.site != request.site:
            continue
        if old.branch == request.branch:
            return step
        if step.may_write or not step.keeps_its_branch:
            fallback = fallback or step
    return fallback


def reopen_child(state: WorkflowState, step: Step) -> None:
    """A new child would make the old one's writes again."""
    step.outcome, step.may_repeat = None, False
    state.open[step.id] = state.ready[step.id] = step


def end_redelivery(state: WorkflowState) -> None:
    """Drop the one that has just been made, and any after it whose steps nobody is waiting for."""
    state.redeliveries.popleft()
    while state.redeliveries and not next_delivery(state):
        state.redeliveries.popleft()


def _steps(state: WorkflowState, numbers: Iterable[int]) -> list[Step]:
    return [step for number in numbers if (step := state.steps[number])]
