"""The way in from the user: lines and Ctrl-C, neither of which blocks the event loop."""

import asyncio
import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from ar_cli.output.console import Console

_STDIN = 0


class Keyboard:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._unread = bytearray()
        # A question that goes to a file is not seen, so both ends must be a terminal.
        self.is_terminal = os.isatty(_STDIN) and sys.stderr.isatty()

    async def read_line(self, prompt: str) -> str | None:
        """The next line, or None at the end of input. Only a terminal is shown the prompt."""
        if self.is_terminal:
            self._console.note(prompt, end="")
        chunk = bytes(self._unread)
        while b"\n" not in chunk and (chunk := await _read()):
            self._unread += chunk
        line, newline, self._unread = self._unread.partition(b"\n")
        if self.is_terminal and not newline:
            self._console.note("")
        return line.decode(errors="replace").removesuffix("\r") if line or newline else None

    async def confirm(self, question: str) -> bool | None:
        """Ask for a yes or a no. None means that the input ended first."""
        self._discard_typed()
        while (line := await self.read_line(f"{question} [y/N] ")) is not None:
            answer = line.strip().lower()
            if answer in ("y", "yes", "n", "no", ""):
                return answer.startswith("y")
        return None

    async def ask(self, prompt: str) -> str | None:
        """Ask for a line that is not blank. None means that the input ended first."""
        self._discard_typed()
        while (line := await self.read_line(prompt)) is not None and not line.strip():
            pass
        return line

    def _discard_typed(self) -> None:
        """What was typed before a question appeared is no answer to it."""
        termios.tcflush(_STDIN, termios.TCIFLUSH)
        self._unread.clear()


async def _read() -> bytes:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    try:
        loop.add_reader(_STDIN, readable.set)
    except OSError:
        pass  # a file cannot be polled, and never blocks
    else:
        try:
            await readable.wait()
        finally:
            loop.remove_reader(_STDIN)
    return os.read(_STDIN, 65536)


@contextmanager
def cancel_on_interrupt() -> Iterator[None]:
    """Within this block, one Ctrl-C cancels the current task and a second ends the process.

    asyncio.run does much the same, but only once in its life, and a chat outlives a Ctrl-C.
    """
    task = asyncio.current_task()
    assert task is not None

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        task.get_loop().call_soon_threadsafe(task.cancel)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        task.uncancel()
