"""Escapes untrusted text from models and tools, so that it is safe to print on a terminal."""

import codecs
import json
import re
import unicodedata

# The name of an error handler for str.encode. Unlike "backslashreplace", it leaves JSON valid.
ESCAPE_ERRORS = "ar-json-escape"

_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")
# Controls, format characters (bidi overrides among them), surrogates, and Unicode's line breaks.
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Emoji and several scripts need the two zero-width joiners. Dropping CR turns CRLF into LF.
_IN_PROSE = {"\n": "\n", "\t": "\t", "\u200c": "\u200c", "\u200d": "\u200d", "\r": ""}


def sanitise(text: str, *, prose: bool = False) -> str:
    """Replace control, bidirectional and invisible characters with JSON escapes.

    The result is one line with nothing invisible, unless `prose`, which keeps newlines, tabs and
    emoji. Each character is checked on its own, so an escape sequence split between two chunks is
    caught too, and a line of JSON still decodes to the same value.
    """
    return _NOT_PRINTABLE_ASCII.sub(_in_prose if prose else _in_line, text)


def _in_prose(match: re.Match[str]) -> str:
    char = match[0]
    if char in _IN_PROSE:
        return _IN_PROSE[char]
    return _escape(char) if unicodedata.category(char) in _UNSAFE_CATEGORIES else char


def _in_line(match: re.Match[str]) -> str:
    from purra.operations.invisible import is_visible  # `ar -h` must not import `purra`

    return match[0] if is_visible(match[0]) else _escape(match[0])


def _escape(text: str) -> str:
    return json.dumps(text)[1:-1]


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _escape(error.object[error.start : error.end]), error.end


codecs.register_error(ESCAPE_ERRORS, _escape_unencodable)
