"""Describes tool calls for a timeline, each as its tool and its arguments."""

import re
from collections.abc import Iterable

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import Event
from purra.core.journal.workflow_events import StepRequest, WorkflowAdvanced
from purra.core.machine.state import Call, Tree
from purra.core.values import jsontext

# No other call has a hyphen in its id. See `core/machine/undo/calls.py`.
_UNDO_ID = re.compile(r"undo\d*-")


def of_inherited(first_commit: Iterable[Event]) -> dict[str, str]:
    """By id, the calls that a retry's origin asked for."""
    calls: dict[str, str] = {}
    for event in first_commit:
        for stored in event.payload.events if event.kind == "run.inherited" else ():
            own = private.own_event(stored)
            if isinstance(own, private.ModelCompleted):
                calls |= of_calls(own.calls)
            elif isinstance(own, WorkflowAdvanced):
                calls |= of_requests(own.asked)
            elif isinstance(own, public.ApprovalAmended):
                calls[own.call_id] = of_amendment(own)
    return calls


def of_undos(tree: Tree) -> dict[str, str]:
    """By id, the calls of an undo or a `flow.undo`. No event asks for them: they follow a plan."""
    return {id: _undo_text(it) for id, it in tree.calls.items() if it.is_undo}


def is_of_flow_undo(call_id: str) -> bool:
    """Whether a `flow.undo` has made this call. An undo's own Run marks only its sub-agents so."""
    return _UNDO_ID.match(call_id) is not None


def of_requests(requests: Iterable[StepRequest]) -> dict[str, str]:
    return {it.call_id: f"{it.name} {it.arguments}" for it in requests if it.call_id}


def of_calls(calls: Iterable[private.CheckedCall | private.Write]) -> dict[str, str]:
    return {call.call_id: f"{call.tool} {call.arguments}" for call in calls}


def of_amendment(amendment: public.ApprovalAmended) -> str:
    return f"{amendment.tool} {jsontext.encode(amendment.arguments).decode()}"


def _undo_text(call: Call) -> str:
    if call.undoes:
        return f"undo of {call.tool_name} {call.request.arguments}"
    return f"undo of writes by {call.tool_name}"
