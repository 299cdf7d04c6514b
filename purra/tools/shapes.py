"""From Python types to JSON Schema, and from a model's JSON back to values of those types."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec

from purra.core.values import jsontext
from purra.tools import pydantic_types

_PLAIN = (str, int, float, bool, type(None))
_REQUIRED = inspect.Parameter.empty


class Shape:
    """A type's JSON Schema, and `load`, which converts JSON data to it or raises ValueError.

    Raises TypeError if the type has no schema.
    """

    def __init__(self, hint: Any, what: str) -> None:
        self.load: Callable[[Any], Any]
        try:
            self.uses_pydantic = pydantic_types.involves_pydantic(hint)
            if self.uses_pydantic:
                schema, self.load = pydantic_types.adapt(hint)
            else:
                schema, self.load = msgspec.json.schema(hint), partial(_convert, hint)
            self.schema = _inline_root(jsontext.decode(jsontext.encode(schema)))
        except NameError as error:
            raise TypeError(f"a type inside {what} cannot be found: {error}") from None
        except (TypeError, ValueError):
            raise TypeError(
                f"the type of {what}, {inspect.formatannotation(hint)}, has no JSON form. Use "
                "plain types, a dataclass, a TypedDict, a msgspec Struct or a pydantic model"
            ) from None


class Field(NamedTuple):
    name: str
    hint: Any
    default: Any


class Keywords:
    """A function's parameters, as one JSON object. A type with no schema raises TypeError."""

    def __init__(self, fields: list[Field]) -> None:
        declared = []
        self._pydantic_fields: dict[str, tuple[Shape, Callable[[], Any]]] = {}
        for field in fields:
            hint, default = _hint_and_default(field)
            shape = Shape(hint, f"`{field.name}`")
            if shape.uses_pydantic:
                self._pydantic_fields[field.name] = shape, default or object
                declared.append((field.name, Any, msgspec.UNSET) if default else (field.name, Any))
            elif default is None:
                declared.append((field.name, hint))
            elif type(field.default) in _PLAIN:
                declared.append((field.name, hint, field.default))
            else:
                declared.append((field.name, hint, msgspec.field(default_factory=default)))
        self._type = msgspec.defstruct(
            "Arguments", declared, kw_only=True, forbid_unknown_fields=True
        )
        self.schema = _inline_root(msgspec.json.schema(self._type))
        self.schema.pop("title", None)
        for name, (shape, _) in self._pydantic_fields.items():
            own = self.schema["properties"][name] = dict(shape.schema)
            if "$defs" in own:
                self.schema.setdefault("$defs", {}).update(own.pop("$defs"))

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        keywords = msgspec.structs.asdict(_convert(self._type, arguments))
        for name, (shape, default) in self._pydantic_fields.items():
            try:
                keywords[name] = shape.load(arguments[name]) if name in arguments else default()
            except ValueError as error:
                raise ValueError(str(error).replace("at `$", f"at `$.{name}")) from None
        return keywords


def _hint_and_default(field: Field) -> tuple[Any, Callable[[], Any] | None]:
    """Return the type and a default factory. A `pydantic.Field(...)` default adds to the type."""
    value = field.default
    if pydantic_types.is_pydantic(value) and hasattr(value, "is_required"):
        default = partial(value.get_default, call_default_factory=True)
        return Annotated[field.hint, value], None if value.is_required() else default
    return field.hint, None if value is _REQUIRED else lambda: value


def _convert(hint: Any, data: Any) -> Any:
    try:
        return msgspec.convert(data, hint, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _inline_root(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline a top-level `$ref`, since providers require the object at the top of a schema."""
    if "$ref" not in schema:
        return schema
    reference, definitions = schema.pop("$ref"), schema.pop("$defs")
    name = reference.removeprefix("#/$defs/")
    root: dict[str, Any] = definitions[name] | schema
    if jsontext.encode(reference) not in jsontext.encode(definitions):  # unless it is recursive
        del definitions[name]
    return root | {"$defs": definitions} if definitions else root
