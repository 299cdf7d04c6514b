"""Describes an undo for `ar undo`: its writes, its status, and how to continue it."""

from collections.abc import Iterator
from typing import Any

from ar_cli.output.pending import call_text, command_line, decision_lines, pending_lines
from purra import RunSnapshot
from purra.operations.amounts import to_json
from purra.operations.time_texts import delay_text
from purra.operations.undoing import ListedWrite, UndoState
from purra.operations.wording import count


def write_lists(state: UndoState) -> Iterator[str]:
    if state.to_undo:
        yield (
            "Still to undo, in this order:"
            if state.snapshot
            else f"To undo Run {state.target}, in this order:"
        )
        yield from (f"  {n}. {_write_text(it)}" for n, it in enumerate(state.to_undo, 1))
    lists = {
        "Already undone:": state.undone,
        "Kept, with no undo:": [it for it in state.kept if not it.made_by],
    }
    for write in state.kept:
        if write.made_by:
            lists.setdefault(f"Kept, since it belongs to Run {write.made_by}:", []).append(write)
    for heading, writes in lists.items():
        if writes:
            yield heading
            yield from (f"  - {_write_text(it)}" for it in writes)


def outcome(state: UndoState) -> str:
    if (snapshot := state.snapshot) is None:
        if state.to_undo:
            return f"The undo of Run {state.target} has not begun."
        return f"Run {state.target} has nothing to undo."
    how = delay_text(snapshot, state.sleep_reason) or snapshot.status
    if snapshot.error:
        how += f" [{snapshot.error.code}]: {snapshot.error.message}"
    elif snapshot.status == "completed":
        how += f", with {count(len(state.undone), 'write')} undone and {len(state.kept)} kept"
    return f"The undo of Run {state.target} is Run {snapshot.run_id}: {how}"


def next_step_lines(
    snapshot: RunSnapshot[Any], target: str, db: str | None, filtered: set[str]
) -> Iterator[str]:
    """`filtered` has the ids of the calls whose result `on_result` must see."""
    if snapshot.status == "completed":
        return
    for item in snapshot.pending:
        yield from pending_lines(item)
        yield from decision_lines(item, db, target, filtered)
    go_on = "Then go on" if snapshot.pending else "Go on"
    yield f"{go_on} from there with:" if snapshot.ended else f"{go_on}, unless a worker is running:"
    name = "retry" if snapshot.ended else "resume"
    yield f"  {command_line(name, [target, snapshot.run_id], db)}"


def as_json(state: UndoState) -> str:
    """It has the same keys, whether or not the undo has begun."""
    snapshot, unbegun = state.snapshot, "planned" if state.to_undo else "nothing_to_undo"
    error = snapshot.error if snapshot else None
    data = {
        "undo_of": state.target,
        "run_id": snapshot and snapshot.run_id,
        "status": snapshot.status if snapshot else unbegun,
        "error": error and {"code": error.code, "message": error.message},
        "pending": snapshot.pending if snapshot else [],
        "wake_at": snapshot and snapshot.wake_at,
        "to_undo": state.to_undo,
        "undone": state.undone,
        "kept": state.kept,
    }
    return to_json(data)


def _write_text(write: ListedWrite) -> str:
    return " > ".join([*write.path, call_text(write.tool, write.arguments)])
