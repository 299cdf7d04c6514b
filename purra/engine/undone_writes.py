"""Keeps forks and undos apart, so that no fork is given the result of a write that was undone.

A fork is recorded before it looks for undos, and an undo before it looks for forks. So of two that
begin together, at least one finds the other.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from purra.core.journal.errors import UNREADABLE
from purra.core.journal.private_events import PastWrite
from purra.core.machine import forks, lineage
from purra.core.machine.state import Tree
from purra.core.machine.undo import rules as undo_rules
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.engine import adoption, chains, journals, sessions
from purra.repositories.abilities import marks_deletions
from purra.repositories.protocol import RunRepository


async def in_effect(
    repository: RunRepository, abandoned: list[Tree], agents: Sequence[AgentSpec]
) -> tuple[PastWrite, ...]:
    """The writes that a fork is to know.

    One that may have been undone matches no call, so any call to its tool needs approval.
    """
    writes = forks.writes_of(abandoned)
    homes = await _homes_of(repository, writes, abandoned)
    # A deleted Run takes the records of its undos with it.
    specs = [*agents, *(spec for tree in abandoned for spec in tree.agents)]
    undoable = {tool.name for spec in specs for tool in spec.tools if tool.has_undo}
    fates: dict[str, undo_rules.Fate] = {
        it.call_id: "unknown" for it in writes if it.tool in undoable and it.run_id not in homes
    }
    fates |= await fates_at(repository, homes.values())
    for tree in abandoned:  # an undo may have outlived the home of its writes
        fates |= {write.call_id: "undone" for write, _ in undo_rules.attempted(tree)}
    return tuple(
        replace(it, arguments=(), content="", key=None) if it.call_id in fates else it
        for it in writes
        if fates.get(it.call_id) != "undone"
    )


async def knows_an_undone_write(repository: RunRepository, tree: Tree) -> bool:
    """Whether it is a fork that has a write's result, and an undo may have taken that write back.

    Such an undo does not follow it in its lineage if the write was made by a later turn.
    """
    writes = [it for it in tree.rewound.writes if it.arguments] if tree.rewound else []
    fates = await fates_at(repository, (await _homes_of(repository, writes, [])).values())
    return any(it.call_id in fates for it in writes)


async def _homes_of(
    repository: RunRepository, writes: Sequence[PastWrite], loaded: list[Tree]
) -> dict[str, Tree]:
    """The homes that are still stored, by the `run_id` of their writes. A retry moves a home."""
    trees, homes = {it.id: it for it in loaded}, dict[str, Tree]()
    for run_id, call_id in {it.run_id: it.call_id for it in writes}.items():
        home = trees.get(run_id) or await journals.load_if_present(repository, run_id)
        while home and home.retried_by:
            home = await chains.load_follower(repository, home.retried_by)
        if home and call_id in home.calls:  # or else another Run has taken its id
            homes[run_id] = home
    return homes


async def fates_at(repository: RunRepository, homes: Iterable[Tree]) -> dict[str, undo_rules.Fate]:
    """By call id, what undos have done to these Runs' writes. Raises if one of them is not over."""
    fates: dict[str, undo_rules.Fate] = {}
    for home in homes:
        undos = [await chains.load_follower(repository, it) for it in home.undone_by]
        fates |= undo_rules.fates(home, undos)
    return fates


async def check_no_fork_knows(
    repository: RunRepository, home: Tree, call_ids: Collection[str]
) -> None:
    """Raise `run_active` while a fork could still be given the result of one of these writes."""
    for fork in await _forks_that_may_know(repository, home):
        if fork.rewound and any(it.call_id in call_ids for it in fork.rewound.writes):
            lineage.check_has_ended(fork)


async def _forks_that_may_know(repository: RunRepository, home: Tree) -> list[Tree]:
    """Those that follow it, or an earlier turn of its session. A branch has left that session.

    If a deletion has cut some off, any of the Agent's Runs that has not ended may be one.
    """
    infos = await sessions.holders(repository, home.session, after=home.id) if home.session else []
    found: dict[str, Tree] = {}
    # A deleted turn takes the record of its branches with it, and not every store can tell of one.
    has_gaps = home.session is not None and (
        not marks_deletions(repository) or await repository._follows_deleted(home.id)
    )
    for run_id in (*(info.run_id for info in reversed(infos)), home.id):
        if run_id not in found and (turn := await journals.load_if_present(repository, run_id)):
            chain, is_cut = await chains.starting_at(repository, turn)
            found |= {it.id: it for it in chain if it.rewound}
            has_gaps = has_gaps or is_cut
    for run_id in await adoption.unended(repository, home.root.agent.name) if has_gaps else ():
        try:
            if (await journals.load_start(repository, run_id)).rewound:
                found[run_id] = await journals.load(repository, run_id)
        except PurraError as error:
            if error.code not in ("unknown_run", *UNREADABLE):
                raise
    return list(found.values())
