"""From Python types to JSON Schema, and from a model's JSON back to values of those types."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec

from purra.core.values import jsontext
from purra.tools import former_schemas, hints, lax_values, pydantic_types
from purra.tools.conversions import Converter
from purra.tools.definitions import Definitions, Schema, inline_root
from purra.tools.forms import Misfit
from purra.tools.signature import Field


class Shape:
    """A type's JSON Schema, and `load`, which converts JSON data to it or raises ValueError.

    Raises TypeError if the type has no schema.
    """

    def __init__(self, hint: Any, what: str) -> None:
        self.hint = hint
        reader, definitions = hints.Reader(), Definitions()
        try:
            self.uses_pydantic = pydantic_types.involves_pydantic(hint)
            self._form = reader.read(hint)
            schema = definitions.attach(self._form.schema(definitions))
            # The schema with its root still behind a `$ref`, to go inside another.
            self.part: Schema = jsontext.decode(jsontext.encode(schema))
        except NameError as error:
            raise TypeError(f"a type inside {what} cannot be found: {error}") from None
        except (RecursionError, TypeError, ValueError):
            raise TypeError(
                f"the type of {what}, {inspect.formatannotation(hint)}, has no JSON form. Use "
                "plain types, a dataclass, a TypedDict, a msgspec Struct or a pydantic model"
            ) from None
        self.schema = inline_root(self.part)
        self.suits_msgspec = not reader.exceeds_msgspec and _msgspec_takes(hint)
        self.has_times, self.is_lax = reader.has_times, reader.is_lax
        self.reads_raw_data = reader.reads_raw_data

    @cached_property
    def former_schema(self) -> Schema:
        """The schema that release 0.1 gave this type, or today's if it gave none."""
        return former_schemas.of_type(self.hint) or self.schema

    @cached_property
    def converter(self) -> Converter:
        return Converter(self.schema, drops_unknown=True)

    def load(self, data: Any) -> Any:
        if self.suits_msgspec:  # which is many times faster
            try:
                return hints.convert(self.hint, data)
            except ValueError:
                if not self.has_times:
                    raise
        try:
            return self._form.load(data, {})[0]
        except RecursionError:
            raise ValueError("The value is nested too deeply") from None

    def takes(self, data: Any) -> bool:
        try:
            self.load(data)
        except Exception:  # a type's own validator can raise anything
            return False
        return True


class Keywords:
    """A function's parameters, as one JSON object. A type with no schema raises TypeError."""

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields
        self._shapes: dict[str, Shape] = {}
        # msgspec converts all the arguments in one call, but for these, with their defaults.
        self._apart: dict[str, Callable[[], Any]] = {}
        declared: list[Any] = []
        definitions, properties, required = Definitions(), {}, []
        for field in fields:
            hint, default = pydantic_types.hint_and_default(field)
            shape = self._shapes[field.name] = Shape(hint, f"`{field.name}`")
            own = definitions.absorb(shape.schema if shape.uses_pydantic else shape.part)
            if field.has_plain_default and not shape.uses_pydantic:
                own["default"] = field.default
            properties[field.name] = own
            if default is None:
                required.append(field.name)
            if shape.has_times or not shape.suits_msgspec:
                self._apart[field.name] = default or object
                declared.append((field.name, Any, msgspec.UNSET) if default else (field.name, Any))
            elif default is None:
                declared.append((field.name, hint))
            else:
                declared.append((field.name, hint, msgspec.field(default_factory=default)))
        self._type = msgspec.defstruct(
            "Arguments", declared, kw_only=True, forbid_unknown_fields=True
        )
        root = {"type": "object", "properties": properties, "required": required}
        self.schema = definitions.attach(root | {"additionalProperties": False})
        # If so, arguments that `bind` takes need no conversion. Otherwise pydantic may have made
        # one, or a union may have taken a member that loses keys, for want of one.
        self.is_strict = all(shape.suits_msgspec for shape in self._shapes.values())
        self._raw = [name for name, shape in self._shapes.items() if shape.reads_raw_data]

    @cached_property
    def former_schema(self) -> Schema:
        """The schema that release 0.1 gave these parameters, or today's if it gave none."""
        return former_schemas.of_parameters(self._fields) or self.schema

    @cached_property
    def _converter(self) -> Converter:
        # `convert` may keep the raw ones from it.
        required = [name for name in self.schema["required"] if name not in self._raw]
        return Converter(self.schema | {"required": required}, drops_unknown=True)

    def convert(self, arguments: dict[str, Any], depth: int) -> dict[str, Any]:
        """The arguments with their misspelt values converted, or the same object if none is.

        A value that a validator of the user's takes as it was sent is not misspelt: the validator
        may give it a meaning of its own. That may be so of any part of a list or an object too, so
        those are never converted inside.
        """
        raw = [name for name in self._raw if name in arguments]
        kept = {name: arguments[name] for name in raw if self._shapes[name].takes(arguments[name])}
        rest = {name: value for name, value in arguments.items() if name not in kept}
        converted = self._convert(rest, depth)
        if converted is rest:
            return arguments
        for name in raw:
            if isinstance(converted.get(name), dict | list):
                sent = arguments[name]
                kept[name] = jsontext.decode(sent) if isinstance(sent, str) else sent
        return converted | kept

    def _convert(self, arguments: dict[str, Any], depth: int) -> dict[str, Any]:
        outcome: tuple[dict[str, Any], bool] = self._converter.convert(arguments, depth)
        converted, fits = outcome
        for name, shape in () if fits else self._shapes.items():
            if shape.is_lax and name in converted:
                value, _ = shape.converter.convert(converted[name], depth, lax_values.respell)
                converted = converted if value is converted[name] else converted | {name: value}
        return converted

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        keywords = msgspec.structs.asdict(hints.convert(self._type, arguments))
        for name, default in self._apart.items():
            try:
                is_given = name in arguments
                keywords[name] = self._shapes[name].load(arguments[name]) if is_given else default()
            except ValueError as error:
                raise Misfit(str(error), (f".{name}",)) from None
        return keywords


def _msgspec_takes(hint: Any) -> bool:
    try:
        msgspec.json.Decoder(hint)
    except TypeError:
        return False
    return True
