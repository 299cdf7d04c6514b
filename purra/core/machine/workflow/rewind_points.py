"""How far back a retry takes a workflow's function, and whether it can go on safely from there.

An activation is given here by its index, and a step by its number.
"""

from collections.abc import Iterator

from purra.core.journal.workflow_events import Branch, WorkflowRaised
from purra.core.machine.workflow.state import Step, WorkflowState


class RewindPoint:
    """`start` is the first activation to take back. `causes` are the failed steps to repeat."""

    def __init__(self, state: WorkflowState) -> None:
        self._state = state
        self._delivered_at = {
            number: at for at, it in enumerate(state.activations) for number in it.event.delivered
        }
        self._last_write = _LastWrites(state)
        self.start, self.causes = len(state.activations) - 1, set[int]()
        if isinstance(state.ending, WorkflowRaised):
            self._go_back_for(state.ending)
        kept = (request for it in state.activations[: self.start] for request in it.event.asked)
        self._early = _with_ancestors({it.branch for it in kept})
        self._failing = _with_ancestors({state.step_at(it).request.branch for it in self.causes})

    def _go_back_for(self, raised: WorkflowRaised) -> None:
        delivered_at, last_write = self._delivered_at, self._last_write
        # After `except ToolError: pay_another_way()`, a bug must not lead back to the first way.
        handled = (it for it in raised.handled if last_write.in_cleanup < delivered_at[it])
        self.causes = {*raised.causes, *handled}
        self.start = min((delivered_at[it] for it in self.causes), default=self.start)
        # A write that is taken back is no longer compared, so a corrected function could repeat it.
        if raised.activation is not None and last_write.outside_cleanup < raised.activation:
            self.start = min(self.start, raised.activation)

    def may_repeat(self, step: Step) -> bool:
        """A failed step is not repeated if the function may have made up for it with a write."""
        at = self._delivered_at.get(step.number)
        may_be_made_up_for = at is not None and self._last_write.after_failure_of(step) >= at
        return step.has_failed and (step.number in self.causes or not may_be_made_up_for)

    def keeps_its_branch(self, step: Step) -> bool:
        """Whether the same branch will ask for it in the retry, if any does."""
        return step.request.branch in self._early or self._is_beside_the_failure(step)

    def ambiguous_read(self) -> Step | None:
        """A read that a later write may rely on, and that the retry could give to another request.

        Take a loop that collects its errors, and draws an id for each payment. The row that failed
        would get the id of the next one, which would then be paid again under a new id.
        """
        # Such a loop may itself be part of the cleanup after some earlier failure.
        failed = (self._state.step_at(it).request for it in self.causes)
        outer = {it.cleans_up_after for it in failed if it.is_cleanup}
        read = None
        for _, step in _asked(self._state, self.start):
            request = step.request
            if request.is_cleanup and request.cleans_up_after not in outer:
                continue
            if read and step.has_written:
                return read
            is_read = request.method in ("step", "call") and not step.may_write
            if is_read and not self._is_beside_the_failure(step):
                read = step
        return None

    def _is_beside_the_failure(self, step: Step) -> bool:
        """Whether it is within a task that began before the failure, and did not lead to it."""
        branches = _with_ancestors({step.request.branch})
        return any(it in self._early and it not in self._failing for it in branches)


class _LastWrites:
    """The last activation that asked for a write which was made, or else -1."""

    def __init__(self, state: WorkflowState) -> None:
        self.in_cleanup = self.outside_cleanup = -1
        self._by_branch: dict[Branch, int] = {}
        # By the step whose failure was being handled.
        self._by_failure: dict[int, int] = {}
        for at, step in _asked(state, 0):
            if step.has_written:
                self._by_branch[step.request.branch] = at
                self._by_failure |= dict.fromkeys(step.request.cleans_up_after, at)
                if step.request.is_cleanup:
                    self.in_cleanup = at
                else:
                    self.outside_cleanup = at

    def after_failure_of(self, step: Step) -> int:
        """Of those that may answer its failure. Other branches' cleanup for other errors cannot."""
        in_its_branch = self._by_branch.get(step.request.branch, -1)
        return max(self.outside_cleanup, in_its_branch, self._by_failure.get(step.number, -1))


def _asked(state: WorkflowState, start: int) -> Iterator[tuple[int, Step]]:
    """Each step from that activation on, with the activation that asked for it."""
    for at, activation in enumerate(state.activations[start:], start):
        steps = state.steps[activation.first : activation.first + len(activation.event.asked)]
        yield from ((at, step) for step in steps if step)


def _with_ancestors(branches: set[Branch]) -> set[Branch]:
    return {branch[:length] for branch in branches for length in range(len(branch) + 1)}
