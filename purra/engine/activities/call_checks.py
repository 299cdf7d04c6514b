"""Checks the tool calls of a reply, and gives each an id of our own."""

import os
from binascii import b2a_base64
from typing import Any

from purra.core.journal.private_events import CheckedCall
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Call, Tree
from purra.core.values import jsontext
from purra.core.values.config import digest
from purra.core.values.errors import PurraError, describe
from purra.core.values.limits import Limits, exceeded
from purra.core.values.messages import ToolCall
from purra.engine.runtime import AgentRuntime
from purra.process import callbacks
from purra.tools.base import LEGAL_NAME, Tool

_ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")


async def check_calls(
    runtime: AgentRuntime, tree: Tree, run: AgentRunState, calls: list[ToolCall]
) -> tuple[CheckedCall, ...]:
    """A call that fails a check is kept, with its fault, so that the model is told."""
    checked = []
    seen: set[str] = set()
    for call in calls:
        is_new = type(call.id) is str and call.id not in tree.echo_ids and call.id not in seen
        echo_id = call.id if is_new and call.id else None
        seen.add(echo_id or "")
        checked.append(await _check(runtime, run, call, echo_id, tree.has_hook(run, "on_result")))
    return tuple(checked)


async def _check(
    runtime: AgentRuntime,
    run: AgentRunState,
    call: ToolCall,
    echo_id: str | None,
    is_filtered: bool,
) -> CheckedCall:
    # Providers refuse a history that has an illegal name, or arguments that are not an object.
    name = call.name if LEGAL_NAME.fullmatch(call.name) else "unknown_tool"
    text, id = call.arguments.strip() or "{}", new_id()
    try:
        text, arguments = _parse_arguments(text, run.agent.limits)
    except PurraError as error:
        return CheckedCall(id, name, "{}", echo_id, (error.code, error.message))
    offered = run.program.offered_tools
    if call.name not in offered:
        choice = ", ".join(offered) or "none"
        fault = f"There is no tool {call.name!r:.100} that you may call. Tools: {choice}."
        return CheckedCall(id, name, text, echo_id, ("unknown_tool", fault))
    if offered[name].requires_planning and run.program.may_plan:
        return CheckedCall(id, name, text, echo_id)  # it will not run: a plan comes first
    tool = runtime.tools[name]
    try:
        accepted, keywords = tool._accept(arguments, run.agent.limits.json_depth)
    except Exception as error:  # a type's own validator can raise anything
        if isinstance(error, PurraError) and error.code == "limit_exceeded":
            return CheckedCall(id, name, text, echo_id, (error.code, error.message))
        fault = f"Invalid arguments: {error!s:.2000}"
        return CheckedCall(id, name, text, echo_id, ("invalid_arguments", fault))
    if accepted is not arguments:  # the approval, the tool and its checks all read this text
        text = jsontext.encode(accepted).decode()
    if tool._dedupe is None:
        return CheckedCall(id, name, text, echo_id)
    try:
        return CheckedCall(
            id, name, text, echo_id, key=await dedupe_key(tool, keywords, is_filtered)
        )
    except PurraError as error:
        return CheckedCall(id, name, text, echo_id, (error.code, error.message))


async def check_amended(tool: Tool, call: Call, is_filtered: bool) -> str | None:
    """The `dedupe` key of an approver's arguments. It raises the fault, if they have one."""
    try:
        keywords = tool._bind(call.arguments)
    except Exception as error:  # a type's own validator can raise anything
        raise PurraError("invalid_arguments", f"Invalid arguments: {error!s:.2000}") from None
    return await dedupe_key(tool, keywords, is_filtered)


async def dedupe_key(tool: Tool, keywords: dict[str, Any], is_filtered: bool) -> str | None:
    """If results are filtered, an exception's text is left out, as `on_result` will not see it."""
    try:
        key = await callbacks.call(tool._dedupe, **keywords) if tool._dedupe else None
        return None if key is None else digest(jsontext.decode(jsontext.encode(key)))
    except Exception as error:
        cause = type(error).__name__ if is_filtered else describe(error)
        fault = f"Not run, as its dedupe key could not be made: {cause}"
        raise PurraError("tool_crashed", fault) from None


def _parse_arguments(text: str, limits: Limits) -> tuple[str, dict[str, Any]]:
    """Return the object, with its text. Some models encode that text a second time."""
    if jsontext.utf8_size(text) > limits.arguments_bytes:
        raise exceeded("The size of the arguments", "arguments_bytes", limits.arguments_bytes)
    try:
        arguments = jsontext.parse(text, what="the arguments", max_depth=limits.json_depth)
    except ValueError as error:
        message = f"The arguments are not valid JSON ({error}): {text:.200}"
        raise PurraError("invalid_arguments", message) from None
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return _parse_arguments(arguments.strip(), limits)
    if not isinstance(arguments, dict):
        message = f"The arguments must be a JSON object, not: {text:.200}"
        raise PurraError("invalid_arguments", message)
    return text, arguments


def new_id() -> str:
    """Nine letters and digits, the one form that every provider accepts: about 53 bits."""
    return b2a_base64(os.urandom(9))[:9].translate(_ALPHANUMERIC).decode()
