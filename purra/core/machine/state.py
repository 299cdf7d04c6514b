"""What a journal adds up to. Only `apply` changes it.

It refers only downward, from a Run to its calls and children. With no cycles, it can spare the
garbage collector, which is most of what makes thousands of Runs cost more than their share.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.values import jsontext, prompts, tokens
from purra.core.values.budgets import Allowance, Spend
from purra.core.values.config import AgentSpec, ToolEntry
from purra.core.values.messages import Content, Message
from purra.core.values.model import Purpose, ToolSpec
from purra.core.values.pending import Pending
from purra.core.values.plans import PlanStep
from purra.core.values.snapshot import ENDED, Status

#  ready ─► running (or delegated, to a child Run) ─► settled
#  ▲ │        │ a write, stopped with no outcome
#  │ ▼        ▼
#  asking   doubted ─► checking ─► uncertain      the last two lead to ready or settled
Phase = Literal[
    "ready", "asking", "running", "delegated", "doubted", "checking", "uncertain", "settled"
]


class Call(Struct, gc=False):
    """One tool call, from the model's request to its result."""

    request: private.Requested
    tool: ToolEntry | None
    run_id: str
    phase: Phase = "ready"
    attempts: int = 0
    may_have_happened: bool = False
    # Whether an attempt before the latest one may have taken effect.
    may_have_happened_before: bool = False
    # What a former owner has said of the latest attempt.
    report: private.ToolReported | None = None
    # Whether an attempt may have left work running. Only the host can say that it has ended.
    left_work: bool = False
    # Whether the tool's own `reconcile` has found that the latest attempt did not happen.
    found_undone: bool = False
    approval: public.ApprovalResolved | None = None
    reconciled: bool | None = None
    child: "RunState | None" = None
    result: Message | None = None

    @property
    def writes(self) -> bool:
        return self.tool is not None and self.tool.policy in ("write", "confirm")

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy each time, so that nobody can change what was approved."""
        arguments: dict[str, Any] = jsontext.decode(self.request.arguments)
        return arguments


def succeeded(call: Call, content: Content) -> list[public.Payload]:
    id, tool = call.request.call_id, call.request.tool
    return [private.ToolResult(id, content), public.ToolCompleted(id, tool)]


def failed(call: Call, code: str, content: Content) -> list[public.Payload]:
    id, tool = call.request.call_id, call.request.tool
    return [private.ToolResult(id, content, is_error=True), public.ToolFailed(id, tool, code)]


def uncertain(call: Call) -> list[public.Payload]:
    return [public.ToolUncertain(call.request.call_id, call.request.tool, call.arguments)]


class Attempt(Struct, gc=False):
    """A model call in flight. `shown` if any of the answer's text is public.

    `chunks` and `size` add up its journalled deltas, and `progress` is from `model.progress`.
    """

    number: int
    purpose: Purpose
    limit: int | None
    chunks: int = 0
    size: int = 0
    progress: int = 0
    shown: bool = False
    dead: bool = False


class Window(Struct, gc=False):
    """The messages for the next request, after the instructions, and an estimate of their size."""

    messages: list[Message]
    tokens: int
    # How many of them came from the session, as it is stored. None once they stand for all of it.
    inherited: int | None
    # How far the provider's last count was above our estimate.
    undercount: int = 0
    # What a compaction must keep word for word, by its job.
    pinned: dict[str, Message] = field(default_factory=dict)
    # The request's size when it was last compacted.
    compacted_at: int = 0
    # The provider has refused it as too long, and it has been compacted for that once.
    overflowed: bool = False


class Planning(Struct, gc=False):
    """Where a Run stands with its plan. `succeeded` is the verdict on `step`, once there is one."""

    wanted: public.PlanningReason | None
    problem: str | None = None
    repairs: int = 0
    replans: int = 0
    todo: list[PlanStep] = field(default_factory=list)
    done: list[PlanStep] = field(default_factory=list)
    failed: PlanStep | None = None
    step: PlanStep | None = None
    stumbled: bool = False
    succeeded: bool | None = None


class RunState(Struct, kw_only=True, gc=False):
    """One Run of a tree. It has been `granted` some tools, and may call `tools` just now."""

    id: str
    agent: AgentSpec
    order: private.Order
    allowance: Allowance
    instructions: tuple[Message, ...]
    window: Window
    granted: dict[str, ToolEntry]
    tools: dict[str, ToolEntry] = field(default_factory=dict)
    offered: tuple[ToolSpec, ...] = ()
    fixed_tokens: int = 0
    messages: list[Message] = field(default_factory=list)
    spent: Spend = field(default_factory=Spend)
    status: Status = "running"

    # Its place in the tree: the call that started it, and its children that have not ended.
    call_id: str | None = None
    depth: int = 1
    # The part of the tree's `driven_s` that was not its own: before it began, or while it waited.
    idle_s: float = 0.0
    children: "list[RunState]" = field(default_factory=list)
    writes: list[Call] = field(default_factory=list)

    attempt: Attempt | None = None
    failure: private.ModelFailed | None = None
    failures: int = 0
    to_retract: int | None = None
    calls: list[Call] = field(default_factory=list)
    unanswered: int = 0

    # A chore is host code in flight: gathering context, planning or compacting. It may set the
    # model a `task`, whose reply is kept in case the chore has to start again.
    gathered: bool = False
    chore: bool = False
    task: private.TaskRequested | None = None
    replies: dict[str, str] = field(default_factory=dict)
    plan: Planning | None = None

    draft: str | None = None
    invalid: str | None = None
    repairs: int = 0
    answered: bool = False
    output: Any = None
    stop: private.RunStopping | None = None
    ending: public.Ending | None = None

    def say(self, message: Message) -> None:
        self.messages.append(message)
        self.window.messages.append(message)
        self.window.tokens += tokens.of_message(message)

    def offer(self, tools: dict[str, ToolEntry]) -> None:
        self.tools = tools
        self.offered = tuple(ToolSpec(t.name, t.description, t.parameters) for t in tools.values())
        tool_tokens = len(jsontext.encode(self.offered)) // tokens.BYTES_PER_TOKEN
        self.fixed_tokens = tokens.of_messages(self.instructions) + tool_tokens

    @property
    def left(self) -> Allowance:
        """What is neither spent nor held by a child."""
        left = self.spent.left_of(self.allowance)
        for child in self.children:
            pairs = zip(left, child.spent.left_of(child.allowance), strict=True)
            left = Allowance._make(a if a == math.inf else a - max(0, b) for a, b in pairs)
        return left

    @property
    def input_tokens(self) -> int:
        """About how large the next request is."""
        if self.task:
            return self.task.tokens
        tail = tokens.of_messages(self.tail) if self.draft is not None else 0
        return self.fixed_tokens + self.window.tokens + self.window.undercount + tail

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
        return agent.presentation == "model_live" and bool(self.granted) and not agent.output_schema

    @property
    def on_last_step(self) -> bool:
        """Whether a reply with no tool calls would be the answer, or its draft."""
        return self.plan is None or not self.plan.todo

    @property
    def may_plan(self) -> bool:
        """Whether it has a planner that it has yet to use."""
        return self.agent.plans and self.order.planning_mode != "reactive" and self.plan is None

    @property
    def busy(self) -> bool:
        """Whether anything of its own is in flight."""
        if self.attempt is not None:
            return not self.attempt.dead
        for call in self.calls:
            if call.phase in ("running", "checking"):
                return True
        return self.chore


class History(Struct, gc=False):
    """A session's earlier messages. If `rebuilt`, the store does not yet hold them in this form."""

    messages: list[Message] = field(default_factory=list)
    rebuilt: bool = False


