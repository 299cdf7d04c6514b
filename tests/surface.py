"""The public surface, one fact a line. `python -m tests.surface` records what has been added.

A callable has one line with its required parameters, and one for each optional parameter, so a new
option is an addition and a new requirement is a change. Annotations are left out, since their text
differs between Pythons; the values of a `Literal` are kept.
"""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import tomllib
from enum import Enum, EnumType
from importlib import import_module
from typing import Literal, Protocol, Unpack, get_args, get_origin, get_type_hints

import msgspec
import typer

from ar_cli.app import app
from ar_cli.exits import Exit
from purra.core.journal.events import KINDS
from purra.faas.server.app import list_routes
from purra.web.routes import ENDPOINTS
from tests import ROOT
from tests.error_codes import codes_in_source

RECORD = ROOT / "tests" / "surface.txt"
MODULES = [
    "purra",
    "purra.faas",
    "purra.faas.server",
    "purra.integrations.otel",
    "purra.integrations.temporal",
    "purra.memory",
    "purra.models",
    "purra.repositories",
    "purra.testing",
    "purra.tools",
    "purra.web",
]
_SPECIAL = {"__aenter__", "__aexit__", "__call__", "__iter__", "__len__", "__getitem__"}
_SPECIAL |= {"__enter__", "__exit__", "__add__", "__sub__"}


def present():
    return {*_names(), *_events(), *_codes(), *_command_line(), *_routes(), *_packaging()}


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


def lost(facts, earlier):
    """Those of the `earlier` facts that no longer hold."""
    return {it for it in earlier - facts if not any(_is_wider(now, it) for now in facts)}


def _is_wider(now, earlier):
    """Whether a command now takes all that it did: it requires less, or takes more of a kind."""
    if was := re.fullmatch(r"(ar .*requires )(.*)", earlier):
        required = {*now.removeprefix(was[1]).split(", ")} - {"nothing"}
        return now.startswith(was[1]) and required <= {*was[2].split(", ")}
    if was := re.fullmatch(r"(ar .*#)(\d+)( = None)?", earlier):
        return any(now == f"{was[1]}{place}... = None" for place in range(int(was[2]) + 1))
    return earlier.startswith("ar ") and now == earlier.replace(" VALUE = ", " VALUE... = ")


def _exports():
    for module in map(import_module, MODULES):
        load = vars(module).get("__getattr__")
        lazy = inspect.getclosurevars(load).nonlocals["submodules"] if load else ()
        for name in sorted({*module.__all__, *lazy}):
            yield f"{module.__name__}.{name}", getattr(module, name)


def _names():
    exports = list(_exports())
    homes = {id(value): name for name, value in reversed(exports)}
    for name, value in exports:
        if homes[id(value)] != name:
            yield f"{name} is {homes[id(value)]}"
        elif get_origin(value) is Literal:
            yield from (f"{name} may be {choice!r}" for choice in get_args(value))
        elif inspect.isclass(value):
            yield from _class(name, value, homes)
        else:
            yield from _callable(name, value)


def _class(name, cls, homes):
    yield f"{name} is a class"
    yield from (
        f"{name} extends {homes[id(base)]}" for base in cls.__mro__[1:] if id(base) in homes
    )
    if parameters := getattr(cls, "__parameters__", ()):
        yield f"{name} has {len(parameters)} type parameters"
    members = sorted(_members(cls))
    if Protocol in cls.__bases__:  # one more member would break the host's own classes
        yield f"{name} requires {', '.join(members)}"
    elif not inspect.isabstract(cls):
        yield from _callable(name, cls)
    for member in members:
        value = inspect.getattr_static(cls, member, None)
        if isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member} needs no instance"
            yield from _callable(f"{name}.{member}", getattr(cls, member))
        elif inspect.isfunction(value):
            yield from _callable(f"{name}.{member}", value, skip=1)
        else:
            yield f"{name}.{member}"


def _members(cls):
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("purra"):
            names.update(vars(base), inspect.get_annotations(base))
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_set and ast.unparse(node.value) == "self":
                    names.add(node.attr)
    # A conformance suite's tests may be renamed and added to.
    return {name for name in names if not name.startswith(("_", "test_", "pytestmark"))} | (
        names & _SPECIAL
    )


