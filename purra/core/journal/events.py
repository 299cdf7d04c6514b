"""Events as readers get them: a payload, with its number and its time."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal import workflow_events as workflow
from purra.core.journal.private_payload import PrivatePayload
from purra.core.values import jsontext

Kind = TypeVar("Kind", bound=str, covariant=True)
Body = TypeVar("Body", bound=public.Payload, covariant=True)


class EventOf(Struct, Generic[Kind, Body], frozen=True, gc=False):
    """One entry in a Run's journal, as `Run.events` and `Agent.stream` yield it.

    - `seq` is its number in the Run. Pass it to `Run.events(after=...)` to continue from there.
    - `kind` is a string such as "output.delta", and `payload` has that kind's fields, which
      `docs/events.md` lists. Checking `kind` narrows `payload` for a type checker.
    - `visibility` is "public" if the event is meant for end users.
    - `child_run_id` is set if the event comes from a sub-agent.
    """

    run_id: str
    seq: int
    at: datetime
    kind: Kind
    visibility: Literal["public", "private"]
    payload: Body
    # The descendant whose tool activity or request this is, if it is not the Run's own.
    child_run_id: str | None = None

    def to_json(self) -> str:
        """Return the event as one line of JSON."""
        fields = asdict(self) | {"payload": asdict(self.payload)}
        if self.child_run_id is None:
            del fields["child_run_id"]
        line = jsontext.encode(fields).decode()
        # JSON does not escape these, but `str.splitlines` and JavaScript break lines at them.
        return line if line.isascii() else line.translate(_LINE_BREAKS)


# For code that matches on the payload's class. mypy is slow to match on the union below.
AnyEvent = EventOf[str, public.Payload]

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

if TYPE_CHECKING:
    Event = (
        EventOf[Literal["run.started"], public.RunStarted]
        | EventOf[Literal["run.waiting"], public.RunWaiting]
        | EventOf[Literal["run.sleeping"], public.RunSleeping]
        | EventOf[Literal["run.woken"], public.RunWoken]
        | EventOf[Literal["run.scheduled"], public.RunScheduled]
        | EventOf[Literal["run.completed"], public.RunCompleted]
        | EventOf[Literal["run.failed"], public.RunFailed]
        | EventOf[Literal["run.canceled"], public.RunCanceled]
        | EventOf[Literal["output.delta"], public.OutputDelta]
        | EventOf[Literal["output.retracted"], public.OutputRetracted]
        | EventOf[Literal["output.final"], public.OutputFinal]
        | EventOf[Literal["tool.started"], public.ToolStarted]
        | EventOf[Literal["tool.progress"], public.ToolProgress]
        | EventOf[Literal["tool.completed"], public.ToolCompleted]
        | EventOf[Literal["tool.failed"], public.ToolFailed]
        | EventOf[Literal["tool.uncertain"], public.ToolUncertain]
        | EventOf[Literal["tool.deferred"], public.ToolDeferred]
        | EventOf[Literal["tool.resolved"], public.ToolResolved]
        | EventOf[Literal["approval.requested"], public.ApprovalRequested]
        | EventOf[Literal["approval.amended"], public.ApprovalAmended]
        | EventOf[Literal["approval.expired"], public.ApprovalExpired]
        | EventOf[Literal["approval.resolved"], public.ApprovalResolved]
        | EventOf[Literal["input.requested"], public.InputRequested]
        | EventOf[Literal["input.provided"], public.InputProvided]
        | EventOf[Literal["message.received"], public.MessageReceived]
        | EventOf[Literal["planning.started"], public.PlanningStarted]
        | EventOf[Literal["planning.delta"], public.PlanningDelta]
        | EventOf[Literal["planning.progress"], public.PlanningProgress]
        | EventOf[Literal["planning.completed"], public.PlanningCompleted]
        | EventOf[Literal["step.started"], public.StepStarted]
        | EventOf[Literal["step.completed"], public.StepCompleted]
        | EventOf[Literal["step.failed"], public.StepFailed]
        | EventOf[Literal["step.interrupted"], public.StepInterrupted]
        | EventOf[Literal["child.started"], public.ChildStarted]
        | EventOf[Literal["child.completed"], public.ChildCompleted]
        | EventOf[Literal["run.configured"], private.RunConfigured]
        | EventOf[Literal["run.guarded"], private.RunGuarded]
        | EventOf[Literal["run.queued"], private.RunQueued]
        | EventOf[Literal["run.admitted"], private.RunAdmitted]
        | EventOf[Literal["run.reconfigured"], private.RunReconfigured]
        | EventOf[Literal["run.blocked"], private.RunBlocked]
        | EventOf[Literal["run.unblocked"], private.RunUnblocked]
        | EventOf[Literal["run.inherited"], private.RunInherited]
        | EventOf[Literal["run.continued"], private.RunContinued]
        | EventOf[Literal["run.retried"], private.RunRetried]
        | EventOf[Literal["run.rewound"], private.RunRewound]
        | EventOf[Literal["run.linked"], private.RunLinked]
        | EventOf[Literal["run.forked"], private.RunForked]
        | EventOf[Literal["run.undoing"], private.RunUndoing]
        | EventOf[Literal["run.undone"], private.RunUndone]
        | EventOf[Literal["run.stopping"], private.RunStopping]
        | EventOf[Literal["run.interrupted"], private.RunInterrupted]
        | EventOf[Literal["run.recovered"], private.RunRecovered]
        | EventOf[Literal["run.heartbeat"], private.RunHeartbeat]
        | EventOf[Literal["model.started"], private.ModelStarted]
        | EventOf[Literal["model.progress"], private.ModelProgress]
        | EventOf[Literal["model.completed"], private.ModelCompleted]
        | EventOf[Literal["model.failed"], private.ModelFailed]
        | EventOf[Literal["model.paused"], private.ModelPaused]
        | EventOf[Literal["model.resumed"], private.ModelResumed]
        | EventOf[Literal["model.switched"], private.ModelSwitched]
        | EventOf[Literal["model.deferred"], private.ModelDeferred]
        | EventOf[Literal["model.admitted"], private.ModelAdmitted]
        | EventOf[Literal["quota.refused"], private.QuotaRefused]
        | EventOf[Literal["reasoning.delta"], private.Reasoning]
        | EventOf[Literal["answer.extracted"], private.AnswerExtracted]
        | EventOf[Literal["answer.requested"], private.AnswerRequested]
        | EventOf[Literal["tool.result"], private.ToolResult]
        | EventOf[Literal["tool.doubted"], private.ToolDoubted]
        | EventOf[Literal["tool.detached"], private.ToolDetached]
        | EventOf[Literal["tool.checking"], private.ToolChecking]
        | EventOf[Literal["tool.cleared"], private.ToolCleared]
        | EventOf[Literal["tool.reconciled"], private.ToolReconciled]
        | EventOf[Literal["tool.reported"], private.ToolReported]
        | EventOf[Literal["tool.sleeping"], private.ToolSleeping]
        | EventOf[Literal["tool.woken"], private.ToolWoken]
        | EventOf[Literal["tool.delivered"], private.ToolDelivered]
        | EventOf[Literal["tool.reviewing"], private.ToolReviewing]
        | EventOf[Literal["tool.reviewed"], private.ToolReviewed]
        | EventOf[Literal["tool.filtering"], private.ToolFiltering]
        | EventOf[Literal["pending.notifying"], private.PendingNotifying]
        | EventOf[Literal["pending.notified"], private.PendingNotified]
        | EventOf[Literal["setup.started"], private.SetupStarted]
        | EventOf[Literal["setup.completed"], private.SetupCompleted]
        | EventOf[Literal["setup.failed"], private.SetupFailed]
        | EventOf[Literal["setup.resumed"], private.SetupResumed]
        | EventOf[Literal["input.checking"], private.InputChecking]
        | EventOf[Literal["input.checked"], private.InputChecked]
        | EventOf[Literal["output.checking"], private.OutputChecking]
        | EventOf[Literal["output.checked"], private.OutputChecked]
        | EventOf[Literal["output.refused"], private.OutputRefused]
        | EventOf[Literal["message.stored"], private.MessageStored]
        | EventOf[Literal["message.read"], private.MessageRead]
        | EventOf[Literal["context.gathering"], private.ContextGathering]
        | EventOf[Literal["context.gathered"], private.ContextGathered]
        | EventOf[Literal["context.compacting"], private.ContextCompacting]
        | EventOf[Literal["context.compacted"], private.ContextCompacted]
        | EventOf[Literal["context.kept"], private.ContextKept]
        | EventOf[Literal["task.requested"], private.TaskRequested]
        | EventOf[Literal["task.failed"], private.TaskFailed]
        | EventOf[Literal["plan.wanted"], private.PlanWanted]
        | EventOf[Literal["plan.rejected"], private.PlanRejected]
        | EventOf[Literal["workflow.unloaded"], workflow.WorkflowUnloaded]
        | EventOf[Literal["workflow.resumed"], workflow.WorkflowResumed]
        | EventOf[Literal["workflow.paused"], workflow.WorkflowPaused]
        | EventOf[Literal["workflow.advanced"], workflow.WorkflowAdvanced]
        | EventOf[Literal["workflow.returned"], workflow.WorkflowReturned]
        | EventOf[Literal["workflow.raised"], workflow.WorkflowRaised]
        | EventOf[Literal["step.result"], workflow.StepResult]
        | EventOf[Literal["child.reopened"], workflow.ChildReopened]
        | EventOf[Literal["child.configured"], private.ChildConfigured]
        | EventOf[Literal["child.event"], private.ChildEvent]
    )
else:
    Event = EventOf  # so that isinstance works

KINDS: dict[type[public.Payload], str] = {
    payload: str(payload.__struct_config__.tag)
    for payload in (*public.Payload.__subclasses__(), *PrivatePayload.__subclasses__())
    if payload is not PrivatePayload
}


# The events of a child Run that its ancestors' readers see too, unwrapped.
_SHOWN_TO_ANCESTORS = frozenset(
    payload
    for payload, kind in KINDS.items()
    if payload.public and kind.partition(".")[0] in ("tool", "approval", "input", "child")
) | {public.RunSleeping, public.RunWoken}


def make(run_id: str, seq: int, at: datetime, payload: public.Payload) -> Event:
    """The event that a Run's reader sees for a payload in its journal."""
    child_run_id = None
    if type(payload) is private.ChildEvent:
        child_run_id = payload.child_run_id
        if type(payload.event) in _SHOWN_TO_ANCESTORS:
            payload = payload.event
    is_public = not payload.private if type(payload) is public.OutputFinal else payload.public
    visibility: Literal["public", "private"] = "public" if is_public else "private"
    event: Any = EventOf(run_id, seq, at, KINDS[type(payload)], visibility, payload, child_run_id)
    return event  # type: ignore[no-any-return]
