"""Converts a tool's return value to the content that the model reads."""

from collections.abc import AsyncIterable, Coroutine, Iterable

from purra.core.values import jsontext
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Content, File, Image, Part, parts_of
from purra.core.values.result_forms import Lazy, Rules, form_of
from purra.core.values.result_json import JsonWriter, Steps, without_running

_LIMIT = "past the limit tool_result_bytes"
_REST_IS_CUT = f"[cut: the rest is {_LIMIT}]"


def to_content(value: object, agent: AgentSpec) -> Content:
    """It shortens what is too large, and never raises, since the tool has had its effect.

    An iterator in the value gets a mark. To have it run, follow the steps of `convert`.
    """
    return without_running(convert(value, agent, rules=Rules.INERT))


def convert(
    value: object, agent: AgentSpec, *, rules: Rules = Rules.NONE, to_the_end: bool = False
) -> Steps[Content]:
    """As `to_content`, but it asks for the items of each iterator, as `JsonWriter` does."""
    room = agent.limits.tool_result_bytes
    if isinstance(value, str):
        text = str.__str__(value)  # msgspec refuses subclasses
        # A workflow is given values back, so it must be able to tell the string "12" from 12.
        must_quote = agent.is_workflow and readings(text)[0] is not text
        return _cut(jsontext.encode(text).decode() if must_quote else text, room)
    if isinstance(value, Image | File):
        value = [value]
    if isinstance(value, list | tuple) and _has_attachment(value):
        return (yield from _parts(value, agent, rules, to_the_end))
    writer = JsonWriter(room, to_the_end=to_the_end)
    if not writer.add_whole(value):
        form = form_of(value)
        if isinstance(form, Lazy) and Rules.INERT not in rules:
            if isinstance(form.source, Coroutine):
                return (yield from convert((yield form.source), agent, to_the_end=to_the_end))
            return (yield from _gather(form.source, writer, agent))
        yield from writer.write_form(value, form, rules)
    return _cut_json(writer.text, writer)


def readings(text: str) -> list[object]:
    """What a tool may have returned. A string is stored as it is, and anything else as JSON."""
    try:
        return [jsontext.decode(text), text]
    except (ValueError, RecursionError):
        return [text]


def unquoted(text: str) -> str:
    """The string that a workflow's Run has stored as this text."""
    return value if isinstance(value := readings(text)[0], str) else text


def was_cut(content: Content) -> bool:
    """Whether any of its text ends with one of the marks for `tool_result_bytes`."""
    texts = (part for part in parts_of(content) if isinstance(part, str))
    return any(text.endswith(f"is {_LIMIT}]") for text in texts)


def _has_attachment(items: Iterable[object]) -> bool:
    return any(issubclass(kind, Image | File) for kind in set(map(type, items)))


def _parts(
    items: Iterable[object], agent: AgentSpec, rules: Rules, to_the_end: bool
) -> Steps[tuple[Part, ...]]:
    """In a list that holds an image or a file, each item is a part of its own."""
    room = agent.limits.tool_result_bytes
    parts: list[Part] = []
    for item in items:
        if isinstance(item, Image | File):
            part = _fit(item, room, agent)
        elif isinstance(item, str):
            part = _cut(str.__str__(item), room)
        else:
            writer = JsonWriter(room, to_the_end=to_the_end)
            yield from writer.write(item, rules)
            part = _cut_json(writer.text, writer)
        parts.append(part)
        room = max(0, room - _size(part))
    return tuple(parts)


def _gather(
    items: Iterable[object] | AsyncIterable[object], writer: JsonWriter, agent: AgentSpec
) -> Steps[Content]:
    """The items of an iterator, as if they had been returned in a list.

    Until its end, nobody knows whether it holds an image or a file. So each item is written on a
    line of its own, which is empty for those.
    """
    attachments: list[Part] = []

    def write(item: object) -> Steps[None]:
        if not isinstance(item, Image | File):
            yield from writer.write(item)
        elif writer.size <= writer.room:
            attachments.append(_fit(item, writer.room - writer.size, agent))
            writer.size += _size(attachments[-1])

    yield from writer.write_each(items, write, b"\n")
    if not attachments:
        writer.size += len("[]")
        return _cut_json(b"[" + writer.text.replace(b"\n", b",") + b"]", writer)
    unplaced = iter(attachments)
    lines = (
        jsontext.decode(line) if line.startswith('"') else line or next(unplaced, "")
        for line in writer.text.decode().split("\n")
    )
    parts = yield from _parts(filter(None, lines), agent, Rules.INERT, to_the_end=False)
    return (*parts, _REST_IS_CUT) if writer.size > writer.room else parts


def _size(part: Part) -> int:
    return len(part if isinstance(part, str) else part.data)


def _fit(part: Image | File, room: int, agent: AgentSpec) -> Part:
    is_image = isinstance(part, Image)
    what = "an image" if is_image else "a file"
    if isinstance(part, File) and part.name:
        what = f"the file {part.name!s:.200}"
    if not (agent.model.images if is_image else agent.model.files):
        return f"[{what}, left out: this model takes none]"
    if len(part.data) > room:
        return f"[{what} of {len(part.data)} bytes, cut: {_LIMIT}]"
    return part


def _cut_json(text: bytes | bytearray, writer: JsonWriter) -> str:
    if writer.size <= writer.room:
        return text.decode()
    mark = _REST_IS_CUT if writer.stopped_early else f"[cut: {writer.size} bytes is {_LIMIT}]"
    return f"{text[: writer.room].decode(errors='ignore')}\n{mark}"


def _cut(text: str, room: int) -> str:
    size = jsontext.utf8_size(text)
    if size <= room:
        return text
    kept = jsontext.utf8_start(text, room)
    return f"{kept}\n[cut: {size} bytes is {_LIMIT}]"
