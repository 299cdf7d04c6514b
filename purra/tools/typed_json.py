"""Writes a typed output, or a workflow's value, as JSON that its `Shape` loads.

A tool's result is written for a model to read instead, and so is shortened, and has secrets masked.
"""

import os
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.tools.shapes import Shape

# The packages whose other types, such as URLs and addresses, are loaded from their text.
_LOADED_FROM_TEXT = ("pydantic", "ipaddress")


def dump(shape: Shape, value: object) -> str:
    """Raises unless the text would load as that type."""
    text = jsontext.encode(to_data(value, strict=False)).decode()
    shape.load(jsontext.decode(text))
    return text


def to_data(value: object, *, strict: bool) -> Any:
    """For a secret, or a value with no JSON form, it raises TypeError if `strict`."""
    return msgspec.to_builtins(value, enc_hook=simpler_form if strict else _simpler_form_or_text)


def for_a_workflow(result: object) -> object:
    """A tool's result, with any pydantic model in the form that is read back."""
    simplified: list[object] = []

    def simplify(value: object) -> object:
        simplified.append(value)
        return simpler_form(value)

    try:
        data = msgspec.to_builtins(result, enc_hook=simplify)
    except Exception:  # it is then written as it would be for a model, which never raises
        return result
    return data if simplified else result


def simpler_form(value: Any) -> object:
    """A pydantic model's own dump follows its rules for writing, which may not be read back."""
    if getattr(type(value), "__pydantic_root_model__", False):
        return value.root
    if (fields := getattr(type(value), "model_fields", None)) is not None:
        aliases = {name: field.validation_alias for name, field in fields.items()}
        return {
            alias if isinstance(alias := aliases.get(name), str) else name: item
            for name, item in value
        }
    if _is_secret(value):
        raise TypeError(f"a {type(value).__name__} would be stored in the clear. Give it in deps")
    if isinstance(value, os.PathLike) or type(value).__module__.startswith(_LOADED_FROM_TEXT):
        return str(value)
    return jsontext.as_builtin(value)


def _simpler_form_or_text(value: Any) -> object:
    try:
        return simpler_form(value)
    except TypeError:
        return value.get_secret_value() if _is_secret(value) else str(value)


def _is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")
