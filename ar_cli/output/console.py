"""Writes data to stdout and everything else to stderr, with control characters escaped."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, cast

from ar_cli.output.footer import Footer, StreamAboveFooter
from ar_cli.output.sanitise import ESCAPE_ERRORS, sanitise


class Console:
    """`write*` methods print data on stdout. `note`, `error` and `pin` print on stderr."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out = out
        self._err = err
        self._mid_line = False
        self._footer = Footer(err, _write_and_flush)
        # Stdout must be a terminal too: piped through `tee` or a pager, it could reach the same
        # screen at any moment and corrupt the footer.
        self.can_pin = out.isatty() and err.isatty() and os.environ.get("TERM", "dumb") != "dumb"

    @property
    def print_target(self) -> TextIO:
        """The stream that replaces `sys.stdout` and `sys.stderr` for the agent's own code."""
        return (
            cast(TextIO, StreamAboveFooter(self._err, self._footer)) if self.can_pin else self._err
        )

    def pin(self, lines: list[str], focus: int) -> None:
        """Show `lines` in the footer, replacing its contents. With no terminal, print them."""
        self.end_line()
        if self.can_pin:
            self._footer.set([sanitise(line) for line in lines], focus)
        else:
            self.note_lines(lines)

    def unpin(self) -> None:
        """Remove the footer, and print all its lines as ordinary output."""
        if lines := self._footer.lines:
            self._footer.set([])
            self.end_line()
            self.note_lines(lines)

    @property
    def is_terminal(self) -> bool:
        """Whether stdout is a terminal."""
        return self._out.isatty()

    def write(self, text: str) -> None:
        """Write part of an answer, keeping its newlines and tabs."""
        if safe := sanitise(text, prose=True):
            self._send(safe)

    def write_line(self, text: str) -> None:
        """Write exactly one line of data. Newlines in `text` are escaped."""
        self._send(sanitise(text) + "\n")

    def write_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write_line(line)

    def write_json(self, value: object) -> None:
        """Write `value` as one line of JSON."""
        from purra.operations.amounts import to_json  # `ar -h` must not import `purra`

        self.write_line(to_json(value))

    def write_raw(self, text: str) -> None:
        """Write `text` and a newline: byte for byte to a pipe or file, sanitised to a terminal."""
        if self.is_terminal:
            self.write(f"{text}\n")
            return
        with _silence_on_error(self._out):
            self._out.buffer.write(text.encode(errors="surrogateescape") + b"\n")
            self._out.buffer.flush()

    def end_line(self) -> None:
        """Finish the current line of stdout, if one is unfinished."""
        if self._mid_line:
            self._send("\n")

    def note(self, text: str, *, end: str = "\n") -> None:
        """Write exactly one line to stderr. Newlines in `text` are escaped."""
        # A closed stderr must not stop the answer or change the exit code.
        with suppress(OSError), self._footer.hidden(redraw=end == "\n"):
            _write_and_flush(self._err, sanitise(text) + end)

    def note_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.note(line)

    def error(self, code: str, message: str) -> None:
        self.note(f"error [{code}]: {message}")

    def _send(self, text: str) -> None:
        self._mid_line = not text.endswith("\n")
        with self._footer.hidden(redraw=not self._mid_line):
            _write_and_flush(self._out, text)


def _write_and_flush(stream: TextIO, text: str) -> None:
    with _silence_on_error(stream):
        stream.write(text.encode(stream.encoding, ESCAPE_ERRORS).decode(stream.encoding))
        stream.flush()


@contextmanager
def _silence_on_error(stream: TextIO) -> Iterator[None]:
    """If a write fails, redirect the stream to /dev/null and re-raise."""
    try:
        yield
    except OSError:
        # Python flushes the stream again at exit, and would print the same error.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
