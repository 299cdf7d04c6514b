"""Adds to a store's listing of Runs what only their journals can tell."""

from dataclasses import dataclass

from msgspec.structs import replace

from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo
from purra.engine import journals
from purra.operations.sleeps import sleep_reason
from purra.repositories.protocol import RunRepository
from purra.run import Run


@dataclass(frozen=True)
class Listed:
    """A line of a listing. The `usage` in its `info` is up to date, even while the Run goes on."""

    info: RunInfo
    sleep_reason: str | None = None
    undo_of: str | None = None


async def complete(repository: RunRepository, info: RunInfo) -> Listed:
    """It raises nothing for an unreadable Run, which must not stop a listing."""
    may_be_undo = info.usage is not None and not info.usage.model_calls
    if info.status != "running" and not may_be_undo:
        return Listed(info)
    try:
        if info.status != "running":  # such as a workflow's, whose journal may be very long
            plan = (await journals.load_start(repository, info.run_id)).undoing
            return Listed(info, undo_of=plan.target if plan else None)
        tree = await journals.load(repository, info.run_id)
        reason = await sleep_reason(await Run.open(repository, tree.id)) if info.wake_at else None
    except PurraError:
        return Listed(replace(info, usage=None) if info.status == "running" else info)
    undo_of = tree.undoing.target if tree.undoing else None
    return Listed(replace(info, usage=tree.root.usage), reason, undo_of)
