"""Gathers what a fork needs of other Runs. `core/machine/forks.py` has the rules.

A lineage is a chain, such as A, B, C. If B is deleted, A can be forked again, as D. Then C and D
share a lineage, but each is on a chain of its own.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from purra.core.journal.private_events import PastWrite, RunRewound
from purra.core.machine import forks
from purra.core.machine.state import Tree
from purra.core.machine.undo import rules as undo_rules
from purra.core.machine.undo.program import session_note
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import SessionMessage
from purra.engine import history, journals, sessions
from purra.repositories.protocol import RunRepository


async def rewind(
    repository: RunRepository, origin: Tree, session: str | None, agents: Sequence[AgentSpec]
) -> RunRewound:
    """The first event of a fork of `origin`, which is to be these Agents' Run in this session."""
    is_branch = session != origin.session
    if is_branch and session and await repository.list_runs(session=session, limit=1):
        message = f"The session {session!r} already has Runs. Name a new one for the branch."
        raise PurraError("session_conflict", message)
    later, after = await _later_in_session(repository, origin)
    lineage, has_gaps = await runs_of_lineage(repository, origin)
    abandoned = [*lineage, *later]
    for tree in abandoned:
        forks.check_has_ended(tree)
    earlier, last = origin.rewound, lineage[-1]
    earliest_abandoned = branched_from = None
    if is_branch:
        branched_from = tuple(await _messages_before(repository, origin))
    elif session is not None:
        earliest_abandoned = (earlier and earlier.earliest_abandoned) or (
            origin.id,
            origin.created_at,
        )
        branched_from = earlier.branched_from if earlier else None
    # An undo is not taken back with its turn, so the fork is told of those of earlier turns.
    gone = {origin.first_id or origin.id, *(it.id for it in abandoned)}
    undos = [it for it in later if it.undoing and it.first_id not in gone]
    return RunRewound(
        origin=origin.id,
        history=(
            *await history.at_start_of(repository, origin),
            *(it for undo in undos for it in session_note(undo)),
        ),
        noted_undos=(*(earlier.noted_undos if earlier else ()), *(it.id for it in undos)),
        writes=await _writes_in_effect(repository, abandoned, agents),
        has_gaps=has_gaps or any(it.rewound and it.rewound.has_gaps for it in abandoned),
        lineage_first=origin.first_id or origin.id,
        lineage_last=last.id,
        follower_count=len(forks.followers(last)),
        session_last=None if is_branch else after,
        earliest_abandoned=earliest_abandoned,
        branched_from=branched_from,
    )


async def _writes_in_effect(
    repository: RunRepository, abandoned: list[Tree], agents: Sequence[AgentSpec]
) -> tuple[PastWrite, ...]:
    """One that may have been undone matches no call, so any call to its tool needs approval."""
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
            home = await _load_follower(repository, home.retried_by)
        if home and call_id in home.calls:  # or else another Run has taken its id
            homes[run_id] = home
    return homes


async def fates_at(repository: RunRepository, homes: Iterable[Tree]) -> dict[str, undo_rules.Fate]:
    """By call id, what undos have done to these Runs' writes. Raises if one of them is not over."""
    fates: dict[str, undo_rules.Fate] = {}
    for home in homes:
        ids = [record.run_id for record in home.undone_by]
        undos = {id: await journals.load_if_present(repository, id) for id in ids}
        fates |= undo_rules.fates(home, undos)
    return fates


async def _later_in_session(repository: RunRepository, origin: Tree) -> tuple[list[Tree], str]:
    """The Runs that have held its session since, oldest first, and the id of the last holder."""
    infos = await sessions.holders(repository, origin.session) if origin.session else []
    later = []
    for info in infos:
        if info.run_id == origin.id:
            break
        later.append(await journals.load_if_present(repository, info.run_id))
    return [it for it in reversed(later) if it], infos[0].run_id if infos else origin.id


async def runs_of_lineage(repository: RunRepository, origin: Tree) -> tuple[list[Tree], bool]:
    """The Runs of its lineage, ending with the last, and whether any is missing from among them.

    Those before `origin` add no write that it does not know. But those on another chain may.
    """
    chain, has_gaps = await _chain_from(repository, origin)
    other = await _other_chain(repository, origin)
    return [*chain, *other], has_gaps or bool(other)


async def forks_of_earlier_turns(repository: RunRepository, tree: Tree) -> list[Tree]:
    """They know its writes, though they are of other lineages, and a branch leaves its session."""
    infos = await sessions.holders(repository, tree.session, after=tree.id) if tree.session else []
    found: dict[str, Tree] = {}
    for run_id in (info.run_id for info in reversed(infos)):
        if run_id not in found and (turn := await journals.load_if_present(repository, run_id)):
            found |= {it.id: it for it in (await _chain_from(repository, turn))[0] if it.rewound}
    return list(found.values())


async def has_other_chain(repository: RunRepository, origin: Tree) -> bool:
    """Whether a Run before it was deleted, and the lineage has since been forked before that."""
    return any(len(forks.followers(it)) > 1 for it in await _other_chain(repository, origin))


async def _other_chain(repository: RunRepository, origin: Tree) -> list[Tree]:
    """The chain from the lineage's first Run, if a deletion has cut `origin` off from it."""
    first = origin.first_id and await journals.load_if_present(repository, origin.first_id)
    chain = (await _chain_from(repository, first))[0] if first else []
    return [] if any(it.id == origin.id for it in chain) else chain


async def _chain_from(repository: RunRepository, tree: Tree) -> tuple[list[Tree], bool]:
    chain = [tree]
    while followers := forks.followers(chain[-1]):
        if (follower := await _load_follower(repository, followers[-1])) is None:
            return chain, True
        chain.append(follower)
    return chain, False


async def _load_follower(repository: RunRepository, record: forks.Follower) -> Tree | None:
    tree = await journals.load_if_present(repository, record.run_id)
    return tree if tree and tree.created_at == record.created_at else None


async def _messages_before(repository: RunRepository, origin: Tree) -> list[SessionMessage]:
    if origin.session is None:
        return []
    trees = await sessions.conversation(repository, origin.session, before=origin)
    return sessions.messages_of(trees, (trees[0] if trees else origin).rewound)
