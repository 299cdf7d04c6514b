"""Finds the differences between two model requests."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple
from zlib import crc32

from purra.core.values import config, jsontext
from purra.core.values.messages import Message, Part, parts_of
from purra.core.values.model import ModelRequest, ToolSpec
from purra.testing.playback.differences import NOTHING, changed_part

_ABSENT = object()


class Change(NamedTuple):
    """`identity` is the same wherever this change shows again."""

    about: Literal["setting", "conversation", "limit"]
    place: str
    was: str
    now: str
    identity: object


class CommonStart:
    """The first messages of a Run's two conversations, as far as they were last found the same.

    Most requests only add to the one before, and those messages need not be compared again.
    """

    def __init__(self) -> None:
        self._was: list[Message] = []
        self._now: list[Message] = []

    def length_in(self, was: list[Message], now: list[Message]) -> int:
        known = len(self._was)
        # This is quick, since a list does not compare an item with itself.
        length = known if was[:known] == self._was and now[:known] == self._now else 0
        while length < min(len(was), len(now)) and _is_same(was[length], now[length]):
            length += 1
        self._was, self._now = was[:length], now[:length]
        return length


def changes(was: ModelRequest, now: ModelRequest, common: CommonStart) -> Iterator[Change]:
    """The limit comes last, since any other change can move it."""
    old_instructions, old_messages = _split(was)
    new_instructions, new_messages = _split(now)
    if old_instructions != new_instructions:
        yield _in_text("setting", "instructions", old_instructions, new_instructions)
    yield from _in_tools([*was.tools, *was.withheld_tools], [*now.tools, *now.withheld_tools])
    yield from _in_json("output schema", was.output_schema or _ABSENT, now.output_schema or _ABSENT)
    # Only the first message that differs, since one that comes or goes would shift all the others.
    index = common.length_in(old_messages, new_messages)
    if index < max(len(old_messages), len(new_messages)):
        number = len(was.messages) - len(old_messages) + index + 1
        old, new = (
            _in_words(it[index]) if index < len(it) else NOTHING
            for it in (old_messages, new_messages)
        )
        yield _in_text("conversation", f"message {number}", old, new)
    if was.max_generation_tokens != now.max_generation_tokens:
        limits = str(was.max_generation_tokens), str(now.max_generation_tokens)
        yield Change("limit", "max_generation_tokens", *limits, identity="limit")


def _split(request: ModelRequest) -> tuple[str, list[Message]]:
    """The instructions, less their copy of the output schema, and the other messages."""
    messages = list(request.messages)
    if not messages or messages[0].role != "system":
        return NOTHING, messages
    text = "\n".join(map(_part_in_words, parts_of(messages[0].content)))
    if request.output_schema:
        text = text.replace(jsontext.encode(request.output_schema).decode(), "(the output schema)")
    return text, messages[1:]


def _in_text(about: Literal["setting", "conversation"], place: str, was: str, now: str) -> Change:
    """A planner's prompt quotes the instructions, so only the changed part can identify it."""
    return Change(about, place, was, now, changed_part(was, now))


def _in_tools(was: Sequence[ToolSpec], now: Sequence[ToolSpec]) -> Iterator[Change]:
    old, new = {it.name: it for it in was}, {it.name: it for it in now}
    for name in old | new:
        place = f"tool {name!r}"
        if name not in old or name not in new:
            offers = ("offered" if name in it else "not offered" for it in (old, new))
            yield Change("setting", place, next(offers), next(offers), place)
            continue
        if (texts := (old[name].description, new[name].description))[0] != texts[1]:
            yield _in_text("setting", f"{place}, description", *texts)
        yield from _in_json(f"{place}, parameters", old[name].parameters, new[name].parameters)
    old_order, new_order = [it for it in old if it in new], [it for it in new if it in old]
    if old_order != new_order:
        yield Change("setting", "order of tools", ", ".join(old), ", ".join(new), "order")


def _in_json(place: str, was: Any, now: Any) -> Iterator[Change]:
    if found := _first_change(was, now, ()):
        path, old, new = found
        place = f"{place} at {'.'.join(path)}" if path else place
        yield Change("setting", place, _as_json(old), _as_json(new), place)


def _first_change(
    was: Any, now: Any, path: tuple[str, ...]
) -> tuple[tuple[str, ...], Any, Any] | None:
    """The order of keys is no change, and nor is 1 for 1.0, since an editor may rewrite either."""
    if not (isinstance(was, dict) and isinstance(now, dict)):
        if not (isinstance(was, list | tuple) and isinstance(now, list | tuple)):
            is_same = was == now and isinstance(was, bool) == isinstance(now, bool)
            return None if is_same else (path, was, now)
        if len(was) != len(now):
            return path, was, now
        was, now = dict(enumerate(was)), dict(enumerate(now))
    # A parameter that comes or goes changes `required` too, and says more.
    for key in sorted(was | now, key=lambda key: key != "properties"):
        if found := _first_change(_member(was, key), _member(now, key), (*path, str(key))):
            return found
    return None


def _member(schema: dict[Any, Any], key: object) -> Any:
    if key not in schema:
        return _ABSENT
    return config.default_of(schema) if key == "default" else schema[key]


def _as_json(value: object) -> str:
    return NOTHING if value is _ABSENT else json.dumps(value, ensure_ascii=False)


def _is_same(was: Message, now: Message) -> bool:
    return was == now or _in_words(was) == _in_words(now)


def _in_words(message: Message) -> str:
    """All but its `provider_state`, which only its gateway can read, and the ids of its calls."""
    lines = [_part_in_words(it) for it in parts_of(message.content) if it]
    lines += [f"calls {it.name} {it.arguments}" for it in message.tool_calls]
    return f"{message.role}{' (error)' * message.is_error}: " + "\n".join(lines)


def _part_in_words(part: Part) -> str:
    return part if isinstance(part, str) else f"[{part!r}, checksum {crc32(part.data):08x}]"
