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
from purra.operations.time_texts import delay_text
from purra.repositories.protocol import RunRepository
from purra.run import Run
from purra.run.root import RootHandle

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

    @property
    def note(self) -> str:
        """Says if it is unreadable, an undo, queued, blocked or asleep."""
        info = self.info
        delay = "queued for its session" if info.queued else delay_text(info, self.sleep_reason)
        unreadable = self.unreadable and f"unreadable: {self.unreadable}"
        undo = self.undo_of and f"undo of Run {self.undo_of}"
        return ", ".join(filter(None, [unreadable, undo, delay]))


async def list_page(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> tuple[list[Listed], bool]:
    """A page of Runs, and whether there are more. `after` may be a prefix of an id."""
    page, has_more = await find_page(repository, selection, limit, after)
    return [await complete(repository, info) for info in page], has_more


async def find_page(
    repository: RunRepository, selection: Selection, limit: int, after: str | None
) -> tuple[list[RunInfo], bool]:
    """As `list_page`, with only what the store itself lists."""
    if after is not None:
        after = root_id(await find_run(repository, after))
    page = await page_of_runs(repository, selection, limit, after)
    return page, len(page) == limit and await _has_more(repository, selection, page[-1])


async def _has_more(repository: RunRepository, selection: Selection, last: RunInfo) -> bool:
    try:
        return bool(await page_of_runs(repository, selection, 1, last.run_id))
    except PurraError as error:
        if error.code != "unknown_run":  # which means that it has just been deleted
            raise
        return True


async def complete(
    repository: RunRepository, info: RunInfo, root: RootHandle | None = None
) -> Listed:
    """Add the details from the Run's journal. An unreadable or deleted Run does not raise.

    The journal is read through `root`, if the caller has a handle that remembers it.
    """
    try:
        return await _from_journal(root or RootHandle(repository, info.run_id), info)
    except PurraError as error:
        if error.code not in {*UNREADABLE, "unknown_run"}:
            raise
        known = replace(info, usage=None) if info.status == "running" else info
        return Listed(known, unreadable=error.code if error.code in UNREADABLE else None)


async def _from_journal(root: RootHandle, info: RunInfo) -> Listed:
    # A store's `usage` is as of the Run's last wait. Release 0.1 kept none, nor an `error_code`,
    # and a user's own store need not.
    if info.status == "running" or info.usage is None:
        tree = await root.load()
        ending = tree.root.ending
        code = ending.code if isinstance(ending, RunFailed) and info.status == "failed" else None
        info = replace(info, usage=tree.root.usage, error_code=code)
    else:
        tree = await journals.load_start(root.repository, info.run_id)
    reason = await sleep_reason(Run(root)) if info.wake_at else None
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
