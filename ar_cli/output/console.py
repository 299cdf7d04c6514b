"""The way out to the user: data on stdout, all else on stderr, and text sanitised."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, cast

from ar_cli.output.footer import AboveFooter, Footer
from ar_cli.output.sanitise import ESCAPE_ERRORS, sanitise


class Console:
    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out = out
        self._err = err
        self._mid_line = False
        self._footer = Footer(err, _put)
        # A piped answer may reach the same screen at any moment, by way of `tee` or a pager.
        self.can_pin = out.isatty() and err.isatty() and os.environ.get("TERM", "dumb") != "dumb"

    @property
    def aside(self) -> TextIO:
        """Where code that is not ours may print."""
        return cast(TextIO, AboveFooter(self._err, self._footer)) if self.can_pin else self._err

    def pin(self, lines: list[str], focus: int) -> None:
        """Keep lines under the output, in place of the last ones. Failing that, print them."""
        self.end_line()
        if self.can_pin:
            self._footer.set([sanitise(line) for line in lines], focus)
        else:
            for line in lines:
                self.note(line)

    def unpin(self) -> None:
        """Print the pinned lines whole, for good."""
        if lines := self._footer.lines:
            self._footer.set([])
            self.end_line()
            for line in lines:
                self.note(line)

    @property
    def is_terminal(self) -> bool:
        """Whether the data goes to a terminal."""
        return self._out.isatty()

    def write(self, text: str) -> None:
        """A piece of the answer."""
        if safe := sanitise(text, prose=True):
            self._send(safe)

    def write_line(self, text: str) -> None:
        """One line of data, whatever it holds."""
        self._send(sanitise(text) + "\n")

    def write_raw(self, text: str) -> None:
        """Data and a newline: the very bytes for a program, but sanitised for a terminal."""
        if self.is_terminal:
            self.write(f"{text}\n")
            return
        with _failing_once(self._out):
            self._out.buffer.write(text.encode(errors="surrogateescape") + b"\n")
            self._out.buffer.flush()

    def end_line(self) -> None:
        if self._mid_line:
            self._send("\n")

    def note(self, text: str, *, end: str = "\n") -> None:
        """One line for the person, whatever it holds."""
        # With nobody reading the notes, the answer and the exit code are still wanted.
        with suppress(OSError), self._footer.lifted(redraw=end == "\n"):
            _put(self._err, sanitise(text) + end)

    def error(self, code: str, message: str) -> None:
        self.note(f"error [{code}]: {message}")

    def _send(self, text: str) -> None:
        self._mid_line = not text.endswith("\n")
        with self._footer.lifted(redraw=not self._mid_line):
            _put(self._out, text)


def _put(stream: TextIO, text: str) -> None:
    with _failing_once(stream):
        stream.write(text.encode(stream.encoding, ESCAPE_ERRORS).decode(stream.encoding))
        stream.flush()


@contextmanager
def _failing_once(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError:
        # Python flushes again as it exits, and would complain of the same failure.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
