"""The lines that tell a function's caller why its Run has not ended, and what to send next."""

from datetime import datetime

from purra.core.values.pending import Pending
from purra.core.values.quotas import QUOTA_SPENT
from purra.operations import sleeps

QUEUED = "The Run is queued behind another in its session. Send /wait for the answer, or /cancel."
UNDOING = "An operator's undo has the session. Send /wait to see whether it has ended."
UNDONE = "The session's last Run is an operator's undo, which has no answer."


def waiting(item: Pending, *, may_decide: bool) -> str:
    if item.kind == "input":
        return f"The agent asks: {item.arguments['question']}"
    if item.kind == "uncertain":
        return f"An operator must find out whether {item.tool} happened. Or send /cancel."
    if item.kind == "external":
        resolve = f"/resolve {item.call_id} RESULT, " if may_decide else ""
        return f"{item.tool} waits for an outside result: send {resolve}/wait or /cancel."
    if may_decide:
        return f"{item.tool} needs approval: send /approve, /reject [reason] or /cancel."
    return f"{item.tool} needs an operator's approval. Wait, or send /cancel."


def sleeping(wake_at: datetime, reason: str | None, *, may_steer: bool, has_pending: bool) -> str:
    """The words of the `reason` are left out, since they may name a private URL or a quota."""
    at, choices = f"{wake_at:%Y-%m-%d %H:%M:%S} UTC", "Send /wait for the answer, or /cancel."
    if reason == sleeps.SCHEDULED:
        return f"The Run starts at {at}. {choices}"
    if reason == sleeps.WORKFLOW and has_pending:
        return f"Unless it is given what it waits for, the workflow continues at {at}."
    if reason == sleeps.WORKFLOW:
        return f"The workflow sleeps until {at}. {choices}"
    if reason == sleeps.SETUP:
        return f"The agent could not be set up, and is tried again at {at}. {choices}"
    if reason and reason.startswith(QUOTA_SPENT):
        return f"A quota has no room, and the Run tries again at {at}. {choices}"
    if reason and reason.startswith(sleeps.TOOL):
        tool = reason.removeprefix(sleeps.TOOL)
        choices = "Send /steer TEXT to wake it, /wait or /cancel." if may_steer else choices
        return f"{tool} sleeps until {at}. {choices}"
    return f"The model is unavailable, and is tried again at {at}. {choices}"
