"""Finds the characters that a reader would not see, or that would reorder those around them."""

import json
import re

_BEYOND_ASCII = re.compile(r"[^\x00-~]")
# Letters and marks that count as printable, but have no shape.
_SHAPELESS = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\uffa0\ufe00-\ufe0f"
    r"\U000e0100-\U000e01ef]"
)


def escape_invisible(text: str) -> str:
    """Replace each of them beyond ASCII with its JSON escape."""

    def show(match: re.Match[str]) -> str:
        char = match[0]
        return char if char.isprintable() and not _SHAPELESS.match(char) else json.dumps(char)[1:-1]

    return _BEYOND_ASCII.sub(show, text)
