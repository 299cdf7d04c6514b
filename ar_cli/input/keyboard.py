"""Reads lines and answers from stdin without blocking the event loop."""

import asyncio
import os
import sys
import termios
import time

from ar_cli.output.console import Console
from purra.core.values.errors import PurraError
from purra.core.values.limits import Limits, exceeded
from purra.operations.text_input import decode_text

_STDIN = 0
# A timer may fire a little early, and the store must then agree that the time has passed.
_LATE_S = 0.05
# After a question has closed by itself, a key that was meant for it must not answer the next.
_REACTION_S = 1.0


class Keyboard:
    """Stdin, which may be a terminal, a pipe or a file. Prompts are written to stderr."""

    def __init__(self, console: Console, limits: Limits | None = None) -> None:
        self._console = console
        self._max_line_bytes = (limits or Limits()).input_bytes
        self._lines_read = 0
        self._unread = bytearray()
        self._next_question_at = 0.0
        # Nobody would see a prompt if stderr were redirected, so it must be a terminal too.
        self.is_terminal = os.isatty(_STDIN) and sys.stderr.isatty()

    async def read_line(self, prompt: str) -> str | None:
        """The next line, or None at the end of input. The prompt is shown only on a terminal.

        A line that is not UTF-8 is asked for again there. From a pipe, it raises PurraError.
        """
        while (line := await self._read_bytes(prompt)) is not None:
            self._lines_read += 1
            try:
                text = decode_text(line, "The input", first_line=self._lines_read)
                return text.removesuffix("\r")
            except PurraError as error:
                if not self.is_terminal:
                    raise
                self._console.error(error.code, error.message)
        return None

    async def _read_bytes(self, prompt: str) -> bytes | None:
        if self.is_terminal:
            self._console.note(prompt, end="")
        chunk = bytes(self._unread)
        while b"\n" not in chunk and (chunk := await _read()):
            if len(self._unread) > self._max_line_bytes:
                raise exceeded("A line of the input", "input_bytes", self._max_line_bytes)
            self._unread += chunk
        line, newline, self._unread = self._unread.partition(b"\n")
        if self.is_terminal and not newline:
            self._console.note("")
        return bytes(line) if line or newline else None

    async def confirm(self, question: str, *, within_s: float | None = None) -> bool | None:
        """Ask for a yes or a no. None means that the input ended first.

        After `within_s` the question is closed, and this raises TimeoutError.
        """
        try:
            async with asyncio.timeout(None if within_s is None else within_s + _LATE_S):
                return await self._confirm(question)
        except TimeoutError:
            self.close_question()
            raise

    def close_question(self) -> None:
        """End a question that has not been answered, and drop what was typed for it."""
        termios.tcflush(_STDIN, termios.TCIFLUSH)
        self._next_question_at = time.monotonic() + _REACTION_S
        self._console.note("")

    async def _confirm(self, question: str) -> bool | None:
        await self._discard_type_ahead()
        while (line := await self.read_line(f"{question} [y/N] ")) is not None:
            answer = line.strip().lower()
            if answer in ("y", "yes", "n", "no", ""):
                return answer.startswith("y")
        return None

    async def ask(self, prompt: str) -> str | None:
        """Ask for a line that is not blank. None means that the input ended first."""
        await self._discard_type_ahead()
        while (line := await self.read_line(prompt)) is not None and not line.strip():
            pass
        return line

    async def _discard_type_ahead(self) -> None:
        """Drop type-ahead, so that it is not taken as the answer to a question not yet seen."""
        await asyncio.sleep(self._next_question_at - time.monotonic())
        termios.tcflush(_STDIN, termios.TCIFLUSH)
        self._unread.clear()


async def _read() -> bytes:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    try:
        loop.add_reader(_STDIN, readable.set)
    except OSError:
        pass  # a regular file cannot be polled, and never blocks
    else:
        try:
            await readable.wait()
        finally:
            loop.remove_reader(_STDIN)
    return os.read(_STDIN, 65536)
