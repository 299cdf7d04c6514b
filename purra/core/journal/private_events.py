"""The payloads of private events, which hold the rest of a Run's state: prompts, replies, results.

They are stored under the same rules as those in `public_events.py`.
"""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from msgspec import Meta, Struct, field

from purra.core.journal import workflow_events  # noqa: F401 (`OwnEvent` must have its payloads)
from purra.core.journal.private_payload import PrivatePayload
from purra.core.journal.public_events import Payload
from purra.core.values.budgets import Budgets
from purra.core.values.config import AgentSpec, PlanningMode
from purra.core.values.messages import Content, Message
from purra.core.values.model import ModelCapabilities, Purpose, Usage
from purra.core.values.pending import Pending
from purra.core.values.quotas import Charge, Quota, QuotaLimit
from purra.core.values.snapshot import SessionMessage


class RunRequest(Struct, frozen=True, omit_defaults=True):
    """A Run's input and options. Events store it in a field named `order`.

    It is `unstored` for `invoke` and `stream`, whose caller is waiting, and so has no patience.
    It `is_filtered` if `on_input` changed it.
    """

    input: tuple[Message, ...]
    budgets: Budgets
    scope: Any = None
    allowed_tools: tuple[str, ...] | None = None
    planning_mode: PlanningMode = "auto"
    max_generation_tokens: int | None = None
    result_capacity_target_tokens: int | None = None
    unstored: bool = False
    labels: dict[str, str] = {}
    priority: int = 0
    is_filtered: bool = False


class RunConfigured(PrivatePayload, tag="run.configured", frozen=True):
    """`agents` is the Run's own Agent, and then each that it can reach through its tools."""

    agents: Annotated[tuple[AgentSpec, ...], Meta(min_length=1)]
    order: RunRequest
    trace: str | None = None


class RunGuarded(PrivatePayload, tag="run.guarded", frozen=True):
    """Makes release 0.1 refuse the Run, as it would ignore its guards, `max_cost` or function."""


class RunQueued(PrivatePayload, tag="run.queued", frozen=True):
    """It does nothing until it holds its session."""


class RunAdmitted(PrivatePayload, tag="run.admitted", frozen=True):
    """A queued or scheduled Run may begin."""


class RunReconfigured(PrivatePayload, tag="run.reconfigured", frozen=True):
    """Other Agents have taken the tree over. `outdated` names the open calls that cannot go on."""

    agents: Annotated[tuple[AgentSpec, ...], Meta(min_length=1)]
    outdated: tuple[str, ...] = ()


class RunBlocked(PrivatePayload, tag="run.blocked", frozen=True):
    """A worker could not drive the Run, and passed it over."""

    code: str
    message: str


class RunUnblocked(PrivatePayload, tag="run.unblocked", frozen=True):
    """A blocked Run has a driver again."""


class RunContinued(PrivatePayload, tag="run.continued", frozen=True):
    """The inherited Runs go on, with these `budgets`, or else with what they had left.

    `driven_s` is the time that each had used of its deadline, by its call's id: "" for the root.
    `asked_at` is the Unix time of the first Run's request.
    """

    origin: str
    driven_s: dict[str, float]
    budgets: Budgets | None = None
    asked_at: float | None = None


class RunRetried(PrivatePayload, tag="run.retried", frozen=True):
    """The Run that was created with this id, at this Unix time, has taken this one's place."""

    run_id: str
    created_at: float


class PastWrite(Struct, frozen=True, omit_defaults=True):
    """A write that the abandoned Run `run_id` made.

    `arguments` has digests, as asked and as amended. It has none if it may have been undone.
    """

    run_id: str
    call_id: str
    tool: str
    arguments: tuple[str, ...]
    content: Content
    key: str | None = None


class RunRewound(PrivatePayload, tag="run.rewound", frozen=True, kw_only=True):
    """A fork's copy of all that it needs of other Runs. It comes before `run.configured`."""

    origin: str
    history: tuple[Message, ...] = ()
    # The undos that it rewinds past, and whose turns are at the end of `history` all the same.
    noted_undos: tuple[str, ...] = ()
    writes: tuple[PastWrite, ...] = ()
    # Whether a Run of the lineage has been deleted, so that `writes` may lack some.
    has_gaps: bool = False

    lineage_first: str
    lineage_first_created_at: float
    # The Run that it follows, and how many had been made to follow that one before.
    lineage_last: str
    follower_count: int = 0

    # The Run that last held this one's session.
    session_last: str | None = None
    # The Runs that it takes out of that session. A branch takes out none.
    abandoned: tuple[str, ...] = ()
    # For a branch, the messages that it took from another session.
    branched_from: tuple[SessionMessage, ...] | None = None


