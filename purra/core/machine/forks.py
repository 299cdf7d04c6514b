"""Forks: a new Run that asks again from the start of an ended one, and repeats none of its writes.

A fork holds its own copy of the history and of the abandoned writes, so it outlives the deletion of
any other Run. A lineage is a chain: as with a retry, its last Run records the next before that may
begin, so only one is ever active, and each knows the writes of all before it.
"""

from collections.abc import Iterable, Sequence

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import lineage, repeats
from purra.core.machine.state import Changes, History, RunState, Tree
from purra.core.values import differences
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError, invalid

# The event by which a Run records the next of its lineage.
Follower = private.RunRetried | private.RunForked | private.RunUndone

# Decisions


def check_has_ended(tree: Tree) -> None:
    """Each Run that a fork abandons must have ended, with the outcome of each write known."""
    lineage.check_has_ended(tree, "run_active" if tree.session is None else "session_busy")
    lineage.check_outcomes_are_known(tree)


def check_may_fork(origin: Tree, agents: Sequence[AgentSpec], *, adopts: bool) -> None:
    if origin.undoing:
        raise invalid(f"Run {origin.id} is an undo. Fork Run {origin.undoing.target} instead.")
    check_has_ended(origin)
    lineage.check_took_its_place(origin)
    if not origin.is_admitted:
        message = f"Run {origin.id} was stopped before it began. Retry it, or submit it again."
        raise invalid(message)
    check_is_its_agent(origin, agents, adopts=adopts, verb="Fork")


def check_is_its_agent(
    origin: Tree, agents: Sequence[AgentSpec], *, adopts: bool, verb: str
) -> None:
    """Any Agent of its name and presentation may follow it, but only an adoption drops a guard."""
    was, now = origin.agents[0], agents[0]
    difference, remedy = None, f"{verb} it with the Agent that it had"
    if (was.name, was.presentation, was.is_workflow) != (
        now.name,
        now.presentation,
        now.is_workflow,
    ):
        difference = differences.bar_to_adoption(origin.agents, agents)
    elif not (adopts and now.version > was.version):
        difference = differences.missing_guard(origin.agents, agents)
        if not now.is_workflow:
            remedy += f', or pass on_change="adopt" and version={was.version + 1}'
    if difference:
        raise PurraError("config_mismatch", f"Run {origin.id} has {difference}. {remedy}.")


def followers(tree: Tree) -> tuple[Follower, ...]:
    """The Runs that were made to follow it. All but the last have since been deleted."""
    return (tree.retried_by, *tree.followed_by) if tree.retried_by else tree.followed_by


def writes_of(abandoned: Iterable[Tree]) -> tuple[private.PastWrite, ...]:
    """Each write once, though a fork among these Runs has copies of the others'.

    A retry comes after its origin, and so is named as the Run that has the writes that they share.
    A copy never replaces that name, since a fork that was refused may be older than the retry.
    """
    writes: dict[str, private.PastWrite] = {}
    own: dict[str, private.PastWrite] = {}
    for tree in abandoned:
        for write in repeats.writes_made(tree):
            writes[write.call_id] = write
            if write.run_id == tree.id:
                own[write.call_id] = write
    return tuple((writes | own).values())


def record(last: Tree, *, fork: Tree) -> list[Payload]:
    """The command that lets `fork` begin, unless another Run has come to follow `last`."""
    assert fork.rewound is not None
    event = private.RunForked(fork.id, fork.created_at)
    if event in last.followed_by:
        return []
    if len(followers(last)) != fork.rewound.follower_count:
        message = (
            f"Run {last.id} was forked, retried or undone at the same moment as this fork was made."
        )
        raise PurraError("already_forked", message)
    return [event]


# Changes


def rewound(tree: Tree, event: private.RunRewound) -> None:
    """Its transcript will replace those of the session's earlier Runs, as a rebuilt one does."""
    tree.rewound, tree.first_id = event, event.lineage_first
    tree.first_created_at = event.lineage_first_created_at
    if not tree.history.replace_copy:
        tree.history = History(list(event.history), rebuilt=True)
    for write in event.writes:
        tree.past_writes.setdefault(write.tool, []).append(write)


def _forked(tree: Tree, run: RunState, event: private.RunForked) -> None:
    tree.followed_by += (event,)


CHANGES: Changes = {private.RunForked: _forked}
