"""Parses the body of a call to an agent's function."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from purra.core.values.errors import invalid


class Decision(Struct, frozen=True, forbid_unknown_fields=True):
    """A caller's decision. With no `call_id`, it applies to the first pending call of its kind."""

    decision: Literal["approve", "reject", "answer", "cancel", "wait"]
    call_id: str | None = None
    run_id: str | None = None
    reason: str = ""
    value: Any = msgspec.UNSET


def read_request(body: object) -> str | Decision | None:
    """A message, a decision, or None for the empty body by which a client ends its session."""
    match body:
        case {"decision": _}:
            try:
                decision = msgspec.convert(body, Decision)
            except msgspec.ValidationError as error:
                raise invalid(f"The decision is malformed: {error}. {_USAGE}") from None
            if decision.decision == "answer" and decision.value is msgspec.UNSET:
                raise invalid('An answer needs a "value".')
            return decision
        case {"message": str(message)}:
            return _slash_command(message) or message
        case {} if not body:
            return None
    raise invalid(_USAGE)


_USAGE = (
    'Send {"message": "..."}, or {"decision": "approve", "reject", "answer", "cancel" or "wait", '
    '"call_id": "..."}.'
)


def _slash_command(message: str) -> Decision | None:
    match message.split(maxsplit=1):
        case ["/approve", *call_id]:
            return Decision("approve", "".join(call_id).strip() or None)
        case ["/reject", *reason]:
            return Decision("reject", reason="".join(reason).strip())
        case ["/cancel", *_]:
            return Decision("cancel")
        case ["/wait"]:
            return Decision("wait")
    return None
