"""Tool calls, from the request to the result: approvals, claims and the order of writes.

    ready ──► asking ──► ready                 a wait, for an approval
    ready ──► asking ──► settled               a wait, for the answer to a question
    ready ──► running ──► settled              an activity: the tool runs
    ready ──► running ──► delegated ──► settled       a child Run does the work
    ready ──► settled                          refused, rejected, or a duplicate

A read that is interrupted goes back to `ready`. A write that stops with no known outcome does not,
since it may have happened. It usually takes this path, whose events `uncertain_writes.py` applies:

    running ──► doubted ──► checking ──► ready or settled     an activity: the tool checks
                            checking ──► uncertain ──► ready or settled     a wait, for the host

A late report, a stop or repeated crashes can skip the check, and settle the write or make it
uncertain at once.
"""

from typing import Literal

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import children, spending, waits
from purra.core.machine.state import Activity, Call, Changes, Phase, RunState, Tree, Wait
from purra.core.values import prompts
from purra.core.values.budgets import Allowance
from purra.core.values.config import ToolEntry
from purra.core.values.messages import Message
from purra.core.values.pending import Pending


class ToolActivity(Activity):
    """An attempt at a tool call, or a check on a write. Its key is the call's id."""

    def interrupt(self, tree: Tree, run: RunState) -> None:
        set_phase(tree, self.key, "doubted" if tree.calls[self.key].is_write else "ready")


# Decisions


def advance(tree: Tree, run: RunState, may_write: bool, to_finish: Allowance) -> list[Payload]:
    """Move each open call that can move: reads side by side, and writes one at a time, in order.

    `to_finish` is what the program must still be able to spend after these calls. Without that
    much, no write or child starts, since the Run would then fail with their effects half reported.
    """
    events: list[Payload] = []
    may_write = may_write and tree.open_write is None
    for_children: list[Call] = []
    first_attempts = 0
    for call in run.calls:
        is_write = call.is_write
        if call.phase == "doubted":
            events += _check(tree, run, call)
        elif call.phase == "delegated":
            events += children.collect(run, call)
        elif (
            call.phase == "ready" and (instead := _instead_of_running(tree, run, call)) is not None
        ):
            events += instead
        elif call.phase == "ready":
            assert call.tool is not None
            if (is_write or call.tool.child) and (stop := spending.stop_if_short(run, to_finish)):
                return stop
            first_attempts += not call.attempts
            if call.tool.child:
                for_children.append(call)
            else:
                events += _ask_or_start(call, call.tool, may_write or not is_write)
        if is_write and call.phase != "settled":
            may_write = False  # later writes keep their place behind this one
    if first_attempts and first_attempts > run.budget_left.max_tool_calls:
        return spending.stop_if_short(run, Allowance(max_tool_calls=first_attempts))
    if for_children:
        events += children.start(tree, run, for_children, to_finish)
    return events


def _instead_of_running(tree: Tree, run: RunState, call: Call) -> list[Payload] | None:
    """The events that settle a ready call without running it.

    An empty list means that it must wait. None means that it may run.
    """
    request, used_up = call.request, call.attempts >= run.agent.limits.tool_attempts
    if request.fault:
        return call.failure_events(*request.fault)
    is_rejected = call.approval and not call.approval.approved
    # After an adoption, a write that was cleared to run again may be one that no longer can.
    if (is_rejected or call.is_outdated) and call.may_have_happened:
        return call.uncertain_events()
    if call.approval and is_rejected:
        return call.failure_events("rejected", prompts.rejection(call.approval.reason))
    if call.is_outdated:
        return call.failure_events("tool_changed", prompts.TOOL_CHANGED)
    if used_up and not call.is_write:
        return call.failure_events("interrupted", f"Interrupted {call.attempts} times; given up.")
    if used_up and call.found_undone:
        text = f"{prompts.DID_NOT_HAPPEN} Tried {call.attempts} times."
        return call.failure_events("interrupted", text)
    if request.key is not None:
        # Of the calls with one `dedupe` key, only the first runs. The rest wait for its result.
        duplicates = tree.calls_by_key[call.tool_name, request.key]
        first = next(it for it in duplicates if not _has_failed(it))
        if first is not call:
            is_settled = first.phase == "settled"
            return call.success_events(first.result.content) if first.result and is_settled else []
    return None


def _has_failed(call: Call) -> bool:
    return call.phase == "settled" and call.result is not None and call.result.is_error


def _ask_or_start(call: Call, tool: ToolEntry, may_start: bool) -> list[Payload]:
    if tool.policy == "input":
        arguments = call.arguments
        return [public.InputRequested(call.id, tool.name, arguments, arguments["question"])]
    if tool.policy == "confirm" and call.approval is None:
        return [public.ApprovalRequested(call.id, tool.name, call.arguments)]
    # For a write, this event is its claim.
    return [public.ToolStarted(call.id, tool.name)] if may_start else []


