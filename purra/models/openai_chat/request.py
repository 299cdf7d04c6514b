"""Converts a conversation and its tools to the format of the Chat Completions API."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby, zip_longest
from typing import Any

import msgspec

from purra.core.values.messages import Content, Image, Message, ToolCall
from purra.core.values.model import ToolSpec
from purra.models.openai_common.request import (
    encode_function,
    image_url,
    result_text,
    with_explicit_defaults,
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


def state_tag(model: str) -> str:
    # Includes the model, since a server may refuse another model's signatures and fields.
    return f"openai:{model}"


def encode_messages(messages: Iterable[Message], tag: str) -> list[Json]:
    wire: list[Json] = []
    # Strict chat templates want roles to alternate, so consecutive user content goes in one
    # message. That includes the images of tool results, as a tool message holds text only.
    for is_user, turn in groupby(messages, lambda message: _is_users_turn(message, tag)):
        user_parts: list[str | Image] = []
        for message in turn:
            if not is_user:
                wire.append(_system_or_assistant(message, tag))
            elif message.role == "user":
                content = message.content
                user_parts += content if _images(content) else [message.text]
            elif message.role == "tool":
                images = _images(message.content)
                wire.append(_result(message, has_images=bool(images)))
                if images:
                    user_parts += [f"From the result of tool call {message.tool_call_id}:", *images]
        if user_parts:
            wire.append({"role": "user", "content": _user_content(user_parts)})
    return wire


def encode_tool(tool: ToolSpec) -> Json:
    parameters = with_explicit_defaults({"type": "object", **tool.parameters})
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _is_users_turn(message: Message, tag: str) -> bool:
    if message.role != "assistant":
        return message.role != "system"
    # Mistral and Gemini refuse a reply with nothing in it, so it is left out.
    return not (message.text or message.tool_calls or _own_state(message.provider_state, tag))


def _system_or_assistant(message: Message, tag: str) -> Json:
    if message.role == "assistant":
        return _assistant(message, tag)
    return {"role": message.role, "content": message.text}


def _assistant(message: Message, tag: str) -> Json:
    wire: Json = {"role": "assistant", "content": message.text}
    state = _own_state(message.provider_state, tag)
    if message.tool_calls:
        extras = state.extra_content[: len(message.tool_calls)] if state else ()
        wire["content"] = message.text or None
        wire["tool_calls"] = [_call(*pair) for pair in zip_longest(message.tool_calls, extras)]
    if state and state.thinking:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": state.thinking}]}
        answer = [{"type": "text", "text": message.text}] if message.text else []
        wire["content"] = [thought, *answer]
    return state.fields | wire if state else wire


def _own_state(state: object, tag: str) -> State | None:
    if isinstance(state, dict) and state.get("gateway") == tag:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(state, State)
    return None


def _call(call: ToolCall, extra_content: object) -> Json:
    wire: Json = {"id": call.id, "type": "function", "function": encode_function(call)}
    if extra_content is not None:
        wire["extra_content"] = extra_content
    return wire


def _result(message: Message, *, has_images: bool) -> Json:
    text = result_text(message, "The result follows as an image." if has_images else "")
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}


def _images(content: Content) -> list[Image]:
    return [] if isinstance(content, str) else [p for p in content if isinstance(p, Image)]


def _user_content(content: Sequence[str | Image]) -> str | list[Json]:
    if not _images(content):  # Not every server takes a list.
        return "\n\n".join(part for part in content if isinstance(part, str) and part)
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": image_url(part)}}
        for part in content
        if part
    ]
