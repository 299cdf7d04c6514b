"""Finds out why a Run sleeps. A store keeps only when it wakes, so this reads the journal."""

from contextlib import aclosing
from typing import Any

from purra.core.journal.private_events import ModelFailed, ModelStarted, QuotaRefused, SetupResumed
from purra.core.journal.public_events import Ending, RunSleeping, RunWoken
from purra.core.machine import admission, views
from purra.core.values.quotas import QUOTA_SPENT, describe
from purra.operations.following import own_payload
from purra.run import Run

# The reasons for a sleep that is not due to an outage. `TOOL` is followed by the tool's name.
SCHEDULED, SETUP, TOOL, WORKFLOW = "scheduled", "hook_failed", "tool: ", "workflow"


async def sleep_reason(run: Run[Any]) -> str | None:
    """The reason for the sleep that ends first, of those of the Run and its descendants."""
    tree = await run._root.load()
    sleeps = [
        wait
        for wait in tree.waits.values()
        if wait.is_sleep and tree.is_within(wait.run_id, run.id)
    ]
    if (first := min(sleeps, key=lambda wait: wait.due_at or 0, default=None)) is None:
        return None
    if call := tree.calls.get(first.key):
        return TOOL + call.tool_name
    if first.key == admission.START:
        return SCHEDULED
    if RunWoken(first.key) in first.when_due:  # which names the step of a `flow.sleep`
        return WORKFLOW
    return SETUP if SetupResumed() in first.when_due else await outage_reason(run)


async def outage_reason(run: Run[Any]) -> str | None:
    """The code and message of the error that the Run, or a descendant, is waiting out."""
    messages: dict[str, str] = {}  # by code, since a Fallback's models may fail in different ways
    reasons: dict[str | None, str] = {}  # by the id of the child that sleeps
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            match own_payload(event):
                case ModelFailed(code=code, message=message, quotes_host=quotes_host):
                    messages[code] = "" if quotes_host else message
                case QuotaRefused() as refusal:
                    messages[QUOTA_SPENT] = refusal_text(refusal)
                case RunSleeping(reason=code, call_id=None):
                    message = messages.get(code, "")
                    reasons[event.child_run_id] = views.reason(code, message) if message else code
                case RunWoken(call_id=None) | ModelStarted():
                    reasons.pop(event.child_run_id, None)
                case payload if isinstance(payload, Ending):
                    reasons.pop(event.child_run_id, None)
    return next(iter(reasons.values()), None)


def refusal_text(refusal: QuotaRefused) -> str:
    """Which quota had no room for a call, and why."""
    if (quota := refusal.quota) is None or refusal.limit is None:
        return "a quota had no room for a moment"
    why = "has too little left" if refusal.is_spent else "is reserved by calls in flight"
    return f"{describe(quota, refusal.limit)} {why}"
