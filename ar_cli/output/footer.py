"""Lines that stay under a terminal's output, and are redrawn in place."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_ERASE_BELOW = "\x1b[J"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Footer:
    """Draws its lines below the cursor, and erases only what is below the cursor.

    A redraw therefore never erases output that bypasses this class, such as a subprocess's.
    """

    def __init__(self, terminal: TextIO, write: Callable[[TextIO, str], None]) -> None:
        self.lines: list[str] = []
        self._terminal = terminal
        self._write = write
        self._focus = 0
        self._drawn = False
        self._lock = threading.RLock()  # a tool may print from its thread

    def set(self, lines: list[str], focus: int = 0) -> None:
        """Replace the lines, which must be sanitised. If too many, show those around `focus`."""
        with self.hidden(redraw=True):
            self.lines, self._focus = lines, focus

    @contextmanager
    def hidden(self, *, redraw: bool) -> Iterator[None]:
        """Erase the footer during a write.

        Pass `redraw=True` only if the write ends its line, so that a prompt keeps the cursor.
        """
        with self._lock:
            if self._drawn:
                self._drawn = False
                with suppress(OSError):
                    self._write(self._terminal, _ERASE_BELOW)
            yield
            if redraw and self.lines:
                with suppress(OSError):
                    self._draw()

    def _draw(self) -> None:
        height = max(1, (os.get_terminal_size(self._terminal.fileno()).lines or 24) // 2)
        first = max(0, min(self._focus - height // 2, len(self.lines) - height))
        shown = self.lines[first : first + height]
        # With wrapping off each line takes one row, however wide its characters are.
        rows = "".join(f"\r\n{line}" for line in shown)
        self._write(self._terminal, f"{_NO_WRAP}{rows}{_WRAP}\x1b[{len(shown)}A\r")
        self._drawn = True


class StreamAboveFooter:
    """A text stream for the agent's `print` calls and logging, which writes above the footer."""

    def __init__(self, terminal: TextIO, footer: Footer) -> None:
        self._terminal = terminal
        self._footer = footer

    def write(self, text: str) -> int:
        with self._footer.hidden(redraw=text.endswith("\n")):
            return self._terminal.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._terminal, name)
