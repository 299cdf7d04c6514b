"""Shows a call's arguments with nothing hidden."""

import json
import re

from markupsafe import Markup, escape

from purra.operations.invisible import escape_invisible

_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")')
# The first choice keeps a backslash in the text from being taken for the start of an escape.
_ESCAPES = re.compile(r"\\\\|((?:\\u[0-9a-f]{4}|\\[bfrt])++|\\n)")


def as_text(value: object) -> str:
    """Indented JSON, with each invisible character as an escape. It decodes to the same value."""
    return escape_invisible(json.dumps(value, indent=2, ensure_ascii=False))


def as_markup(value: object) -> Markup:
    """`as_text`, with those escapes marked."""
    pieces = _STRING.split(as_text(value))
    # Each string is isolated, or right-to-left letters in one could reorder the numbers around it.
    return Markup().join(
        Markup('<bdi dir="ltr">{}</bdi>').format(_marked(piece)) if index % 2 else piece
        for index, piece in enumerate(pieces)
    )


def bare_markup(text: str) -> Markup:
    """A name or a note, as `as_markup` shows a string, but with no quotes around it."""
    return _marked(as_text(text)[1:-1].replace('\\"', '"'))


def has_invisible(value: object) -> bool:
    """Line breaks and tabs are not counted, since ordinary text has them."""
    return any("\\u" in it for it in _ESCAPES.findall(as_text(value)))


def _marked(text: str) -> Markup:
    def mark(match: re.Match[str]) -> str:
        if match[1] == "\\n":
            return '<span class="break">\\n</span>\n'
        return f"<mark>{match[1]}</mark>" if match[1] else match[0]

    return Markup(_ESCAPES.sub(mark, str(escape(text))))
