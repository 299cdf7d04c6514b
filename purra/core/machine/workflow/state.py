"""A workflow's part of a Run's state."""

from collections import deque
from typing import NamedTuple

from msgspec import Struct, field

from purra.core.journal import private_events as private
from purra.core.journal.workflow_events import (
    Branch,
    StepRequest,
    WorkflowAdvanced,
    WorkflowRaised,
    WorkflowReturned,
)
from purra.core.machine.state import Call, Program, RunState
from purra.core.values.messages import Content

# The key of the activity that runs the function.
FUNCTION = "workflow"


class Outcome(NamedTuple):
    """A step's result, or with a `code`, the text of its failure."""

    content: Content
    code: str | None = None


class Step(Struct, gc=False, eq=False):
    """One thing that the function has asked for, from the request to the outcome."""

    id: str
    request: StepRequest
    # Its place in `WorkflowState.steps`. A retry can give it another.
    number: int
    # Its place in the order of writes, which it keeps in a retry.
    order: int
    call: Call | None = None
    outcome: Outcome | None = None
    attempts: int = 0
    # For a sleep that has begun, the Unix time at which it ends.
    due_at: float | None = None
    # Whether it runs again, should a retry ask for it.
    may_repeat: bool = False
    # Once a retry has taken it back: whether no other branch can be the one to ask for it again.
    keeps_its_branch: bool = False

    @property
    def may_write(self) -> bool:
        tool = self.call.tool if self.call else None
        return tool is not None and tool.policy in ("write", "confirm", "agent")

    @property
    def has_written(self) -> bool:
        if self.call is None:
            return False
        writes = self.call.child.writes if self.call.child else [self.call]
        return any(it.is_write and it.has_succeeded for it in writes)

    @property
    def has_failed(self) -> bool:
        return self.outcome is not None and self.outcome.code is not None


class Activation(Struct, gc=False):
    """A `workflow.advanced`, and the number of the first step that it asked for."""

    event: WorkflowAdvanced
    first: int


class Undoing(Struct, gc=False):
    """A `flow.undo` that has begun. `todo` has those of its `writes` with no call yet."""

    step: Step
    writes: tuple[private.Write, ...]
    todo: list[private.Write]
    result: str
    call: Call | None = None


class WorkflowState(Program, kw_only=True):
    # The history that a replay must repeat. A step is None if a retry has taken it back.
    activations: list[Activation] = field(default_factory=list)
    steps: list[Step | None] = field(default_factory=list)
    ending: WorkflowReturned | WorkflowRaised | None = None
    # Whether the driver has the function in memory, at the end of that history.
    is_loaded: bool = False
    is_output_checked: bool = False
    output_refusal: str | None = None

    # By id: the steps with no outcome, and those of them that the function no longer waits for.
    open: dict[str, Step] = field(default_factory=dict)
    canceled: dict[str, Step] = field(default_factory=dict)
    # By id, the open steps that have yet to be started, and that `tool_calls.py` will not start.
    ready: dict[str, Step] = field(default_factory=dict)
    # The ids of the open writes that need no review or approval, and so only wait for their turn.
    plain_writes: set[str] = field(default_factory=set)
    # By number, in the order of their outcomes: the steps whose results the function is owed.
    undelivered: dict[int, Step] = field(default_factory=dict)

    # The open steps that are undos, in order.
    undos: list[Step] = field(default_factory=list)
    undoing: Undoing | None = None

    # After a retry, the steps that each activation which it took back had been given.
    redeliveries: deque[list[Step]] = field(default_factory=deque)
    # By identity and then by id, the steps that it took back. See `rewinds.py`.
    reusable: dict[object, dict[str, Step]] = field(default_factory=dict)
    # By branch, the `order` of a step that is to be repeated, until another has taken its place.
    reserved_orders: dict[Branch, int] = field(default_factory=dict)

    def waits_for_undo(self, step: Step) -> bool:
        is_later = bool(self.undos) and step.order > self.undos[0].order
        return is_later and step.may_write and not self._has_begun(step)

    def holds_up(self, undo: Step, step: Step) -> bool:
        """In a retry, a later step may have begun after the undo first failed."""
        return step.may_write and (step.order < undo.order or self._has_begun(step))

    def _has_begun(self, step: Step) -> bool:
        call = step.call
        is_started = call is not None and (call.child is not None or call.may_have_happened)
        return is_started and step.id not in self.ready

    def open_step(self, step_id: str) -> Step:
        if step_id not in self.open:
            raise ValueError("the workflow has no such step open")
        return self.open[step_id]

    def step_at(self, number: int) -> Step:
        if number < 0 or (step := self.steps[number]) is None:
            raise ValueError("the workflow has no step with that number")
        return step


WorkflowRunState = RunState[WorkflowState]
