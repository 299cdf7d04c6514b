"""A Run's state, as `ar runs show` and `ar runs cancel` print it."""

from typing import Any

from ar_cli.output.pending import decision_lines, pending_lines
from purra import Run, RunSnapshot
from purra.operations.deciding import filtered_calls
from purra.operations.lookup import find_retry, find_undo, is_fork, run_ahead_of, undo_target
from purra.operations.sleeps import sleep_reason
from purra.operations.uncertainty import why_uncertain


async def summarise(run: Run[Any], snapshot: RunSnapshot[Any]) -> dict[str, Any]:
    error = snapshot.error
    return {
        "run_id": snapshot.run_id,
        "status": snapshot.status,
        "error": error and {"code": error.code, "message": error.message},
        "usage": snapshot.usage,
        "pending": snapshot.pending,
        "why_uncertain": await why_uncertain(run, snapshot),
        "last_seq": snapshot.last_seq,
        "blocked": snapshot.blocked,
        "wake_at": snapshot.wake_at,
        "sleep_reason": snapshot.wake_at and await sleep_reason(run),
        "origin": snapshot.origin,
        "retry": await find_retry(run),
        "is_fork": bool(snapshot.origin) and await is_fork(run),
        "queued_behind": await run_ahead_of(run) if snapshot.status == "running" else None,
        "labels": snapshot.labels,
        "undo_of": await undo_target(run),
        "undo": await find_undo(run),
    }


async def describe_pending(run: Run[Any], summary: dict[str, Any], db: str | None) -> list[str]:
    """Each pending item of the summary, with the commands that decide it."""
    lines: list[str] = []
    filtered = await filtered_calls(run) if summary["pending"] else set()
    for item in summary["pending"]:
        lines += "", *pending_lines(item)
        if why := summary["why_uncertain"].get(item.call_id):
            lines.append(f"  Why: {why}")
        lines += decision_lines(item, db, "TARGET" if item.call_id in filtered else None)
    return lines
