"""Reads text that a person has piped in or saved: UTF-8, with or without a byte order mark."""

import codecs

from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import exceeded


def decode_text(data: bytes, what: str, *, first_line: int = 1) -> str:
    """Raises `invalid_argument`, with the line and the cause, for any other encoding."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        cause = f"line {line} has the byte 0x{error.object[error.start]:02x} ({error.reason})"
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "it starts with the byte order mark of UTF-16, as Windows PowerShell writes it"
        raise _not_utf8(what, cause) from None
    # UTF-16 with no byte order mark is often valid UTF-8, in which every second byte is zero.
    if (at := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, at)
        raise _not_utf8(what, f"line {line} has a zero byte, as UTF-16 and binary files do")
    return text


def read_message(data: bytes, most: int) -> str:
    """One message from all that was piped in, without the line ends that close it."""
    if len(data) > most:
        raise exceeded("The size of the input", "input_bytes", most)
    message = decode_text(data, "The input").rstrip("\r\n")
    if not message.strip():
        raise invalid("The message is to come from stdin, and that is empty.")
    return message


def _not_utf8(what: str, cause: str) -> PurraError:
    return invalid(
        f"{what} is not UTF-8 text: {cause}. Convert it, as with: iconv -f ENCODING -t UTF-8"
    )
