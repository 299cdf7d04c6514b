"""Extracting the progress notes from a plan's JSON while it is still streaming."""

import re
from collections.abc import Callable
from contextlib import suppress

from purra.core.values import jsontext

_OPENING = re.compile(r'"notes"\s*:\s*\[')
_NOTE = re.compile(r'[\s,]*+("(?:[^"\\]|\\.)*+")', re.DOTALL)
# Notes are short and come first, so looking further would only cost time.
_MAX_CHARACTERS = 8192


class NoteParser:
    """Publishes each string of the "notes" array once it is complete. A retry starts again."""

    def __init__(self, publish: Callable[[str], None]) -> None:
        self._publish = publish
        self._attempt: int | None = None
        self._text = ""
        self._position: int | None = None

    def feed(self, fragment: str, attempt: int) -> None:
        if attempt != self._attempt:
            self._attempt, self._text, self._position = attempt, "", None
        if len(self._text) >= _MAX_CHARACTERS:
            return
        self._text += fragment[: _MAX_CHARACTERS - len(self._text)]
        if self._position is None and (opening := _OPENING.search(self._text)):
            self._position = opening.end()
        while self._position is not None and (note := _NOTE.match(self._text, self._position)):
            self._position = note.end()
            with suppress(ValueError):
                if text := jsontext.decode(note[1]).strip():
                    self._publish(text)
