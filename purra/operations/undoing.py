"""Tells what an undo would do or has done, and drives it."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from purra.core.journal.private_events import RunUndoing
from purra.core.machine import repeats, views
from purra.core.machine.state import Tree
from purra.core.machine.undo import rules
from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunSnapshot
from purra.engine import journals, undos
from purra.operations.following import Follower
from purra.operations.lookup import latest_undo
from purra.operations.sleeps import sleep_reason
from purra.run import Run
from purra.runner import Runner


class ListedWrite(Struct, frozen=True, omit_defaults=True):
    """A write, without its private result. `path` names the sub-agents through which it came.

    It has `made_by` if it is kept because it belongs to that other Run.
    """

    call_id: str
    tool: str
    arguments: dict[str, Any]
    path: tuple[str, ...]
    made_by: str | None = None


@dataclass(frozen=True)
class UndoState:
    """What has become of the writes of the Run `target`. Each list has the latest first.

    `snapshot` is that of its undo, or of that one's last retry. With none, this is only a plan.
    """

    target: str
    to_undo: list[ListedWrite]
    undone: list[ListedWrite]
    kept: list[ListedWrite]
    snapshot: RunSnapshot[Any] | None = None
    sleep_reason: str | None = None


async def read_state(runner: Runner[Any], target_id: str) -> UndoState:
    """The state of the Run's undo, or else the plan for a new undo. It changes nothing."""
    repository = runner.repository
    target = await journals.load(repository, target_id)
    if (undo := await latest_undo(repository, target)) is None:
        try:
            plan = await undos.plan(repository, runner._runtime, target, origin=target.id, by=None)
            return UndoState(target.id, *_sort_writes(target, plan, set()))
        except PurraError:
            # Another host may just have made it, and then it is the active Run that was in the way.
            if (undo := await latest_undo(repository, target)) is None:
                raise
    assert undo.undoing is not None
    done = {write.call_id for write, is_sure in rules.attempted(undo) if is_sure}
    snapshot = views.snapshot(undo, undo.root, None)
    reason = await sleep_reason(await Run.open(repository, undo.id)) if snapshot.wake_at else None
    return UndoState(target.id, *_sort_writes(target, undo.undoing, done), snapshot, reason)


async def drive(runner: Runner[Any], state: UndoState, by: str | None) -> None:
    """Start or continue the undo, until it ends, waits or sleeps.

    It closes the Agent. So when cancelled, it lets a write in flight end, and hands the Run back.
    """
    async with runner:
        if state.snapshot:
            run: Run[Any] = await runner.resume(state.snapshot.run_id)
        else:
            run = await runner.undo(state.target, by=by)
        async with aclosing(Follower(run).events()) as events:
            async for _ in events:
                pass


def _sort_writes(
    target: Tree, plan: RunUndoing, done: set[str]
) -> tuple[list[ListedWrite], list[ListedWrite], list[ListedWrite]]:
    """Those that are still to be undone, those that have been, and those that are kept."""
    # The plan has only the ids of what was undone before, and no path for what is kept. A write
    # that a fork took from another Run is described by the fork's own call.
    calls = target.calls | {past.call_id: repeat for past, repeat in repeats.borrowed(target)}
    writes = {it.call_id: it for it in (*plan.writes, *plan.kept)}

    def listed(call_id: str) -> ListedWrite:
        write = writes.get(call_id) or rules.describe(target, calls[call_id])
        path = write.path
        if call_id in target.calls:
            path = rules.describe(target, target.calls[call_id]).path
        return ListedWrite(
            call_id, write.tool, jsontext.decode(write.arguments), path, write.made_by
        )

    planned = [it.call_id for it in plan.writes]
    return (
        [listed(id) for id in planned if id not in done],
        [listed(id) for id in (*plan.undone_before, *(id for id in planned if id in done))],
        [listed(it.call_id) for it in plan.kept],
    )
