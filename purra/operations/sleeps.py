"""Finds out why a Run sleeps. A store keeps only when it wakes, so this reads the journal."""

from contextlib import aclosing
from typing import Any

from purra.core.journal.private_events import ModelFailed, ModelStarted
from purra.core.journal.public_events import Ending, RunSleeping, RunWoken
from purra.core.machine import views
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import RunInfo
from purra.repositories.protocol import RunRepository
from purra.run import Run


async def sleep_reason(run: Run[Any]) -> str | None:
    """The code and message of the error that the Run, or a descendant, is waiting out."""
    messages: dict[str, str] = {}  # by code, since a Fallback's models may fail in different ways
    reasons: dict[str | None, str] = {}  # by the id of the child that sleeps
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            match event.payload.event if event.kind == "child.event" else event.payload:
                case ModelFailed(code=code, message=message, quotes_host=quotes_host):
                    messages[code] = "" if quotes_host else message
                case RunSleeping(reason=code):
                    message = messages.get(code, "")
                    reasons[event.child_run_id] = views.reason(code, message) if message else code
                case RunWoken() | ModelStarted():
                    reasons.pop(event.child_run_id, None)
                case payload if isinstance(payload, Ending):
                    reasons.pop(event.child_run_id, None)
    return next(iter(reasons.values()), None)


async def listed_sleep_reason(repository: RunRepository, info: RunInfo) -> str | None:
    """The same for a line of a listing, which one unreadable Run must not stop."""
    if info.wake_at is None:
        return None
    try:
        return await sleep_reason(await Run.open(repository, info.run_id))
    except PurraError:
        return None
