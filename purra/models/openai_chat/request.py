"""Converts a conversation and its tools to the format of the Chat Completions API."""

from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest
from typing import Any

import msgspec

from purra.core.values.messages import Content, File, Image, Message, Part, ToolCall
from purra.core.values.model import ModelRequest, ToolSpec
from purra.models.common.claude import Prefix
from purra.models.common.provider_state import own_state
from purra.models.openai_common.request import (
    encode_file,
    encode_function,
    encode_parameters,
    image_url,
    result_text,
)

Json = dict[str, object]


class State(msgspec.Struct, omit_defaults=True):
    """The `provider_state` of a reply: the fields that must be sent back with that message."""

    gateway: str
    fields: dict[str, Any] = {}
    # By position, since the engine may replace a call's id.
    extra_content: list[Any] = []
    # Mistral's reasoning, which is a part of the content.
    thinking: str = ""
    # A hash of the prompt, if the reasoning is Claude's and may be tied to it.
    prefix: str = ""


def state_tag(model: str) -> str:
    # Includes the model, since a server may refuse another model's signatures and fields.
    return f"openai:{model}"


class Prompt:
    """The `tools` and `messages` of one request, before a dialect edits them."""

    def __init__(self, request: ModelRequest, model: str) -> None:
        self.tools = [_tool(tool) for tool in request.tools]
        self.messages: list[Json] = []
        self.prefix = Prefix(self.tools)
        self._tag = state_tag(model)
        for is_user, turn in groupby(request.messages, lambda it: _is_users_turn(it, self._tag)):
            if is_user:
                self._add_users_turn(turn)
            else:
                for message in turn:
                    self._add(self._system_or_assistant(message))

    def _add(self, message: Json) -> None:
        self.messages.append(message)
        self.prefix.add(message)

    def _add_users_turn(self, turn: Iterable[Message]) -> None:
        """Strict chat templates want roles to alternate, so all user content goes in one message.

        That includes the images and files of tool results, as a tool message holds text only.
        """
        parts: list[Part] = []
        for message in turn:
            attached = _attachments(message.content)
            if message.role == "user":
                parts += message.content if attached else [message.text]
            elif message.role == "tool":
                self._add(_result(message, attached))
                if attached:
                    parts += [f"From the result of tool call {message.tool_call_id}:", *attached]
        if parts:
            self._add({"role": "user", "content": _user_content(parts)})

    def _system_or_assistant(self, message: Message) -> Json:
        if message.role != "assistant":
            return {"role": message.role, "content": message.text}
        state = own_state(message, self._tag, State)
        if state and state.prefix and state.prefix != self.prefix.digest():
            state = None
        return _assistant(message, state)


def _tool(tool: ToolSpec) -> Json:
    parameters = encode_parameters(tool)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _is_users_turn(message: Message, tag: str) -> bool:
    if message.role != "assistant":
        return message.role != "system"
    if message.text or message.tool_calls:
        return False
    # Mistral and Gemini refuse a reply with nothing in it, and Claude one of thinking alone.
    state = own_state(message, tag, State)
    return state is None or bool(state.prefix)


def _assistant(message: Message, state: State | None) -> Json:
    wire: Json = {"role": "assistant", "content": message.text}
    if message.tool_calls:
        extras = state.extra_content[: len(message.tool_calls)] if state else ()
        wire["content"] = message.text or None
        wire["tool_calls"] = [_call(*pair) for pair in zip_longest(message.tool_calls, extras)]
    if state and state.thinking:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": state.thinking}]}
        answer = [{"type": "text", "text": message.text}] if message.text else []
        wire["content"] = [thought, *answer]
    return state.fields | wire if state else wire


def _call(call: ToolCall, extra_content: object) -> Json:
    wire: Json = {"id": call.id, "type": "function", "function": encode_function(call)}
    if extra_content is not None:
        wire["extra_content"] = extra_content
    return wire


def _result(message: Message, attached: Sequence[Image | File]) -> Json:
    form = "a file" if any(isinstance(part, File) for part in attached) else "an image"
    text = result_text(message, f"The result follows as {form}." if attached else "")
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}


def _attachments(content: Content) -> list[Image | File]:
    return [] if isinstance(content, str) else [p for p in content if not isinstance(p, str)]


def _user_content(content: Sequence[Part]) -> str | list[Json]:
    if not _attachments(content):  # Not every server takes a list.
        return "\n\n".join(part for part in content if isinstance(part, str) and part)
    return [_part(part) for part in content if part]


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, File):
        return {"type": "file", "file": encode_file(part)}
    return {"type": "image_url", "image_url": {"url": image_url(part)}}
