"""Cuts the tool results of one turn, when they are too large for the context window."""

from collections.abc import Sequence
from dataclasses import replace

from purra.core.values import tokens
from purra.core.values.messages import File, Message, Part, decode_text_file, is_text_file, parts_of

_MARK = "\n[cut: the rest of this result does not fit the context window]"


def cut_to_fit(results: Sequence[Message], room: int) -> list[Message]:
    """The results within about `room` tokens. Small ones stay whole, and the rest share alike."""
    sizes = sorted(map(tokens.of_message, results))
    for done, size in enumerate(sizes):
        if size > (share := room // (len(sizes) - done)):
            return [_cut(it, share) if tokens.of_message(it) > share else it for it in results]
        room -= size
    return list(results)


def _cut(result: Message, most_tokens: int) -> Message:
    room = most_tokens - tokens.of_message(replace(result, content=_MARK))
    kept: list[Part] = []
    for part in parts_of(result.content):
        if tokens.of_part(part) > room:
            kept.append(tokens.start_of(_text_of(part), room) + _MARK)
            break
        kept.append(part)
        room -= tokens.of_part(part)
    cut = replace(result, content=str(kept[0]) if len(kept) == 1 else tuple(kept))
    return min(result, cut, key=tokens.of_message)


def _text_of(part: Part) -> str:
    if isinstance(part, File) and is_text_file(part):
        return decode_text_file(part)
    return part if isinstance(part, str) else ""
