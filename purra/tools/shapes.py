"""From Python types to JSON Schema, and from a model's JSON back to values of those types."""

import inspect
from typing import Any, NamedTuple

import msgspec

_PLAIN = (str, int, float, bool, type(None))


class Field(NamedTuple):
    name: str
    hint: Any
    default: Any


class Keywords:
    """A function's parameters, as one JSON object. A type with no schema raises TypeError."""

    def __init__(self, fields: list[Field]) -> None:
        for field in fields:
            try:
                msgspec.json.schema(field.hint)
            except NameError as error:
                raise TypeError(f"a type inside `{field.name}` cannot be found: {error}") from None
            except (TypeError, ValueError):
                raise TypeError(
                    f"the type of `{field.name}`, {inspect.formatannotation(field.hint)}, has no "
                    "JSON form. Use plain types, a dataclass, a TypedDict or a msgspec Struct"
                ) from None
        self._type = msgspec.defstruct(
            "Arguments", list(map(_declare, fields)), kw_only=True, forbid_unknown_fields=True
        )
        self.schema = _rooted(msgspec.json.schema(self._type))

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return msgspec.structs.asdict(msgspec.convert(arguments, self._type, str_keys=True))
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None


def _declare(field: Field) -> Any:
    if field.default is inspect.Parameter.empty:
        return field.name, field.hint
    if type(field.default) in _PLAIN:
        return field.name, field.hint, field.default
    return field.name, field.hint, msgspec.field(default_factory=lambda: field.default)


def _rooted(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with its object at the top, where providers insist on finding it."""
    definitions = schema["$defs"]
    root: dict[str, Any] = definitions.pop(schema["$ref"].removeprefix("#/$defs/"))
    root.pop("title", None)
    return root | {"$defs": definitions} if definitions else root
