"""Splits a response body into lines, for the parsers of `data:` streams."""


class LineSplitter:
    """Turns chunks of bytes, cut at any point, into whole lines without their line endings.

    LF always ends a line. With `universal_newlines`, so do CR and CRLF, as in server-sent events.
    The time taken is linear in the size of the body. The caller must bound the size of `partial`.
    """

    def __init__(self, *, universal_newlines: bool) -> None:
        self.partial = bytearray()  # the last line, which has not ended yet
        self.after_cr = False  # an LF at the start of the next chunk would complete a CRLF
        self._universal_newlines = universal_newlines

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that end in `chunk`."""
        if self._universal_newlines and chunk:
            if self.after_cr:
                chunk = chunk.removeprefix(b"\n")
            self.after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self.partial:
            lines[0] = bytes(self.partial) + lines[0]
            self.partial.clear()
        self.partial += rest
        return lines
