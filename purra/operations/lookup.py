"""Finds a Run or a tool call from the first characters of its id."""

from collections.abc import Sequence
from typing import Any

from purra.core.machine import admission, lineage
from purra.core.machine.state import Tree
from purra.core.machine.undo.rules import undo_id
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import ENDED
from purra.engine import journals, sessions
from purra.process import clock
from purra.repositories.protocol import RunRepository
from purra.repositories.sqlite import SqliteRepository
from purra.run import Run

_MOST_NAMED = 5


async def find_run(repository: RunRepository, prefix: str) -> Run[Any]:
    """The Run with this very id, or else the only one whose id starts so.

    A child's id is its root's, a dot and its call's, and each part may be cut short.
    """
    _check_given("Run", prefix)
    try:
        return await Run.open(repository, prefix)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        found = await repository.list_runs(prefix=prefix, limit=_MOST_NAMED + 1)
        ids = [info.run_id for info in found] or await _children(repository, prefix)
        if not ids:
            raise
    return await Run.open(repository, _only(ids, f"More than one Run's id starts with {prefix!r}"))


async def find_root(repository: RunRepository, prefix: str, *, verb: str) -> str:
    """The id of a Run that is to be retried, undone or deleted, which a child cannot be."""
    run = await find_run(repository, prefix)
    if root_id(run) != run.id:
        raise invalid(f"Run {run.id} is a child. {verb} its root, {root_id(run)}.")
    return run.id


async def _children(repository: RunRepository, prefix: str) -> list[str]:
    root, _, call = prefix.rpartition(".")
    if not (root and call and await repository.list_runs(prefix=root, limit=1)):
        return []
    tree = await journals.load(repository, root_id(await find_run(repository, root)))
    return [id for id in tree.runs if id.startswith(f"{tree.id}.{call}")]


def root_id(run: Run[Any]) -> str:
    """The id of the Run whose journal holds this one: its own, unless it is a child."""
    return run._root.id


async def find_retry(run: Run[Any]) -> str | None:
    """The id of the Run that has taken this one's place, if any."""
    if root_id(run) != run.id:
        return None
    tree = await run._root.load()
    if tree.undoing:
        return await retry_of_undo(run._root.repository, tree)
    return tree.retried_by.run_id if tree.retried_by else None


async def retry_of_undo(repository: RunRepository, undo: Tree) -> str | None:
    """An undo keeps no record of its retry, so that is found by its id."""
    run_id = lineage.retry_id(undo)
    return run_id if await repository.read(run_id, 0) else None


async def latest_undo(repository: RunRepository, target: Tree) -> Tree | None:
    """The Run's undo, or the last retry of that."""
    latest, run_id = None, undo_id(target)
    while undo := await journals.load_if_present(repository, run_id):
        latest, run_id = undo, lineage.retry_id(undo)
    return latest


async def find_undo(run: Run[Any]) -> str | None:
    """The id of the latest undo that may have taken back any of this Run's writes."""
    records = (await run._root.load()).undone_by
    return records[-1].run_id if records and root_id(run) == run.id else None


async def undo_target(run: Run[Any]) -> str | None:
    """If the Run is an undo, or a child of one, the id of the Run whose writes that takes back."""
    plan = (await journals.load_start(run._root.repository, root_id(run))).undoing
    return plan.target if plan else None


async def is_workflow(run: Run[Any]) -> bool:
    """Whether the Run is a Workflow's own, or an undo of one. Its children are Agents'."""
    start = await journals.load_start(run._root.repository, root_id(run))
    return run.id == start.id and start.root.agent.is_workflow


async def is_fork(run: Run[Any]) -> bool:
    """Whether the Run was forked from its `origin`, and is not a retry of it."""
    tree = await run._root.load()
    return root_id(run) == run.id and tree.rewound is not None and not tree.retry_of


async def run_ahead_of(run: Run[Any]) -> str | None:
    """If this Run is queued, the id of the Run that holds its session."""
    tree = await run._root.load()
    has_begun = tree.is_admitted or tree.root.stop
    if has_begun or tree.session is None or not admission.is_due(tree, clock.now()):
        return None
    holder = await sessions.last_holder(run._root.repository, tree.session)
    is_ahead = holder and holder.status not in ENDED and holder.run_id != tree.id
    return holder.run_id if holder and is_ahead else None


async def find_call(
    run: Run[Any], prefix: str | None, *, kind: str
) -> tuple[str, str, dict[str, Any]]:
    """The id, tool and arguments of a call of this Run or a descendant.

    With no `prefix`, of the one pending `kind`.
    """
    tree = await run._root.load()
    run_id, own, calls = run.id, tree.runs[run.id], calls_under(tree, run.id)
    if prefix is None:
        ids = [item.call_id for item in tree.pending if item.kind == kind and item.call_id in calls]
        if not ids and own.status in ENDED:
            raise PurraError("run_ended", f"Run {run_id} has ended, with no pending {kind} item.")
        if not ids:
            raise PurraError("not_pending", f"Run {run_id} has no pending {kind} item.")
        clash = f"Run {run_id} has more than one pending {kind} item"
    else:
        _check_given("call", prefix)
        # Settled calls count too, so that a repeated command cannot reach another call.
        ids = [call_id for call_id in calls if call_id.startswith(prefix)]
        if not ids:
            raise PurraError(
                "unknown_call",
                f"Run {run_id} has no tool call {prefix!r}. Take the id from its pending items.",
            )
        clash = f"More than one call's id starts with {prefix!r}"
    call = tree.calls[_only(ids, clash)]
    return call.id, call.tool_name, call.arguments


def calls_under(tree: Tree, run_id: str) -> list[str]:
    """The ids of the calls of this Run and its descendants, settled ones included."""
    return [id for id, call in tree.calls.items() if tree.is_within(call.run_id, run_id)]


def location_of(repository: RunRepository) -> str | None:
    """What `open_repository` takes to reach the same store, if that holds no secret."""
    return str(repository._path) if isinstance(repository, SqliteRepository) else None


def _check_given(what: str, prefix: str) -> None:
    if not prefix:  # most likely a shell variable that was never set
        raise invalid(f"The {what} id is empty. Give at least its first character.")


def _only(ids: Sequence[str], clash: str) -> str:
    if len(ids) == 1:
        return ids[0]
    named = ", ".join(ids[:_MOST_NAMED]) + (", and more" if len(ids) > _MOST_NAMED else "")
    raise PurraError("ambiguous_id", f"{clash}: {named}. Give the id of one.")
