"""The state that a journal adds up to. Only `apply` and `deadlines.pass_time` change it.

References point only downward, from a Tree to its Runs, and from a Run to its calls and children.
With no cycles, these objects can be left out of garbage collection (`gc=False`), which would
otherwise slow down a process that drives thousands of Runs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal
from zlib import crc32

from msgspec import Struct, field, structs

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.values import jsontext
from purra.core.values.budgets import Allowance, Budgets, RunUsage, Spend
from purra.core.values.config import AgentSpec, ToolEntry
from purra.core.values.messages import Content, Message
from purra.core.values.pending import Pending
from purra.core.values.snapshot import ENDED, Status

if TYPE_CHECKING:  # `typing` has defaults for type variables only from Python 3.13
    from typing_extensions import TypeVar

    ProgramT = TypeVar("ProgramT", bound="Program", default="Program", covariant=True)
else:
    from typing import TypeVar

    ProgramT = TypeVar("ProgramT")

# For each kind of event, the function that applies it to the Run that it belongs to.
Changes = Mapping[type[Payload], Callable[["Tree", "RunState[Any]", Any], None]]


class Activity(Struct, gc=False):
    """Work that one event has announced, and that no event has settled yet.

    It is in its Run's `activities`, under its `key`, for exactly that long. Each kind of work is a
    subclass, which says what an interruption does to it.
    """

    counts_toward_deadline: ClassVar[bool] = True

    key: str
    # Whether the work is gone, though the activity still needs its `events_after_interruption`.
    interrupted: bool = False

    def interrupt(self, tree: "Tree", run: "RunState[Any]") -> None:
        """Apply `run.interrupted`. By default this settles it, so it can be announced again."""
        del run.activities[self.key]

    def events_after_interruption(self, tree: "Tree", run: "RunState[Any]") -> list[Payload]:
        """The events that settle it, for a kind whose `interrupt` only sets `interrupted`."""
        raise NotImplementedError


class Wait(Struct, frozen=True, gc=False):
    """Something that a Run needs, and that no work of its own will bring about.

    A wait with a `pending` item is ended by a command from the host. A wait with a `due_at`, which
    is a Unix time, is ended by its `when_due` events once that time has come. It may have both.

    A timer that `is_sleep` needs no driver, and does not count toward a deadline. Any other is also
    due once the tree's `driven_s` reaches its `due_driven_s`, so a wrong clock cannot prolong it.
    """

    key: str
    run_id: str
    pending: Pending | None = None
    due_at: float | None = None
    when_due: tuple[Payload, ...] = ()
    is_sleep: bool = False
    # For a sleep through an outage, the code of the error.
    cause: str | None = None
    due_driven_s: float = math.inf


class Program(Struct, kw_only=True, gc=False):
    """The part of a Run that asks for activities and waits: the agent loop, a workflow or an undo.

    `messages` and `output` are what the Run's result will hold.
    """

    # How it applies its own events, and `tool.result`.
    changes: ClassVar[Changes]
    calls_a_model: ClassVar[bool] = True

    messages: list[Message] = field(default_factory=list)
    output: Any = None

    @property
    def holds_back_children(self) -> bool:
        """Whether the Runs below a root must start no work for now."""
        return False

    def after_takeover(self) -> list[Payload]:
        """The events by which a new driver tells a root that it has only the journal."""
        return []

    def conclude(self, tree: "Tree", run: "RunState[Any]") -> list[Payload]:
        """The events that record work already done, up to `run.completed`. They start nothing."""
        raise NotImplementedError

    def advance(self, tree: "Tree", run: "RunState[Any]", may_write: bool) -> list[Payload]:
        """The events that start the next work, or none if it must first hear from earlier work."""
        raise NotImplementedError

    def reconfigure(self, tree: "Tree", run: "RunState[Any]", former: AgentSpec) -> None:
        """Go on under `run.agent`, which has just replaced `former`."""
        raise NotImplementedError

    def check_may_retry(self, tree: "Tree") -> None:
        """Raise PurraError if a root cannot safely go on from where it was stopped."""

    def reset_for_retry(self, run: "RunState[Any]") -> None:
        """Forget the failures that led to a stop, so that a retry can go on."""
        raise NotImplementedError

    def needed_to_finish(self, run: "RunState[Any]") -> Allowance:
        """The least that it must still be able to spend, once its open tool calls are settled."""
        raise NotImplementedError

    def transcript(self, tree: "Tree") -> tuple[list[Message], bool]:
        """What the ended Run adds to its session, and whether that replaces the earlier Runs."""
        raise NotImplementedError


# `phases.py` has a diagram of these.
Phase = Literal[
    "ready", "asking", "running", "delegated", "external", "sleeping",
    "doubted", "checking", "uncertain", "settled",
]  # fmt: skip


class Call(Struct, gc=False):
    """One tool call, from the request for it to its result. It can take several attempts."""

    id: str
    tool_name: str
    request: private.CheckedCall
    # None if the call was refused before it could run.
    tool: ToolEntry | None
    run_id: str
    # Its place among the tree's calls. One that a workflow's retry repeats has its old place.
    order: int
    phase: Phase = "ready"
    attempts: int = 0
    child: "RunState | None" = None
    # What the tool gave, and the message in which the model gets that.
    content: Content | None = None
    result: Message | None = None
    # Set when its tool has changed so much that the call must never reach it.
    is_outdated: bool = False
    # For a call that a retry took over, the Run that asked for it. Its idempotency key has that id.
    first_run_id: str | None = None

    review: private.ToolReviewed | None = None
    approval: public.ApprovalResolved | None = None
    has_expired: bool = False
    # The model's own request, if an approval has amended it.
    as_asked: private.CheckedCall | None = None
    # The result that the host has given it.
    delivery: private.ToolDelivered | None = None
    # How often it has waited for the host, and what that count was at its last notification.
    times_pending: int = 0
    times_notified: int = 0
    # Its Run's `messages_at_last_wake`, at the time that the model asked for it.
    messages_at_last_wake: int = 0

    # The rest is for writes.

    # For a call of an undo, the write that it takes back.
    undoes: private.Write | None = None
    # For a call of an undo to a sub-agent, the writes that its child is to take back, in order.
    handed_down: tuple[private.Write, ...] = ()
    # Set once a workflow's own `flow.undo` has taken it back.
    is_undone: bool = False
    # The number of its latest claim among the tree's.
    claim_number: int = 0
    # What it returned with a `Sleep`, which its result may add a note to.
    content_before_sleep: Content | None = None
    # Set by each claim. Cleared when a check, a late report or the host finds no effect.
    may_have_happened: bool = False
    # What that was just before the latest claim. It is restored if the latest attempt never began.
    may_have_happened_before: bool = False
    # Set by `tool.detached`, and cleared by `tool.reconciled`: only the host can tell its end.
    left_work_running: bool = False
    # Set when the tool's own `reconcile` answers `NotHappened`, until the call's next phase.
    found_not_happened: bool = False
    # What `tool.reconciled` said, so that a repeat of that command can be recognised.
    reconciled: bool | None = None
    # The late report about the latest attempt. The next claim clears it.
    report: private.ToolReported | None = None

    @property
    def is_write(self) -> bool:
        return self.tool is not None and self.tool.policy in ("write", "confirm")

    @property
    def is_undo(self) -> bool:
        """Whether it takes back a write, or has a sub-agent take back its own."""
        return bool(self.undoes or self.handed_down)

    @property
    def has_succeeded(self) -> bool:
        return self.result is not None and not self.result.is_error

    @property
    def has_failed(self) -> bool:
        return self.phase == "settled" and self.result is not None and self.result.is_error

    @property
    def arguments(self) -> dict[str, Any]:
        """A fresh copy each time, so that nobody can change what was approved."""
        arguments: dict[str, Any] = jsontext.decode(self.request.arguments)
        return arguments

    def success_events(self, content: Content) -> list[Payload]:
        return [private.ToolResult(self.id, content), public.ToolCompleted(self.id, self.tool_name)]

    def failure_events(self, code: str, content: Content) -> list[Payload]:
        result = private.ToolResult(self.id, content, is_error=True)
        return [result, public.ToolFailed(self.id, self.tool_name, code)]

    def uncertain_events(self) -> list[Payload]:
        return [public.ToolUncertain(self.id, self.tool_name, self.arguments)]


class RunState(Struct, Generic[ProgramT], kw_only=True, gc=False):
    """One Run: its lifecycle, which is the same for every Run, and its `program`."""

    id: str
    agent: AgentSpec
    request: private.RunRequest
    program: ProgramT

    activities: dict[str, Activity] = field(default_factory=dict)
    # The tool calls that the program has asked for, until it has taken their results.
    calls: list[Call] = field(default_factory=list)
    # Every write that it or a descendant has started, in order.
    writes: list[Call] = field(default_factory=list)

    allowance: Allowance
    spent: Spend = field(default_factory=Spend)
    # The part of the tree's `driven_s` that does not count toward this Run's own deadline.
    idle_s: float = 0.0

    # For a child Run, the tool call that started it.
    call_id: str | None = None
    depth: int = 1
    # Its children that have not ended.
    children: "list[RunState]" = field(default_factory=list)

    # The messages that it has been steered with, and how many of the last it has not yet read.
    received: list[private.MessageStored] = field(default_factory=list)
    unread: int = 0
    # How many messages it and its ancestors had received, when one last ended a sleep.
    messages_at_last_wake: int = 0

    # What its hook `setup` has changed in `agent`, and how many times in a row that has raised.
    setup: private.SetupCompleted | None = None
    agent_before_setup: AgentSpec | None = None
    setup_failures: int = 0

    # Set when it must give up its activities in flight, but will go on afterwards.
    must_halt: bool = False

    status: Status = "running"
    # Set once it must fail or be canceled. It ends when its work in flight has stopped.
    stop: private.RunStopping | None = None
    # Set once a stop has ended its work, and only notifications are left. Those are not halted.
    has_wound_down: bool = False
    ending: public.Ending | None = None

    def set_budgets(self, budgets: Budgets) -> None:
        self.request = structs.replace(self.request, budgets=budgets)
        self.allowance = Allowance.of(budgets)

    @property
    def usage(self) -> RunUsage:
        is_priced = self.agent.model.price is not None or not self.program.calls_a_model
        return self.spent.report(is_priced=is_priced)

    @property
    def unread_messages(self) -> list[Message]:
        stored = self.received[len(self.received) - self.unread :]
        return [message for it in stored for message in it.messages]

    @property
    def busy(self) -> bool:
        """Whether it has an activity in flight. Those of its children do not count."""
        return bool(self.activities) and self.interrupted_activity is None

    @property
    def interrupted_activity(self) -> Activity | None:
        """An activity whose work is gone, and which still needs an event to settle it.

        Checking the first is enough. All are interrupted together, and no new one is announced
        until they have been settled.
        """
        first = next(iter(self.activities.values()), None)
        return first if first and first.interrupted else None

    @property
    def budget_left(self) -> Allowance:
        """What it has neither spent nor set aside for a child."""
        left = self.spent.left_of(self.allowance)
        for child in self.children:
            pairs = zip(left, child.spent.left_of(child.allowance), strict=True)
            left = Allowance._make(a if a == math.inf else a - max(0, b) for a, b in pairs)
        return left


class History(Struct, gc=False):
    """A session's earlier messages. If `rebuilt`, the store does not yet hold them in this form.

    A fork has its own copy, unless these `replace_copy` because that may quote a deleted Run.
    """

    messages: list[Message] = field(default_factory=list)
    rebuilt: bool = False
    replace_copy: bool = False
    # How many stored transcripts they were joined from, and the Unix time when those were read.
    transcripts: int = 0
    read_at: float = 0.0
    # A checksum of what they say.
    digest: str = ""

    def __post_init__(self) -> None:
        if self.messages or self.transcripts or self.rebuilt:
            said = [(it.content, it.tool_calls) for it in self.messages]
            self.digest = f"{crc32(jsontext.encode(said)):08x}"


class Tree(Struct, gc=False):
    """A Run with its descendants, which share one journal, one lease and one order of writes."""

    id: str
    history: History = field(default_factory=History)
    session: str | None = None
    trace: str | None = None
    created_at: float = 0.0
    ended_at: float = 0.0
    # For a retry, when its first origin was created.
    asked_at: float | None = None

    # Whether it may begin. Until then it waits for its `start_at`, its turn in the queue, or both.
    is_admitted: bool = True
    uses_queue: bool = False
    start_at: float | None = None
    message_keys: dict[str, private.MessageStored] = field(default_factory=dict)

    agents: tuple[AgentSpec, ...] = ()
    # The names of the hooks of all its `agents`.
    hooks: frozenset[str] = frozenset()
    # Whether a `setup` has ever given any of its Runs a quota.
    uses_quotas: bool = False
    # The fingerprints of the Agents that it has been adopted away from, at its present version.
    adopted_from: tuple[str, ...] = ()
    # Why a worker passed it over, until it is next driven.
    blocked: private.RunBlocked | None = None
    # Each reason that has been given since it was last driven, so that none is recorded twice.
    blocked_before: tuple[private.RunBlocked, ...] = ()
    # Whether it has ever been adopted or blocked.
    has_changed_config: bool = False

    # For a retry, the id of its origin. For a fork or a fork's retry, what that copied.
    retry_of: str | None = None
    rewound: private.RunRewound | None = None
    # For an undo, its plan.
    undoing: private.RunUndoing | None = None
    # The writes in `rewound`, by tool.
    past_writes: dict[str, list[private.PastWrite]] = field(default_factory=dict)
    # The first Run of its lineage, unless it is that itself, and when that was created.
    first_id: str | None = None
    first_created_at: float | None = None
    # Whether the Run before it in its lineage has recorded it.
    is_linked: bool = False
    # The records of the Runs that were made to follow it.
    retried_by: private.RunRetried | None = None
    followed_by: tuple[private.RunForked | private.RunUndone, ...] = ()
    # The records of the undos that may have taken back any of its writes.
    undone_by: tuple[private.RunUndone, ...] = ()
    # The code of each stop that the root was given, though only the first decides how it ends.
    stop_codes: tuple[str, ...] = ()

    seq: int = 0
    # The Unix time of the current commit, and the seconds for which the tree had been driven then.
    now: float = 0.0
    driven_s: float = 0.0
    status: Status = "running"
    # Goes up with each event that changes the status or the waits, and so the journal's summary.
    revision: int = 0
    # How many owners it has lost, with work in flight, since any of its work last finished.
    crashes: int = 0

    runs: dict[str, RunState] = field(default_factory=dict)
    # Those that have not ended. A parent comes before its children, so its stop reaches them first.
    active: dict[str, RunState] = field(default_factory=dict)

    waits: dict[str, Wait] = field(default_factory=dict)
    # The keys of the waits that the last `run.waiting` listed, and that are still open.
    listed_waits: set[str] = field(default_factory=set)

    calls: dict[str, Call] = field(default_factory=dict)
    # By tool name and `dedupe` key.
    calls_by_key: dict[tuple[str, str], list[Call]] = field(default_factory=dict)
    # The write that is claimed, and whose outcome is not yet known. No other may start meanwhile.
    open_write: Call | None = None
    claims: int = 0
    # Model calls are numbered across the tree. This is the latest number.
    model_attempts: int = 0
    # How many steps its workflow has opened.
    step_count: int = 0
    # The ids under which providers know the tool calls so far. None may be used twice.
    echo_ids: set[str] = field(default_factory=set)

    @property
    def root(self) -> RunState:
        return self.runs[self.id]

    @property
    def next_order(self) -> int:
        """A place that comes after that of each call and step so far."""
        return len(self.calls) + self.step_count

    @property
    def pending(self) -> list[Pending]:
        """What the host is asked to decide."""
        return [wait.pending for wait in self.waits.values() if wait.pending]

    @property
    def has_predecessor(self) -> bool:
        """Whether it is a retry, a fork, or an undo that has anything to do."""
        return bool(self.retry_of or self.rewound or (self.undoing and self.undoing.writes))

    def set_status(self, status: Status) -> None:
        """An ended Run stays ended, though the host can still reconcile its uncertain writes."""
        self.revision += 1
        if self.status not in ENDED:
            self.status = status

    def parent(self, run: RunState) -> RunState | None:
        return self.runs[self.calls[run.call_id].run_id] if run.call_id else None

    def path_to_root(self, run: RunState | None) -> Iterator[RunState]:
        """A Run, its parent, and so on up to the root."""
        while run:
            yield run
            run = self.parent(run)

    def is_within(self, run_id: str, top_id: str) -> bool:
        """Whether the first Run is the second, or one of its descendants."""
        return any(it.id == top_id for it in self.path_to_root(self.runs[run_id]))

    def is_stopping(self, run: RunState) -> bool:
        """Whether this Run or one above it has been stopped, or has ended."""
        return any(it.stop or it.ending for it in self.path_to_root(run))

    def has_hook(self, run: RunState, name: str) -> bool:
        """Whether this Run or one above it has the hook."""
        return name in self.hooks and any(name in it.agent.hooks for it in self.path_to_root(run))

    def wrap(self, run_id: str, event: Payload) -> Payload:
        """A Run's event as it is stored: inside a `child.event`, unless it is the root's."""
        if run_id == self.id or type(event) is private.ChildEvent:
            return event
        return private.ChildEvent(run_id, event)

    def unwrap(self, event: Payload) -> tuple[RunState, Payload]:
        """The reverse of `wrap`: the Run that an event belongs to, and its own event."""
        if type(event) is private.ChildEvent:
            return self.runs[event.child_run_id], event.event
        return self.runs[self.id], event