class Tree(Struct, gc=False):
    """A Run with its descendants, which share one journal, one lease and one order of writes."""

    id: str
    history: History = field(default_factory=History)
    session: str | None = None
    trace: str | None = None
    agents: tuple[AgentSpec, ...] = ()
    seq: int = 0
    driven_s: float = 0.0
    status: Status = "running"
    runs: dict[str, RunState] = field(default_factory=dict)
    # Those that have not ended. A parent comes before its children, so its stop reaches them first.
    active: dict[str, RunState] = field(default_factory=dict)
    attempts: int = 0
    calls: dict[str, Call] = field(default_factory=dict)
    echo_ids: set[str] = field(default_factory=set)
    by_key: dict[tuple[str, str], list[Call]] = field(default_factory=dict)
    writer: Call | None = None
    awaiting: dict[str, Pending] = field(default_factory=dict)
    # Those of `awaiting` that were already there when the Run last waited.
    listed: set[str] = field(default_factory=set)
    # How many owners it has lost, with work in flight, since any of its work last finished.
    crashes: int = 0
    # Goes up with each event that changes the status, or what the host can decide.
    revision: int = 0

    @property
    def root(self) -> RunState:
        return self.runs[self.id]

    @property
    def pending(self) -> list[Pending]:
        return list(self.awaiting.values())

    def set_status(self, status: Status) -> None:
        self.revision += 1
        if self.status not in ENDED:
            self.status = status

    def parent(self, run: RunState) -> RunState | None:
        return self.runs[self.calls[run.call_id].run_id] if run.call_id else None

    def lineage(self, run: RunState | None) -> Iterator[RunState]:
        """A Run, its parent, and so on up to the root."""
        while run:
            yield run
            run = self.parent(run)

    def wrap(self, run_id: str, event: public.Payload) -> public.Payload:
        """A Run's event as the tree's journal holds it."""
        if run_id == self.id or type(event) is private.ChildEvent:
            return event
        return private.ChildEvent(run_id, event)

    def unwrap(self, event: public.Payload) -> tuple[RunState, public.Payload]:
        if type(event) is private.ChildEvent:
            return self.runs[event.child_run_id], event.event
        return self.runs[self.id], event
