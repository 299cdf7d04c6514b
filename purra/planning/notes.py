"""Picking the notes out of a plan's JSON while it is still arriving."""

import re
from collections.abc import Callable
from contextlib import suppress

from purra.core.values import jsontext

_OPENING = re.compile(r'"notes"\s*:\s*\[')
_NOTE = re.compile(r'[\s,]*+("(?:[^"\\]|\\.)*+")', re.DOTALL)
# Notes are short and come first, so looking further would only cost time.
_MOST_CHARACTERS = 8192


class Notes:
    def __init__(self, publish: Callable[[str], None]) -> None:
        self._publish = publish
        self._attempt: int | None = None
        self._text = ""
        self._place: int | None = None

    def hear(self, fragment: str, attempt: int) -> None:
        if attempt != self._attempt:
            self._attempt, self._text, self._place = attempt, "", None
        if len(self._text) >= _MOST_CHARACTERS:
            return
        self._text += fragment[: _MOST_CHARACTERS - len(self._text)]
        if self._place is None and (opening := _OPENING.search(self._text)):
            self._place = opening.end()
        while self._place is not None and (note := _NOTE.match(self._text, self._place)):
            self._place = note.end()
            with suppress(ValueError):
                if text := jsontext.decode(note[1]).strip():
                    self._publish(text)
