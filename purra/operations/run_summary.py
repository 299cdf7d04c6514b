"""A Run's state, with why it sleeps or waits, and the other Runs of its lineage."""

from datetime import datetime
from typing import Any, TypedDict

from purra.core.values.budgets import RunUsage
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunSnapshot, Status
from purra.operations.lookup import find_retry, find_undo, is_fork, run_ahead_of, undo_target
from purra.operations.sleeps import sleep_reason
from purra.operations.uncertainty import why_uncertain
from purra.run import Run


class RunSummary(TypedDict):
    """The fields of `ar runs show --json`, less the timeline."""

    run_id: str
    status: Status
    error: dict[str, str] | None
    usage: RunUsage
    pending: list[Pending]
    why_uncertain: dict[str, str]
    last_seq: int
    blocked: str | None
    wake_at: datetime | None
    sleep_reason: str | None
    origin: str | None
    retry: str | None
    is_fork: bool
    queued_behind: str | None
    labels: dict[str, str]
    undo_of: str | None
    undo: str | None


async def summarise(run: Run[Any], snapshot: RunSnapshot[Any]) -> RunSummary:
    error = snapshot.error
    return {
        "run_id": snapshot.run_id,
        "status": snapshot.status,
        "error": {"code": error.code, "message": error.message} if error else None,
        "usage": snapshot.usage,
        "pending": snapshot.pending,
        "why_uncertain": await why_uncertain(run, snapshot),
        "last_seq": snapshot.last_seq,
        "blocked": snapshot.blocked,
        "wake_at": snapshot.wake_at,
        "sleep_reason": await sleep_reason(run) if snapshot.wake_at else None,
        "origin": snapshot.origin,
        "retry": await find_retry(run),
        "is_fork": bool(snapshot.origin) and await is_fork(run),
        "queued_behind": await run_ahead_of(run) if snapshot.status == "running" else None,
        "labels": snapshot.labels,
        "undo_of": await undo_target(run),
        "undo": await find_undo(run),
    }
