"""Plans and stores an undo. `core/machine/undo/rules.py` has the rules."""

from typing import NamedTuple

from purra.core.journal.private_events import RunRequest, RunUndoing, Write, WritesAtHome
from purra.core.machine import forks, lineage, repeats
from purra.core.machine.state import Call, Tree
from purra.core.machine.undo import rules
from purra.core.values.budgets import NO_BUDGETS
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import ENDED
from purra.engine import adoption, chains, journals, new_runs, sessions, undone_writes
from purra.engine.runtime import AgentRuntime
from purra.repositories.protocol import Lease, RunRepository


class _Made(NamedTuple):
    """A completed write. For one that a fork took from a deleted Run, `call` is the fork's own."""

    call: Call
    home: Tree | None
    # The Run that made it, if that is not one whose writes this undo may take back.
    made_by: str | None = None


async def create_undo(
    repository: RunRepository, runtime: AgentRuntime, target_id: str, by: str | None, lease_s: float
) -> tuple[str, Lease | None]:
    """The id of the Run that undoes this one, and its lease unless it existed already."""
    target = await journals.load(repository, target_id)
    rules.check_was_not_retried(target)  # which it may have been since an undo that did nothing
    run_id = rules.undo_id(target)
    return run_id, await _create(repository, runtime, run_id, target, target.id, by, lease_s)


async def retry_undo(
    repository: RunRepository, runtime: AgentRuntime, undo: Tree, lease_s: float
) -> tuple[str, Lease | None]:
    """The retry of an undo is another undo of its target, planned with today's Agent."""
    assert undo.undoing is not None
    run_id, earlier = lineage.retry_id(undo), undo.undoing
    if await repository.read(run_id, 0):
        return run_id, None
    lineage.check_was_stopped(undo)
    lineage.check_outcomes_are_known(undo)
    target = await journals.load(repository, earlier.target)
    if target.created_at != earlier.target_created_at:
        raise PurraError("unknown_run", f"The Run that {undo.id} was to undo has been deleted.")
    return run_id, await _create(repository, runtime, run_id, target, undo.id, earlier.by, lease_s)


async def _create(
    repository: RunRepository,
    runtime: AgentRuntime,
    run_id: str,
    target: Tree,
    origin: str,
    by: str | None,
    lease_s: float,
) -> Lease | None:
    if await repository.read(run_id, 0):
        return None
    try:
        planned = await plan(repository, runtime, target, origin=origin, by=by)
    except PurraError:
        if await repository.read(run_id, 0):  # another host has just made it, and it is active
            return None
        raise
    asked = target.root.request
    request = RunRequest((), NO_BUDGETS, asked.scope, labels=asked.labels, priority=asked.priority)
    # With nothing to undo, it has nothing to tell the session, and leaves its target free to retry.
    session = target.session if planned.writes else None
    place = new_runs.Place(run_id, session, start_at=None, uses_queue=False, has_key=False)
    created = await new_runs.create(
        repository, runtime, request, place, lease_s=lease_s, opening=planned
    )
    return created.lease if created else None


async def plan(
    repository: RunRepository, runtime: AgentRuntime, target: Tree, *, origin: str, by: str | None
) -> RunUndoing:
    """What an undo of `target` would do now. It changes nothing."""
    rules.check_may_undo(target)
    forks.check_is_its_agent(target, runtime.agents, adopts=runtime.adopts, verb="Undo")
    chain, _ = await chains.runs_of_lineage(repository, target)
    for tree in chain:
        rules.check_is_over(tree)
    made = await _writes_made(repository, target)
    homes = {it.home.id: it.home for it in made if it.home}
    fates = await undone_writes.fates_at(repository, homes.values())
    writes, kept, undone = list[Write](), list[Write](), list[str]()
    call_ids: dict[str, list[str]] = {}
    for call, home, made_by in reversed(made):
        if fates.get(call.id) == "unknown" and not made_by:
            raise PurraError(
                "already_undone",
                f"The write {call.id} of Run {target.id} may have been undone, by a Run that has "
                "since been deleted. Check it by hand.",
            )
        if fates.get(call.id) == "undone":
            undone.append(call.id)
        elif (
            home
            and not made_by
            and _can_undo(runtime, home, call, write := rules.describe(home, call))
        ):
            writes.append(write)
            call_ids.setdefault(home.id, []).append(call.id)
        else:
            kept.append(Write(call.id, call.tool_name, call.request.arguments, made_by=made_by))
    for id, its in call_ids.items():
        await undone_writes.check_no_fork_knows(repository, homes[id], set(its))
    if writes and target.session:
        await _check_is_free(repository, target.session)
    return RunUndoing(
        origin=origin,
        target=target.id,
        target_created_at=target.created_at,
        by=by,
        writes=tuple(writes),
        kept=tuple(kept),
        undone_before=tuple(undone),
        lineage_first=target.first_id or target.id,
        lineage_first_created_at=target.first_created_at or target.created_at,
        lineage_last=chain[-1].id,
        follower_count=len(forks.followers(chain[-1])),
        homes={
            id: WritesAtHome(tuple(its), len(homes[id].undone_by)) for id, its in call_ids.items()
        },
    )


async def _check_is_free(repository: RunRepository, session: str) -> None:
    holder = await sessions.last_holder(repository, session)
    if holder and holder.status not in ENDED:
        message = f"The session {session!r} is busy with Run {holder.run_id}. Let that end first."
        raise PurraError("session_busy", message)


async def _writes_made(repository: RunRepository, target: Tree) -> list[_Made]:
    """In order: those whose results it took from before a fork, and then its own."""
    made, homes = list[_Made](), dict[str, Tree | None]()
    for past, repeat in repeats.borrowed(target):
        if past.run_id not in homes:
            homes[past.run_id] = await journals.load_if_present(repository, past.run_id)
        home = homes[past.run_id]
        if home is None or past.call_id not in home.calls:
            made.append(_Made(repeat, None, past.run_id))
            continue
        is_ours = (home.first_id or home.id) == target.first_id and not home.retried_by
        made.append(_Made(home.calls[past.call_id], home, None if is_ours else home.id))
    return made + [_Made(call, target) for call in repeats.completed_writes(target)]


def _can_undo(runtime: AgentRuntime, home: Tree, call: Call, write: Write) -> bool:
    """False for a write with no `undo`. Raises if it has one that this Agent cannot call."""
    assert call.tool is not None
    tool = runtime.find_tool(write.path, write.tool)
    if not call.tool.has_undo and (tool is None or tool._undo_function is None):
        return False
    if problem := adoption.why_not_undo(runtime, home, call.tool, write):
        raise PurraError(
            "config_mismatch", f"Run {home.id} has {problem}. Undo it with the Agent that it had."
        )
    return True
