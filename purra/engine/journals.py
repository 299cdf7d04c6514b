"""Loads Runs, and commits commands. It connects a repository's bytes with a state."""

import asyncio
from weakref import WeakValueDictionary

from purra.core.journal import segments
from purra.core.journal.errors import damaged, reporting_faults
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Segment
from purra.core.machine import commands, deadlines, views, waits
from purra.core.machine.apply import apply
from purra.core.machine.commands import Command
from purra.core.machine.fold import fold
from purra.core.machine.state import History, Tree
from purra.core.values.errors import PurraError
from purra.process import clock
from purra.repositories.protocol import Commit, Lease, RunRepository

_turns: WeakValueDictionary[tuple[int, int, str], asyncio.Lock] = WeakValueDictionary()


async def commit_command(
    repository: RunRepository, run_id: str, command: Command, *, key: str | None = None
) -> Tree:
    """Commit a command, with no lease. If the Run has moved meanwhile, check the command again.

    Whatever has expired is committed first, so that no command is taken after its time. `key` is
    that of a message which the command adds to a session.
    """
    if tree := await _try_command(repository, run_id, command, key):
        return tree
    # Commands that have collided take turns, or each would fold the journal once for every other.
    name = id(asyncio.get_running_loop()), id(repository), run_id
    async with _turns.setdefault(name, asyncio.Lock()):
        while True:
            if tree := await _try_command(repository, run_id, command, key):
                return tree


async def _try_command(
    repository: RunRepository, run_id: str, command: Command, key: str | None
) -> Tree | None:
    """The state after the command, or None if it was stale."""
    while True:
        tree = await load(repository, run_id)
        deadlines.pass_time(tree, segments.timestamp(clock.now()), tree.driven_s)
        if not (expired := waits.expired(tree)):
            break
        await _append(repository, tree, expired, None)
    given = command(tree)
    events = given if isinstance(given, list) else await given
    return tree if not events or await _append(repository, tree, events, key) else None


async def end_expired(repository: RunRepository, run_id: str) -> Tree:
    """Commit the end of each pending item whose time has come."""
    return await commit_command(repository, run_id, commands.nothing)


async def _append(
    repository: RunRepository, tree: Tree, events: list[Payload], key: str | None
) -> bool:
    """Apply the events, and commit them with no lease. False if they were stale."""
    after = tree.seq
    with reporting_faults(tree.id):
        for event in events:
            apply(tree, event)
    data, summary = segments.pack(tree.now, tree.driven_s, events), views.summary(tree)
    return await repository.append(
        Commit(tree.id, after, len(events), data, None, summary, key=key)
    )


async def append_unread(repository: RunRepository, lease: Lease, event: Payload) -> None:
    """Add an event that changes no summary, without folding the journal."""
    data = segments.pack(segments.timestamp(clock.now()), 0, [event])
    token: int | None = lease.token
    while True:
        head = await repository.head(lease.run_id)
        try:
            if await repository.append(Commit(lease.run_id, head.seq, 1, data, token, None)):
                return
        except PurraError as error:
            if error.code != "lease_lost" or token is None:
                raise
            # Only now, since a store need not take a commit with neither a token nor a summary.
            token = None


async def load(repository: RunRepository, run_id: str, history: History | None = None) -> Tree:
    """Fold a whole journal. Only a driver needs the `history` of the Run's session."""
    tree = Tree(run_id, history or History())
    await catch_up(repository, tree)
    return tree


async def is_start_of_journal(repository: RunRepository, tree: Tree) -> bool:
    """Whether a state from an earlier fold can be caught up: its Run has not been replaced."""
    page = await repository.read(tree.id, tree.seq - 1)
    return any(
        it.last == tree.seq and segments.unpack(tree.id, it).at == tree.now for it in page[:1]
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
