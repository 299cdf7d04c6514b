"""A conversation and its tools, as Chat Completions wants them."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import msgspec

from purra.core import jsontext
from purra.core.messages import Image, Message, ToolCall
from purra.core.model import ToolSpec

Json = dict[str, object]

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])


class State(msgspec.Struct, omit_defaults=True):
    """The `provider_state` of a reply: what its server wants back on that message."""

    gateway: str
    fields: dict[str, Any] = {}
    # By position, since the engine may replace a call's id.
    extra_content: list[Any] = []


def state_tag(model: str) -> str:
    # With the model, as a server may refuse the signatures and fields of another.
    return f"openai:{model}"


def wire_messages(messages: Iterable[Message], tag: str) -> list[Json]:
    wire: list[Json] = []
    # A tool message holds text only, and no other message may come between a turn's results.
    held: list[str | Image] = []
    for message in messages:
        if message.role == "tool":
            images = [] if isinstance(message.content, str) else _images(message.content)
            wire.append(_result(message, has_images=bool(images)))
            if images:
                held += [f"From the result of tool call {message.tool_call_id}:", *images]
            continue
        if held:
            wire.append({"role": "user", "content": _parts(held)})
            held = []
        if message.role == "assistant":
            wire.append(_assistant(message, tag))
        elif isinstance(message.content, str) or not _images(message.content):
            wire.append({"role": message.role, "content": message.text})
        else:
            wire.append({"role": message.role, "content": _parts(message.content)})
    if held:
        wire.append({"role": "user", "content": _parts(held)})
    return wire


def wire_tool(tool: ToolSpec) -> Json:
    # OpenAI refuses an object schema without `properties`, though it means the same.
    parameters = {"type": "object", "properties": {}, **tool.parameters}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _assistant(message: Message, tag: str) -> Json:
    wire: Json = {"role": "assistant", "content": message.text}
    state = _own_state(message.provider_state, tag)
    if message.tool_calls:
        extras = state.extra_content[: len(message.tool_calls)] if state else ()
        wire["content"] = message.text or None
        wire["tool_calls"] = [_call(*pair) for pair in zip_longest(message.tool_calls, extras)]
    return state.fields | wire if state else wire


def _own_state(state: object, tag: str) -> State | None:
    if isinstance(state, dict) and state.get("gateway") == tag:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(state, State)
    return None


def _call(call: ToolCall, extra_content: object) -> Json:
    arguments = call.arguments
    try:
        jsontext.decode(arguments, _OBJECT)
    except ValueError:
        # Servers parse past arguments for their chat template, and would refuse every later turn.
        wrapped = {"invalid_arguments": arguments} if arguments.strip() else {}
        arguments = jsontext.encode(wrapped).decode()
    wire: Json = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
    if extra_content is not None:
        wire["extra_content"] = extra_content
    return wire


def _result(message: Message, *, has_images: bool) -> Json:
    text = message.text or ("The result follows as an image." if has_images else "")
    # The API has no error flag, so the text must say it.
    if message.is_error and text[:5].lower() != "error":
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": text}


def _images(content: Sequence[str | Image]) -> list[Image]:
    return [part for part in content if isinstance(part, Image)]


def _parts(content: Sequence[str | Image]) -> list[Json]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url or _data_url(part)}}
        for part in content
    ]


def _data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{b64encode(image.data).decode()}"
