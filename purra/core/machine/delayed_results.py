"""Calls whose tool has returned `Later` or `Sleep`, and which wait for their result.

The host may deliver a result before the tool has returned, or after its process has died. So a
delivery is only recorded, and the call takes it whenever its tool is not running.
"""

from datetime import UTC, datetime

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import waits
from purra.core.machine.phases import set_phase, wait_for_host
from purra.core.machine.state import Call, Changes, RunState, Tree, Wait
from purra.core.values import prompts
from purra.core.values.messages import Content, with_note

# Decisions


def deferred(call: Call, until: float | None) -> list[Payload]:
    expires_at = None if until is None else datetime.fromtimestamp(until, UTC)
    return [public.ToolDeferred(call.id, call.tool_name, expires_at)]


def returned(call: Call, content: Content, until: float | None) -> list[Payload]:
    """The events for a tool's result, which a `Sleep` holds back `until` that Unix time."""
    if until is None:
        return call.success_events(content)
    shown = public.RunSleeping(datetime.fromtimestamp(until, UTC), "tool", call.id)
    return [private.ToolSleeping(call.id, until, content), shown]


def take_delivery(call: Call, delivery: private.ToolDelivered) -> list[Payload]:
    """Settle the call. No public event may follow its Run's stop, which gave it a result."""
    content, events = delivery.content, list[Payload]()
    if call.phase == "uncertain":
        events.append(private.ToolReconciled(call.id, not delivery.is_error, delivery.by))
    if call.result is not None:
        return [*events, private.ToolResult(call.id, content, delivery.is_error)]
    events.append(public.ToolResolved(call.id, call.tool_name, delivery.by))
    if delivery.is_error:
        return events + call.failure_events("tool_error", content)
    return events + call.success_events(content)


def wake_for_a_message(tree: Tree, run: RunState, call: Call) -> list[Payload]:
    """End a sleep if this Run, or one above it, has a message to read.

    A sub-agent cannot read its parent's, so each message wakes it only once.
    """
    is_unread = any(it.unread for it in tree.path_to_root(run))
    if not is_unread or call.messages_at_last_wake >= _messages_received(tree, run):
        return []
    return [private.ToolWoken(call.id), *cut_short(call, prompts.WOKEN_BY_MESSAGE)]


def cut_short(call: Call, note: str) -> list[Payload]:
    """The call succeeds all the same, since a write has been made by the time that it sleeps."""
    assert call.content is not None
    return [public.RunWoken(call.id), *call.success_events(with_note(note, call.content))]


def _messages_received(tree: Tree, run: RunState) -> int:
    return sum(len(it.received) for it in tree.path_to_root(run))


# Changes


def _deferred(tree: Tree, run: RunState, event: public.ToolDeferred) -> None:
    call = tree.calls[event.call_id]
    timed_out = call.failure_events("timeout", prompts.NO_RESULT_IN_TIME)
    on_expiry = tuple(call.uncertain_events() if call.is_write else timed_out)
    wait_for_host(tree, call.id, "external", expires_at=event.expires_at, on_expiry=on_expiry)
    call.report, tree.crashes = None, 0
    if call.is_write:  # a late report can bring it here from "ready", where these were reset
        call.may_have_happened, tree.open_write = True, tree.open_write or call


def _sleeping(tree: Tree, run: RunState, event: private.ToolSleeping) -> None:
    call = set_phase(tree, event.call_id, "sleeping")
    call.content = call.content_before_sleep = event.content
    tree.crashes = 0
    woken = public.RunWoken(call.id), *call.success_events(event.content)
    waits.begin(tree, Wait(call.id, run.id, None, event.until, woken, is_sleep=True))


def _woken(tree: Tree, run: RunState, event: private.ToolWoken) -> None:
    run.messages_at_last_wake = _messages_received(tree, run)


def _delivered(tree: Tree, run: RunState, event: private.ToolDelivered) -> None:
    """It needs no lease, so it may land after the tool has given its own result. That stands."""
    call = tree.calls[event.call_id]
    if call.phase not in ("settled", "sleeping"):
        call.delivery = call.delivery or event


CHANGES: Changes = {
    public.ToolDeferred: _deferred,
    private.ToolSleeping: _sleeping,
    private.ToolWoken: _woken,
    private.ToolDelivered: _delivered,
}
