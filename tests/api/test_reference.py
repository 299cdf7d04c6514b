"""docs/api.md is up to date, and describes every name that the imported modules make public."""

import inspect
import re
from typing import Protocol

import pytest

from tests import surface
from tests.api import reference

PAGE = reference.PAGE.read_text("utf-8")
# The text under each name's heading, with that of its methods.
ENTRIES = dict(re.findall(r"^### \w+ (\S+)\n(.*?)(?=^###? |\Z)", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture(scope="module")
def exports():
    """Each public object under its first name, with its members if it is a class."""
    first = {}
    for name, value in surface._exports():
        first.setdefault(id(value), (name, value))
    return [
        (name, value, _members(value) if inspect.isclass(value) else set())
        for name, value in first.values()
    ]


def _members(cls):
    return {name for name in surface._members(cls) if not name.startswith("_")}


def _has_docstring(value):
    """A dataclass that has none is given its signature as one."""
    text = value.__doc__ or ""
    return bool(text.strip()) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def test_the_page_is_up_to_date():
    is_current = reference.generate() == PAGE  # pytest is slow to compare such long texts
    assert is_current, "Run `python -m tests.api.reference`, and commit docs/api.md."


def test_the_index_has_each_name_under_its_module():
    index = dict(re.findall(r"^\*\*\[`(\S+)`\](.*?)\n\n", PAGE, re.MULTILINE | re.DOTALL))
    names = [name.rpartition(".") for name, _ in surface._exports()]
    assert [name for module, _, name in names if f"[`{name}`]" not in index[module]] == []


def test_each_name_has_an_entry_with_all_its_members(exports):
    assert {*ENTRIES} == {name for name, _, _ in exports}
    assert [
        f"{name}.{member}"
        for name, _, members in exports
        for member in members
        if not re.search(rf"`{member}`|def {member}\(|[( ]{member}: ", ENTRIES[name])
    ] == []


def test_each_class_function_method_and_property_has_a_docstring(exports):
    """A method that implements a public protocol is described by that protocol's docstring."""
    protocols = [
        (it, members) for _, it, members in exports if members and Protocol in it.__bases__
    ]
    missing = []
    for name, value, members in exports:
        if (inspect.isclass(value) or inspect.isfunction(value)) and not _has_docstring(value):
            missing.append(name)
        implemented = [it for it, required in protocols if required <= members]
        for member in members:
            own = inspect.getattr_static(value, member, None)
            if isinstance(own, property | staticmethod | classmethod) or inspect.isfunction(own):
                required = [vars(it)[member] for it in implemented if member in vars(it)]
                if not any(map(_has_docstring, [own, *required])):
                    missing.append(f"{name}.{member}")
    assert missing == []


def test_each_entry_has_some_prose():
    """This covers constants and type aliases, whose docstrings do not exist at run time."""
    prose = {name: re.sub(r"(?s)```.*?```", "", text) for name, text in ENTRIES.items()}
    assert [name for name, text in prose.items() if not text.strip()] == []


def test_each_link_within_the_page_has_its_heading():
    headings = re.findall(r"^#+ (.*)", PAGE, re.MULTILINE)
    anchors = [it.lower().replace(".", "").replace(" ", "-") for it in headings]
    assert [it for it in re.findall(r"\]\(#(.*?)\)", PAGE) if anchors.count(it) != 1] == []


def test_nothing_private_shows():
    assert re.findall(r"(?<!\w)_\w{2,}", PAGE) == []
    public = {*surface.MODULES, *(name for name, _ in surface._exports())}
    assert {*re.findall(r"\bpurra(?:\.\w+)+", PAGE)} - public == set()
