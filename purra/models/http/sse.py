"""Parses server-sent events, including those of servers that only nearly follow the standard.

httpx-sse does the parsing. As the standard requires, it silently drops lines that it does not know,
and that is how several servers report an error. It also has no size limit. So the body goes through
`_Normalizer` first.
"""

import re
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx
from httpx_sse import EventSource, ServerSentEvent

from purra.core.values import jsontext
from purra.core.values.limits import exceeded
from purra.models.http.lines import LineSplitter
from purra.models.http.response import Response

_BOM = b"\xef\xbb\xbf"
_CR, _LF = b"\r\n"  # `in` finds an integer several times as fast as it finds bytes.
_FIELDS = (b"data", b"event", b"id", b"retry")
_LOOKS_LIKE_ERROR = re.compile(rb"error|exception|<html", re.IGNORECASE)


class EventStream:
    """The events of a response. An error that is not framed as an event becomes one, "error"."""

    def __init__(self, response: Response, max_event_bytes: int) -> None:
        self._response = response
        self._body = _NormalizedBody(response, _Normalizer(max_event_bytes))
        # Servers mislabel their streams, so the original Content-Type is ignored.
        headers = {"content-type": "text/event-stream; charset=utf-8"}
        normalized = httpx.Response(response.status, headers=headers, stream=self._body)
        self._events = EventSource(normalized).aiter_sse()

    def __aiter__(self) -> AsyncIterator[ServerSentEvent]:
        return self._events

    async def aclose(self) -> None:
        """Close the response."""
        # httpx-sse and httpx nest generators without closing them, which would cost a task for
        # each when they are collected. Running them to their end does no I/O now.
        # It can fail if the loop's shutdown or the garbage collector is closing them already.
        self._body.ended = True
        with suppress(RuntimeError, ValueError):
            async for _ in self._events:
                pass
        await self._response.aclose()


class _NormalizedBody(httpx.AsyncByteStream):
    """The body of a response, rewritten as standard events."""

    def __init__(self, response: Response, normalizer: "_Normalizer") -> None:
        self.ended = False
        self._response = response
        self._normalizer = normalizer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self.ended:
            chunk = await self._response.read()
            self.ended = not chunk
            yield self._normalizer.feed(chunk) if chunk else self._normalizer.end()


class _Normalizer:
    """Rewrites a body's bytes, however they are split, as standard events of bounded size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lines = LineSplitter(universal_newlines=True)
        self._size = 0  # of the current event
        self._data: list[bytes] = []  # its data lines
        self._is_error_event = False
        self._stray = bytearray()  # lines that are not a field of any event
        self._seen_event = False

    def feed(self, chunk: bytes) -> bytes:
        lines = self._lines
        if (
            chunk.startswith(b"data: ")
            and chunk.find(b"\n") == len(chunk) - 2
            and chunk[-1] == _LF
            and len(chunk) <= self._max_bytes
            and not (lines.partial or lines.after_cr or self._size or self._stray or _CR in chunk)
        ):
            self._seen_event = True
            return chunk  # The usual case: exactly one whole event.

        normalized = b"".join([self._line(line) for line in lines.feed(chunk)])
        self._check_size(len(lines.partial))
        return normalized

    def end(self) -> bytes:
        """Return what is left when the body ends. An event that was cut short is dropped."""
        normalized = self._line(bytes(self._lines.partial)) if self._lines.partial else b""
        data = b"\n".join(self._data)
        if self._is_error_event or data.strip() == b"[DONE]" or _is_json(data):
            normalized += self._end_event()
        elif self._data:
            return b""
        return normalized + self._end_stray(last=True)

    def _line(self, line: bytes) -> bytes:
        if not line:
            return self._end_event()
        line = line.removeprefix(_BOM)
        name, _, value = line.partition(b":")
        if not name:
            self._check_size(len(line))
            return b""
        if name not in _FIELDS:
            return self._stray_line(line)
        self._seen_event = True
        before = self._end_stray(last=False) if self._stray else b""
        if name == b"data":
            # Some servers leave out the blank line between events.
            if len(self._data) == 1 and _is_json(self._data[0]):
                before += self._end_event()
            self._data.append(value)
        elif name == b"event":
            if len(self._data) == 1 and self._size > len(self._data[0]) + len(b"data:"):
                before += self._end_event()
            self._is_error_event = value.strip() == b"error"
        else:
            self._check_size(len(line))
            return before  # Ids and retry times are for reconnecting, which we never do.
        self._size += len(line)
        self._check_size(self._size)
        return before + line + b"\n"

    def _stray_line(self, line: bytes) -> bytes:
        self._check_size(len(self._stray) + len(line))
        if not self._stray:
            if line.startswith(b"error:"):
                return self._end_event() + _event(b"error", line.removeprefix(b"error:"))
            if line.startswith(b"{") and _is_json(line):
                self._seen_event = True
                return self._end_event() + _event(b"message", line)
        self._stray += line + b"\n"
        return b""

    def _end_event(self) -> bytes:
        self._size = 0
        self._data.clear()
        self._is_error_event = False
        return b"\n"

    def _end_stray(self, *, last: bool) -> bytes:
        text = bytes(self._stray).strip()
        self._stray.clear()
        if _is_json(text):
            return self._end_event() + _event(b"message", text)
        cut_short = text.startswith((b"{", b"[")) or any(f.startswith(text) for f in _FIELDS)
        if _LOOKS_LIKE_ERROR.search(text) or (last and not self._seen_event and not cut_short):
            return self._end_event() + _event(b"error", text)
        return b""  # Padding, or a field that we do not know.

    def _check_size(self, size: int) -> None:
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
        return isinstance(error, jsontext.TooDeep)  # The parser then reports `json_depth`.
    return True
