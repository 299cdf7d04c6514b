"""Server-sent events from servers that only nearly follow the standard.

httpx-sse does the parsing. It silently drops what the standard tells it to, which includes the way
several servers report an error, and it has no size limit. `_Repair` stands ahead of it.
"""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, ClassVar, Self, cast

from httpx_sse import EventSource, ServerSentEvent

from purra.core.values import jsontext
from purra.core.values.limits import exceeded

_BOM = b"\xef\xbb\xbf"
_CR, _LF = b"\r\n"  # `in` finds an integer several times as fast as it finds bytes.
_FIELDS = (b"data", b"event", b"id", b"retry")
_TROUBLE = re.compile(rb"error|exception|<html", re.IGNORECASE)


def read_events(
    read: Callable[[], Awaitable[bytes]], max_bytes: int
) -> AsyncGenerator[ServerSentEvent, None]:
    """The events of a body. An error outside the standard's framing is an event named "error"."""
    return EventSource(cast(Any, _Body(read, _Repair(max_bytes)))).aiter_sse()


class _Body:
    """As much of a response as httpx-sse uses."""

    # Servers mislabel their streams, so the content decides and not the real header.
    headers: ClassVar = {"content-type": "text/event-stream"}

    def __init__(self, read: Callable[[], Awaitable[bytes]], repair: "_Repair") -> None:
        self._read = read
        self._repair = repair
        self._ended = False

    def aiter_text(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if self._ended:
            raise StopAsyncIteration
        chunk = await self._read()
        self._ended = not chunk
        # Whole lines, so no character is ever split.
        return (self._repair.feed(chunk) if chunk else self._repair.end()).decode(errors="replace")


class _Repair:
    """Turns a body's bytes, however they are split, into standard events of bounded size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._partial = bytearray()  # a line that has not ended
        self._after_cr = False
        self._size = 0  # of the event that has not ended
        self._data: list[bytes] = []  # its data lines
        self._named_error = False
        self._stray = bytearray()  # lines that are no field
        self._is_stream = False

    def feed(self, chunk: bytes) -> bytes:
        if (
            chunk.startswith(b"data: ")
            and chunk.find(b"\n") == len(chunk) - 2
            and chunk[-1] == _LF
            and len(chunk) <= self._max_bytes
            and not (self._partial or self._size or self._stray or self._after_cr or _CR in chunk)
        ):
            self._is_stream = True
            return chunk  # The usual case: exactly one whole event.

        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        repaired = b"".join([self._line(line) for line in lines])
        self._partial += rest
        self._check(len(self._partial))
        return repaired

    def end(self) -> bytes:
        """What is left when the body ends. An event that was cut short is dropped."""
        repaired = self._line(bytes(self._partial)) if self._partial else b""
        data = b"\n".join(self._data)
        if self._named_error or data.strip() == b"[DONE]" or _is_json(data):
            repaired += self._end_event()
        elif self._data:
            return b""
        return repaired + self._end_stray(last=True)

    def _line(self, line: bytes) -> bytes:
        if not line:
            return self._end_event()
        line = line.removeprefix(_BOM)
        name, _, value = line.partition(b":")
        if not name:
            self._check(len(line))
            return b""
        if name not in _FIELDS:
            return self._stray_line(line)
        self._is_stream = True
        before = self._end_stray(last=False) if self._stray else b""
        if name == b"data":
            # Some servers leave out the blank line between events.
            if len(self._data) == 1 and _is_json(self._data[0]):
                before += self._end_event()
            self._data.append(value)
        elif name == b"event":
            if len(self._data) == 1 and self._size > len(self._data[0]) + len(b"data:"):
                before += self._end_event()
            self._named_error = value.strip() == b"error"
        else:
            self._check(len(line))
            return before  # Ids and retry times are for reconnecting, which a model call cannot.
        self._size += len(line)
        self._check(self._size)
        return before + line + b"\n"

    def _stray_line(self, line: bytes) -> bytes:
        self._check(len(self._stray) + len(line))
        if not self._stray:
            if line.startswith(b"error:"):
                return self._end_event() + _event(b"error", line.removeprefix(b"error:"))
            if line.startswith(b"{") and _is_json(line):
                self._is_stream = True
                return self._end_event() + _event(b"message", line)
        self._stray += line + b"\n"
        return b""

    def _end_event(self) -> bytes:
        self._size = 0
        self._data.clear()
        self._named_error = False
        return b"\n"

    def _end_stray(self, *, last: bool) -> bytes:
        text = bytes(self._stray).strip()
        self._stray.clear()
        if _is_json(text):
            return self._end_event() + _event(b"message", text)
        cut_short = text.startswith((b"{", b"[")) or any(f.startswith(text) for f in _FIELDS)
        if _TROUBLE.search(text) or (last and not self._is_stream and not cut_short):
            return self._end_event() + _event(b"error", text)
        return b""  # Padding, or a field that we do not know.

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            raise exceeded("An event in the model's reply", "stream_event_bytes", self._max_bytes)


def _event(name: bytes, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, data.replace(b"\n", b"\ndata: "))


def _is_json(text: bytes) -> bool:
    if not text.rstrip().endswith((b"}", b"]")):
        return False
    try:
        jsontext.decode(text.decode(errors="replace"))
    except ValueError as error:
        return isinstance(error, jsontext.TooDeep)  # Let through, to be refused by name.
    return True
