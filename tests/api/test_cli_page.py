"""`docs/cli.md` describes every command and flag of `ar`, and no flag that does not exist."""

import re

import pytest
import typer

from ar_cli.app import app
from ar_cli.exits import Exit
from tests import ROOT

PAGE = (ROOT / "docs" / "cli.md").read_text("utf-8")
HELP_FLAGS = set(app.info.context_settings["help_option_names"])
# A short flag counts only at the start of a code span or a bracket, so the -r of `jq -r` does not.
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*|(?<=[`\[])-[a-zA-Z]\b")


def walk(name, command):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from walk(f"{name} {word}", child)


TREE = dict(walk("ar", typer.main.get_command(app)))
COMMANDS = [name for name, command in TREE.items() if not hasattr(command, "commands")]


def options(name):
    return [it for it in TREE[name].params if it.param_type_name == "option"]


def flags(name, *, hidden):
    chosen = [it for it in options(name) if hidden or not it.hidden]
    return HELP_FLAGS | {flag for it in chosen for flag in (*it.opts, *it.secondary_opts)}


def section(title):
    """The text under a heading, with its subsections."""
    heading = re.search(rf"^(#+) {re.escape(title)}\n", PAGE, re.MULTILINE)
    assert heading, f"docs/cli.md has no heading {title}"
    next_heading = rf"^#{{1,{len(heading[1])}}} "
    return re.split(next_heading, PAGE[heading.end() :], maxsplit=1, flags=re.MULTILINE)[0]


def named_flags(text):
    return set(FLAG.findall(text))


def test_the_opening_table_links_to_each_command_and_to_no_other():
    rows = re.findall(r"^\| \[`(ar [a-z ]+)`\]\(#(.+?)\)", PAGE.partition("\n## ")[0], re.MULTILINE)
    assert sorted(rows) == sorted((name, name.replace(" ", "-")) for name in COMMANDS)


def test_each_heading_that_names_a_command_names_a_real_one():
    assert set(re.findall(r"^#+ `(ar .+)`$", PAGE, re.MULTILINE)) - set(TREE) == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_a_section_with_each_of_its_visible_flags(name):
    own = section(f"`{name}`")
    common, filters = section("Common options"), section("Filters")
    # Otherwise `--session` as a filter would pass for the `--session` of `ar run`.
    shared = common if "FILTER" in own else common.replace(filters, "")
    assert flags(name, hidden=False) - named_flags(own + shared) == set()


def test_the_flags_that_come_before_a_command_are_among_the_common_options():
    visible = {flag for name in set(TREE) - set(COMMANDS) for flag in flags(name, hidden=False)}
    assert visible - named_flags(section("Common options")) == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_synopsis_has_only_the_flags_of_its_command(name):
    synopsis = section(f"`{name}`").split("```")[1].strip()
    assert synopsis.startswith(name)
    assert named_flags(synopsis) - flags(name, hidden=True) == set()


def test_the_page_names_no_flag_that_does_not_exist():
    real = {flag for name in TREE for flag in flags(name, hidden=True)}
    without_the_archiver = PAGE.replace(section("The other `ar`"), "")
    assert named_flags(without_the_archiver) - real == set()


def test_each_variable_that_a_flag_reads_is_listed():
    variables = set()
    for option in (it for name in TREE for it in options(name) if it.envvar):
        variables.update([option.envvar] if isinstance(option.envvar, str) else option.envvar)
    listed = re.findall(r"^\| `(\w+)`", section("Environment variables"), re.MULTILINE)
    assert variables - set(listed) == set()


def test_each_exit_code_is_listed():
    listed = re.findall(r"^\| (\d+) ", section("Exit codes"), re.MULTILINE)
    assert {code.value for code in Exit} - set(map(int, listed)) == set()
