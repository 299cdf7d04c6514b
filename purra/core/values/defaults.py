"""Whether a call's arguments mean the same to two versions of a tool, with defaults filled in."""

from collections.abc import Iterator
from typing import Any

from purra.core.values import pointers
from purra.core.values.config import ToolEntry, default_of, digest

Path = tuple[str | int, ...]
Schema = dict[str, Any]


def mean_the_same(arguments: dict[str, Any], old: ToolEntry, new: ToolEntry) -> bool:
    """Whether `new` has each parameter that `old` had, with the defaults that the call relied on.

    A parameter that only `new` has is no change.
    """
    now = _defaults_used(arguments, new)
    for path, defaults in _defaults_used(arguments, old).items():
        if path not in now or (defaults and defaults != now[path]):
            return False
    return True


def _defaults_used(arguments: dict[str, Any], tool: ToolEntry) -> dict[Path, list[str]]:
    """For each place that the schema declares, the digests of any defaults that fill it.

    We cannot tell which member of a union will take a value, so a place has a default from each.
    """
    root = tool.parameters
    found = dict(_places(root, (), arguments, [root]))
    for name, hidden in (tool.defaults or {}).items():
        if name not in arguments and hidden not in found.setdefault((name,), []):
            found[name,].append(hidden)
    return found


def _places(
    root: Schema, path: Path, value: object, schemas: list[Schema]
) -> Iterator[tuple[Path, list[str]]]:
    forms = list(_forms(root, schemas))
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _places(root, (*path, index), item, [_item(it, index) for it in forms])
    elif isinstance(value, dict):
        declared: dict[str, list[Schema]] = {}
        for form in forms:
            for name, schema in _as_dict(form.get("properties")).items():
                declared.setdefault(name, []).append(schema)
        for name, own in declared.items():
            relied_on = () if name in value else _forms(root, own)
            yield (*path, name), [digest(default_of(it)) for it in relied_on if "default" in it]
        others = [_as_dict(it.get("additionalProperties")) for it in forms]
        for key, item in value.items():
            yield from _places(root, (*path, key), item, declared.get(key, others))


def _forms(root: Schema, schemas: list[Schema]) -> Iterator[Schema]:
    """The schemas, with all that they refer to or are made of."""
    seen, to_visit = set(), list[object](schemas)
    for schema in to_visit:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            to_visit.append(pointers.resolve(root, schema.get("$ref")))
            for key in "anyOf", "oneOf", "allOf":
                to_visit += schema.get(key) or ()


def _item(schema: Schema, index: int) -> Schema:
    fixed = schema.get("prefixItems") or ()
    return _as_dict(fixed[index] if index < len(fixed) else schema.get("items"))


def _as_dict(schema: object) -> Schema:
    """A schema may also be `true` or `false`, which declare nothing."""
    return schema if isinstance(schema, dict) else {}
