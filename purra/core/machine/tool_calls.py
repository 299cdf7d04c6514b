"""Tool calls, from the request to the result: which may start, and the order of writes.

`phases.py` has the paths that a call can take.
"""

from collections.abc import Callable
from typing import Any

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import approvals, children, delayed_results, repeats, spending
from purra.core.machine.phases import set_phase, wait_for_host
from purra.core.machine.state import Activity, Call, Changes, RunState, Tree
from purra.core.values import prompts
from purra.core.values.budgets import Allowance
from purra.core.values.config import ToolEntry
from purra.core.values.messages import Message, with_note

StartChildren = Callable[[Tree, RunState[Any], list[Call]], list[Payload]]

# Decisions


def advance(
    tree: Tree,
    run: RunState,
    may_write: bool,
    *,
    calls: list[Call] | None = None,
    start_children: StartChildren = children.start,
) -> list[Payload]:
    """Move each open call that can move: reads side by side, and writes one at a time, in order.

    No write or child starts unless the program could afford to finish afterwards, since the Run
    would then fail with their effects half reported. With `calls`, it moves only those.
    """
    events: list[Payload] = []
    may_write = may_write and tree.open_write is None
    for_children: list[Call] = []
    first_attempts, has_failed_write, has_open_write, may_ask = 0, False, False, True
    for call in run.calls if calls is None else calls:
        is_write = call.is_write
        can_be_skipped = run.agent.skips_after_failed_write and _may_lead_to_a_write(tree, call)
        is_skipped = can_be_skipped and has_failed_write and not call.attempts
        if call.phase != "ready":
            events += _go_on(tree, run, call, is_skipped)
        elif (instead := _instead_of_running(tree, run, call, is_skipped)) is not None:
            events += instead
            if call.id in run.activities or private.ToolReviewing(call.id) in instead:
                may_ask = False  # the host is asked in order, however long this review takes
        else:
            assert call.tool is not None
            if (is_write or call.tool.child) and (
                stop := spending.stop_if_short(run, run.program.needed_to_finish(run))
            ):
                return stop
            first_attempts += not call.attempts
            if asked := approvals.ask(tree, call) or _ask_question(call, call.tool):
                events += asked if may_ask else []
            elif call.tool.child:
                if not (can_be_skipped and has_open_write):  # which may yet fail
                    for_children.append(call)
            elif may_write or not is_write:
                events.append(public.ToolStarted(call.id, call.tool_name))  # a write's claim
        if is_write and call.phase != "settled":
            may_write, has_open_write = False, True  # later writes keep their place behind this one
        if run.agent.skips_after_failed_write:
            has_failed_write = has_failed_write or _is_failed_write(run, call)
    if first_attempts and first_attempts > run.budget_left.max_tool_calls:
        return spending.stop_if_short(run, Allowance(max_tool_calls=first_attempts))
    if for_children:
        events += start_children(tree, run, for_children)
    return events


def _go_on(tree: Tree, run: RunState, call: Call, is_skipped: bool) -> list[Payload]:
    """The next events for a call that is past `ready`."""
    match call.phase:
        case "doubted":
            return _check(tree, run, call)
        case "delegated" if call.child and call.child.ending and call.id not in run.activities:
            is_filtered = tree.has_hook(run, "on_result")
            return [private.ToolFiltering(call.id)] if is_filtered else children.collect(run, call)
        case "sleeping":
            return delayed_results.wake_for_a_message(tree, run, call)
        case "asking" if is_skipped:
            return call.failure_events("skipped", prompts.SKIPPED)
    return []


def _instead_of_running(
    tree: Tree, run: RunState, call: Call, is_skipped: bool
) -> list[Payload] | None:
    """The events that settle a ready call without running it, or that have it reviewed first.

    An empty list means that it must wait. None means that it may run, once any approval is given.
    """
    if call.id in run.activities:  # its review
        return []
    if refusal := _refusal(run, call):
        return refusal
    if is_skipped:
        return call.failure_events("skipped", prompts.SKIPPED)
    if call.as_asked and call.review is None:  # until then, its `dedupe` key is the old one
        return [private.ToolReviewing(call.id)]
    if (earlier := repeats.earlier_result(tree, call)) is not None:
        return earlier
    return [private.ToolReviewing(call.id)] if approvals.needs_review(tree, run, call) else None


def _refusal(run: RunState, call: Call) -> list[Payload]:
    """The events for a ready call that may never run, or never again."""
    if call.request.fault:
        return call.failure_events(*call.request.fault)
    is_rejected = call.approval and not call.approval.approved
    # After an adoption, a write that was cleared to run again may be one that no longer can.
    if (is_rejected or call.is_outdated) and call.may_have_happened:
        return call.uncertain_events()
    if call.approval and is_rejected:
        text = prompts.EXPIRED if call.has_expired else prompts.rejection(call.approval.reason)
        return call.failure_events("rejected", text)
    if call.is_outdated:
        return call.failure_events("tool_changed", prompts.TOOL_CHANGED)
    used_up = call.attempts >= run.agent.limits.tool_attempts
    if used_up and not call.is_write:
        return call.failure_events("interrupted", f"Interrupted {call.attempts} times; given up.")
    if used_up and call.found_not_happened:
        text = f"{prompts.DID_NOT_HAPPEN} Tried {call.attempts} times."
        return call.failure_events("interrupted", text)
    return []


