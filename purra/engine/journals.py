"""Loads Runs. It turns a repository's bytes into a state."""

import asyncio

from purra.core.journal import segments
from purra.core.journal.errors import damaged
from purra.core.journal.segments import Segment
from purra.core.machine.fold import fold
from purra.core.machine.state import History, Tree
from purra.core.values.errors import PurraError
from purra.repositories.protocol import Commit, RunRepository


async def load(repository: RunRepository, run_id: str, history: History | None = None) -> Tree:
    """Fold a whole journal. Only a driver needs the `history` of the Run's session."""
    tree = Tree(run_id, history or History())
    await catch_up(repository, tree)
    return tree


async def is_start_of_journal(
    repository: RunRepository, tree: Tree, last_commit: bytes | None = None
) -> bool:
    """Whether a state from an earlier fold can be caught up: its Run has not been replaced."""
    page = await repository.read(tree.id, tree.seq - 1)
    return any(
        it.last == tree.seq
        and last_commit in (None, it.data)
        and segments.unpack(tree.id, it).at == tree.now
        for it in page[:1]
    )


async def load_if_present(repository: RunRepository, run_id: str) -> Tree | None:
    """As `load`, for a Run that may have been deleted."""
    try:
        return await load(repository, run_id)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        return None


async def load_start(repository: RunRepository, run_id: str) -> Tree:
    """The state after the Run's first commit, which holds its configuration and its request."""
    tree = Tree(run_id)
    fold(tree, (await read(repository, run_id, 0))[:1])
    return tree


async def catch_up(repository: RunRepository, tree: Tree) -> None:
    """Fold the events that have been committed since `tree.seq`."""
    head = await repository.head(tree.id)
    while tree.seq < head.seq:
        fold(tree, await read(repository, tree.id, tree.seq))
        if tree.seq < head.seq:
            await asyncio.sleep(0)  # a long journal in memory must not stall the event loop
    # A handle that waits checks both statuses, and would spin for as long as they disagreed.
    if tree.seq == head.seq and tree.status != head.status:
        raise damaged(tree.id, f"it is listed as {head.status}, but reads as {tree.status}")


async def read(repository: RunRepository, run_id: str, after: int) -> list[Segment]:
    """The next page of a journal that is known to go on past `after`."""
    if page := await repository.read(run_id, after):
        segments.check_follows(run_id, page, after)
        return page
    await repository.head(run_id)  # this raises `unknown_run` if it has just been deleted
    raise damaged(run_id, f"the events after {after} are missing")


async def read_all(repository: RunRepository, run_id: str) -> list[Segment]:
    """A whole journal, as far as it went when this was called."""
    head, journal = await repository.head(run_id), [*await read(repository, run_id, 0)]
    while journal[-1].last < head.seq:
        journal += await read(repository, run_id, journal[-1].last)
    return journal


async def was_committed(repository: RunRepository, commit: Commit) -> bool:
    """Whether an owner's commit was made, for when the store's answer was lost.

    The bytes are not compared, since a deletion may already have erased some of its text.
    """

    def outline(segment: Segment) -> tuple[object, ...]:
        batch = segments.unpack(commit.run_id, segment)
        return batch.at, batch.driven_s, *map(type, batch.events)

    ours = Segment(commit.after + 1, commit.after + commit.count, commit.data)
    page = await repository.read(commit.run_id, commit.after)
    return any(it.last == ours.last and outline(it) == outline(ours) for it in page[:1])
