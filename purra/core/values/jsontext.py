"""Encodes and decodes JSON, whatever characters its strings hold.

msgspec refuses lone surrogates, which file names and cut-off provider text do contain. Those rare
values take the standard library's slower path, so that every string makes the round trip.
"""

import json
from typing import Any, TypeVar, overload

import msgspec

from purra.core.values.limits import exceeded

T = TypeVar("T")


def as_builtin(value: object) -> object:
    """msgspec refuses subclasses of the builtins, such as a template's text or NumPy's floats."""
    if isinstance(value, str):
        return str.__str__(value)
    for builtin in int, float:
        if isinstance(value, builtin):
            return builtin(value)
    raise TypeError(f"the type {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=as_builtin).encode
_UNTYPED: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def encode(value: object) -> bytes:
    """Compact JSON. NaN and the infinities, which JSON lacks, become null."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        loose = json.dumps(msgspec.to_builtins(value, enc_hook=as_builtin))
        strict = json.loads(loose, parse_constant=lambda _: None)
        return json.dumps(strict, separators=(",", ":")).encode()


@overload
def decode(data: bytes | str) -> Any: ...
@overload
def decode(data: bytes | str, decoder: msgspec.json.Decoder[T]) -> T: ...
def decode(data: bytes | str, decoder: msgspec.json.Decoder[Any] = _UNTYPED) -> Any:
    """Parse and validate JSON. Any fault in it raises ValueError."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            return msgspec.convert(json.loads(data, parse_constant=_refuse), decoder.type)
    except RecursionError:
        raise TooDeep("the JSON is nested too deeply") from None
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None


class TooDeep(ValueError):
    """The JSON is nested more deeply than Python can follow."""


def parse(data: bytes | str, *, what: str, max_depth: int) -> Any:
    """Parse JSON from outside: ValueError if malformed, `limit_exceeded` if nested too deeply."""
    try:
        value = decode(data)
    except TooDeep:
        raise exceeded(f"The nesting of {what}", "json_depth", max_depth) from None
    if len(data) > 2 * max_depth:
        check_depth(value, what=what, max_depth=max_depth)
    return value


def check_depth(value: object, *, what: str, max_depth: int) -> None:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        # By identity, or a value that holds itself twice would double each level.
        level = [
            item
            for container in {id(container): container for container in containers}.values()
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    raise exceeded(f"The nesting of {what}", "json_depth", max_depth)


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def utf8_start(text: str, size: int) -> str:
    """As much of the text as fits in `size` bytes."""
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
