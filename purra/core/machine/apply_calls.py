"""The fold, for tool calls."""

from typing import Any, Literal

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.state import Call, Phase, RunState, Tree
from purra.core.values.messages import Message, ToolCall
from purra.core.values.pending import Pending


def open_turn(tree: Tree, run: RunState, event: private.ModelCompleted) -> None:
    echoes = []
    for request in event.calls:
        tool = None if request.fault else run.tools[request.tool]
        call = tree.calls[request.call_id] = Call(request, tool, run.id)
        run.calls.append(call)
        if request.key is not None:
            tree.by_key.setdefault((request.tool, request.key), []).append(call)
        echoes.append(ToolCall(request.echo_id or request.call_id, request.tool, request.arguments))
        tree.echo_ids.add(echoes[-1].id)
    run.unanswered = len(echoes)
    state = event.provider_state
    run.say(Message("assistant", event.text, tool_calls=tuple(echoes), provider_state=state))


def _move(tree: Tree, call_id: str, phase: Phase, *, only_from: Phase | None = None) -> Call:
    """Put a call in a new phase, and let go of what it held in the old one."""
    call = tree.calls[call_id]
    if only_from and call.phase != only_from:
        raise ValueError(f"a call cannot go from {call.phase} to {phase}")
    call.phase, call.found_undone = phase, False
    if tree.awaiting.pop(call_id, None):
        tree.listed.discard(call_id)
        tree.set_status("running")
    if tree.writer is call and phase in ("ready", "settled"):
        # A late report can make a write uncertain while another one runs.
        doubts = (it.call_id for it in tree.awaiting.values() if it.kind == "uncertain")
        tree.writer = next((tree.calls[id] for id in doubts), None)
    return call


def _ask(
    tree: Tree,
    run: RunState,
    event: public.ApprovalRequested | public.InputRequested | public.ToolUncertain,
) -> None:
    kind = _PENDING[type(event)]
    call = _move(tree, event.call_id, "uncertain" if kind == "uncertain" else "asking")
    if kind == "uncertain":  # which it can also become from "ready", after a report
        call.may_have_happened, tree.writer = True, tree.writer or call
    tree.revision += 1
    tree.awaiting[event.call_id] = Pending(
        run_id=tree.id, kind=kind, call_id=event.call_id, tool=event.tool, arguments=call.arguments
    )


_PENDING: dict[type, Literal["approval", "uncertain", "input"]] = {
    public.ApprovalRequested: "approval",
    public.InputRequested: "input",
    public.ToolUncertain: "uncertain",
}


def _approval_resolved(tree: Tree, run: RunState, event: public.ApprovalResolved) -> None:
    _move(tree, event.call_id, "ready").approval = event


def _tool_started(tree: Tree, run: RunState, event: public.ToolStarted) -> None:
    call = _move(tree, event.call_id, "running", only_from="ready")
    if not call.attempts:
        for payer in tree.lineage(run):
            payer.spent.tool_calls += 1
            if call.writes:
                payer.writes.append(call)
    call.attempts += 1
    if call.writes:
        tree.writer = call
        call.may_have_happened_before, call.may_have_happened = call.may_have_happened, True
        call.report = None


def _tool_ended(tree: Tree, run: RunState, event: public.ToolCompleted | public.ToolFailed) -> None:
    # Giving up on a call is no progress, since the model may well ask for it again.
    if isinstance(event, public.ToolCompleted) or event.code in (
        "tool_error",
        "tool_crashed",
        "timeout",
    ):
        tree.crashes = 0


def _tool_doubted(tree: Tree, run: RunState, event: private.ToolDoubted) -> None:
    _move(tree, event.call_id, "doubted", only_from="running")


def _tool_detached(tree: Tree, run: RunState, event: private.ToolDetached) -> None:
    tree.calls[event.call_id].left_work = True


def _tool_checking(tree: Tree, run: RunState, event: private.ToolChecking) -> None:
    _move(tree, event.call_id, "checking", only_from="doubted")


def _tool_cleared(tree: Tree, run: RunState, event: private.ToolCleared) -> None:
    was_checked = tree.calls[event.call_id].phase == "checking"
    call = _move(tree, event.call_id, "ready")
    call.may_have_happened &= event.may_have_happened
    call.found_undone = was_checked and not event.may_have_happened


def _tool_reconciled(tree: Tree, run: RunState, event: private.ToolReconciled) -> None:
    call = _move(tree, event.call_id, "ready")
    call.reconciled = call.may_have_happened = event.happened
    call.left_work = False
    if call.report and call.report.outcome == "running":  # the host has waited for it
        call.report = None
    tree.crashes = 0


def _tool_reported(tree: Tree, run: RunState, event: private.ToolReported) -> None:
    """A report needs no lease, so it may land after its call has moved on. Then it is ignored."""
    call = tree.calls[event.call_id]
    if call.attempts == event.attempt and call.phase != "settled":
        call.report = event
        if event.outcome == "not_begun":
            call.may_have_happened &= call.may_have_happened_before


def _tool_result(tree: Tree, run: RunState, event: private.ToolResult) -> None:
    call = tree.calls[event.call_id]
    if call.phase != "uncertain":  # which outlives its Run, though the model is given a result
        _move(tree, event.call_id, "settled")
    earlier = call.result
    echo_id = call.request.echo_id or event.call_id
    call.result = Message("tool", event.content, tool_call_id=echo_id, is_error=event.is_error)
    if earlier is not None:
        for messages in (run.messages, run.window.messages):
            messages[:] = [call.result if message is earlier else message for message in messages]
        return
    run.unanswered -= 1
    if not run.unanswered:
        for settled in run.calls:
            assert settled.result is not None
            run.say(settled.result)
        if run.plan:
            run.plan.stumbled = all(it.result and it.result.is_error for it in run.calls)
        run.calls = []


CHANGES: dict[type, Any] = {
    **dict.fromkeys(_PENDING, _ask),
    public.ApprovalResolved: _approval_resolved,
    public.ToolStarted: _tool_started,
    private.ToolDoubted: _tool_doubted,
    private.ToolDetached: _tool_detached,
    private.ToolChecking: _tool_checking,
    private.ToolCleared: _tool_cleared,
    private.ToolReconciled: _tool_reconciled,
    private.ToolReported: _tool_reported,
    private.ToolResult: _tool_result,
    public.ToolCompleted: _tool_ended,
    public.ToolFailed: _tool_ended,
}
