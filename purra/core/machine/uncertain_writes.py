"""Writes that stopped with no known outcome.

Such a write never runs again until it is known to be safe. Three things can settle the question:
the tool itself (it is idempotent, or has a `reconcile`), a late report from the owner that made
the attempt, or the host.
"""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import delayed_results
from purra.core.machine.phases import set_phase, wait_for_host
from purra.core.machine.state import Call, Changes, RunState, Tree
from purra.core.values import prompts
from purra.core.values.messages import Content

# Decisions


def act_on_reports(run: RunState) -> list[Payload]:
    """Act on the first delivered result or late report, of a call with no activity in flight."""
    for call in run.calls:
        if call.delivery and call.phase in ("doubted", "ready", "uncertain", "external"):
            return delayed_results.take_delivery(call, call.delivery)
        is_idle = call.report and call.phase in ("doubted", "ready", "uncertain")
        if is_idle and (events := act_on_report(call)):
            return events
    return []


def act_on_report(call: Call) -> list[Payload]:
    assert call.report is not None
    outcome, content = call.report.outcome, call.report.content
    if outcome == "running":
        # If it is "ready", `reconcile` answered while the write still ran, and cannot be trusted.
        return [] if call.phase == "uncertain" else call.uncertain_events()
    if outcome == "deferred":  # an uncertain write takes its result just as well
        return (
            [] if call.phase == "uncertain" else delayed_results.deferred(call, call.report.until)
        )
    if outcome == "not_begun" and (call.phase == "ready" or call.may_have_happened_before):
        return []
    happened = outcome == "returned"
    events: list[Payload] = []
    if call.phase == "uncertain":
        events.append(private.ToolReconciled(call.id, happened))
    if call.result is not None:
        return [*events, late_result(call, content if happened else None)]
    if outcome == "not_begun":
        return events or [private.ToolCleared(call.id)]
    if happened:
        return events + delayed_results.returned(call, content, call.report.until)
    return events + call.failure_events("tool_error", content)


def late_result(call: Call, content: Content | None) -> private.ToolResult:
    """The true result, to replace "outcome unknown" in a Run that has stopped.

    It has no `tool.completed` or `tool.failed`, since no public event may follow a Run's ending.
    """
    text = prompts.DID_NOT_HAPPEN if content is None else content
    return private.ToolResult(call.id, text, is_error=content is None)


# Changes


def _doubted(tree: Tree, run: RunState, event: private.ToolDoubted) -> None:
    set_phase(tree, event.call_id, "doubted", only_from="running")


def _detached(tree: Tree, run: RunState, event: private.ToolDetached) -> None:
    tree.calls[event.call_id].left_work_running = True


def _checking(tree: Tree, run: RunState, event: private.ToolChecking) -> None:
    set_phase(tree, event.call_id, "checking", only_from="doubted")


def _cleared(tree: Tree, run: RunState, event: private.ToolCleared) -> None:
    was_checked = tree.calls[event.call_id].phase == "checking"
    call = set_phase(tree, event.call_id, "ready")
    if not event.may_have_happened:
        call.may_have_happened, call.found_not_happened = False, was_checked


def _uncertain(tree: Tree, run: RunState, event: public.ToolUncertain) -> None:
    call = wait_for_host(tree, event.call_id, "uncertain")
    # A late report can bring it here from "ready", where both of these had been reset.
    call.may_have_happened, tree.open_write = True, tree.open_write or call


def _reconciled(tree: Tree, run: RunState, event: private.ToolReconciled) -> None:
    call = set_phase(tree, event.call_id, "ready")
    call.reconciled = call.may_have_happened = event.happened
    call.left_work_running = False
    if call.report and call.report.outcome in ("running", "deferred"):  # the host has seen its end
        call.report = None
    tree.crashes = 0


def _reported(tree: Tree, run: RunState, event: private.ToolReported) -> None:
    """A report needs no lease, so it may land after its call has moved on. Then it is ignored."""
    call = tree.calls[event.call_id]
    # Word that it is still running may have been overtaken by its outcome.
    is_stale = call.report is not None and event.outcome == "running"
    if call.attempts == event.attempt and call.phase != "settled" and not is_stale:
        call.report = event
        if event.outcome == "not_begun" and not call.may_have_happened_before:
            call.may_have_happened = False


CHANGES: Changes = {
    private.ToolDoubted: _doubted,
    private.ToolDetached: _detached,
    private.ToolChecking: _checking,
    private.ToolCleared: _cleared,
    public.ToolUncertain: _uncertain,
    private.ToolReconciled: _reconciled,
    private.ToolReported: _reported,
}