def _may_lead_to_a_write(tree: Tree, call: Call) -> bool:
    # After an adoption, the grant of a settled or outdated call points among the former Agents.
    grant = call.tool.child if call.tool and not (call.result or call.is_outdated) else None
    return call.is_write or (grant is not None and children.can_write(tree, grant))


def _is_failed_write(run: RunState, call: Call) -> bool:
    """A call that was malformed counts too, unless it named a tool that is known not to write."""
    if call.tool is not None:
        return call.is_write and (call.has_failed or call.request.fault is not None)
    named = [tool.policy for tool in run.agent.tools if tool.name == call.tool_name]
    return not named or named[0] in ("write", "confirm")


def _ask_question(call: Call, tool: ToolEntry) -> list[Payload]:
    if tool.policy != "input":
        return []
    arguments = call.arguments
    return [public.InputRequested(call.id, tool.name, arguments, arguments["question"])]


def _check(tree: Tree, run: RunState, call: Call) -> list[Payload]:
    """Have the tool find out whether its write happened.

    That is left to the host if the tool has changed, or if asking may be killing the process.
    """
    if call.is_outdated or tree.crashes > run.agent.limits.tool_attempts:
        return call.uncertain_events()
    return [private.ToolChecking(call.id)]


def abandon(tree: Tree, run: RunState) -> list[Payload]:
    """Give a result to each open call of a Run that is stopping, and has nothing in flight."""
    events: list[Payload] = []
    for call in run.calls:
        if call.result is not None:
            continue
        if call.child:
            events += children.collect(run, call, withhold=tree.has_hook(run, "on_result"))
        elif call.phase == "sleeping":
            events += delayed_results.cut_short(call, prompts.WOKEN_BY_STOP)
        elif call.may_have_happened:
            if call.phase != "uncertain":
                events += call.uncertain_events()
            events.append(private.ToolResult(call.id, prompts.OUTCOME_UNKNOWN, is_error=True))
        else:
            events += call.failure_events("stopped", prompts.NOT_RUN)
    return events


def withdraw(run: RunState, call: Call) -> list[Payload]:
    """Stop a call that its program no longer wants, unless it is running or may have happened."""
    if call.result is not None or call.id in run.activities:
        return []
    if child := call.child:
        cancel = private.ChildEvent(child.id, private.RunStopping("canceled"))
        return [] if child.stop or child.ending else [cancel]
    if call.phase == "sleeping":
        return delayed_results.cut_short(call, prompts.WOKEN_BY_STOP)
    return [] if call.may_have_happened else call.failure_events("stopped", prompts.NOT_RUN)


# Changes


def add(tree: Tree, run: RunState, request: private.CheckedCall, tool: ToolEntry | None) -> Call:
    """Open a call that the program has asked for."""
    call = Call(request.call_id, request.tool, request, tool, run.id, tree.next_order)
    tree.calls[call.id] = call
    run.calls.append(call)
    call.messages_at_last_wake = run.messages_at_last_wake
    repeats.add(tree, call)
    return call


def _input_requested(tree: Tree, run: RunState, event: public.InputRequested) -> None:
    wait_for_host(tree, event.call_id, "input")


def _filtering(tree: Tree, run: RunState, event: private.ToolFiltering) -> None:
    """The call's result settles it."""
    run.activities[tree.calls[event.call_id].id] = Activity(event.call_id)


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
        tree.open_write, tree.claims = call, tree.claims + 1
        call.claim_number = tree.claims
        call.may_have_happened_before, call.may_have_happened = call.may_have_happened, True
        call.report = None


def record_result(tree: Tree, event: private.ToolResult) -> None:
    """The program calls this when it applies `tool.result`, as `agent_loop/replies.py` does."""
    call = tree.calls[event.call_id]
    # A Run that stops gives an uncertain write a result, but the write still waits for the host.
    if call.phase != "uncertain":
        set_phase(tree, call.id, "settled")
    echo_id = call.request.echo_id or call.id
    content = call.content = event.content
    # A stopped call's result is known by its words, and a workflow's must keep its type.
    is_for_a_model = call.as_asked and tree.runs[call.run_id].program.calls_a_model
    if is_for_a_model and content not in prompts.STOPPED_RESULTS:
        content = with_note(prompts.amendment(call.request.arguments), content)
    call.result = Message("tool", content, tool_call_id=echo_id, is_error=event.is_error)


# The failures that come from running the tool, as opposed to refusing it or giving up on it.
_RAN_AND_FAILED = frozenset({"tool_error", "tool_crashed", "timeout"})


def _ended(tree: Tree, run: RunState, event: public.ToolCompleted | public.ToolFailed) -> None:
    # Giving up on a call is no progress, since the model may well ask for it again.
    if isinstance(event, public.ToolCompleted) or event.code in _RAN_AND_FAILED:
        tree.crashes = 0


CHANGES: Changes = {
    public.InputRequested: _input_requested,
    private.ToolFiltering: _filtering,
    public.ToolStarted: _started,
    public.ToolCompleted: _ended,
    public.ToolFailed: _ended,
}
