"""Refuses a command if the Run or the item has changed since a person was shown it."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import datetime
from typing import Any

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine.commands import Command
from purra.core.machine.state import Tree
from purra.core.values.config import digest
from purra.core.values.errors import PurraError
from purra.core.values.pending import Pending
from purra.engine.drivers import DriverTask
from purra.operations.following import own_payload
from purra.operations.uncertainty import why_stopped
from purra.run import Run
from purra.run.root import RootHandle


class _CheckedRoot(RootHandle):
    def __init__(self, root: RootHandle, check: Callable[[Tree], None]) -> None:
        super().__init__(root.repository, root.id, root.runtime)
        self._check = check

    async def command(self, command: Command, *, key: str | None = None) -> DriverTask | None:
        def checked(tree: Tree) -> list[Payload] | Awaitable[list[Payload]]:
            self._check(tree)
            return command(tree)

        return await super().command(checked, key=key)


def only_if(run: Run[Any], check: Callable[[Tree], None]) -> Run[Any]:
    """A handle whose commands are committed only on a state for which `check` has not raised."""
    return Run(_CheckedRoot(run._root, check), None if run.id == run._root.id else run.id)


def fingerprint(item: Pending) -> str:
    """It differs for a call that waits a second time, and for a new Run under the same id."""
    since = item.since and item.since.timestamp()
    return digest([item.run_id, item.call_id, item.kind, item.tool, item.arguments, since])


class _NotShown(Exception):
    """The item is no longer pending."""


async def decide_shown(
    run: Run[Any],
    decide: Callable[[Run[Any]], Awaitable[None]],
    *,
    call_id: str,
    shown: str,
    since: datetime,
) -> None:
    """Decide the item with the fingerprint `shown`, which began to wait at `since`.

    Unlike a plain command, this is refused if somebody has decided first, even in the same way.
    """

    def check(tree: Tree) -> None:
        wait = tree.waits.get(call_id)
        if not (wait and wait.pending and fingerprint(wait.pending) == shown):
            raise _NotShown

    try:
        await decide(only_if(run, check))
    except _NotShown:
        raise await _explain_late_decision(run, call_id, since) from None


async def _explain_late_decision(run: Run[Any], call_id: str, since: datetime) -> PurraError:
    has_begun = False
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            payload, has_begun = own_payload(event), has_begun or event.at == since
            is_later = has_begun and event.at != since
            is_its = getattr(payload, "call_id", None) == call_id
            if is_later and is_its and (refusal := _refusal_after(payload)):
                return refusal
    tree = await run._root.load()
    if not has_begun or call_id not in tree.calls:
        return replaced(run.id)
    if stop := why_stopped(tree, tree.runs[tree.calls[call_id].run_id]):
        return PurraError(
            "run_ended", f"This came too late: {stop}. Your decision was not recorded."
        )
    return PurraError(
        "not_pending", "This call no longer waits for that. Your decision was not recorded."
    )


def replaced(run_id: str) -> PurraError:
    message = f"Run {run_id} is not the one that was shown, which has been deleted."
    return PurraError("run_conflict", f"{message} Nothing was changed.")


def _refusal_after(event: object) -> PurraError | None:
    """The refusal of a late decision, if this is the event that ended the wait."""
    match event:
        case public.ApprovalExpired():
            message = "This approval has expired, which rejects the call."
            return PurraError("approval_expired", message)
        case public.ApprovalAmended():
            what = "approved this call, with other arguments"
        case public.ApprovalResolved():
            what = "approved this call" if event.approved else "rejected this call"
        case public.InputProvided():
            what = "answered this question"
        case private.ToolDelivered():
            what = f"resolved this call{', with an error' if event.is_error else ''}"
        case private.ToolReconciled():
            what = f"said that this write {'happened' if event.happened else 'did not happen'}"
        case _:
            return None
    message = f"{event.by or 'Somebody'} has already {what}. Your decision was not recorded."
    return PurraError("already_decided", message)
