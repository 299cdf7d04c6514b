"""Finds the characters that a reader would not see, or that would reorder those around them."""

import json
import re

_BEYOND_ASCII = re.compile(r"[^\x00-~]")
# Letters and marks that count as printable, but have no shape.
_SHAPELESS = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\uffa0\ufe00-\ufe0f"
    r"\U000e0100-\U000e01ef]"
)


def is_visible(char: str) -> bool:
    return char.isprintable() and not _SHAPELESS.match(char)


def escape_invisible(text: str) -> str:
    """Replace each invisible character beyond ASCII with its JSON escape."""
    return _BEYOND_ASCII.sub(_escape_if_invisible, text)


def _escape_if_invisible(match: re.Match[str]) -> str:
    return match[0] if is_visible(match[0]) else json.dumps(match[0])[1:-1]
