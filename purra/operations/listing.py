"""Adds to a store's listing of Runs what only their journals can tell."""

from dataclasses import dataclass

from msgspec.structs import replace

from purra.core.journal.errors import UNREADABLE
from purra.core.journal.public_events import RunFailed
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.core.values.messages import Image, Part, parts_of
from purra.core.values.snapshot import RunInfo
from purra.engine import journals
from purra.operations.lookup import find_run, root_id
from purra.operations.selection import Selection, page_of_runs
from purra.operations.sleeps import sleep_reason
from purra.repositories.protocol import RunRepository
from purra.run import Run

_INPUT_CHARS = 200


@dataclass(frozen=True)
class Listed:
    """A line of a listing. The `usage` in its `info` is up to date, even while the Run goes on.

    `input` is the start of what it was asked. `unreadable` is the code of its journal's error.
    """

    info: RunInfo
    sleep_reason: str | None = None
    undo_of: str | None = None
    input: str | None = None
    unreadable: str | None = None


async def list_page(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> tuple[list[Listed], bool]:
    """A page of Runs, and whether there are more. `after` may be a prefix of an id."""
    if after is not None:
        after = root_id(await find_run(repository, after))
    page = await page_of_runs(repository, selection, limit, after)
    has_more = len(page) == limit and await _has_more(repository, selection, page[-1])
    return [await complete(repository, info) for info in page], has_more


async def _has_more(repository: RunRepository, selection: Selection, last: RunInfo) -> bool:
    try:
        return bool(await page_of_runs(repository, selection, 1, last.run_id))
    except PurraError as error:
        if error.code != "unknown_run":  # which means that it has just been deleted
            raise
        return True


async def complete(repository: RunRepository, info: RunInfo) -> Listed:
    """It raises nothing for a Run that is unreadable or gone, which must not stop a listing."""
    try:
        return await _from_journal(repository, info)
    except PurraError as error:
        if error.code not in {*UNREADABLE, "unknown_run"}:
            raise
        known = replace(info, usage=None) if info.status == "running" else info
        return Listed(known, unreadable=error.code if error.code in UNREADABLE else None)


async def _from_journal(repository: RunRepository, info: RunInfo) -> Listed:
    # A store's `usage` is as of the Run's last wait. Release 0.1 kept none, nor an `error_code`,
    # and a user's own store need not.
    if info.status == "running" or info.usage is None:
        tree = await journals.load(repository, info.run_id)
        ending = tree.root.ending
        code = ending.code if isinstance(ending, RunFailed) and info.status == "failed" else None
        info = replace(info, usage=tree.root.usage, error_code=code)
    else:
        tree = await journals.load_start(repository, info.run_id)
    reason = await sleep_reason(await Run.open(repository, tree.id)) if info.wake_at else None
    return Listed(info, reason, tree.undoing.target if tree.undoing else None, _input(tree))


def _input(tree: Tree) -> str | None:
    """The start of the last message from the user. Any before that are the host's history."""
    messages = tree.root.request.input
    said = [it for it in messages if it.role == "user"] or messages
    if not said:  # it is an undo
        return None
    return " ".join(map(part_text, parts_of(said[-1].content)))[:_INPUT_CHARS]


def part_text(part: Part) -> str:
    """The text of a part of a message, or a few words in place of an image or a file."""
    if isinstance(part, str):
        return part
    if isinstance(part, Image):
        return f"[image: {part.url or f'{part.media_type}, {len(part.data)} bytes'}]"
    name = f"{part.name}, " if part.name else ""
    return f"[file: {name}{part.media_type}, {len(part.data)} bytes]"
