"""The body of an invocation's reply, read without I/O.

It looks like server-sent events, but newlines in a payload are not escaped, so a parser for those
would lose text.
"""

import re
from collections.abc import Iterator

from purra.core.values import jsontext
from purra.core.values.limits import exceeded

_PREFIX = b"data: "
_END = b"\n\n"
_DONE = b"[DONE]"
# A Python handler's return value has a space after each colon, and so never matches.
_ERROR_START = re.compile(rb'\{"code":-?[1-9]\d*,"message":')


class NotAStream(ValueError):
    """The body does not begin with a frame."""


class Frames:
    """Yields pieces that, each followed by a newline, spell the payloads whole.

    A piece is a whole payload, unless that holds a blank line or ends in a newline: then the first
    piece has gone out before the rest can be told from the next frame.
    """

    def __init__(self, *, may_fail: bool, max_bytes: int) -> None:
        self.done = False
        # The call's error if the end marker follows it, and data if anything else does.
        self.held: bytes | None = None
        self._may_fail = may_fail
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._searched = 0
        self._started = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._buffer += chunk
        while not self.done and (found := self._next_piece()):
            piece, opens_frame = found
            if opens_frame and piece == _DONE:
                self.done = True
                return
            if self.held is not None:
                held, self.held = self.held, None
                yield held
            if opens_frame and self._may_fail and _is_error(piece):
                self.held = piece
            else:
                yield piece

    def _next_piece(self) -> tuple[bytes, bool] | None:
        buffer = self._buffer
        # After a frame, the second newline of its end is still here, in case it is payload.
        start = int(self._started)
        head = buffer[start : start + len(_PREFIX)]
        opens_frame = _PREFIX.startswith(head)
        if not (opens_frame or self._started):
            raise NotAStream
        start = start + len(_PREFIX) if opens_frame else 0
        end = buffer.find(_END, max(start, self._searched))
        if (len(buffer) - 1 if end < 0 else end) - start > self._max_bytes:
            raise exceeded("A payload", "stream_event_bytes", self._max_bytes)
        if end < 0:
            self._searched = max(len(buffer) - 1, 0)
            return None
        piece = bytes(buffer[start:end])
        del buffer[: end + 1]
        self._searched, self._started = 0, True
        return piece, opens_frame


def _is_error(payload: bytes) -> bool:
    if not _ERROR_START.match(payload):
        return False
    try:
        report = jsontext.decode(payload.decode(errors="replace"))
    except ValueError:
        return False
    return set(report) <= {"code", "message", "trace_id"}
