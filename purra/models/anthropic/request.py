"""Converts a conversation and its tools to the format of the Messages API."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.messages import Message, ToolCall
from purra.core.values.model import ModelRequest, ToolSpec
from purra.models.anthropic.content import Block, to_blocks
from purra.models.anthropic.schema import tool_schema
from purra.models.common.claude import Prefix, cache_breakpoints, may_tie_thinking
from purra.models.common.provider_state import own_state
from purra.models.http.encoding import encode_body

THINKING = ("thinking", "redacted_thinking")
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class State(msgspec.Struct, omit_defaults=True):
    """The `provider_state` of a reply that had thinking."""

    gateway: str
    # The reply's blocks in order: a thinking block itself, a text's length, or None for a call.
    layout: list[Block | int | None]
    # A hash of the prompt, if the model may accept its thinking only after the same prompt.
    # Release 0.1 kept none for an alias.
    prefix: str = ""


class Prompt:
    """The `system`, `tools` and `messages` of one request."""

    def __init__(self, request: ModelRequest, model: str) -> None:
        self.system: list[Block] = []
        self.tools = [_tool(tool) for tool in request.tools]
        self.messages: list[Block] = []
        self._model = model
        self._prefix = Prefix(self.tools)
        for message in request.messages:
            self._add(message)

    def state(self, layout: list[Block | int | None]) -> object:
        """Build the `provider_state` for the reply to this prompt."""
        is_tied = _is_signed(layout) and may_tie_thinking(self._model)
        prefix = self._prefix.digest() if is_tied else ""
        return msgspec.to_builtins(State(_state_tag(self._model), layout, prefix))

    def add_cache_breakpoints(self, request: ModelRequest) -> None:
        """Ask the provider to cache the instructions and the conversation so far."""
        marked = cache_breakpoints(request, self.messages, _has_calls)
        for blocks in (self.system or self.tools, *(message["content"] for message in marked)):
            if blocks:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}

    def began_without_thinking(self) -> bool:
        """Whether this continues a turn, through tool results, that did not open with thinking."""
        opening = None
        for message in reversed(self.messages):
            kind = message["content"][0]["type"]
            if message["role"] == "assistant":
                opening = kind
            elif kind != "tool_result":
                break
        return opening not in (None, *THINKING)

    def _add(self, message: Message) -> None:
        if message.role == "system" and not self.messages:
            role, blocks = "system", to_blocks(message.text)
        elif message.role == "assistant":
            role, blocks = "assistant", _assistant(message, self._layout(message))
        elif message.role == "tool":
            role, blocks = "user", [_result(message)]
        else:
            role, blocks = "user", to_blocks(message.content) or to_blocks("(empty)")
        if not blocks:
            return
        self._prefix.add([role, blocks])
        if role == "system":
            self.system += blocks
        elif self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        else:
            self.messages.append({"role": role, "content": list(blocks)})

    def _layout(self, message: Message) -> Sequence[Block | int | None]:
        state = own_state(message, _state_tag(self._model), State)
        if state is None or (state.prefix and state.prefix != self._prefix.digest()):
            return ()
        return state.layout


def shows_claude(messages: Sequence[Message], model: str) -> bool:
    """Whether the latest call or thinking is Claude's. llama.cpp's has no such id or signature."""
    for message in reversed(messages):
        if (state := own_state(message, _state_tag(model), State)) and _is_signed(state.layout):
            return True
        if message.tool_calls:
            return message.tool_calls[0].id.startswith("toolu_")
    return False


def _state_tag(model: str) -> str:
    return f"anthropic:{model}"


def _is_signed(layout: Sequence[Block | int | None]) -> bool:
    return any(isinstance(it, dict) and (it.get("signature") or it.get("data")) for it in layout)


def _has_calls(message: Block) -> bool:
    return any(block["type"] == "tool_use" for block in message["content"])


def _tool(tool: ToolSpec) -> Block:
    schema = tool_schema(tool.parameters)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _assistant(message: Message, layout: Sequence[Block | int | None]) -> list[Block]:
    """Rebuild an assistant message, with its thinking blocks in their original places."""
    text, calls = message.text, [_call(call) for call in message.tool_calls]
    if not (text.strip() or calls):
        return []  # The provider refuses an empty message, and one of thinking alone.
    intact = len(text) == sum(item for item in layout if isinstance(item, int))
    blocks: list[Block] = []
    for item in layout:
        if isinstance(item, dict):
            blocks.append(item)
        elif item is not None:
            size = item if intact else len(text)
            blocks += to_blocks(text[:size])
            text = text[size:]
        elif calls:
            blocks.append(calls.pop(0))
    return blocks + to_blocks(text) + calls


def _call(call: ToolCall) -> Block:
    try:
        arguments = jsontext.decode(call.arguments, _OBJECT)
    except ValueError:
        arguments = {"invalid_arguments": call.arguments} if call.arguments.strip() else {}
    return {"type": "tool_use", "id": _valid_id(call.id), "name": call.name, "input": arguments}


def _valid_id(call_id: str) -> str:
    # Another provider may have made the id, such as "functions.look:0".
    if re.fullmatch(r"[\w-]+", call_id, re.ASCII):
        return call_id
    return f"call_{sha256(encode_body(call_id)).hexdigest()[:24]}"


def _result(message: Message) -> Block:
    result: Block = {"type": "tool_result", "tool_use_id": _valid_id(message.tool_call_id or "")}
    blocks = to_blocks(message.content)
    if message.is_error:
        # The flag is allowed only on a result that is text, and not empty.
        if {block["type"] for block in blocks} == {"text"}:
            result["is_error"] = True
        else:
            blocks = to_blocks("Error: the tool failed.") + blocks
    return result | {"content": blocks} if blocks else result
