"""The values that pass in and out of a workflow's function, and the JSON that they are stored as.

The function is always given what was read back from that JSON, so it sees the same value before a
restart as after one.
"""

import math
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec

from purra.core.values import jsontext
from purra.tools import typed_json
from purra.tools.shapes import Shape

# What functions such as `uuid4` and `datetime.now` return. They have no annotation to go by.
_KNOWN_TYPES = {it.__name__: it for it in (UUID, datetime, date, time, timedelta, Decimal, bytes)}
_TYPE_KEY = "$type"
_SCALARS = str, int, float, bool, type(None)


def to_json(value: object) -> str:
    """Raises ValueError if any part of it has no JSON form."""
    try:
        return jsontext.encode(typed_json.to_data(value, strict=True)).decode()
    except (TypeError, RecursionError) as error:
        raise ValueError("it contains itself" if type(error) is RecursionError else error) from None


def dump(shape: Shape, value: object) -> str:
    """The JSON from which `load` gives the value back. Raises ValueError if it would not."""
    if shape.schema:
        text = to_json(value)
        try:
            load(shape, text)
        except ValueError as error:
            raise ValueError(f"it does not fit its annotation: {error}") from None
        return text
    if (name := type(value).__name__) in _KNOWN_TYPES and type(value) is _KNOWN_TYPES[name]:
        return to_json({_TYPE_KEY: name, "value": value})
    text = to_json(value)
    if (odd := _first_not_plain(value)) is not None:
        raise ValueError(f"with no annotation, its {type(odd).__name__} would not keep its type")
    return to_json({_TYPE_KEY: None, "value": value}) if _is_tagged(value) else text


def load(shape: Shape, text: str) -> Any:
    """Raises ValueError if it does not fit."""
    data = jsontext.decode(text)
    if not shape.schema and _is_tagged(data):
        return msgspec.convert(data["value"], _KNOWN_TYPES.get(str(data[_TYPE_KEY]), Any))
    try:
        return shape.load(data) if shape.schema else data
    except Exception as error:  # a type's own validator can raise anything
        raise ValueError(f"{error!s:.500}") from None


def digest(arguments: object) -> str:
    """The same in each process, whatever the order of a set. An odd object counts as its type."""
    try:
        data = _SORTING_ENCODER.encode(arguments)
    except (TypeError, ValueError, RecursionError):  # such as a set that cannot be sorted
        data = b""
        with suppress(TypeError, RecursionError):
            data = _unordered(msgspec.to_builtins(arguments, enc_hook=_comparable, str_keys=True))
    return sha256(data).hexdigest()[:16]


def _comparable(value: object) -> object:
    try:
        return typed_json.simpler_form(value)
    except TypeError:
        return type(value).__name__


_SORTING_ENCODER = msgspec.json.Encoder(enc_hook=_comparable, order="deterministic")


def _unordered(data: object) -> bytes:
    """A set has become a list by now, so the order of each list is left out."""
    if isinstance(data, dict):
        items = (jsontext.encode(key) + _unordered(item) for key, item in data.items())
        return b"{" + b",".join(sorted(items)) + b"}"
    if isinstance(data, list | tuple):
        return b"[" + b",".join(sorted(map(_unordered, data))) + b"]"
    return jsontext.encode(data)


def _is_tagged(data: object) -> bool:
    return isinstance(data, dict) and data.keys() == {_TYPE_KEY, "value"}


def _first_not_plain(value: object) -> object:
    """The first part of it that JSON would not give back. A tuple passes for a list."""
    parts = [value]
    for part in parts:
        if type(part) is dict and all(type(key) is str for key in part):
            parts += part.values()
        elif type(part) is list or type(part) is tuple:
            parts += part
        elif type(part) not in _SCALARS or (type(part) is float and not math.isfinite(part)):
            return part
    return None