class RunLinked(PrivatePayload, tag="run.linked", frozen=True):
    """This retry, fork or undo has been recorded by the Run that it follows, and so may work."""


class RunForked(PrivatePayload, tag="run.forked", frozen=True):
    """The fork that was created with this id, at this Unix time, is next in the lineage."""

    run_id: str
    created_at: float


class Write(Struct, frozen=True, omit_defaults=True):
    """A completed write. `path` names the sub-agents' tools through which it was reached.

    It has `made_by` if it is kept because it belongs to that other Run.
    """

    call_id: str
    tool: str
    arguments: str
    content: Content = ""
    path: tuple[str, ...] = ()
    made_by: str | None = None


class WritesAtHome(Struct, frozen=True):
    """Those of an undo's writes that one Run holds, and how many undos that has recorded so far."""

    call_ids: tuple[str, ...]
    undo_count: int


class RunUndoing(PrivatePayload, tag="run.undoing", frozen=True, kw_only=True):
    """An undo's plan. It comes before `run.configured`.

    Its `origin` is its `target`, unless it retries another undo. Each list has the latest first.
    """

    origin: str
    target: str
    target_created_at: float
    by: str | None = None
    writes: tuple[Write, ...] = ()
    kept: tuple[Write, ...] = ()
    undone_before: tuple[str, ...] = ()

    # As in `run.rewound`.
    lineage_first: str
    lineage_first_created_at: float
    lineage_last: str
    follower_count: int = 0
    homes: dict[str, WritesAtHome] = field(default_factory=dict)


class RunUndone(PrivatePayload, tag="run.undone", frozen=True):
    """The undo that was created with this id, at this Unix time, may take back these writes.

    If it `is_next`, it also follows this Run in the lineage.
    """

    run_id: str
    created_at: float
    call_ids: tuple[str, ...] = ()
    is_next: bool = False


class RunStopping(PrivatePayload, tag="run.stopping", frozen=True):
    """The Run will end this way once its work in flight has stopped.

    `message` becomes public in `run.failed`. `detail` may quote the host's code, so it does not.
    """

    code: str
    message: str = ""
    by: str | None = None
    pending: Pending | None = None
    detail: str = ""


class RunRecovered(PrivatePayload, tag="run.recovered", frozen=True):
    """A new owner found work in flight, so the last one crashed or was cut off."""


class RunHeartbeat(PrivatePayload, tag="run.heartbeat", frozen=True):
    """Nothing has happened. The commit records the time that a deadline has used."""


class RunInterrupted(PrivatePayload, tag="run.interrupted", frozen=True):
    """The activities in flight will never be settled by their own work: it was stopped, or lost."""


class HistoryMark(Struct, frozen=True, omit_defaults=True):
    """Identifies the session's history that a request began with.

    It was joined from this many `transcripts`, read at this Unix time. If it was rebuilt instead,
    these are its `messages`.
    """

    digest: str
    transcripts: int = 0
    read_at: float = 0.0
    messages: tuple[Message, ...] | None = None


class ModelStarted(PrivatePayload, tag="model.started", frozen=True):
    """`model` is the name of the one that is asked. Journals of format 1 lack it.

    Under `max_cost` or a quota, `bound` is the most that the call can use. It has a `history` only
    if that is not the same as for the Run's last call.
    """

    attempt: int
    purpose: Purpose = "work"
    limit: int | None = None
    model: str | None = None
    bound: Charge | None = None
    history: HistoryMark | None = None


class ModelPaused(PrivatePayload, tag="model.paused", frozen=True):
    """The pause before a retry, `until` a Unix time. It uses up a retry, unless it is `free`."""

    until: float
    free: bool = False


class ModelResumed(PrivatePayload, tag="model.resumed", frozen=True):
    """The pause is over."""


class ModelSwitched(PrivatePayload, tag="model.switched", frozen=True):
    """The next call goes to the model at this place in the `Fallback`, counting from 0."""

    index: int


class ModelDeferred(PrivatePayload, tag="model.deferred", frozen=True):
    """The call was not sent, and costs nothing. The Run waits for its turn at the gateway."""

    attempt: int


class ModelAdmitted(PrivatePayload, tag="model.admitted", frozen=True):
    """Its turn has come, so the call is announced again."""


class QuotaRefused(PrivatePayload, tag="quota.refused", frozen=True):
    """The call was not sent, and costs nothing, since the `limit` of this `quota` had no room.

    It `is_spent` if there would be none even without the calls in flight. There is no `quota` if
    all had room again by the time that they were read.
    """

    attempt: int
    quota: Quota | None = None
    limit: QuotaLimit | None = None
    is_spent: bool = False
    resets_at: float = 0.0


class ModelProgress(PrivatePayload, tag="model.progress", frozen=True):
    """How many generated tokens to charge, should this call end without reporting its usage."""

    attempt: int
    tokens: int


