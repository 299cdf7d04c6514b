"""Support for pydantic's types. pydantic is imported only if the program has imported it."""

import dataclasses
import inspect
import sys
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec

from purra.core.values import jsontext
from purra.tools import records
from purra.tools.definitions import PREFIX, Schema
from purra.tools.signature import Field

_RAW_VALIDATORS = ("function-before", "function-wrap", "function-plain")


def is_pydantic(thing: object) -> bool:
    """Whether this is one of pydantic's types, fields, validators or constraints."""
    package = (thing if isinstance(thing, type) else type(thing)).__module__.partition(".")[0]
    marked = isinstance(thing, type) and (
        hasattr(thing, "__get_pydantic_core_schema__") or hasattr(thing, "__pydantic_fields__")
    )
    return marked or package in ("pydantic", "pydantic_core", "annotated_types")


def involves_pydantic(hint: Any, cleared: dict[int, Any] | None = None) -> bool:
    """Whether a type uses pydantic at any depth. msgspec would silently ignore its constraints.

    `cleared` gathers the types that do not, by id, so that the next call can skip them.
    """
    if "pydantic" not in sys.modules:
        return False
    cleared = {} if cleared is None else cleared
    seen, todo = {}, [hint]
    while todo:
        thing = todo.pop()
        if id(thing) in seen or id(thing) in cleared:
            continue
        seen[id(thing)] = thing
        if is_pydantic(thing):
            return True
        todo += get_args(thing)
        if isinstance(thing, type) and _has_fields(thing):
            todo += get_type_hints(thing, include_extras=True).values()
            todo += [field.default for field in getattr(thing, "__dataclass_fields__", {}).values()]
    cleared.update(seen)
    return False


def needs_pydantic(hint: Any) -> bool:
    """Whether the type itself, and not only a type inside it, has rules that pydantic applies."""
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    defaults = [field.default for field in getattr(hint, "__dataclass_fields__", {}).values()]
    return any(map(is_pydantic, [hint, *notes, *defaults]))


def _has_fields(kind: type) -> bool:
    is_dict = is_typeddict(kind) or hasattr(kind, "__required_keys__")
    return is_dict or dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct | tuple)


def is_field(default: object) -> bool:
    """Whether a parameter's default is a `pydantic.Field(...)`."""
    return is_pydantic(default) and hasattr(default, "is_required")


def hint_and_default(field: Field) -> tuple[Any, Callable[[], Any] | None]:
    """Return the type and a default factory. A `pydantic.Field(...)` default adds to the type."""
    value = field.default
    if is_field(value):
        default = partial(value.get_default, call_default_factory=True)
        return Annotated[field.hint, value], None if value.is_required() else default
    return field.hint, None if value is inspect.Parameter.empty else lambda: value


def text_of(metadata: Iterable[Any]) -> str:
    """The description in `Annotated[T, "text"]` or `Annotated[T, Doc("text")]`. The last wins."""
    texts = [getattr(item, "documentation", item) for item in metadata]
    return next((text for text in reversed(texts) if isinstance(text, str)), "")


def plain_schema(hint: Any) -> Schema:
    """A type's schema as pydantic writes it. Raises TypeError if it has none."""
    return _adapter_and_schema(hint)[1]


class Adapted(NamedTuple):
    """A type's schema, and `load`, which converts JSON data or raises ValueError."""

    schema: Schema
    load: Callable[[Any], Any]
    reads_raw_data: bool


def adapt(hint: Any) -> Adapted:
    import pydantic

    hint = _with_lists(hint)
    adapter, schema = _adapter_and_schema(hint)
    _describe(hint, schema)

    def load(data: Any) -> Any:
        try:
            return adapter.validate_json(jsontext.encode(data))
        except pydantic.ValidationError as error:
            problems = [
                f"{problem['msg']} - at `{'.'.join(['$', *map(str, problem['loc'])])}`"
                for problem in error.errors()[:10]
            ]
            raise ValueError("; ".join(problems)) from None

    return Adapted(schema, load, _reads_raw_data(adapter.core_schema))