def _callable(name, function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    shown = [parameter for parameter in parameters if not parameter.name.startswith("_")]
    if inspect.isclass(function) and parameters and not shown:  # a private constructor
        return
    required = []
    for place, parameter in enumerate(shown):
        label = _label(place, parameter)
        for choice in _choices(parameter.annotation):
            yield f"{name}({parameter.name}) may be {choice!r}"
        if get_origin(parameter.annotation) is Unpack:
            [options] = get_args(parameter.annotation)
            yield from (f"{name}(*, {key}=...)" for key in options.__optional_keys__)
        elif parameter.default is parameter.empty:
            required.append(label)
        else:
            yield f"{name}({label}={_default(parameter.default)})"
    awaited = " awaited" if inspect.iscoroutinefunction(function) else ""
    iterated = " iterated" if inspect.isasyncgenfunction(function) else ""
    yield f"{name}({'; '.join(required)}){awaited}{iterated}"


def _label(place, parameter):
    return {
        parameter.POSITIONAL_ONLY: f"#{place}",
        parameter.POSITIONAL_OR_KEYWORD: f"#{place} {parameter.name}",
        parameter.KEYWORD_ONLY: f"*, {parameter.name}",
        parameter.VAR_POSITIONAL: "*args",
        parameter.VAR_KEYWORD: "**kwargs",
    }[parameter.kind]


def _choices(annotation):
    for option in annotation, *get_args(annotation):
        if get_origin(option) is Literal:
            yield from get_args(option)


def _default(value):
    if dataclasses.is_dataclass(value):  # its class has lines of its own, and may gain fields
        return f"{type(value).__name__}(...)"
    if isinstance(value, Enum):
        return repr(value.value)
    return "..." if callable(value) else repr(value)


def _events():
    for payload, kind in KINDS.items():
        yield f"event {kind} is {'public' if payload.public else 'private'}"
        if payload.public:
            yield from (f"event {kind} has {field}" for field in payload.__struct_fields__)


def _codes():
    """Some codes reach their error through a variable, so the page is needed to find them."""
    paths = [*ROOT.glob("purra/**/*.py"), *ROOT.glob("ar_cli/**/*.py")]
    source = "".join(path.read_text("utf-8") for path in paths)
    page = (ROOT / "docs" / "errors.md").read_text("utf-8")
    listed = re.findall(r"`([a-z_]+)`", "".join(re.findall(r"^\|[^|]*", page, re.MULTILINE)))
    codes = codes_in_source() | {code for code in listed if f'"{code}"' in source}
    return (f"error {code}" for code in codes)


def _command_line():
    yield from (f"exit {code.value} {code.name.lower()}" for code in Exit)
    yield from (f"ar {flag}" for flag in app.info.context_settings["help_option_names"])
    yield from _command("ar", typer.main.get_command(app))


def _command(name, command):
    required, place = [], 0
    types = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            labels, place = [f"#{place}{'...' if parameter.nargs < 0 else ''}"], place + 1
        else:
            value = "" if parameter.is_flag else " VALUE..." if parameter.multiple else " VALUE"
            labels = [flag + value for flag in (*parameter.opts, *parameter.secondary_opts)]
        if parameter.required:
            required.append(max(labels, key=len))
        for label in labels:
            default = "" if parameter.required else f" = {_default(parameter.default)}"
            yield f"{name} {label}{default}"
            hint = types[parameter.name]
            for option in hint, *get_args(hint):
                if isinstance(option, EnumType):
                    yield from (f"{name} {label} may be {_default(it)}" for it in option)
            variables = [parameter.envvar] if type(parameter.envvar) is str else parameter.envvar
            yield from (f"{name} {label} reads ${it}" for it in variables or ())
    yield f"{name} requires {', '.join(required) or 'nothing'}"
    for word, child in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", child)


def _routes():
    for route in list_routes(None, None, ROOT):
        yield from (f"route {method} {route.path}" for method in route.methods - {"HEAD"})
    for endpoint in ENDPOINTS:
        route = f"web {endpoint.method} {endpoint.path}"
        yield f"{route} gives {endpoint.status}"
        yield from (f"{route} reads {header}" for header in endpoint.headers)
        for verb, kinds in ("takes", endpoint.takes), ("gives", endpoint.gives):
            for kind in (get_args(kinds) or [kinds]) if kinds else []:
                yield from (f"{route} {verb} {it}" for it in _json_fields(kind))


def _json_fields(kind):
    """Those of a body or a query, and of the items in its lists."""
    tag = f"{kind.__struct_config__.tag} " if kind.__struct_config__.tag else ""
    for field in msgspec.structs.fields(kind):
        yield f"{tag}{field.encode_name}"
        for inner in get_args(field.type):
            if inspect.isclass(inner) and issubclass(inner, msgspec.Struct):
                yield from (f"{tag}{field.encode_name}.{it}" for it in _json_fields(inner))


def _packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"script {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in {*project["optional-dependencies"]} - {"dev", "bench"})


if __name__ == "__main__":
    facts = present()
    if gone := lost(facts, recorded()):
        sys.exit("Nothing was recorded. These are gone, or changed:\n" + "\n".join(sorted(gone)))
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(facts | recorded())), "utf-8")
