"""Describes tool calls for a timeline, each as its tool and its arguments."""

from collections.abc import Iterable

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import Event
from purra.core.machine.state import Call, Tree
from purra.core.values import jsontext


def of_inherited(first_commit: Iterable[Event]) -> dict[str, str]:
    """By id, the calls that a retry's origin asked for."""
    calls: dict[str, str] = {}
    for event in first_commit:
        for stored in event.payload.events if event.kind == "run.inherited" else ():
            own = stored.event if isinstance(stored, private.ChildEvent) else stored
            if isinstance(own, private.ModelCompleted):
                calls |= of_calls(own.calls)
            elif isinstance(own, public.ApprovalAmended):
                calls[own.call_id] = of_amendment(own)
    return calls


def of_undo(undo: Tree) -> dict[str, str]:
    """By id, the calls of an undo. No event asks for them, since they follow from its plan."""
    return {call_id: _undo_text(call) for call_id, call in undo.calls.items()}


def of_calls(calls: Iterable[private.CheckedCall | private.Write]) -> dict[str, str]:
    return {call.call_id: f"{call.tool} {call.arguments}" for call in calls}


def of_amendment(amendment: public.ApprovalAmended) -> str:
    return f"{amendment.tool} {jsontext.encode(amendment.arguments).decode()}"


def _undo_text(call: Call) -> str:
    if call.undoes:
        return f"undo of {call.tool_name} {call.request.arguments}"
    return f"undo of writes by {call.tool_name}"
