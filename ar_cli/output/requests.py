"""Formats what a model was sent, for `ar runs requests`."""

import json
import re
from collections.abc import Iterator, Sequence

from purra import Message
from purra.core.machine.recording import SentRequest
from purra.core.values.messages import parts_of
from purra.core.values.model import ToolSpec
from purra.operations.listing import part_text
from purra.operations.sent_requests import Repeat
from purra.operations.time_texts import local_time


def request_lines(
    number: int, sent: SentRequest, parts: Sequence[Message | Repeat], *, is_whole: bool
) -> Iterator[str]:
    """Unless it `is_whole`, tools are only named, and the output's schema is left out."""
    request = sent.request
    limit = request.max_generation_tokens
    purpose = plain_purpose(request.purpose)
    heading = f"Request {number}: {purpose}, to {sent.model}, at {local_time(sent.at)}"
    yield heading + ("" if limit is None else f", for up to {limit} tokens")
    yield from _tool_lines("Tools", request.tools, is_whole)
    yield from _tool_lines("Withheld tools", request.withheld_tools, is_whole)
    if request.output_schema is not None:
        yield f"Output schema: {_json(request.output_schema)}" if is_whole else "Output: typed"
    position = 1
    for part in parts:
        if isinstance(part, Repeat):
            here, there = _span(position, part.count), _span(part.first, part.count)
            yield f"[{here}] as [{there}] of request {part.request}"
            position += part.count
        else:
            yield from _message_lines(position, part)
            position += 1


def _tool_lines(title: str, tools: Sequence[ToolSpec], is_whole: bool) -> Iterator[str]:
    if tools:
        yield f"{title}: {', '.join(tool.name for tool in tools)}"
    for tool in tools if is_whole else ():
        yield f"  {tool.name} {_json(tool.parameters)}"
        yield from _quoted(tool.description)


def _message_lines(position: int, message: Message) -> Iterator[str]:
    answers = f", for {message.tool_call_id}" if message.tool_call_id else ""
    yield f"[{position}] {message.role}{answers}{', an error' if message.is_error else ''}"
    for part in parts_of(message.content):
        yield from _quoted(part) if isinstance(part, str) else [f"  {part_text(part)}"]
    for call in message.tool_calls:
        yield f"  calls {call.name} {call.arguments} as {call.id}"


def _quoted(text: str) -> Iterator[str]:
    """The margin keeps a line of the text from passing for another message."""
    for line in text.split("\n") if text else ():
        yield f"  | {line}" if line else "  |"


def _span(first: int, count: int) -> str:
    return str(first) if count == 1 else f"{first}-{first + count - 1}"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def plain_purpose(text: str) -> str:
    """Put the purpose of a model call, with which `text` begins, in plain words."""
    return re.sub("^presentation", "final answer", re.sub("^work", "reply", text))