class CheckedCall(Struct, frozen=True, omit_defaults=True):
    """A tool call that the model asked for, after its name and arguments have been checked.

    `call_id` is our id for it. `echo_id` is the provider's, which is sent back with the result,
    unless it was missing or already used. `fault` is the error code and text, if the call is
    refused. `key` is a digest of its `dedupe` key.
    """

    call_id: str
    tool: str
    arguments: str
    echo_id: str | None = None
    fault: tuple[str, str] | None = None
    key: str | None = None


class ModelCompleted(PrivatePayload, tag="model.completed", frozen=True):
    """`invalid` says why the text is not the typed output that the Run must give."""

    attempt: int
    text: str = ""
    calls: tuple[CheckedCall, ...] = ()
    usage: Usage | None = None
    provider_state: Any = None
    invalid: str | None = None
    cost: Decimal | None = None


class ModelFailed(PrivatePayload, tag="model.failed", frozen=True):
    """`finished` if the reply came to its end. Without a `usage`, it is charged the `estimate`.

    `quotes_host` if the message is that of an exception in the host's code, and so not public.
    `network` if that exception came of a network error or a timeout.
    `unsent` if the call was held back, because of what other Runs had found of the gateway.
    `lost_race` if it was told to wait by a gateway that has served others since its last try.
    `died` if it may have been billed, but reported no usage. Its `cost` is then an estimate.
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
    unsent: bool = False
    lost_race: bool = False
    died: bool = False
    cost: Decimal | None = None


class Reasoning(PrivatePayload, tag="reasoning.delta", frozen=True):
    text: str
    attempt: int


class AnswerExtracted(PrivatePayload, tag="answer.extracted", frozen=True):
    """The reply that follows has thinking or remarks, and this is the JSON of its typed output."""

    text: str


class AnswerRequested(PrivatePayload, tag="answer.requested", frozen=True):
    """The last reply was blank, so the model will be asked again."""


class ToolResult(PrivatePayload, tag="tool.result", frozen=True):
    call_id: str
    content: Content
    is_error: bool = False


class ToolDoubted(PrivatePayload, tag="tool.doubted", frozen=True):
    """A write stopped with no known outcome."""

    call_id: str
    cause: str


class ToolDetached(PrivatePayload, tag="tool.detached", frozen=True):
    """A write that stopped may have left work running, whose end nobody will see."""

    call_id: str


class ToolChecking(PrivatePayload, tag="tool.checking", frozen=True):
    """The tool is asked whether its write happened, or may safely run again."""

    call_id: str


class ToolCleared(PrivatePayload, tag="tool.cleared", frozen=True):
    """The write is safe to run again: it is idempotent, or it is known not to have happened."""

    call_id: str
    may_have_happened: bool = False


class ToolReconciled(PrivatePayload, tag="tool.reconciled", frozen=True):
    """The host, or a late report, has said whether an uncertain write happened."""

    call_id: str
    happened: bool
    by: str | None = None


ReportedOutcome = Literal["not_begun", "running", "returned", "failed", "deferred"]


class ToolReported(PrivatePayload, tag="tool.reported", frozen=True):
    """A late report: what became of a write, from an owner that could not record it in time.

    `content` is the result if the write "returned", and the error if it "failed". `until` is the
    Unix time at which its `Sleep` ends, or at which the `Later` of a "deferred" one times out.
    """

    call_id: str
    attempt: int
    outcome: ReportedOutcome
    content: Content = ""
    until: float | None = None


class ToolSleeping(PrivatePayload, tag="tool.sleeping", frozen=True):
    """The tool returned `Sleep`. The call gets this result at the Unix time `until`."""

    call_id: str
    until: float
    content: Content


class ToolWoken(PrivatePayload, tag="tool.woken", frozen=True):
    """A message has cut the call's sleep short."""

    call_id: str


class ToolDelivered(PrivatePayload, tag="tool.delivered", frozen=True):
    """A result from the host. The call takes it as soon as its tool is not running."""

    call_id: str
    content: Content
    is_error: bool = False
    by: str | None = None
    is_filtered: bool = False


class ToolReviewing(PrivatePayload, tag="tool.reviewing", frozen=True):
    call_id: str


class ToolReviewed(PrivatePayload, tag="tool.reviewed", frozen=True):
    """The strictest verdict, or None if all abstained. A denial is a `fault`, as in `CheckedCall`.

    `key` is the `dedupe` key of an amended call.
    """

    call_id: str
    verdict: Literal["allow", "ask"] | None = None
    note: str = ""
    expires_s: float | None = None
    fault: tuple[str, str] | None = None
    key: str | None = None


