"""Between a repository's bytes and a Run's state."""

import asyncio
import time
from collections.abc import Callable

from purra.core.journal import segments
from purra.core.journal.private_events import Order, RunConfigured
from purra.core.journal.public_events import Payload, RunStarted
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold, summarise
from purra.core.machine.state import History, Tree
from purra.core.values import config
from purra.core.values.errors import PurraError
from purra.engine import tracing
from purra.engine.kit import Kit
from purra.repositories.protocol import Commit, Lease, NewRun, RunRepository


async def create(
    repository: RunRepository,
    kit: Kit,
    order: Order,
    *,
    run_id: str,
    session: str | None,
    lease_s: float | None,
) -> tuple[Lease, Tree | None] | None:
    """Record a Run; None if this very Run exists. A Run in a session must then be loaded."""
    spec = kit.outline
    trace = tracing.tracer.submitted(spec.name) if tracing.tracer else None
    events: list[Payload] = [
        RunStarted(spec.name, session),
        RunConfigured(kit.agents, order, trace),
    ]
    new = NewRun(
        run_id=run_id,
        agent=spec.name,
        config=kit.digest,
        session=session,
        binding=session and config.binding(spec, order.scope),
        count=len(events),
        data=segments.pack(time.time(), 0, events),
        lease_s=lease_s,
    )
    lease = await repository.create(new)
    if lease is None:
        _check_same(await load_start(repository, run_id), spec.name, order)
        return None
    if session is not None:
        return lease, None
    tree = Tree(run_id)
    for event in events:
        apply(tree, event)
    return lease, tree


def _check_same(tree: Tree, agent: str, order: Order) -> None:
    run = tree.root
    same = {
        "agent": run.agent.name == agent,
        "input": run.order.input == order.input,
        "scope": config.digest(run.order.scope) == config.digest(order.scope),
    }
    for field, matches in same.items():
        if not matches:
            raise PurraError(
                "run_conflict", f"Run {tree.id} exists with another {field}. Use a new run_id."
            )


async def load(repository: RunRepository, run_id: str, history: History | None = None) -> Tree:
    """Fold a whole journal. Only a driver needs the `history` of the Run's session."""
    tree = Tree(run_id, history or History())
    await catch_up(repository, tree)
    return tree


async def load_start(repository: RunRepository, run_id: str) -> Tree:
    """The state after the Run's first commit, which holds its configuration and its order."""
    tree = Tree(run_id)
    fold(tree, (await read(repository, run_id, 0))[:1])
    return tree


async def catch_up(repository: RunRepository, tree: Tree) -> None:
    head = await repository.head(tree.id)
    while tree.seq < head.seq:
        page = await read(repository, tree.id, tree.seq)
        fold(tree, page)
        if tree.seq < head.seq:
            await asyncio.sleep(0)  # a long journal in memory must not stall the loop
    # Whoever waits goes by both, and would spin for as long as they disagreed.
    if tree.seq == head.seq and tree.status != head.status:
        raise segments.damaged(
            tree.id, f"it is listed as {head.status}, but reads as {tree.status}"
        )


async def read(repository: RunRepository, run_id: str, after: int) -> list[segments.Segment]:
    """The next page of a journal that is known to go on past `after`."""
    if page := await repository.read(run_id, after):
        segments.check_follows(run_id, page, after)
        return page
    await repository.head(run_id)  # it may have been deleted
    raise segments.damaged(run_id, f"the events after {after} are missing")


async def holds(repository: RunRepository, commit: Commit) -> bool:
    """Whether an owner's commit was made, though its caller was not told so."""
    page = await repository.read(commit.run_id, commit.after)
    return [segment.data for segment in page[:1]] == [commit.data]


async def record(
    repository: RunRepository, run_id: str, decision: Callable[[Tree], list[Payload]]
) -> Tree:
    """Commit a host's decision, which needs no lease. If the Run moves first, decide again."""
    while True:
        tree = await load(repository, run_id)
        after = tree.seq
        events = decision(tree)
        if not events:
            return tree
        with segments.reporting_faults(run_id):
            for event in events:
                apply(tree, event)
        data = segments.pack(time.time(), tree.driven_s, events)
        commit = Commit(run_id, after, len(events), data, None, summarise(tree))
        if await repository.append(commit):
            return tree
