"""Gathers what a fork needs of other Runs. `core/machine/forks.py` has the rules."""

from collections.abc import Sequence

from purra.core.journal.private_events import RunRewound
from purra.core.machine import forks
from purra.core.machine.state import Tree
from purra.core.machine.undo.program import session_note
from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import SessionMessage
from purra.engine import chains, history, journals, sessions, undone_writes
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
    lineage, has_gaps = await chains.runs_of_lineage(repository, origin)
    abandoned = [*lineage, *later]
    for tree in abandoned:
        forks.check_has_ended(tree)
    earlier, last = origin.rewound, lineage[-1]
    taken_out: tuple[str, ...] = ()
    branched_from = None
    if is_branch:
        branched_from = tuple(await _messages_before(repository, origin))
    elif session is not None:
        taken_out = (*(earlier.abandoned if earlier else ()), origin.id, *(it.id for it in later))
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
        writes=await undone_writes.in_effect(repository, abandoned, agents),
        has_gaps=has_gaps or any(it.rewound and it.rewound.has_gaps for it in abandoned),
        lineage_first=origin.first_id or origin.id,
        lineage_first_created_at=origin.first_created_at or origin.created_at,
        lineage_last=last.id,
        follower_count=len(forks.followers(last)),
        session_last=None if is_branch else after,
        abandoned=taken_out,
        branched_from=branched_from,
    )


async def _later_in_session(repository: RunRepository, origin: Tree) -> tuple[list[Tree], str]:
    """The Runs that have held its session since, oldest first, and the id of the last holder."""
    infos = await sessions.holders(repository, origin.session) if origin.session else []
    later = []
    for info in infos:
        if info.run_id == origin.id:
            break
        later.append(await journals.load_if_present(repository, info.run_id))
    return [it for it in reversed(later) if it], infos[0].run_id if infos else origin.id


async def _messages_before(repository: RunRepository, origin: Tree) -> list[SessionMessage]:
    if origin.session is None:
        return []
    trees = await sessions.conversation(repository, origin.session, before=origin)
    return sessions.messages_of(trees, (trees[0] if trees else origin).rewound)
