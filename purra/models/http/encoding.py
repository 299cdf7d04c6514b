"""Encodes request bodies and decodes events, with checks on JSON depth and Unicode surrogates."""

import json
from typing import TypeVar

import msgspec

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.core.values.limits import Limits, exceeded
from purra.models.http.errors import ErrorInStream

T = TypeVar("T")

HEARTBEATS = ("ping", "keepalive", "keep-alive", "heartbeat")

# Providers' own event JSON is about half this deep, so a lower `json_depth` must not refuse it.
_ENVELOPE_DEPTH = 16

_encode = msgspec.json.Encoder().encode


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs, and replace a lone surrogate with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class SurrogateBuffer:
    """Applies `fix_surrogates` to streamed text, where a pair may be split between two pieces."""

    def __init__(self) -> None:
        self._high_surrogate = ""

    def feed(self, piece: str) -> str:
        text, self._high_surrogate = self._high_surrogate + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._high_surrogate = text[:-1], text[-1]
        return fix_surrogates(text)

    def end(self) -> str:
        return fix_surrogates(self._high_surrogate)


def encode_body(body: object) -> bytes:
    """Encode as JSON, replacing lone surrogates."""
    try:
        return _encode(body)
    except UnicodeEncodeError:
        # Escaping a lone surrogate is not enough: servers refuse the escape too.
        return fix_surrogates(
            json.dumps(json.loads(jsontext.encode(body)), ensure_ascii=False)
        ).encode()


def decode_event(data: str, decoder: msgspec.json.Decoder[T], limits: Limits) -> T:
    """Decode an event's data. Anything else is taken to be the server's error message."""
    if len(data) > 2 * limits.json_depth:
        check_nesting(data, "an event in the model's reply", limits, min_limit=_ENVELOPE_DEPTH)
    try:
        return jsontext.decode(data, decoder)
    except ValueError:
        raise ErrorInStream(data) from None


def check_nesting(text: str, what: str, limits: Limits, *, min_limit: int = 0) -> None:
    """Raise `limit_exceeded` if JSON is nested too deeply. Invalid JSON passes unnoticed."""
    depth = max(limits.json_depth, min_limit)
    if text.count("{") + text.count("[") <= depth:
        return
    try:
        jsontext.parse(text, what=what, max_depth=depth)
    except PurraError:
        raise exceeded(f"The nesting of {what}", "json_depth", limits.json_depth) from None
    except ValueError:
        pass
