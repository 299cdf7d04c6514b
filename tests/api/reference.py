"""Writes docs/api.md from the docstrings: `python -m tests.api.reference`.

griffe reads the source without importing it, so the page is the same on every Python.
"""

import re
import textwrap

import griffe
from griffe import ParameterKind as Kind

from tests import ROOT
from tests.surface import MODULES

PAGE = ROOT / "docs" / "api.md"

_OPENING = """\
# API reference

<!-- Generated from the docstrings by `python -m tests.api.reference`. Do not edit it by hand. -->

This page lists every public name. If you are new to Purra, start with the [tutorial](tutorial.md).
The [glossary](architecture.md#glossary) defines its terms, and [Events](events.md) lists the
payload of each event."""

_CONVENTIONS = """\
## Conventions

- "Raises `run_ended`" means that a `PurraError` with that `code` is raised. Any call may raise
  `invalid_argument`, and a call that uses the store may raise `storage_failed` or `closed`.
  [Error codes](errors.md) lists them all.
- A name that ends in `_s` is a number of seconds.
- `MaybeAsync[T]` is `T | Awaitable[T]`: your function may be plain or async. A plain one runs in a
  thread.
- A default of `...` stands for one that the text explains.
- A *write* is a tool call that has side effects, and a *read* is one that has none."""

# At run time `Event` is this class. For a type checker it is a union with a member for each kind.
_AT_RUN_TIME = {"purra.Event": "core.journal.events.EventOf"}
# Any other alias that users cannot import is spelled out, so that a signature stands alone.
_KEPT = {"Event", "MaybeAsync", "Reply", "TypeForm"}
_PUBLIC_SPELLINGS = {
    r"Runner\[Any\]": "Agent | Workflow",
    r"FunctionTool\[P, R\]": "Tool",
    r" \| TypeForm\[Output\]|builtins\.": "",
    r"^Kind$": "str",
    r"^Body$": "Any",
    r"^dict\(\)$": "{}",
}
_USES = {
    "__aenter__": "`async with`",
    "__enter__": "`with`",
    "__iter__": "iteration",
    "__call__": "being called",
}


def generate():
    package = griffe.load("purra", search_paths=[ROOT], allow_inspection=False)
    return _Page(package).text()


