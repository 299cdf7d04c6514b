"""Records the defaults that a tool's schema does not show, so that a change in one is noticed."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from inspect import Parameter
from uuid import UUID

import msgspec

from purra.core.values.config import digest
from purra.tools import pydantic_types

# A default of these types, or a path, is often made on import, and so differs between processes.
_UNSTABLE = datetime, date, time, UUID


def digests(parameters: Iterable[Parameter]) -> dict[str, str] | None:
    """By name. One that is unstable, comes from a factory or has no JSON form is left out."""
    found = {}
    for parameter in parameters:
        value = parameter.default
        if pydantic_types.is_field(value):
            value = (
                Parameter.empty if value.default_factory or value.is_required() else value.default
            )
        if value is not Parameter.empty:
            with suppress(TypeError, ValueError, RecursionError):
                data = msgspec.to_builtins(
                    value, builtin_types=_UNSTABLE, order="deterministic", enc_hook=_as_data
                )
                found[parameter.name] = digest(data)
    return found or None


def _as_data(value: object) -> object:
    if dump := getattr(value, "model_dump", None):
        return dump()
    raise TypeError(type(value).__name__)
