"""Parses the body of an invocation's reply into payloads. It does no I/O.

A frame is `data: `, a payload and a blank line. That looks like server-sent events, but newlines
in a payload are not escaped, so a parser for those would lose text.
"""

import re
from collections.abc import Iterator

from purra.core.values import jsontext
from purra.core.values.limits import exceeded
from purra.models.http.lines import LineSplitter

_PREFIX = b"data: "
_DONE = b"[DONE]"
# A Python handler's return value has a space after each colon, and so never matches.
_ERROR_START = re.compile(rb'\{"code":-?[1-9]\d*,"message":')


class NotAStream(ValueError):
    """The body does not begin with a frame."""


class Frames:
    """Turns chunks of the body into pieces of text. Joined by newlines, they give every payload.

    A piece is a whole payload, unless the payload contains a blank line or ends in a newline. Its
    first part looks like a whole frame, and is yielded before the rest arrives.
    """

    def __init__(self, *, may_fail: bool, max_bytes: int) -> None:
        self.done = False
        # A payload that looks like an error is held back. It is the call's error if the end marker
        # follows it, and data if anything else does.
        self.held: bytes | None = None
        self._may_fail = may_fail
        self._max_bytes = max_bytes
        self._lines = LineSplitter(universal_newlines=False)
        self._piece: bytearray | None = None  # None between pieces
        self._piece_starts_frame = False
        self._started = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for line in self._lines.feed(chunk):
            if self.done:
                return
            if line or not self._started:
                self._add_line(line)
            else:
                yield from self._end_piece()
        if not self.done:
            partial = self._lines.partial
            if not (self._started or _PREFIX.startswith(partial[: len(_PREFIX)])):
                raise NotAStream
            self._check_size(len(self._piece or b"") + len(partial) - len(_PREFIX))

    def _add_line(self, line: bytes) -> None:
        if self._piece is None and line.startswith(_PREFIX):
            self._piece = bytearray(line.removeprefix(_PREFIX))
            self._piece_starts_frame = self._started = True
        elif not self._started:
            raise NotAStream
        else:
            # Between pieces, such a line shows that the blank line before it was payload too.
            self._piece = self._piece or bytearray()
            self._piece += b"\n" + line
        self._check_size(len(self._piece))

    def _end_piece(self) -> Iterator[bytes]:
        piece, starts_frame = bytes(self._piece or b""), self._piece_starts_frame
        self._piece, self._piece_starts_frame = None, False
        if starts_frame and piece == _DONE:
            self.done = True
            return
        if self.held is not None:
            held, self.held = self.held, None
            yield held
        if starts_frame and self._may_fail and _is_error(piece):
            self.held = piece
        else:
            yield piece

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise exceeded("A payload", "stream_event_bytes", self._max_bytes)


def _is_error(payload: bytes) -> bool:
    if not _ERROR_START.match(payload):
        return False
    try:
        report = jsontext.decode(payload.decode(errors="replace"))
    except ValueError:
        return False
    return set(report) <= {"code", "message", "trace_id"}
