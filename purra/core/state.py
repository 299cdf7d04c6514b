"""What a journal adds up to. Only `apply` changes it."""

from typing import Any, Literal

from msgspec import Struct, field

from purra.core import jsontext, prompts, tokens
from purra.core.budgets import Allowance, Spend
from purra.core.config import AgentSpec, ToolEntry
from purra.core.messages import Message
from purra.core.model import Purpose, ToolSpec
from purra.core.payloads import ApprovalResolved, Ending
from purra.core.records import ModelFailed, Order, Requested, RunStopping
from purra.core.snapshot import Pending, Status

#  ready ─► running ─► settled
#  ▲ │ ▲      │ a write, stopped with no outcome
#  │ ▼ │      ▼
#  asking   doubted ─► checking ─► uncertain      the last two lead to ready or settled
Phase = Literal["ready", "asking", "running", "doubted", "checking", "uncertain", "settled"]


class Call(Struct):
    """One tool call, from the model's request to its result."""

    request: Requested
    tool: ToolEntry | None
    run_id: str
    phase: Phase = "ready"
    attempts: int = 0
    may_have_happened: bool = False
    approval: ApprovalResolved | None = None
    reconciled: bool | None = None
    result: Message | None = None

    @property
    def writes(self) -> bool:
        return self.tool is not None and self.tool.policy in ("write", "confirm")

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy each time, so that nobody can change what was approved."""
        arguments: dict[str, Any] = jsontext.decode(self.request.arguments)
        return arguments


class Attempt(Struct):
    """A model call in flight. `shown` if any of its text is public."""

    number: int
    purpose: Purpose
    limit: int | None
    heard_bytes: int = 0
    shown: bool = False
    dead: bool = False


class Context(Struct):
    """The messages for the next request, after the instructions, and an estimate of their size.

    The first `inherited` came from the session. `undercount` is how far the provider's last count
    was above our estimate.
    """

    messages: list[Message]
    inherited: int
    tokens: int
    undercount: int = 0

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.tokens += tokens.of_message(message)


class RunState(Struct, kw_only=True):
    """One Run of a tree."""

    id: str
    agent: AgentSpec
    order: Order
    allowance: Allowance
    tools: dict[str, ToolEntry]
    offered: tuple[ToolSpec, ...]
    instructions: tuple[Message, ...]
    fixed_tokens: int
    context: Context
    messages: list[Message] = field(default_factory=list)
    spent: Spend = field(default_factory=Spend)
    attempt: Attempt | None = None
    failure: ModelFailed | None = None
    failures: int = 0
    to_retract: int | None = None
    calls: list[Call] = field(default_factory=list)
    unanswered: int = 0
    draft: str | None = None
    invalid: str | None = None
    repairs: int = 0
    answered: bool = False
    output: Any = None
    stop: RunStopping | None = None
    ending: Ending | None = None

    @property
    def left(self) -> Allowance:
        return self.spent.left_of(self.allowance)

    @property
    def input_tokens(self) -> int:
        """About how large the next request is."""
        tail = tokens.of_messages(self.tail) if self.draft is not None else 0
        return self.fixed_tokens + self.context.tokens + self.context.undercount + tail

    @property
    def tail(self) -> tuple[Message, ...]:
        """What follows the conversation, in the call that presents or repairs a draft."""
        if not (self.draft or self.invalid):
            return ()
        request = prompts.repair(self.invalid) if self.invalid else prompts.PRESENT
        return Message("assistant", self.draft or "(nothing)"), Message("user", request)

    @property
    def presents(self) -> bool:
        """Whether one more call, with no tools, writes the answer."""
        agent = self.agent
        return agent.presentation == "model_live" and bool(self.tools) and not agent.output_schema

    @property
    def busy(self) -> bool:
        """Whether anything is in flight."""
        if self.attempt is not None:
            return not self.attempt.dead
        return any(call.phase in ("running", "checking") for call in self.calls)


class Tree(Struct):
    """A Run with its descendants, which share one journal, one lease and one order of writes."""

    id: str
    history: list[Message] = field(default_factory=list)
    session: str | None = None
    trace: str | None = None
    seq: int = 0
    driven_s: float = 0.0
    status: Status = "running"
    runs: dict[str, RunState] = field(default_factory=dict)
    active: dict[str, RunState] = field(default_factory=dict)
    attempts: int = 0
    calls: dict[str, Call] = field(default_factory=dict)
    echo_ids: set[str] = field(default_factory=set)
    by_key: dict[tuple[str, str], list[Call]] = field(default_factory=dict)
    writer: Call | None = None
    awaiting: dict[str, Pending] = field(default_factory=dict)
    # Goes up with each event that changes the status, or what the host can decide.
    revision: int = 0

    @property
    def root(self) -> RunState:
        return self.runs[self.id]

    @property
    def pending(self) -> list[Pending]:
        return list(self.awaiting.values())
