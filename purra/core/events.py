"""Events: payloads with their place in a journal."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from purra.core import jsontext
from purra.core import payloads as p
from purra.core import records as r

Kind = TypeVar("Kind", bound=str)
Body = TypeVar("Body", bound=p.Payload)


class EventOf(Struct, Generic[Kind, Body], frozen=True, gc=False):
    """One committed event. Checking `kind` narrows `payload` under a type checker."""

    run_id: str
    seq: int
    at: datetime
    kind: Kind
    visibility: Literal["public", "private"]
    payload: Body
    # The descendant whose tool activity or request this is, if it is not the Run's own.
    child_run_id: str | None = None

    def to_json(self) -> str:
        """The event as one line of JSON."""
        fields = asdict(self) | {"payload": asdict(self.payload)}
        if self.child_run_id is None:
            del fields["child_run_id"]
        line = jsontext.encode(fields).decode()
        # JSON lets these stand bare, but `str.splitlines` and JavaScript break lines at them.
        return line if line.isascii() else line.translate(_LINE_BREAKS)


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

if TYPE_CHECKING:
    Event = (
        EventOf[Literal["run.started"], p.RunStarted]
        | EventOf[Literal["run.waiting"], p.RunWaiting]
        | EventOf[Literal["run.completed"], p.RunCompleted]
        | EventOf[Literal["run.failed"], p.RunFailed]
        | EventOf[Literal["run.canceled"], p.RunCanceled]
        | EventOf[Literal["output.delta"], p.OutputDelta]
        | EventOf[Literal["output.retracted"], p.OutputRetracted]
        | EventOf[Literal["output.final"], p.OutputFinal]
        | EventOf[Literal["tool.started"], p.ToolStarted]
        | EventOf[Literal["tool.progress"], p.ToolProgress]
        | EventOf[Literal["tool.completed"], p.ToolCompleted]
        | EventOf[Literal["tool.failed"], p.ToolFailed]
        | EventOf[Literal["tool.uncertain"], p.ToolUncertain]
        | EventOf[Literal["approval.requested"], p.ApprovalRequested]
        | EventOf[Literal["approval.resolved"], p.ApprovalResolved]
        | EventOf[Literal["input.requested"], p.InputRequested]
        | EventOf[Literal["input.provided"], p.InputProvided]
        | EventOf[Literal["planning.started"], p.PlanningStarted]
        | EventOf[Literal["planning.delta"], p.PlanningDelta]
        | EventOf[Literal["planning.progress"], p.PlanningProgress]
        | EventOf[Literal["planning.completed"], p.PlanningCompleted]
        | EventOf[Literal["step.started"], p.StepStarted]
        | EventOf[Literal["step.completed"], p.StepCompleted]
        | EventOf[Literal["step.failed"], p.StepFailed]
        | EventOf[Literal["child.started"], p.ChildStarted]
        | EventOf[Literal["child.completed"], p.ChildCompleted]
        | EventOf[Literal["run.configured"], r.RunConfigured]
        | EventOf[Literal["run.stopping"], r.RunStopping]
        | EventOf[Literal["run.interrupted"], r.RunInterrupted]
        | EventOf[Literal["run.recovered"], r.RunRecovered]
        | EventOf[Literal["run.heartbeat"], r.RunHeartbeat]
        | EventOf[Literal["model.started"], r.ModelStarted]
        | EventOf[Literal["model.progress"], r.ModelProgress]
        | EventOf[Literal["model.completed"], r.ModelCompleted]
        | EventOf[Literal["model.failed"], r.ModelFailed]
        | EventOf[Literal["reasoning.delta"], r.Reasoning]
        | EventOf[Literal["tool.result"], r.ToolResult]
        | EventOf[Literal["tool.doubted"], r.ToolDoubted]
        | EventOf[Literal["tool.detached"], r.ToolDetached]
        | EventOf[Literal["tool.checking"], r.ToolChecking]
        | EventOf[Literal["tool.cleared"], r.ToolCleared]
        | EventOf[Literal["tool.reconciled"], r.ToolReconciled]
        | EventOf[Literal["tool.reported"], r.ToolReported]
        | EventOf[Literal["context.gathering"], r.ContextGathering]
        | EventOf[Literal["context.gathered"], r.ContextGathered]
        | EventOf[Literal["context.compacting"], r.ContextCompacting]
        | EventOf[Literal["context.compacted"], r.ContextCompacted]
        | EventOf[Literal["context.kept"], r.ContextKept]
        | EventOf[Literal["task.requested"], r.TaskRequested]
        | EventOf[Literal["task.failed"], r.TaskFailed]
        | EventOf[Literal["plan.wanted"], r.PlanWanted]
        | EventOf[Literal["plan.rejected"], r.PlanRejected]
        | EventOf[Literal["child.configured"], r.ChildConfigured]
        | EventOf[Literal["child.event"], r.ChildEvent]
    )
else:
    Event = EventOf  # so that isinstance works

KINDS: dict[type[p.Payload], str] = {
    payload: str(payload.__struct_config__.tag)
    for payload in (*p.Payload.__subclasses__(), *r.Record.__subclasses__())
    if payload is not r.Record
}


# What a descendant does that its ancestors' readers see as their own.
_SURFACING = frozenset(
    payload
    for payload, kind in KINDS.items()
    if payload.public and kind.partition(".")[0] in ("tool", "approval", "input", "child")
)


def make(run_id: str, seq: int, at: datetime, payload: p.Payload) -> Event:
    """The event that a Run's reader sees for a payload in its journal."""
    child_run_id = None
    if type(payload) is r.ChildEvent:
        child_run_id = payload.child_run_id
        if type(payload.event) in _SURFACING:
            payload = payload.event
    public = not payload.private if type(payload) is p.OutputFinal else payload.public
    visibility: Literal["public", "private"] = "public" if public else "private"
    event: Any = EventOf(run_id, seq, at, KINDS[type(payload)], visibility, payload, child_run_id)
    return event  # type: ignore[no-any-return]
