"""Loads a stored Run for a new driver, and finds what that must record before it may work."""

from typing import NamedTuple

from purra.core.journal.private_events import RunBlocked, RunUnblocked
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import adoption, history, lineage
from purra.engine.retrying_store import RetryingStore
from purra.engine.runtime import AgentRuntime
from purra.repositories.protocol import RunRepository


class Takeover(NamedTuple):
    """With a `mismatch` the Agent cannot drive the Run, and the `changes` only record that."""

    tree: Tree
    changes: list[Payload]
    mismatch: PurraError | None = None


class PassedOver(NamedTuple):
    """A Run that an Agent cannot drive: its `config` now, and whether it was blocked already."""

    config: str
    was_blocked: bool


async def prepare(
    repository: RunRepository, store: RetryingStore, runtime: AgentRuntime | None, run_id: str
) -> Takeover:
    tree = await store.load(await history.load(repository, run_id))
    if tree.origin and not tree.driven_s:  # a retry that has had no driver yet
        if refusal := await lineage.link(repository, tree):
            return Takeover(tree, [refusal])
        # The session's history now leaves the origin out.
        tree = await store.load(await history.load(repository, run_id))
    if runtime is None or tree.root.stop:  # ending a Run takes none of its Agent's code
        return Takeover(tree, [])
    try:
        reconfigured = adoption.take_over(runtime, tree)
    except PurraError as error:
        if error.code != "config_mismatch":
            raise
        blocked = RunBlocked(error.code, error.message)
        return Takeover(tree, [] if blocked in tree.blocked_before else [blocked], error)
    changes: list[Payload] = [RunUnblocked()] if tree.blocked else []
    return Takeover(tree, [*changes, reconfigured] if reconfigured else changes)
