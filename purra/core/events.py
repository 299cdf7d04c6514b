"""Events: payloads with their place in a journal."""

from datetime import datetime
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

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

    def to_json(self) -> str:
        """The event as one line of JSON."""
        fields = asdict(self) | {"payload": asdict(self.payload)}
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
        | EventOf[Literal["run.configured"], r.RunConfigured]
        | EventOf[Literal["run.stopping"], r.RunStopping]
        | EventOf[Literal["run.interrupted"], r.RunInterrupted]
        | EventOf[Literal["model.started"], r.ModelStarted]
        | EventOf[Literal["model.completed"], r.ModelCompleted]
        | EventOf[Literal["model.failed"], r.ModelFailed]
        | EventOf[Literal["reasoning.delta"], r.Reasoning]
        | EventOf[Literal["tool.result"], r.ToolResult]
        | EventOf[Literal["tool.doubted"], r.ToolDoubted]
        | EventOf[Literal["tool.checking"], r.ToolChecking]
        | EventOf[Literal["tool.cleared"], r.ToolCleared]
        | EventOf[Literal["tool.reconciled"], r.ToolReconciled]
    )
else:
    Event = EventOf  # so that isinstance works

KINDS: dict[type[p.Payload], str] = {
    payload: str(payload.__struct_config__.tag)
    for payload in (*p.Payload.__subclasses__(), *r.Record.__subclasses__())
    if payload is not r.Record
}


def is_public(payload: p.Payload) -> bool:
    return not payload.private if type(payload) is p.OutputFinal else payload.public
