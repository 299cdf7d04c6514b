"""The forms that decide a pending item."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import Happened, NotHappened
from purra.inspector.acting import driving
from purra.inspector.acting.edits import read_edited
from purra.inspector.acting.forms import Done
from purra.inspector.site import Site
from purra.operations.shown_items import decide_shown
from purra.run import Run


class Decision(Struct):
    """`shown` is the fingerprint of the item that was on the screen, and `since` its time."""

    run: str
    call: str
    shown: str
    since: datetime
    decision: Literal[
        "approve", "edit", "reject", "answer", "resolve", "fail", "happened", "not_happened"
    ]
    text: str = ""


_DONE = {
    "approve": "Approved.",
    "edit": "Approved, with your arguments.",
    "reject": "Rejected.",
    "answer": "Answered.",
    "resolve": "Resolved.",
    "fail": "Resolved as failed.",
    "happened": "Recorded that it happened.",
    "not_happened": "Recorded that it did not happen.",
}


async def decide(site: Site, form: Decision) -> Done:
    run = await driving.open_run(site, form.run)
    try:
        await decide_shown(
            run,
            lambda checked: _send(checked, form, site.by),
            call_id=form.call,
            shown=form.shown,
            since=form.since,
        )
    except PurraError as error:
        raise explain_hook(error) from None
    finally:
        # After a refusal too, since an expiry may have ended the wait.
        await driving.drive_after_command(site, run)
    return Done(_DONE[form.decision])


def explain_hook(error: PurraError) -> PurraError:
    if error.code != "config_mismatch":
        return error
    message = "A hook of this Run must see the text first. Start ar ui with its agent as TARGET."
    return PurraError(error.code, message)


async def _send(run: Run[Any], form: Decision, by: str | None) -> None:
    call, text = form.call, form.text
    if form.decision in ("answer", "fail") and not text.strip():
        raise invalid("Write something first.")
    match form.decision:
        case "approve":
            await run.approve(call, by=by)
        case "edit":
            await run.approve(call, arguments=read_edited(text), by=by)
        case "reject":
            await run.reject(call, text, by=by)
        case "answer":
            await run.answer(call, text, by=by)
        case "resolve":
            await run.resolve(call, text, by=by)
        case "fail":
            await run.resolve(call, error=text, by=by)
        case "happened":
            await run.reconcile(call, Happened(text), by=by)
        case "not_happened":
            await run.reconcile(call, NotHappened(), by=by)