def _reads_raw_data(core_schema: object) -> bool:
    """Whether a validator of the user's gets data before pydantic has converted it."""
    todo, seen = [core_schema], set()
    while todo:
        part = todo.pop()
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, dict) and _is_raw_validator(part):
                return True
            todo += part.values() if isinstance(part, dict) else part
    return False


def _is_raw_validator(part: dict[str, Any]) -> bool:
    if part.get("custom_init") is True:  # a model's own `__init__`
        return True
    # A serializer has the same types, but its function is not wrapped in a dict.
    if part.get("type") not in _RAW_VALIDATORS or not isinstance(part.get("function"), dict):
        return False
    function = part["function"]["function"]
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] != "pydantic"


def _adapter_and_schema(hint: Any) -> tuple[Any, Schema]:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(hint)
        # The suffix sets its definitions apart from ours for the same class, which differ.
        schema = adapter.json_schema(ref_template=PREFIX + "{model}_")
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message.partition(". ")[0]) from None
    if "$defs" in schema:
        schema["$defs"] = {f"{name}_": item for name, item in schema["$defs"].items()}
    return adapter, schema


def _with_lists(hint: Any) -> Any:
    """Make a list of each `Iterable` and its like, which pydantic checks late or refuses."""
    import pydantic

    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        inner = _with_lists(args[0])
        return hint if inner is args[0] else Annotated[inner, *args[1:]]
    changed = tuple(map(_with_lists, args))
    items = list[changed[0]] if changed else list  # type: ignore[valid-type]
    if origin in (abc.Iterable, abc.Collection, abc.Reversible, abc.Container):
        return items
    if origin in (abc.Iterator, abc.Generator):
        return Annotated[items, pydantic.AfterValidator(lambda found: (it for it in found))]
    if all(new is old for new, old in zip(changed, args, strict=True)):
        return hint
    return (Union if origin is UnionType else origin)[changed]


def _describe(root_hint: Any, root: Schema) -> None:
    """Add the text of each `Annotated[T, "text"]`, which pydantic ignores, to its schema."""
    todo, seen = [(root_hint, root)], set()
    while todo:
        hint, schema = todo.pop()
        if not isinstance(schema, dict):
            continue
        if get_origin(hint) is Annotated:
            hint, *metadata = get_args(hint)
            if text := text_of(metadata):
                schema.setdefault("description", text)
        if (reference := schema.get("$ref")) is None:
            todo += _parts(hint, schema)
        elif reference not in seen:
            seen.add(reference)
            todo.append((hint, root.get("$defs", {}).get(reference.removeprefix(PREFIX))))


def _parts(hint: Any, schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Pair each type directly inside a type with its part of the type's schema."""
    args = get_args(hint)
    if get_origin(hint) in (Union, UnionType):
        members = [item for item in args if item is not NoneType]
        options = schema.get("anyOf") or schema.get("oneOf") or [schema]
        options = [option for option in options if option.get("type") != "null"]
        if len(members) == len(options):  # else pydantic has merged or split some
            yield from zip(members, options, strict=True)
        elif len(members) == 1:
            yield members[0], schema
        elif len(options) == 1 and options[0] is not schema:  # a tagged union, or None
            yield hint, options[0]
    elif isinstance(hint, type) and hasattr(hint, "__pydantic_fields__"):
        for name, field in hint.__pydantic_fields__.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            is_root = getattr(hint, "__pydantic_root_model__", False)
            part = schema if is_root else schema.get("properties", {}).get(key)
            yield field.rebuild_annotation(), part
    elif "properties" in schema and (layout := _layout_of(hint)):
        yield from ((it.hint, schema["properties"].get(it.key)) for it in layout.members)
    elif "prefixItems" in schema:
        yield from zip(args, schema["prefixItems"], strict=False)
    elif get_origin(hint) in (Required, NotRequired):
        yield args[0], schema
    elif hasattr(hint, "__value__"):  # a `type` statement
        yield hint.__value__, schema
    elif args:
        yield args[0], schema.get("items")
        yield args[-1], schema.get("additionalProperties")


def _layout_of(hint: Any) -> records.Layout | None:
    try:
        return records.layout_of(hint)
    except (NameError, TypeError):  # pydantic takes some classes that we cannot read
        return None
