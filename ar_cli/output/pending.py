"""Describes a Run's pending items, and the shell commands that decide them."""

import json
import shlex
from collections.abc import Container, Iterator
from datetime import datetime

from purra import Pending
from purra.operations.call_texts import is_of_flow_undo
from purra.operations.time_texts import due_text

_NEEDS = {
    "approval": "approval of",
    "input": "an answer to",
    "external": "the result of",
    "uncertain": "the outcome of",
}
_CHOICES = {
    "approval": ["approve", "reject"],
    "input": ["answer --value ANSWER"],
    "external": ["resolve --result RESULT", "resolve --error ERROR"],
    "uncertain": ["reconcile --happened RESULT", "reconcile --not-happened"],
}


def call_text(tool: str, arguments: object) -> str:
    return f"{tool} {json.dumps(arguments, ensure_ascii=False)}"


def pending_call_text(call_id: str, tool: str, arguments: object) -> str:
    """A call of a `flow.undo` has the tool and arguments of the write that it takes back."""
    return ("undo of " if is_of_flow_undo(call_id) else "") + call_text(tool, arguments)


def detail_lines(note: str, expires_at: datetime | None) -> Iterator[str]:
    if note:
        yield f"  Note: {note}"
    if expires_at:
        yield f"  Expires: {due_text(expires_at)}"


def approval_lines(
    tool: str, arguments: object, note: str, expires_at: datetime | None, asker: str = "agent"
) -> Iterator[str]:
    """What is shown just before the question whether to approve a call."""
    yield f"The {asker} wants to call: {call_text(tool, arguments)}"
    yield from detail_lines(note, expires_at)


def pending_lines(item: Pending) -> Iterator[str]:
    yield f"Run {item.run_id} waits for {_NEEDS[item.kind]} call {item.call_id}:"
    yield f"  {pending_call_text(item.call_id, item.tool, item.arguments)}"
    yield from detail_lines(item.note, item.expires_at)


def decision_lines(
    item: Pending, db: str | None, target: str, filtered: Container[str]
) -> Iterator[str]:
    """The commands that decide the item.

    `filtered` has the calls whose result `on_result` must see, and which so need `--target`.
    """
    yield "Decide it with:"
    for choice in _CHOICES[item.kind]:
        verb, *options = choice.split()
        if item.call_id in filtered and item.kind in ("input", "external"):
            options = ["--target", shlex.quote(target), *options]
        yield f"  {command_line(f'runs {verb}', [item.run_id, item.call_id], db, *options)}"


def changed_lines(run_id: str, db: str | None, target: str) -> Iterator[str]:
    """What to do about a Run that its workflow's function no longer fits."""
    yield "No step runs until the function asks for the same steps as before, as it must each time."
    yield "Once the code does that, continue under a worker, or with:"
    yield f"  {command_line('resume', [target, run_id], db)}"
    yield "Or end the Run with:"
    yield f"  {command_line('runs cancel', [run_id], db)}"


def command_line(name: str, arguments: list[str], db: str | None, *options: str) -> str:
    """Format an `ar` command for a POSIX shell.

    `db` is the store's path. Pass None for a URL, which may contain a password: `"$PURRA_DB"` is
    printed in its place.
    """
    flags = " ".join(["--db", shlex.quote(db) if db else '"$PURRA_DB"', *options])
    if any(argument.startswith("-") for argument in arguments):
        return f"ar {name} {flags} -- {shlex.join(arguments)}"
    return f"ar {name} {shlex.join(arguments)} {flags}"
