"""Parses the body of a call to an agent's function."""

import json
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from purra.core.values.checks import check_name
from purra.core.values.errors import invalid
from purra.operations.deciding import read_arguments


class Decision(Struct, frozen=True, forbid_unknown_fields=True):
    """A caller's decision. With no `call_id`, it applies to the first pending call of its kind."""

    decision: Literal["approve", "reject", "answer", "resolve", "steer", "cancel", "wait"]
    call_id: str | None = None
    run_id: str | None = None
    reason: str = ""
    value: Any = UNSET
    arguments: dict[str, Any] | UnsetType = UNSET
    result: Any = UNSET
    error: str | UnsetType = UNSET
    message: str | UnsetType = UNSET
    key: str | UnsetType = UNSET


class Said(Struct, frozen=True):
    """A message, and the decision that it spells, if it is a command such as `/approve`."""

    text: str
    run_id: str | None
    command: Decision | None


def read_request(body: object) -> Said | Decision | None:
    """A message, a decision, or None for the empty body by which a client ends its session."""
    match body:
        case {"decision": _}:
            try:
                return _checked(msgspec.convert(body, Decision))
            except msgspec.ValidationError as error:
                raise invalid(f"The decision is malformed: {error}. {_USAGE}") from None
        case {"message": str(message), **rest}:
            run_id: Any = rest.get("run_id")
            if run_id is not None:
                check_name("run_id", run_id)
            return Said(message, run_id, _slash_command(message))
        case {} if not body:
            return None
    raise invalid(_USAGE)


def with_json_as_text(body: object) -> object:
    """A workflow's caller may send an object or a list as the message, and need not quote it."""
    if isinstance(body, dict) and isinstance(body.get("message"), dict | list):
        return body | {"message": json.dumps(body["message"], ensure_ascii=False)}
    return body


_USAGE = (
    'Send {"message": "..."}, or {"decision": "approve", "reject", "answer", "resolve", "steer", '
    '"cancel" or "wait", "call_id": "..."}.'
)
# Were one of these ignored on another decision, its sender would think that it had been taken.
_ONLY_FOR = {
    "arguments": "approve",
    "result": "resolve",
    "error": "resolve",
    "message": "steer",
    "key": "steer",
}


def _checked(decision: Decision) -> Decision:
    verb = decision.decision
    for field, its_verb in _ONLY_FOR.items():
        if getattr(decision, field) is not UNSET and verb != its_verb:
            raise invalid(f'The decision is malformed: only "{its_verb}" takes "{field}".')
    if verb == "answer" and decision.value is UNSET:
        raise invalid('An answer needs a "value".')
    if verb == "resolve" and (decision.result is UNSET) == (decision.error is UNSET):
        raise invalid('To resolve a call, give either a "result" or an "error".')
    if verb == "steer" and decision.message is UNSET:
        raise invalid('Steering needs a "message".')
    if decision.key is not UNSET:
        check_name("key", decision.key)
    return decision


def _slash_command(message: str) -> Decision | None:
    match _first_word(message):
        case "/approve", rest:
            return _approval(rest)
        case "/reject", reason:
            return Decision("reject", reason=reason)
        case "/resolve", rest:
            return _resolution(rest)
        case "/steer", text:
            return Decision("steer", message=text)
        case "/cancel", _:
            return Decision("cancel")
        case "/wait", "":
            return Decision("wait")
    return None


def _approval(text: str) -> Decision:
    """From `[CALL_ID] [JSON]`."""
    call_id, arguments = ("", text) if text.startswith(("{", "[")) else _first_word(text)
    decision = Decision("approve", call_id or None)
    if not arguments:
        return decision
    return replace(decision, arguments=read_arguments("The text after /approve", arguments))


def _resolution(text: str) -> Decision:
    """From `CALL_ID [--error] TEXT`. The id is needed, since it could not be told from a word."""
    call_id, result = _first_word(text)
    match _first_word(result):
        case "--error", error if error:
            return Decision("resolve", call_id, error=error)
        case word, _ if word not in ("", "--error") and call_id != "--error":
            return Decision("resolve", call_id, result=result)
    raise invalid("Send /resolve CALL_ID RESULT, or /resolve CALL_ID --error TEXT.")


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.strip().split(maxsplit=1), "", ""
    return word, rest
