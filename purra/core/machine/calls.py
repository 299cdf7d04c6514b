"""What happens next to the tool calls of a turn."""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import children, spending
from purra.core.machine.state import Call, RunState, Tree, failed, succeeded, uncertain
from purra.core.values import prompts
from purra.core.values.messages import Content


def advance(tree: Tree, run: RunState, may_write: bool) -> list[public.Payload]:
    """Move each call that can move: reads side by side, and writes one at a time, in order."""
    events: list[public.Payload] = []
    may_write = may_write and tree.writer is None
    delegating: list[Call] = []
    fresh, no_room = 0, _no_room_after_write(run)
    for call in run.calls:
        if call.phase == "doubted":
            # The tool's own `reconcile` may be what keeps killing the process.
            gives_up = tree.crashes > run.agent.limits.tool_attempts
            events += uncertain(call) if gives_up else [private.ToolChecking(call.request.call_id)]
        elif call.phase == "delegated":
            events += children.collect(run, call)
        elif call.phase == "ready":
            if (verdict := _without_running(tree, run, call)) is not None:
                events += verdict
            else:
                fresh += not call.attempts
                delegates = call.tool is not None and call.tool.child is not None
                if (call.writes or delegates) and no_room:
                    return [no_room]
                if delegates:
                    delegating.append(call)
                else:
                    events += _start(call, may_write)
        if call.writes and call.phase != "settled":
            may_write = False
    if fresh and fresh > run.left.max_tool_calls:
        stop = spending.shortfall(run, tool_calls=fresh)
        assert stop is not None
        return [stop]
    return events + children.start(tree, run, delegating) if delegating else events


def _no_room_after_write(run: RunState) -> private.RunStopping | None:
    return spending.shortfall(run, model_calls=spending.calls_to_finish(run))


def _without_running(tree: Tree, run: RunState, call: Call) -> list[public.Payload] | None:
    """The events for a call that will not run now; None if it is free to."""
    request = call.request
    if request.fault:
        return failed(call, *request.fault)
    if call.approval and not call.approval.approved:
        return failed(call, "rejected", prompts.rejection(call.approval.reason))
    if not call.writes and call.attempts >= run.agent.limits.tool_attempts:
        return failed(call, "interrupted", f"Interrupted {call.attempts} times; given up.")
    if call.found_undone and call.attempts >= run.agent.limits.tool_attempts:
        return failed(call, "interrupted", f"{prompts.DID_NOT_HAPPEN} Tried {call.attempts} times.")
    if request.key is not None:
        twins = tree.by_key[request.tool, request.key]
        first = next(twin for twin in twins if not _came_to_nothing(twin))
        if first is not call:
            settled = first.phase == "settled"
            return succeeded(call, first.result.content) if first.result and settled else []
    return None


def _came_to_nothing(call: Call) -> bool:
    return call.phase == "settled" and call.result is not None and call.result.is_error


def _start(call: Call, may_write: bool) -> list[public.Payload]:
    assert call.tool is not None
    id, tool = call.request.call_id, call.request.tool
    if call.tool.policy == "input":
        arguments = call.arguments
        return [public.InputRequested(id, tool, arguments, arguments["question"])]
    if call.tool.policy == "confirm" and call.approval is None:
        return [public.ApprovalRequested(id, tool, call.arguments)]
    return [public.ToolStarted(id, tool)] if may_write or not call.writes else []


def follow_reports(run: RunState) -> list[public.Payload]:
    """Act on what a former owner has said of a write, once nothing is in flight for it here."""
    for call in run.calls:
        idle = call.report and call.phase in ("doubted", "ready", "uncertain")
        if idle and (events := follow_report(call)):
            return events
    return []


def follow_report(call: Call) -> list[public.Payload]:
    assert call.report is not None
    id, outcome, content = call.request.call_id, call.report.outcome, call.report.content
    if outcome == "running":
        # It is "ready" if `reconcile` was asked before the report came. That answer is unsafe.
        return [] if call.phase == "uncertain" else uncertain(call)
    if outcome == "not_begun" and (call.phase == "ready" or call.may_have_happened_before):
        return []
    happened = outcome == "returned"
    events: list[public.Payload] = (
        [private.ToolReconciled(id, happened)] if call.phase == "uncertain" else []
    )
    if call.result is not None:
        return [*events, late_result(call, content if happened else None)]
    if outcome == "not_begun":
        return events or [private.ToolCleared(id)]
    return events + (succeeded(call, content) if happened else failed(call, "tool_error", content))


def late_result(call: Call, content: Content | None) -> private.ToolResult:
    """Replaces "outcome unknown" in a Run that has ended, where no public event may follow."""
    text = prompts.DID_NOT_HAPPEN if content is None else content
    return private.ToolResult(call.request.call_id, text, is_error=content is None)


def abandon(run: RunState) -> list[public.Payload]:
    """Give a result to each open call of a Run that is stopping, and has nothing in flight."""
    events: list[public.Payload] = []
    for call in run.calls:
        if call.result is not None:
            continue
        if call.child:
            events += children.collect(run, call)
        elif call.may_have_happened:
            if call.phase != "uncertain":
                events += uncertain(call)
            events.append(private.ToolResult(call.request.call_id, prompts.OUTCOME_UNKNOWN, True))
        else:
            events += failed(call, "stopped", prompts.NOT_RUN)
    return events
