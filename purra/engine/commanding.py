"""Commits the events of commands, which any process may do without a lease."""

import asyncio
from functools import partial
from weakref import WeakValueDictionary

from purra.core.journal import segments
from purra.core.journal.errors import reporting_faults
from purra.core.journal.public_events import Payload
from purra.core.machine import commands, deadlines, views, waits
from purra.core.machine.apply import apply
from purra.core.machine.commands import Command
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine.recent_states import RecentStates
from purra.process import clock
from purra.repositories.protocol import Commit, Lease, RunRepository

_turns: WeakValueDictionary[tuple[int, int, str], asyncio.Lock] = WeakValueDictionary()


async def commit_command(
    repository: RunRepository,
    run_id: str,
    command: Command,
    *,
    key: str | None = None,
    states: RecentStates | None = None,
) -> Tree:
    """Commit a command, with no lease. If the Run has moved meanwhile, check the command again.

    Whatever has expired is committed first, so that no command is taken after its time. `key` is
    that of a message which the command adds to a session. With `states`, the caller must be done
    with the returned state before it next awaits.
    """
    attempt = partial(
        _try_command, repository, states or RecentStates(repository), run_id, command, key
    )
    if tree := await attempt():
        return tree
    # Commands that have collided take turns, or each would fold the journal once for every other.
    name = id(asyncio.get_running_loop()), id(repository), run_id
    async with _turns.setdefault(name, asyncio.Lock()):
        while True:
            if tree := await attempt():
                return tree


async def _try_command(
    repository: RunRepository, states: RecentStates, run_id: str, command: Command, key: str | None
) -> Tree | None:
    """The state after the command, or None if it was stale."""
    while True:
        tree = await states.take(run_id)
        deadlines.pass_time(tree, segments.timestamp(clock.now()), tree.driven_s)
        if not (expired := waits.expired(tree)):
            break
        await _append(repository, tree, expired, None)
    given = command(tree)
    events = given if isinstance(given, list) else await given
    if events:
        if (data := await _append(repository, tree, events, key)) is None:
            return None
        states.keep(tree, data)
    return tree


async def end_expired(repository: RunRepository, run_id: str) -> Tree:
    """Commit the end of each pending item whose time has come."""
    return await commit_command(repository, run_id, commands.nothing)


async def _append(
    repository: RunRepository, tree: Tree, events: list[Payload], key: str | None
) -> bytes | None:
    """Apply the events and commit them. Returns their bytes, or None if they were stale."""
    after = tree.seq
    with reporting_faults(tree.id):
        for event in events:
            apply(tree, event)
    data, summary = segments.pack(tree.now, tree.driven_s, events), views.summary(tree)
    commit = Commit(tree.id, after, len(events), data, None, summary, key=key)
    return data if await repository.append(commit) else None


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
