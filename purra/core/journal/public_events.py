"""The payloads of public events, which are safe to show to end users.

Each is stored as it is written here. A field may be added, but never removed or renamed. Older
readers ignore a new field, so a change of meaning needs a new kind of event instead.
"""

from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct

from purra.core.values.budgets import RunUsage
from purra.core.values.pending import Pending
from purra.core.values.plans import PlanStep
from purra.core.values.snapshot import Status


class Payload(Struct, frozen=True, tag_field="kind", gc=False):
    """The content of an event. Its `tag` is the event's kind."""

    public: ClassVar[bool] = True


class RunStarted(Payload, tag="run.started", frozen=True):
    agent: str
    session: str | None


class RunWaiting(Payload, tag="run.waiting", frozen=True, omit_defaults=True):
    """`pending` is not stored if it would repeat an earlier item, but readers always get it."""

    pending: list[Pending] = []


class RunSleeping(Payload, tag="run.sleeping", frozen=True):
    """`reason` is the code of the error that the Run is waiting out.

    For a call that returned `Sleep`, it is "tool", and there is a `call_id`. For `flow.sleep`, it
    is "workflow", and `call_id` is the id of that step.
    """

    until: datetime
    reason: str
    call_id: str | None = None


class RunWoken(Payload, tag="run.woken", frozen=True):
    call_id: str | None = None


class RunScheduled(Payload, tag="run.scheduled", frozen=True):
    """The Run does nothing before this time."""

    start_at: datetime


class RunCompleted(Payload, tag="run.completed", frozen=True):
    usage: RunUsage


class RunFailed(Payload, tag="run.failed", frozen=True):
    code: str
    message: str
    usage: RunUsage
    pending: Pending | None


class RunCanceled(Payload, tag="run.canceled", frozen=True):
    by: str | None
    usage: RunUsage


class OutputDelta(Payload, tag="output.delta", frozen=True):
    text: str
    attempt: int


class OutputRetracted(Payload, tag="output.retracted", frozen=True):
    attempt: int


class OutputFinal(Payload, tag="output.final", frozen=True):
    """The answer: text, or the JSON form of a typed output."""

    output: Any
    private: bool


class ToolStarted(Payload, tag="tool.started", frozen=True):
    """For a write, this is its claim."""

    call_id: str
    tool: str


class ToolProgress(Payload, tag="tool.progress", frozen=True):
    call_id: str
    tool: str
    message: str
    fraction: float | None


class ToolCompleted(Payload, tag="tool.completed", frozen=True):
    call_id: str
    tool: str


class ToolFailed(Payload, tag="tool.failed", frozen=True):
    call_id: str
    tool: str
    code: str


class ToolUncertain(Payload, tag="tool.uncertain", frozen=True):
    """Only the host can now say whether this write happened."""

    call_id: str
    tool: str
    arguments: dict[str, Any]


class ToolDeferred(Payload, tag="tool.deferred", frozen=True):
    """The tool returned `Later`, so the call waits for the host to give its result."""

    call_id: str
    tool: str
    expires_at: datetime | None


class ToolResolved(Payload, tag="tool.resolved", frozen=True):
    call_id: str
    tool: str
    by: str | None


class ApprovalRequested(Payload, tag="approval.requested", frozen=True):
    call_id: str
    tool: str
    arguments: dict[str, Any]
    note: str = ""
    expires_at: datetime | None = None


class ApprovalAmended(Payload, tag="approval.amended", frozen=True):
    """These arguments replace the call's own. Its `approval.resolved` follows."""

    call_id: str
    tool: str
    arguments: dict[str, Any]
    by: str | None


class ApprovalExpired(Payload, tag="approval.expired", frozen=True):
    """It counts as a rejection."""

    call_id: str
    tool: str


class ApprovalResolved(Payload, tag="approval.resolved", frozen=True):
    call_id: str
    tool: str
    approved: bool
    reason: str
    by: str | None


class InputRequested(Payload, tag="input.requested", frozen=True):
    call_id: str
    tool: str
    arguments: dict[str, Any]
    question: str


class InputProvided(Payload, tag="input.provided", frozen=True):
    call_id: str
    tool: str
    by: str | None


class MessageReceived(Payload, tag="message.received", frozen=True):
    """The Run has been steered. The text is private, as a Run's input is."""

    by: str | None


PlanningReason = Literal["start", "repair", "replan"]


class PlanningStarted(Payload, tag="planning.started", frozen=True):
    reason: PlanningReason


class PlanningDelta(Payload, tag="planning.delta", frozen=True):
    """A raw fragment of a plan, which may turn out to be invalid."""

    text: str
    attempt: int


class PlanningProgress(Payload, tag="planning.progress", frozen=True):
    text: str
    attempt: int | None


class PlanningCompleted(Payload, tag="planning.completed", frozen=True):
    """The steps still to run, in the order that they will."""

    steps: tuple[PlanStep, ...]


class StepStarted(Payload, tag="step.started", frozen=True):
    step_id: str
    goal: str


class StepCompleted(Payload, tag="step.completed", frozen=True):
    step_id: str


class StepFailed(Payload, tag="step.failed", frozen=True):
    step_id: str


class StepInterrupted(Payload, tag="step.interrupted", frozen=True):
    """The Run has been steered, so the rest of its work is planned again."""

    step_id: str


class ChildStarted(Payload, tag="child.started", frozen=True):
    child_run_id: str
    call_id: str
    agent: str


class ChildCompleted(Payload, tag="child.completed", frozen=True):
    child_run_id: str
    call_id: str
    status: Status


Ending = RunCompleted | RunFailed | RunCanceled
