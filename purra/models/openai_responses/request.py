"""A conversation, as the input items of the Responses API."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.core.values.messages import Content, Image, Message, ToolCall
from purra.models.openai_common.request import image_url, result_text, wire_function

Json = dict[str, Any]


class Slot(msgspec.Struct, omit_defaults=True):
    """One output item, less its text or its call, which the `Message` has."""

    type: str
    fields: Json = {}
    chars: int = 0


class State(msgspec.Struct):
    """The `provider_state` of a reply. It goes by position, as the engine may replace call ids."""

    gateway: str
    items: list[Slot]


def state_tag(model: str) -> str:
    # With the model, as one cannot decrypt the reasoning of another.
    return f"openai-responses:{model}"


def with_schema(messages: Sequence[Message], schema: Json) -> list[Message]:
    """Ask for an answer's shape in the one system message that chat templates allow."""
    text = f"Answer with JSON alone, in this JSON Schema: {jsontext.encode(schema).decode()}"
    rest = list(messages)
    if rest and rest[0].role == "system":
        text = f"{rest.pop(0).text}\n\n{text}"
    return [Message("system", text), *rest]


def wire_input(messages: Iterable[Message], tag: str) -> list[Json]:
    wire: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            wire += _assistant(message, _own_slots(message, tag))
        elif message.role == "tool":
            wire.append(_output(message))
        else:
            content = _parts(message.content) if _has_images(message.content) else message.text
            wire.append({"type": "message", "role": message.role, "content": content})
    return wire


def _own_slots(message: Message, tag: str) -> list[Slot]:
    state, calls = message.provider_state, len(message.tool_calls)
    if isinstance(state, dict) and state.get("gateway") == tag:
        with suppress(msgspec.ValidationError):
            slots = msgspec.convert(state, State).items
            same_calls = sum(slot.type == "function_call" for slot in slots) == calls
            if same_calls and sum(slot.chars for slot in slots) == len(message.text):
                return slots
    return [Slot("message", chars=len(message.text)), *[Slot("function_call")] * calls]


def _assistant(message: Message, slots: list[Slot]) -> list[Json]:
    wire: list[Json] = []
    rest, calls = message.text, iter(message.tool_calls)
    for slot in slots:
        if slot.type == "function_call":
            wire.append(slot.fields | _function_call(next(calls)))
        elif slot.type == "reasoning":
            wire.append({"type": "reasoning", **slot.fields})
        elif slot.chars:
            wire.append(_said(rest[: slot.chars], slot.fields))
            rest = rest[slot.chars :]
    while wire and wire[-1]["type"] == "reasoning":  # OpenAI refuses one that nothing follows.
        wire.pop()
    return wire


def _said(text: str, fields: Json) -> Json:
    wire = {"type": "message", "role": "assistant", "content": text, **fields}
    if "id" in fields:
        part = {"type": "output_text", "text": text, "annotations": []}
        wire |= {"content": [part], "status": "completed"}
    return wire


def _function_call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, **wire_function(call)}


def _output(message: Message) -> Json:
    output: str | list[Json] = result_text(message)
    if _has_images(message.content):
        mark = ["Error:"] if output != message.text else []
        output = _parts([*mark, *message.content])
    return {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}


def _has_images(content: Content) -> bool:
    return not isinstance(content, str) and any(isinstance(part, Image) for part in content)


def _parts(content: Content) -> list[Json]:
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": image_url(part), "detail": "auto"}
        for part in content
    ]
