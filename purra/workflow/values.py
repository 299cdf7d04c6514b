"""The values that pass in and out of a workflow's function, and the JSON that they are stored as.

The function is always given what was read back from that JSON, so it sees the same value before a
restart as after one.
"""

import math
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec

from purra.core.values import config, jsontext
from purra.tools import typed_json
from purra.tools.shapes import Shape

# What functions such as `uuid4` and `datetime.now` return. They have no annotation to go by.
_KNOWN_TYPES = {it.__name__: it for it in (UUID, datetime, date, time, timedelta, Decimal, bytes)}
_TYPE_KEY = "$type"
_SCALARS = str, int, float, bool, type(None)


def shape_of(hint: Any, what: str) -> Shape:
    """Raises TypeError if a value of this type might not be read back as it was."""
    shape = Shape(hint, what)
    check_unions(shape.schema, what)
    return shape


def check_unions(schema: dict[str, Any], what: str) -> None:
    """Raise TypeError if two classes of a union have the same fields."""
    definitions, parts = schema.get("$defs", {}), [schema]
    for part in parts:
        names = [it.get("$ref", "").rpartition("/")[2] for it in _members(part)]
        forms = [config.without_prose(definitions[it]) for it in names if it in definitions]
        if any(it.get("properties") is not None and forms.count(it) > 1 for it in forms):
            raise TypeError(
                f"the classes of a union in {what} have the same fields, so JSON cannot tell them "
                'apart. Give each a field such as `kind: Literal["approved"] = "approved"`'
            )
        parts += [it for it in (*part.values(), *_members(part)) if isinstance(it, dict)]


def _members(schema: dict[str, Any]) -> list[dict[str, Any]]:
    members = schema.get("anyOf")
    return [it for it in members if isinstance(it, dict)] if isinstance(members, list) else []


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
            copy = load(shape, text)
        except ValueError as error:
            raise ValueError(f"it does not fit its annotation: {error}") from None
        is_model = hasattr(type(value), "model_fields") and type(copy) is type(value)
        if is_model and dict(load(shape, to_json(copy))) != dict(copy):
            raise ValueError("a validator of its type changes it each time that it is read back")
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
        data = _canonical(arguments)
    except RecursionError:  # it contains itself
        data = b""
    return sha256(data).hexdigest()[:16]


def _comparable(value: Any) -> object:
    """A model's unset fields are left out, so that one with a default can be added to it."""
    if hasattr(type(value), "model_fields_set"):
        return {name: item for name, item in value if name in value.model_fields_set}
    try:
        return typed_json.simpler_form(value)
    except TypeError:
        return type(value).__name__


_SORTING_ENCODER = msgspec.json.Encoder(enc_hook=_comparable, order="sorted")


def _canonical(value: Any) -> bytes:
    """msgspec cannot sort every set, nor keys that are not strings, nor encode every string."""
    with suppress(TypeError, ValueError):
        return _SORTING_ENCODER.encode(value)
    if isinstance(value, str):
        return jsontext.encode(value)
    if isinstance(value, dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return b"{" + b",".join(sorted(map(_canonical, items))) + b"}"
    if isinstance(value, list | tuple):
        return b"[" + b",".join(map(_canonical, value)) + b"]"
    if is_dataclass(value):
        return _canonical({it.name: getattr(value, it.name, None) for it in fields(value)})
    is_struct = isinstance(value, msgspec.Struct)
    return _canonical(msgspec.structs.asdict(value) if is_struct else _comparable(value))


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
