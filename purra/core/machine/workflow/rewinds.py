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

from msgspec import Struct

from purra.core.journal.workflow_events import StepRequest, WorkflowRaised
from purra.core.machine.workflow import steps
from purra.core.machine.workflow.state import Step, WorkflowState

# Decisions


def next_delivery(state: WorkflowState) -> list[Step]:
    """The steps whose results the next activation is to be given, in order."""
    if not state.redeliveries:
        return list(state.undelivered.values())
    return [it for it in state.redeliveries[0] if state.undelivered.get(it.number) is it]


def has_written(state: WorkflowState, request: StepRequest) -> bool:
    """Whether the step that was taken back from this request has made a write."""
    candidates = state.reusable.get(request.identity, {}).values()
    return any(
        it.has_written and request.call_id in (it.id, it.request.call_id) for it in candidates
    )


# Changes


def rewind(state: WorkflowState, raised: WorkflowRaised) -> None:
    """Take back the history from where the exception began, or else only the last activation."""
    delivered_at = {n: at for at, it in enumerate(state.activations) for n in it.event.delivered}
    last_write = _LastWrites.of(state)
    # After `except ToolError: pay_another_way()`, a bug must not send the retry to the first way.
    handled = (it for it in raised.handled if last_write.in_cleanup < delivered_at[it])
    causes = {*raised.causes, *handled}
    starts = [*map(delivered_at.get, causes), raised.first_seen_at, len(state.activations) - 1]
    start = min(it for it in starts if it is not None)
    first, activations = state.activations[start].first, state.activations[start:]
    deliveries = [_steps(state, it.event.delivered) for it in activations]
    canceled = _steps(state, (number for it in activations for number in it.event.canceled))
    owed = [*(step for it in deliveries for step in it), *state.undelivered.values()]
    for step in *owed, *canceled:
        at = delivered_at.get(step.number)
        may_be_made_up_for = at is not None and last_write.after_failure_of(step) >= at
        step.may_repeat = step.has_failed and (step.number in causes or not may_be_made_up_for)

    state.undelivered = {step.number: step for step in owed}
    taken_back = {it.number for it in owed if it.may_repeat} | {it.number for it in canceled}
    for step in _steps(state, sorted(taken_back.union(range(first, len(state.steps))))):
        steps.cancel(state, step)
        state.steps[step.number] = None
        if step.request.method != "undo":
            state.reusable.setdefault(step.request.identity, {})[step.id] = step
        is_agent = step.call and step.call.child  # which goes on as the same step
        if (step.may_repeat and not is_agent) or step.request.method == "undo":
            state.reserved_orders.setdefault(step.request.branch, step.order)
    state.redeliveries.extendleft(reversed(deliveries))
    del state.activations[start:], state.steps[first:]
    state.early_branches = {it.branch for kept in state.activations for it in kept.event.asked}
    state.ending = None


class _LastWrites(Struct):
    """The index of the last activation that asked for a write which was made, or else -1."""

    in_cleanup: int = -1
    elsewhere: int = -1
    by_branch: dict[int, int] = {}
    # By the number of the step whose failure was being handled.
    by_failure: dict[int, int] = {}

    @classmethod
    def of(cls, state: WorkflowState) -> "_LastWrites":
        last = cls()
        for index, activation in enumerate(state.activations):
            numbers = range(activation.first, activation.first + len(activation.event.asked))
            for request in (it.request for it in _steps(state, numbers) if it.has_written):
                last.by_branch[request.branch] = index
                last.by_failure |= dict.fromkeys(request.handles, index)
                if request.is_cleanup:
                    last.in_cleanup = index
                else:
                    last.elsewhere = index
        return last

    def after_failure_of(self, step: Step) -> int:
        """Any write may answer this step's failure, except another branch's cleanup for another."""
        in_its_branch = self.by_branch.get(step.request.branch, -1)
        return max(self.elsewhere, in_its_branch, self.by_failure.get(step.number, -1))


def reuse(state: WorkflowState, request: StepRequest) -> Step | None:
    """The step that answers this request, unless that needs a new one."""
    candidates = state.reusable.get(request.identity, {})
    if (step := _best_match(state, candidates.values(), request)) is None:
        return None
    del candidates[step.id]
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


def _best_match(
    state: WorkflowState, candidates: Iterable[Step], request: StepRequest
) -> Step | None:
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
        if step.may_write or old.branch not in state.early_branches:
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
