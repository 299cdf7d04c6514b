"""Loads a stored Run for a new driver, and finds what that must record before it may work."""

from typing import NamedTuple

from purra.core.journal.private_events import RunAdmitted, RunBlocked, RunUnblocked
from purra.core.journal.public_events import Payload
from purra.core.machine import admission
from purra.core.machine.lineage import must_link
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import adoption, history, lineage, sessions
from purra.engine.retrying_store import RetryingStore
from purra.engine.runtime import AgentRuntime
from purra.process import clock
from purra.repositories.abilities import has_queues
from purra.repositories.protocol import Lease, RunRepository


class Takeover(NamedTuple):
    """With a `mismatch` the Agent cannot drive the Run, and the `changes` only record that.

    If the Run `is_parked` behind another of its session, the store has ended its lease.
    """

    tree: Tree
    changes: list[Payload]
    mismatch: PurraError | None = None
    is_parked: bool = False


class PassedOver(NamedTuple):
    """A Run that an Agent cannot drive: its `config` now, and whether it was blocked already."""

    config: str
    was_blocked: bool


async def prepare(
    repository: RunRepository,
    store: RetryingStore,
    runtime: AgentRuntime | None,
    lease: Lease,
) -> Takeover:
    async def load() -> Tree:
        tree = await store.load(await history.load(repository, lease.run_id))
        rebuilt = tree.rewound and await history.without_deleted(repository, tree)
        return await store.load(rebuilt) if rebuilt else tree

    tree = await load()
    if must_link(tree):  # its creator has died before it could
        await lineage.link(repository, tree)
        tree = await load()
    elif await _has_stale_history(repository, tree):
        tree = await load()
    admits_now = not tree.is_admitted and admission.is_due(tree, clock.now())
    if admits_now and tree.uses_queue and has_queues(repository):
        if tree.root.stop:  # it keeps its turn if it had one, though it never had a driver
            holder = await sessions.last_holder(repository, tree.session or "")
            admits_now = holder is not None and holder.run_id == tree.id
        elif not await repository.join_session(lease, seq=tree.seq):
            return Takeover(tree, [], is_parked=True)
        tree = await load()  # only now is its history known
    changes: list[Payload] = [RunAdmitted()] if admits_now else []
    if runtime is None or tree.root.stop:  # ending a Run takes none of its Agent's code
        return Takeover(tree, changes)
    try:
        reconfigured = await adoption.take_over(runtime, tree)
    except PurraError as error:
        if error.code not in adoption.MISMATCHES:
            raise
        blocked = RunBlocked(error.code, error.message)
        return Takeover(tree, [] if blocked in tree.blocked_before else [blocked], error)
    changes += [RunUnblocked()] if tree.blocked else []
    changes += tree.root.program.after_takeover()
    return Takeover(tree, [*changes, reconfigured] if reconfigured else changes)


async def _has_stale_history(repository: RunRepository, tree: Tree) -> bool:
    """A retry's history has its origin's turn if it was read just before the two were linked."""
    if not tree.retry_of or tree.session is None or tree.rewound:
        return False
    return (await history.load(repository, tree.id)).messages != tree.history.messages
