"""Pending items as interrupts, and a client's `resume` as decisions."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Struct

from purra.core.journal.public_events import Payload
from purra.core.machine import commands
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError, invalid
from purra.core.values.pending import Pending
from purra.run import Run
from purra.run.host_commands import HostCommand
from purra.web.access import Access
from purra.web.ag_ui import ids, turns
from purra.web.ag_ui.protocol import Json, ResumeEntry, present
from purra.web.ag_ui.thread import Thread
from purra.web.requests import given_result

T = TypeVar("T")

_NO_ANSWER = "The user dismissed this question, and gave no answer."
_DISMISSED = "The user dismissed the request for approval."


# A misspelt field is refused. Ignored, "edited_args" would approve the call as it was.
class _Approval(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str = ""


class _Result(Struct, frozen=True, forbid_unknown_fields=True):
    result: Any = UNSET
    error: str | None = None


def _object(*required: str, **properties: Json) -> Json:
    fields = {"properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "object", **fields}


_TEXT = {"type": "string"}
_EDITED_ARGS = {"type": "object", "description": "These replace the call's arguments whole."}
# The `reason` and the `responseSchema` for each kind of item that a caller can decide.
_FORMS = {
    "approval": (
        "tool_call",
        _object("approved", approved={"type": "boolean"}, editedArgs=_EDITED_ARGS, reason=_TEXT),
    ),
    "input": ("input_required", _TEXT),
    "external": ("purra:external", _object(result={}, error=_TEXT)),
}


def for_caller(access: Access, items: list[Pending], resume: Sequence[ResumeEntry]) -> list[Json]:
    """A result from outside is not asked for in the reply to the request that dismissed it."""
    dismissed = {it.interrupt_id for it in resume}
    return [
        _interrupt(it)
        for it in items
        if _may_answer(access, it) and not (it.kind == "external" and _id(it) in dismissed)
    ]


def _may_answer(access: Access, item: Pending) -> bool:
    """The client sends nothing until it has answered each interrupt, so it gets only these."""
    return item.kind == "input" or (item.kind in _FORMS and access.caller.may_decide)


def _id(item: Pending) -> str:
    """One call may wait for an approval, and then for a result. Each needs an id of its own."""
    return ids.make(item.run_id, item.kind, item.call_id)


def _interrupt(item: Pending) -> Json:
    reason, schema = _FORMS[item.kind]
    prompt = f"Allow {item.tool}?" if item.kind == "approval" else f"{item.tool} awaits its result."
    return present(
        id=_id(item),
        reason=reason,
        message=item.arguments["question"] if item.kind == "input" else item.note or prompt,
        toolCallId=turns.call_id(item.run_id, item.call_id),
        responseSchema=schema,
        expiresAt=item.expires_at,
    )


class Decisions:
    """A request's `resume`. It is one command, so either all of its entries are taken or none."""

    def __init__(self, access: Access, run: Run[Any], entries: Sequence[ResumeEntry]) -> None:
        self._access, self._root = access, run._root
        by = access.caller.name
        self._entries = [(it, HostCommand(self._root.runtime, by)) for it in entries]

    @classmethod
    async def find(
        cls, thread: Thread, latest_id: str | None, entries: Sequence[ResumeEntry]
    ) -> "Decisions | None":
        """Only the latest Run can have an open interrupt. An answer for another may be a repeat."""
        if len({it.interrupt_id for it in entries}) < len(entries):
            raise invalid("resume has two entries for one interrupt.")
        named = {_parse(it)[0] for it in entries if it.status == "resolved"}
        if len(named) > 1:
            raise _unknown_interrupt()
        run_id, access = next(iter(named), latest_id), thread.access
        if run_id is None or not entries:
            return None
        if run_id != latest_id and not await access.is_in_session(run_id, thread.name):
            raise _unknown_interrupt()
        return cls(access, await access.open_own(run_id), entries)

    async def check(self) -> None:
        await self._events(await self._root.load())

    async def commit(self) -> None:
        await self._root.command(self._events)

    async def _events(self, tree: Tree) -> list[Payload]:
        events: list[Payload] = []
        answerable = {_id(it): it for it in tree.pending if _may_answer(self._access, it)}
        for entry, command in self._entries:
            if entry.status == "resolved":
                events += await self._resolve(tree, entry, command)
            elif item := answerable.get(entry.interrupt_id):
                events += await self._dismiss(tree, item, command)
        return events

    async def _resolve(self, tree: Tree, entry: ResumeEntry, command: HostCommand) -> list[Payload]:
        _, kind, call_id = _parse(entry)
        if call_id not in tree.calls:
            raise _unknown_interrupt()
        if kind == "input":
            if entry.payload is None:
                raise invalid("The answer to a question is the entry's payload, which is missing.")
            return await command.answer(call_id, entry.payload, tree)
        self._access.check_may_decide()
        if kind == "external":
            given = _read(entry.payload, _Result)
            result = given_result(given.result, given.error)
            if given.error is not None and result is not None:
                raise invalid("The payload may have a result or an error, not both.")
            return await command.resolve(call_id, result, given.error, tree)
        verdict = _read(entry.payload, _Approval)
        if verdict.approved:
            return command.approve(call_id, verdict.edited_args, tree)
        return commands.reject(tree, call_id, verdict.reason, by=self._access.caller.name)

    async def _dismiss(self, tree: Tree, item: Pending, command: HostCommand) -> list[Payload]:
        """A result from outside may still come, so its call goes on waiting."""
        if item.kind == "external" or tree.is_stopping(tree.runs[tree.calls[item.call_id].run_id]):
            return []
        if item.kind == "input":
            return await command.answer(item.call_id, _NO_ANSWER, tree)
        return commands.reject(tree, item.call_id, _DISMISSED, by=self._access.caller.name)


def _parse(entry: ResumeEntry) -> tuple[str, str, str]:
    parts = ids.parse(entry.interrupt_id)
    if parts is None or parts[1] not in _FORMS:
        raise _unknown_interrupt()
    return parts


def _read(payload: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(payload, kind)
    except ValueError as error:
        raise invalid(f"The payload does not fit the responseSchema: {error!s:.300}.") from None


def _unknown_interrupt() -> PurraError:
    return PurraError("unknown_call", "This thread has no such interrupt. Send it as cancelled.")
