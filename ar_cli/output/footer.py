"""Lines that stay under a terminal's output, and are redrawn in place."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_ERASE_BELOW = "\x1b[J"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Footer:
    """The cursor rests above the lines, and only what is below it is ever erased.

    So output that we never see, such as a subprocess's, cannot be wiped out by a redraw.
    """

    def __init__(self, terminal: TextIO, put: Callable[[TextIO, str], None]) -> None:
        self.lines: list[str] = []
        self._terminal = terminal
        self._put = put
        self._focus = 0
        self._drawn = False
        self._lock = threading.RLock()  # a tool may print from its thread

    def set(self, lines: list[str], focus: int = 0) -> None:
        """`lines` are sanitised. If they do not all fit, those around `focus` are shown."""
        with self.lifted(redraw=True):
            self.lines, self._focus = lines, focus

    @contextmanager
    def lifted(self, *, redraw: bool) -> Iterator[None]:
        """Make way for a write. Redraw only after one that ends its line, so not at a prompt."""
        with self._lock:
            if self._drawn:
                self._drawn = False
                with suppress(OSError):
                    self._put(self._terminal, _ERASE_BELOW)
            yield
            if redraw and self.lines:
                with suppress(OSError):
                    self._draw()

    def _draw(self) -> None:
        room = max(1, (os.get_terminal_size(self._terminal.fileno()).lines or 24) // 2)
        first = max(0, min(self._focus - room // 2, len(self.lines) - room))
        shown = self.lines[first : first + room]
        # With wrapping off each line takes one row, however wide its characters are.
        rows = "".join(f"\r\n{line}" for line in shown)
        self._put(self._terminal, f"{_NO_WRAP}{rows}{_WRAP}\x1b[{len(shown)}A\r")
        self._drawn = True


class AboveFooter:
    """The terminal, as the agent's own code gets it for `print` and logging."""

    def __init__(self, terminal: TextIO, footer: Footer) -> None:
        self._terminal = terminal
        self._footer = footer

    def write(self, text: str) -> int:
        with self._footer.lifted(redraw=text.endswith("\n")):
            return self._terminal.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._terminal, name)
