"""What a Run waits for, and the commands that decide it."""

import getpass
import json
import shlex
from collections.abc import Iterator

from purra import Pending, RunRepository
from purra.operations.lookup import location_of

_NEEDS = {"approval": "approval of", "input": "an answer to", "uncertain": "the outcome of"}
_CHOICES = {
    "approval": ["approve", "reject"],
    "input": ["answer --value ANSWER"],
    "uncertain": ["reconcile --happened RESULT", "reconcile --not-happened"],
}


def call_text(tool: str, arguments: object) -> str:
    return f"{tool} {json.dumps(arguments, ensure_ascii=False)}"


def wait_lines(item: Pending) -> Iterator[str]:
    yield f"Run {item.run_id} waits for {_NEEDS[item.kind]} call {item.call_id}:"
    yield f"  {call_text(item.tool, item.arguments)}"


def decision_lines(item: Pending, repository: RunRepository) -> Iterator[str]:
    yield "Decide it with:"
    for choice in _CHOICES[item.kind]:
        verb, *options = choice.split()
        yield f"  {command_line(f'runs {verb}', [item.run_id, item.call_id], repository, *options)}"


def command_line(name: str, arguments: list[str], repository: RunRepository, *options: str) -> str:
    """A command for a POSIX shell. A store's URL may hold a password, so it is never spelt out."""
    location = location_of(repository)
    flags = " ".join(["--db", shlex.quote(location) if location else '"$PURRA_DB"', *options])
    if any(argument.startswith("-") for argument in arguments):
        return f"ar {name} {flags} -- {shlex.join(arguments)}"
    return f"ar {name} {shlex.join(arguments)} {flags}"


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return None