class ToolFiltering(PrivatePayload, tag="tool.filtering", frozen=True):
    """A sub-agent's result is put to `on_result`. Any other tool's performer does that itself."""

    call_id: str


class PendingNotifying(PrivatePayload, tag="pending.notifying", frozen=True):
    call_id: str


class PendingNotified(PrivatePayload, tag="pending.notified", frozen=True):
    """`on_pending` has been called. It `failed` if it raised on each try."""

    call_id: str
    failed: bool = False


class SetupStarted(PrivatePayload, tag="setup.started", frozen=True):
    pass


class SetupCompleted(PrivatePayload, tag="setup.completed", frozen=True):
    """`models` describes `Setup.model` and its fallbacks. Only the first has `instructions`."""

    models: tuple[ModelCapabilities, ...] = ()
    instructions: str | None = None
    quotas: tuple[Quota, ...] = ()


class SetupFailed(PrivatePayload, tag="setup.failed", frozen=True):
    """The Run is blocked, and sleeps before it tries again."""


class SetupResumed(PrivatePayload, tag="setup.resumed", frozen=True):
    """That sleep is over."""


class InputChecking(PrivatePayload, tag="input.checking", frozen=True):
    """A sub-agent's task is put to its own `on_input`."""


class InputChecked(PrivatePayload, tag="input.checked", frozen=True):
    messages: tuple[Message, ...] | None = None


class OutputChecking(PrivatePayload, tag="output.checking", frozen=True):
    pass


class OutputChecked(PrivatePayload, tag="output.checked", frozen=True):
    """`text` replaces the answer, unless it is None. For a typed output it is JSON."""

    text: str | None = None


class OutputRefused(PrivatePayload, tag="output.refused", frozen=True):
    reason: str


class MessageStored(PrivatePayload, tag="message.stored", frozen=True):
    """What the Run was steered with, at this Unix time. The `key` may be for its whole session."""

    messages: tuple[Message, ...]
    at: float
    key: str | None = None
    is_session_key: bool = False
    is_filtered: bool = False


class MessageRead(PrivatePayload, tag="message.read", frozen=True):
    """All the unread messages join the conversation."""


class ContextGathering(PrivatePayload, tag="context.gathering", frozen=True):
    """The host's providers are being asked for material."""


class ContextGathered(PrivatePayload, tag="context.gathered", frozen=True):
    text: str = ""


class ContextCompacting(PrivatePayload, tag="context.compacting", frozen=True):
    """`forced` if the provider refused the request as too long."""

    forced: bool = False


class ContextCompacted(PrivatePayload, tag="context.compacted", frozen=True):
    """These messages replace the whole conversation so far, the session's history included."""

    messages: tuple[Message, ...]
    forced: bool = False


class ContextKept(PrivatePayload, tag="context.kept", frozen=True):
    """A compaction freed no room, and the conversation is as it was."""

    cause: str


class TaskRequested(PrivatePayload, tag="task.requested", frozen=True):
    """A planner or a compaction asks for a model task. `key` is a digest of its request.

    `tokens` is an estimate of that request's size, and `most_tokens` an upper bound. Older
    journals lack its `messages` and `output_schema`.
    """

    purpose: Purpose
    key: str
    tokens: int
    limit: int | None = None
    most_tokens: int = 0
    messages: tuple[Message, ...] = ()
    output_schema: dict[str, Any] | None = None


class TaskFailed(PrivatePayload, tag="task.failed", frozen=True):
    """A model task's call failed, and will not be retried."""

    code: str
    message: str
    quotes_host: bool = False


class PlanWanted(PrivatePayload, tag="plan.wanted", frozen=True):
    """The model has asked for a plan, or for a tool that requires one."""


class PlanRejected(PrivatePayload, tag="plan.rejected", frozen=True):
    problem: str


class ChildConfigured(PrivatePayload, tag="child.configured", frozen=True):
    """A child's first event. Its scope is the root's, and its Agent is that of the call's tool."""

    call_id: str
    order: RunRequest


if TYPE_CHECKING:
    OwnEvent = Payload
else:
    _OWN = {*Payload.__subclasses__(), *PrivatePayload.__subclasses__()} - {PrivatePayload}
    OwnEvent = Union[tuple(_OWN)]  # noqa: UP007


class ChildEvent(PrivatePayload, tag="child.event", frozen=True):
    """An event of a descendant, in the root's journal."""

    child_run_id: str
    event: OwnEvent


def own_event(stored: Payload) -> Payload:
    """The event that `stored` wraps for a child, or else `stored` itself."""
    return stored.event if type(stored) is ChildEvent else stored


class RunInherited(PrivatePayload, tag="run.inherited", frozen=True):
    """The events that brought a retry's origin to where it stopped, wrapped as one."""

    events: tuple[OwnEvent | ChildEvent, ...]
