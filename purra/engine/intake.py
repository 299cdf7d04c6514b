"""Checking the tool calls of a reply, and giving each an id of our own."""

import os
from binascii import b2a_base64
from typing import Any

from purra.core.journal.private_events import Requested
from purra.core.machine.state import RunState, Tree
from purra.core.values import jsontext
from purra.core.values.config import digest
from purra.core.values.errors import PurraError, describe
from purra.core.values.limits import exceeded
from purra.core.values.messages import ToolCall
from purra.engine.kit import Kit
from purra.tools import callbacks
from purra.tools.base import LEGAL_NAME

_ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")


class Intake:
    def __init__(self, kit: Kit, tree: Tree, run: RunState) -> None:
        self._kit, self._tree, self._run = kit, tree, run

    async def check(self, calls: list[ToolCall]) -> tuple[Requested, ...]:
        requests = []
        seen: set[str] = set()
        for call in calls:
            usable = type(call.id) is str and call.id not in self._tree.echo_ids
            echo_id = call.id if usable and call.id and call.id not in seen else None
            seen.add(echo_id or "")
            requests.append(await self._check(call, echo_id))
        return tuple(requests)

    async def _check(self, call: ToolCall, echo_id: str | None) -> Requested:
        # Providers refuse a history that has an illegal name, or arguments that are no object.
        name = call.name if LEGAL_NAME.fullmatch(call.name) else "unknown_tool"
        text, id = call.arguments.strip() or "{}", _new_id()
        try:
            arguments = self._parse(text)
        except PurraError as error:
            return Requested(id, name, "{}", echo_id, (error.code, error.message))
        if call.name not in self._run.tools:
            choice = ", ".join(self._run.tools) or "none"
            fault = f"There is no tool {call.name!r:.100} that you may call. Tools: {choice}."
            return Requested(id, name, text, echo_id, ("unknown_tool", fault))
        if self._run.may_plan and self._run.tools[name].requires_planning:
            return Requested(id, name, text, echo_id)  # it will not run: a plan comes first
        tool = self._kit.tools[name]
        try:
            keywords = tool._bind(arguments)
        except Exception as error:  # a type's own validator can raise anything
            fault = f"Invalid arguments: {error!s:.2000}"
            return Requested(id, name, text, echo_id, ("invalid_arguments", fault))
        if tool._dedupe is None:
            return Requested(id, name, text, echo_id)
        try:
            key = await callbacks.call(tool._dedupe, **keywords)
            key = None if key is None else digest(jsontext.decode(jsontext.encode(key)))
        except Exception as error:
            fault = f"Not run, as its dedupe key could not be made: {describe(error)}"
            return Requested(id, name, text, echo_id, ("tool_crashed", fault))
        return Requested(id, name, text, echo_id, key=key)

    def _parse(self, text: str) -> dict[str, Any]:
        limits = self._run.agent.limits
        if jsontext.utf8_size(text) > limits.arguments_bytes:
            raise exceeded("The size of the arguments", "arguments_bytes", limits.arguments_bytes)
        try:
            arguments = jsontext.parse(text, what="the arguments", max_depth=limits.json_depth)
        except ValueError as error:
            message = f"The arguments are not valid JSON ({error}): {text:.200}"
            raise PurraError("invalid_arguments", message) from None
        if not isinstance(arguments, dict):
            message = f"The arguments must be a JSON object, not: {text:.200}"
            raise PurraError("invalid_arguments", message)
        return arguments


def _new_id() -> str:
    """Nine letters and digits, the one form that every provider accepts: about 53 bits."""
    return b2a_base64(os.urandom(9))[:9].translate(_ALPHANUMERIC).decode()