class _Page:
    def __init__(self, package):
        self.package = package
        self.exports = {module: dict(self.exports_of(module)) for module in MODULES}
        # The first public name of each object, by the path of its definition.
        self.homes = {}
        for exports in self.exports.values():
            for name, item in exports.items():
                self.homes.setdefault(item.path, name)
        everything = [it for exports in self.exports.values() for it in exports.values()]
        self.protocols = [it for it in dict.fromkeys(everything) if _kind(it) == "protocol"]

    def find(self, path):
        item = self.package.modules_collection[path]
        return item.final_target if item.is_alias else item

    def exports_of(self, path):
        """The names in `__all__`, and those that a package loads on first use."""
        module = self.find(path)
        lazy = [name for name, it in module.members.items() if it.is_alias and not it.runtime]
        names = {*module.exports, *(lazy if "__getattr__" in module.members else ())}
        for name in sorted(names, key=lambda it: (it.lower(), it)):
            name = f"{path}.{name}"
            yield name, self.find(f"purra.{_AT_RUN_TIME[name]}" if name in _AT_RUN_TIME else name)

    def text(self):
        blocks = [_OPENING, "## Index"]
        for module, exports in self.exports.items():
            links = ", ".join(map(self.link, exports.values()))
            blocks.append(_wrap(f"**[`{module}`](#{_anchor(module)})**: {links}"))
        blocks.append(_CONVENTIONS)
        for module, exports in self.exports.items():
            blocks += f"## {module}", _prose(self.find(module))
            own = {name: it for name, it in exports.items() if self.homes[it.path] == name}
            if others := [self.link(it) for name, it in exports.items() if name not in own]:
                blocks.append(_wrap(f"This module also exports {', '.join(others)}."))
            for name, item in own.items():
                blocks += f"### {_kind(item)} {name}", *self.entry(name.rpartition(".")[2], item)
        return "\n\n".join(filter(None, blocks)) + "\n"

    def link(self, item):
        name = self.homes[item.path]
        return f"[`{name.rpartition('.')[2]}`](#{_kind(item)}-{_anchor(name)})"

    def entry(self, name, item):
        if item.is_class:
            return self.class_entry(name, item)
        if item.is_function:
            return [self.function(item), _prose(item)]
        is_type = _kind(item) == "type"
        return [is_type and _code(f"{name} = {self.spell(item.value)}"), _prose(item)]

    def class_entry(self, name, cls):
        members = _members(cls)
        parameters = self.constructor(cls, members)
        yield _code(f"class {name}" if parameters is None else _call(f"class {name}", parameters))
        yield _prose(cls)
        if bases := [self.link(it) for it in cls.mro() if it.path in self.homes]:
            yield f"It is a subclass of {bases[0]}."
        if uses := [use for method, use in _USES.items() if method in members]:
            yield f"It supports {' and '.join(uses)}."
        public = {key: it for key, it in members.items() if not key.startswith(("_", "test_"))}
        plain = [key for key, it in public.items() if not it.docstring]
        # What a class implements for a protocol is described once, under that protocol.
        explained = set()
        for protocol in self.protocols:
            required = [key for key in protocol.members if not key.startswith("_")]
            if protocol is not cls and {*required} <= {*public} and {*required} & {*plain}:
                explained.update(required)
                listed = ", ".join(f"`{it}`" for it in required)
                yield _wrap(f"It implements {self.link(protocol)}: {listed}.")
        if parameters and ("dataclass" in cls.labels or _is_struct(cls)):
            yield "Each parameter is also a read-only field."
        elif fields := [f"`{key}`" for key in plain if key not in explained]:
            yield _wrap(f"Attributes: {', '.join(fields)}.")
        described = [it for it in public.values() if it.docstring]
        if attributes := [self.attribute(it) for it in described if it.is_attribute]:
            yield from ("Read-only attributes:", "\n".join(attributes))
        for method in (it for it in described if it.is_function):
            yield from (f"#### {name}.{method.name}", self.function(method), _prose(method))

    def attribute(self, item):
        kind = f" (`{self.spell(item.annotation)}`)" if item.annotation else ""
        text = " ".join(_prose(item).split())
        return _wrap(f"- `{item.name}`{kind}: {text}", subsequent_indent="  ")

    def constructor(self, cls, members):
        """Its parameters, or None if users do not call it."""
        if "__init__" in members:
            given = list(members["__init__"].parameters)[1:]
            is_private = given and all(it.name.startswith("_") for it in given)
            return None if is_private else self.parameters(given)
        if _is_struct(cls):
            lineage = [*reversed(cls.mro()), cls]
            return self.parameters([it for struct in lineage for it in _struct_fields(struct)])
        return [] if "dataclass" in cls.labels else None

    def function(self, function):
        is_bound = function.parent.is_class and "staticmethod" not in function.labels
        head = "".join(f"@{it}\n" for it in function.labels & {"staticmethod", "classmethod"})
        head += f"{'async ' * ('async' in function.labels)}def {function.name}"
        parameters = self.parameters(list(function.parameters)[is_bound:])
        return _code(_call(head, parameters, f" -> {self.spell(function.returns)}"))

    def parameters(self, parameters):
        shown, last = [], None
        for it in self.unpacked(it for it in parameters if not it.name.startswith("_")):
            if last is Kind.positional_only and it.kind is not last:
                shown.append("/")
            if it.kind is Kind.keyword_only and last not in (it.kind, Kind.var_positional):
                shown.append("*")
            stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(it.kind, "")
            default = f" = {self.spell(it.default)}" if it.default and not stars else ""
            shown.append(f"{stars}{it.name}: {self.spell(it.annotation)}{default}")
            last = it.kind
        return [*shown, "/"] if last is Kind.positional_only else shown

    def unpacked(self, parameters):
        """The parameters, with each key of `**options: Unpack[...]` as one of its own."""
        for parameter in parameters:
            if str(parameter.annotation).startswith("Unpack["):
                for key in self.find(parameter.annotation.slice.canonical_path).attributes.values():
                    yield _parameter(key, Kind.keyword_only, "...")
            else:
                yield parameter

    def spell(self, expression):
        """An annotation or a default, in terms of names that a user can import."""
        parts = [expression] if isinstance(expression, str) else expression.iterate(flat=True)
        text = "".join(it if isinstance(it, str) else self.spell_name(it) for it in parts)
        for private, public in _PUBLIC_SPELLINGS.items():
            text = re.sub(private, public, text)
        return re.sub(r"'([^'\"]*)'", r'"\1"', text)

    def spell_name(self, name):
        if not name.canonical_path.startswith("purra.") or name.name in _KEPT:
            return name.name
        item = self.find(name.canonical_path)
        if item.is_function:
            return "..."
        is_alias = item.is_attribute and item.path not in self.homes
        if is_alias and not str(item.value).startswith(("TypeVar(", "ParamSpec(")):
            return self.spell(item.value).strip('"')
        return name.name


def _kind(item):
    if item.is_class:
        return "protocol" if "Protocol" in map(str, item.bases) else "class"
    if item.is_function:
        return "function"
    return "constant" if isinstance(item.value, griffe.ExprCall) else "type"


def _members(cls):
    """Its own members and then the inherited ones, each in the order of the source."""
    members = {}
    for base in cls, *cls.mro():
        members |= {key: it for key, it in base.members.items() if key not in members}
    return members


def _is_struct(cls):
    return any(str(base) == "Struct" for it in (cls, *cls.mro()) for base in it.bases)


def _struct_fields(cls):
    is_keyword = str(cls.keywords.get("kw_only")) == "True"
    kind = Kind.keyword_only if is_keyword else Kind.positional_or_keyword
    fields = (it for it in cls.attributes.values() if it.parent is cls and not it.is_alias)
    return [_parameter(it, kind, it.value) for it in fields if "property" not in it.labels]


def _parameter(field, kind, default):
    return griffe.Parameter(field.name, annotation=field.annotation, kind=kind, default=default)


def _call(head, parameters, tail=""):
    text = f"{head}({', '.join(parameters)}){tail}"
    if len(text) <= 88:
        return text
    return "\n".join([f"{head}(", *(f"    {it}," for it in parameters), f"){tail}"])


def _code(text):
    return f"```py\n{text}\n```"  # not `python`, which the tests would run


def _prose(item):
    text = item.docstring.value if item.docstring else ""
    return re.sub(r"`docs/([\w-]+\.md)`", r"[\1](\1)", text)


def _wrap(text, **options):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **options)


def _anchor(name):
    return name.lower().replace(".", "")


if __name__ == "__main__":
    PAGE.write_text(generate(), "utf-8")
