"""Creates and loads Runs, and commits commands. It connects a repository's bytes with a state."""

import asyncio
import time
from typing import NamedTuple

from purra.core.journal import segments
from purra.core.journal.errors import damaged, reporting_faults
from purra.core.journal.private_events import RunConfigured, RunRequest
from purra.core.journal.public_events import Payload, RunStarted
from purra.core.journal.segments import Segment
from purra.core.machine import deadlines, views
from purra.core.machine.apply import apply
from purra.core.machine.commands import Command
from purra.core.machine.fold import fold
from purra.core.machine.state import History, Tree
from purra.core.values import config
from purra.core.values.errors import PurraError
from purra.engine import tracing
from purra.engine.runtime import AgentRuntime
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository


class Created(NamedTuple):
    """A new Run. One in a session has no `tree`, since its driver must first load the history."""

    lease: Lease
    tree: Tree | None


async def create(
    repository: RunRepository,
    runtime: AgentRuntime,
    request: RunRequest,
    *,
    run_id: str,
    session: str | None,
    lease_s: float | None,
) -> Created | None:
    """Store a new Run. Returns None if this same Run already exists."""
    spec, now = runtime.spec, segments.timestamp(time.time())
    trace = tracing.tracer.submitted(spec.name) if tracing.tracer else None
    events: list[Payload] = [
        RunStarted(spec.name, session),
        RunConfigured(runtime.agents, request, trace),
    ]
    new = NewRun(
        run_id=run_id,
        agent=spec.name,
        config=runtime.stored_config,
        session=session,
        binding=session and config.binding(spec, request.scope),
        count=len(events),
        data=segments.pack(now, 0, events),
        lease_s=lease_s,
    )
    lease = await repository.create(new)
    if lease is None:
        _check_is_same_run(await load_start(repository, run_id), spec.name, request)
        return None
    if session is not None:
        return Created(lease, None)
    tree = Tree(run_id, now=now)
    for event in events:
        apply(tree, event)
    return Created(lease, tree)


def _check_is_same_run(tree: Tree, agent: str, request: RunRequest) -> None:
    run = tree.root
    same = {
        "agent": run.agent.name == agent,
        "input": run.request.input == request.input,
        "scope": config.digest(run.request.scope) == config.digest(request.scope),
    }
    for field, matches in same.items():
        if not matches:
            raise PurraError(
                "run_conflict", f"Run {tree.id} exists with another {field}. Use a new run_id."
            )


async def commit_command(repository: RunRepository, run_id: str, command: Command) -> Tree:
    """Commit a command, with no lease. If the Run has moved meanwhile, check the command again."""
    while True:
        tree = await load(repository, run_id)
        after = tree.seq
        deadlines.pass_time(tree, segments.timestamp(time.time()), tree.driven_s)
        if not (events := command(tree)):
            return tree
        with reporting_faults(run_id):
            for event in events:
                apply(tree, event)
        data = segments.pack(tree.now, tree.driven_s, events)
        commit = Commit(run_id, after, len(events), data, None, views.summary(tree))
        if await repository.append(commit):
            return tree


async def append_unread(repository: RunRepository, lease: Lease, event: Payload) -> None:
    """Add an event that changes no summary, without folding the journal."""
    data = segments.pack(segments.timestamp(time.time()), 0, [event])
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


async def was_committed(repository: RunRepository, commit: Commit) -> bool:
    """Whether an owner's commit was made, for when the store's answer was lost."""
    page = await repository.read(commit.run_id, commit.after)
    return [segment.data for segment in page[:1]] == [commit.data]
