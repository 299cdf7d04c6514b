"""Text and JSON on their way to and from a provider."""

import json
from typing import TypeVar

import msgspec

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.core.values.limits import Limits, exceeded
from purra.models.http.errors import StreamFault

T = TypeVar("T")

HEARTBEATS = ("ping", "keepalive", "keep-alive", "heartbeat")

# The providers' own envelopes are about half this deep, and a low limit is not meant for them.
_ENVELOPE_DEPTH = 16

_encode = msgspec.json.Encoder().encode


def mend(text: str) -> str:
    """Join surrogate pairs, and replace a lone surrogate with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Mender:
    """Mends text that comes in pieces, where a pair's halves may be in different pieces."""

    def __init__(self) -> None:
        self._half = ""

    def feed(self, piece: str) -> str:
        text, self._half = self._half + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        return mend(text)

    def end(self) -> str:
        return mend(self._half)


def encode_body(body: object) -> bytes:
    try:
        return _encode(body)
    except UnicodeEncodeError:
        # Escaping a lone surrogate is not enough: servers refuse the escape too.
        return mend(json.dumps(json.loads(jsontext.encode(body)), ensure_ascii=False)).encode()


def decode_event(data: str, decoder: msgspec.json.Decoder[T], limits: Limits) -> T:
    if len(data) > 2 * limits.json_depth:
        check_nesting(data, "an event in the model's reply", limits, least=_ENVELOPE_DEPTH)
    try:
        return jsontext.decode(data, decoder)
    except ValueError:
        raise StreamFault(data) from None


def check_nesting(text: str, what: str, limits: Limits, *, least: int = 0) -> None:
    """Refuse JSON that is nested too deeply. Whether it is JSON at all is left to its reader."""
    depth = max(limits.json_depth, least)
    if text.count("{") + text.count("[") <= depth:
        return
    try:
        jsontext.parse(text, what=what, max_depth=depth)
    except PurraError:
        raise exceeded(f"The nesting of {what}", "json_depth", limits.json_depth) from None
    except ValueError:
        pass
