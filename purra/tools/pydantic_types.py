"""Support for pydantic's types. pydantic is imported only if the program has imported it."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, get_args, get_type_hints, is_typeddict

import msgspec

from purra.core.values import jsontext


def is_pydantic(thing: object) -> bool:
    """Whether this is one of pydantic's types, fields, validators or constraints."""
    package = (thing if isinstance(thing, type) else type(thing)).__module__.partition(".")[0]
    marked = isinstance(thing, type) and (
        hasattr(thing, "__get_pydantic_core_schema__") or hasattr(thing, "__pydantic_fields__")
    )
    return marked or package in ("pydantic", "pydantic_core", "annotated_types")


def involves_pydantic(hint: Any) -> bool:
    """Whether a type uses pydantic at any depth. msgspec would silently ignore its constraints."""
    if "pydantic" not in sys.modules:
        return False
    seen, todo = {}, [hint]
    while todo:
        thing = todo.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if is_pydantic(thing):
            return True
        todo += get_args(thing)
        if isinstance(thing, type) and _has_fields(thing):
            todo += get_type_hints(thing, include_extras=True).values()
            todo += [field.default for field in getattr(thing, "__dataclass_fields__", {}).values()]
    return False


def _has_fields(kind: type) -> bool:
    is_dict = is_typeddict(kind) or hasattr(kind, "__required_keys__")
    return is_dict or dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct | tuple)


def adapt(hint: Any) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Return a type's schema, and a function that converts JSON data or raises ValueError."""
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(hint)
        # The suffix ensures that its definitions cannot clash with msgspec's in one schema.
        schema = adapter.json_schema(ref_template="#/$defs/{model}_")
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message.partition(". ")[0]) from None
    if "$defs" in schema:
        schema["$defs"] = {f"{name}_": item for name, item in schema["$defs"].items()}

    def load(data: Any) -> Any:
        try:
            return adapter.validate_json(jsontext.encode(data))
        except pydantic.ValidationError as error:
            problems = [
                f"{problem['msg']} - at `{'.'.join(['$', *map(str, problem['loc'])])}`"
                for problem in error.errors()[:10]
            ]
            raise ValueError("; ".join(problems)) from None

    return schema, load