def _check(tree: Tree, run: RunState, call: Call) -> list[Payload]:
    """Have the tool find out whether its write happened.

    That is left to the host if the tool has changed, or if asking may be killing the process.
    """
    if call.is_outdated or tree.crashes > run.agent.limits.tool_attempts:
        return call.uncertain_events()
    return [private.ToolChecking(call.id)]


def abandon(run: RunState) -> list[Payload]:
    """Give a result to each open call of a Run that is stopping, and has nothing in flight."""
    events: list[Payload] = []
    for call in run.calls:
        if call.result is not None:
            continue
        if call.child:
            events += children.collect(run, call)
        elif call.may_have_happened:
            if call.phase != "uncertain":
                events += call.uncertain_events()
            events.append(private.ToolResult(call.id, prompts.OUTCOME_UNKNOWN, is_error=True))
        else:
            events += call.failure_events("stopped", prompts.NOT_RUN)
    return events


# Changes


def add(tree: Tree, run: RunState, request: private.CheckedCall, tool: ToolEntry | None) -> None:
    """Open a call that the program has asked for."""
    call = tree.calls[request.call_id] = Call(request.call_id, request.tool, request, tool, run.id)
    run.calls.append(call)
    if request.key is not None:
        tree.calls_by_key.setdefault((request.tool, request.key), []).append(call)


def set_phase(tree: Tree, call_id: str, phase: Phase, *, only_from: Phase | None = None) -> Call:
    """Put a call in a new phase, and keep the rest of the state in step with it.

    That adds or settles the call's activity, ends its wait, and frees the tree for the next write.
    """
    call = tree.calls[call_id]
    if only_from and call.phase != only_from:
        raise ValueError(f"a call cannot go from {call.phase} to {phase}")
    call.phase, call.found_undone = phase, False
    activities = tree.runs[call.run_id].activities
    if phase in ("running", "checking"):
        activities[call_id] = ToolActivity(call_id)
    else:
        activities.pop(call_id, None)
    if call_id in tree.waits:
        waits.end(tree, call_id)
    if tree.open_write is call and phase in ("ready", "settled"):
        # A late report can make one write uncertain while another is running.
        uncertain = (it.call_id for it in tree.pending if it.kind == "uncertain")
        tree.open_write = next((tree.calls[id] for id in uncertain), None)
    return call


def wait_for_host(
    tree: Tree, call_id: str, kind: Literal["approval", "input", "uncertain"]
) -> Call:
    call = set_phase(tree, call_id, "uncertain" if kind == "uncertain" else "asking")
    item = Pending(
        run_id=tree.id, kind=kind, call_id=call_id, tool=call.tool_name, arguments=call.arguments
    )
    waits.begin(tree, Wait(call_id, call.run_id, item))
    return call


def _approval_requested(tree: Tree, run: RunState, event: public.ApprovalRequested) -> None:
    wait_for_host(tree, event.call_id, "approval")


def _input_requested(tree: Tree, run: RunState, event: public.InputRequested) -> None:
    wait_for_host(tree, event.call_id, "input")


def _approval_resolved(tree: Tree, run: RunState, event: public.ApprovalResolved) -> None:
    set_phase(tree, event.call_id, "ready").approval = event  # which ends the wait


def _started(tree: Tree, run: RunState, event: public.ToolStarted) -> None:
    call = set_phase(tree, event.call_id, "running", only_from="ready")
    is_write = call.is_write
    if not call.attempts:
        for payer in tree.path_to_root(run):
            payer.spent.tool_calls += 1
            if is_write:
                payer.writes.append(call)
    call.attempts += 1
    if is_write:
        tree.open_write = call
        call.may_have_happened_before, call.may_have_happened = call.may_have_happened, True
        call.report = None


def record_result(tree: Tree, event: private.ToolResult) -> None:
    """The program calls this when it applies `tool.result`, as `agent_loop/replies.py` does."""
    call = tree.calls[event.call_id]
    # A Run that stops gives an uncertain write a result, but the write still waits for the host.
    if call.phase != "uncertain":
        set_phase(tree, call.id, "settled")
    echo_id = call.request.echo_id or call.id
    call.result = Message("tool", event.content, tool_call_id=echo_id, is_error=event.is_error)


# The failures that come from running the tool, as opposed to refusing it or giving up on it.
_RAN_AND_FAILED = frozenset({"tool_error", "tool_crashed", "timeout"})


def _ended(tree: Tree, run: RunState, event: public.ToolCompleted | public.ToolFailed) -> None:
    # Giving up on a call is no progress, since the model may well ask for it again.
    if isinstance(event, public.ToolCompleted) or event.code in _RAN_AND_FAILED:
        tree.crashes = 0


CHANGES: Changes = {
    public.ApprovalRequested: _approval_requested,
    public.InputRequested: _input_requested,
    public.ApprovalResolved: _approval_resolved,
    public.ToolStarted: _started,
    public.ToolCompleted: _ended,
    public.ToolFailed: _ended,
}
