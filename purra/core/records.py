"""The payloads of private events: what else the fold needs. Fields only get added."""

from typing import Any, ClassVar

from msgspec import Struct

from purra.core.budgets import Budgets
from purra.core.config import AgentSpec, PlanningMode
from purra.core.messages import Content, Message
from purra.core.model import Purpose, Usage
from purra.core.payloads import Payload
from purra.core.snapshot import Pending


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
    agent: AgentSpec
    order: Order
    trace: str | None = None


class RunStopping(Record, tag="run.stopping", frozen=True):
    """The Run will end this way once its work in flight has stopped."""

    code: str
    message: str = ""
    by: str | None = None
    pending: Pending | None = None


class RunInterrupted(Record, tag="run.interrupted", frozen=True):
    """No more will be heard from the work in flight: its owner died, or stopped it."""


class ModelStarted(Record, tag="model.started", frozen=True):
    attempt: int
    purpose: Purpose = "work"
    limit: int | None = None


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
    """`finished` if the reply came to its end; otherwise it is charged the `estimate`."""

    attempt: int
    code: str
    message: str
    retryable: bool = False
    retry_after: float | None = None
    finished: bool = False
    usage: Usage | None = None
    estimate: Usage | None = None


class Reasoning(Record, tag="reasoning.delta", frozen=True, gc=False):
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
