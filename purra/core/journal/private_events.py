"""The payloads of private events: what else the fold needs. Fields only get added."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Union

from msgspec import Struct

from purra.core.journal.public_events import Payload
from purra.core.values.budgets import Budgets
from purra.core.values.config import AgentSpec, PlanningMode
from purra.core.values.messages import Content, Message
from purra.core.values.model import Purpose, Usage
from purra.core.values.pending import Pending


class Record(Payload, frozen=True, omit_defaults=True):
    public: ClassVar[bool] = False


class Order(Struct, frozen=True, omit_defaults=True):
    """What one Run was asked to do, and on what terms."""

    input: tuple[Message, ...]
    budgets: Budgets
    scope: Any = None
    allowed_tools: tuple[str, ...] | None = None
    planning_mode: PlanningMode = "auto"
    max_generation_tokens: int | None = None
    result_capacity_target_tokens: int | None = None


class RunConfigured(Record, tag="run.configured", frozen=True):
    """`agents` is the Run's own Agent, and then each that it can reach through its tools."""

    agents: tuple[AgentSpec, ...]
    order: Order
    trace: str | None = None


class RunStopping(Record, tag="run.stopping", frozen=True):
    """The Run will end this way once its work in flight has stopped.

    `message` becomes public in `run.failed`. `detail` may quote the host's code, so it does not.
    """

    code: str
    message: str = ""
    by: str | None = None
    pending: Pending | None = None
    detail: str = ""


class RunRecovered(Record, tag="run.recovered", frozen=True):
    """A new owner found work in flight, so the last one crashed or was cut off."""


class RunHeartbeat(Record, tag="run.heartbeat", frozen=True):
    """Nothing has happened. The commit records the time that a deadline has used."""


class RunInterrupted(Record, tag="run.interrupted", frozen=True):
    """No more will be heard from the work in flight: its owner died, or stopped it."""


class ModelStarted(Record, tag="model.started", frozen=True):
    attempt: int
    purpose: Purpose = "work"
    limit: int | None = None


class ModelProgress(Record, tag="model.progress", frozen=True):
    """How many generated tokens to charge, should this call end without reporting its usage."""

    attempt: int
    tokens: int


class Requested(Struct, frozen=True, omit_defaults=True):
    """A tool call, after its checks.

    `echo_id` is the provider's id for it, if usable. `fault` holds the code and text that refuse
    it. `key` is its business key, from `dedupe`.
    """

    call_id: str
    tool: str
    arguments: str
    echo_id: str | None = None
    fault: tuple[str, str] | None = None
    key: str | None = None


class ModelCompleted(Record, tag="model.completed", frozen=True):
    """`invalid` says why the text is not the typed output that the Run must give."""

    attempt: int
    text: str = ""
    calls: tuple[Requested, ...] = ()
    usage: Usage | None = None
    provider_state: Any = None
    invalid: str | None = None


class ModelFailed(Record, tag="model.failed", frozen=True):
    """`finished` if the reply came to its end. Without a `usage`, it is charged the `estimate`.

    `quotes_host` if the message is that of an exception in the host's code, and so not public.
    `network` if that exception came of a network error or a timeout.
    """

    attempt: int
    code: str
    message: str
    retryable: bool = False
    retry_after: float | None = None
    finished: bool = False
    usage: Usage | None = None
    estimate: Usage | None = None
    quotes_host: bool = False
    network: bool = False


class Reasoning(Record, tag="reasoning.delta", frozen=True):
    text: str
    attempt: int


class ToolResult(Record, tag="tool.result", frozen=True):
    call_id: str
    content: Content
    is_error: bool = False


class ToolDoubted(Record, tag="tool.doubted", frozen=True):
    """A write stopped with no known outcome."""

    call_id: str
    cause: str


class ToolDetached(Record, tag="tool.detached", frozen=True):
    """A write that stopped may have left work running, whose end nobody will see."""

    call_id: str


class ToolChecking(Record, tag="tool.checking", frozen=True):
    """The tool's own ways to settle a doubt are being tried."""

    call_id: str


class ToolCleared(Record, tag="tool.cleared", frozen=True):
    """The write is safe to run again: it is idempotent, or it is known not to have happened."""

    call_id: str
    may_have_happened: bool = False


class ToolReconciled(Record, tag="tool.reconciled", frozen=True):
    """The host has said whether an uncertain write happened."""

    call_id: str
    happened: bool
    by: str | None = None


class ToolReported(Record, tag="tool.reported", frozen=True):
    """What became of one attempt at a write, from an owner that could not record it in time.

    `content` is the result if the write "returned", and the error if it "failed".
    """

    call_id: str
    attempt: int
    outcome: Literal["not_begun", "running", "returned", "failed"]
    content: Content = ""


class ContextGathering(Record, tag="context.gathering", frozen=True):
    """The host's providers are being asked for material."""


class ContextGathered(Record, tag="context.gathered", frozen=True):
    text: str = ""


class ContextCompacting(Record, tag="context.compacting", frozen=True):
    """`forced` if the provider refused the request as too long."""

    forced: bool = False


class ContextCompacted(Record, tag="context.compacted", frozen=True):
    """These messages now stand for the whole conversation so far, the session's included."""

    messages: tuple[Message, ...]
    forced: bool = False


class ContextKept(Record, tag="context.kept", frozen=True):
    """A compaction came to nothing, and the conversation is as it was."""

    cause: str


class TaskRequested(Record, tag="task.requested", frozen=True):
    """A planner or a compaction wants a model call. `key` is a digest of its request."""

    purpose: Purpose
    key: str
    tokens: int
    limit: int | None = None


class TaskFailed(Record, tag="task.failed", frozen=True):
    code: str
    message: str
    quotes_host: bool = False


class PlanWanted(Record, tag="plan.wanted", frozen=True):
    """The model has asked for a plan, or for a tool that requires one."""


class PlanRejected(Record, tag="plan.rejected", frozen=True):
    problem: str


class ChildConfigured(Record, tag="child.configured", frozen=True):
    """A child's first event. Its scope is the root's, and its Agent is that of the call's tool."""

    call_id: str
    order: Order


if TYPE_CHECKING:
    OwnEvent = Payload
else:
    _OWN = {*Payload.__subclasses__(), *Record.__subclasses__()} - {Record}
    OwnEvent = Union[tuple(_OWN)]  # noqa: UP007


class ChildEvent(Record, tag="child.event", frozen=True):
    """An event of a descendant, in the root's journal."""

    child_run_id: str
    event: OwnEvent
