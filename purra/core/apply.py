"""The fold: how each event changes the state, in place and in constant time."""

from collections.abc import Callable
from typing import Any, Literal

from purra.core import jsontext, prompts, tokens
from purra.core import payloads as p
from purra.core import records as r
from purra.core.budgets import Allowance
from purra.core.config import AgentSpec
from purra.core.messages import Message, ToolCall
from purra.core.model import ToolSpec
from purra.core.snapshot import ENDED, Pending, Status
from purra.core.state import Attempt, Call, Context, Phase, RunState, Tree


def apply(tree: Tree, event: p.Payload) -> None:
    tree.seq += 1
    if change := _CHANGES.get(type(event)):
        change(tree, tree.runs[tree.id], event)
    elif type(event) is p.RunStarted:
        tree.session = event.session
    elif type(event) is r.RunConfigured:
        tree.trace = event.trace
        tree.echo_ids = {call.id for message in tree.history for call in message.tool_calls}
        _begin(tree, tree.id, event.agent, event.order, tree.history)


def _begin(tree: Tree, id: str, agent: AgentSpec, order: r.Order, history: list[Message]) -> None:
    allowed = order.allowed_tools
    tools = {
        tool.name: tool
        for tool in agent.tools
        if (allowed is None or tool.name in allowed) and not tool.requires_planning
    }
    offered = tuple(ToolSpec(t.name, t.description, t.parameters) for t in tools.values())
    text = prompts.instructions(
        agent.instructions, order.result_capacity_target_tokens, agent.output_schema
    )
    instructions = (Message("system", text),) if text else ()
    tool_tokens = len(jsontext.encode(offered)) // tokens.BYTES_PER_TOKEN
    run = tree.runs[id] = tree.active[id] = RunState(
        id=id,
        agent=agent,
        order=order,
        allowance=Allowance.of(order.budgets),
        tools=tools,
        offered=offered,
        instructions=instructions,
        fixed_tokens=tokens.of_messages(instructions) + tool_tokens,
        context=Context(list(history), len(history), tokens.of_messages(history)),
    )
    for message in order.input:
        tree.echo_ids.update(call.id for call in message.tool_calls)
        _say(run, message)


def _say(run: RunState, message: Message) -> None:
    run.messages.append(message)
    run.context.add(message)


def _set_status(tree: Tree, status: Status) -> None:
    tree.revision += 1
    if tree.status not in ENDED:
        tree.status = status


# The Run as a whole


def _waiting(tree: Tree, run: RunState, event: p.RunWaiting) -> None:
    _set_status(tree, "waiting")


def _stopping(tree: Tree, run: RunState, event: r.RunStopping) -> None:
    run.stop = run.stop or event
    _set_status(tree, "running")


def _interrupted(tree: Tree, run: RunState, event: r.RunInterrupted) -> None:
    if run.attempt:
        run.attempt.dead = True
    for call in run.calls:
        if call.phase in ("running", "checking"):
            call.phase = "doubted" if call.writes else "ready"


_STATUS: dict[type, Status] = {
    p.RunCompleted: "completed",
    p.RunFailed: "failed",
    p.RunCanceled: "canceled",
}


def _ended(tree: Tree, run: RunState, event: p.Ending) -> None:
    run.ending = event
    del tree.active[run.id]
    _set_status(tree, _STATUS[type(event)])


# Model calls


def _model_started(tree: Tree, run: RunState, event: r.ModelStarted) -> None:
    tree.attempts = event.attempt
    run.attempt = Attempt(event.attempt, event.purpose, event.limit)
    run.spent.model_calls += 1


def _delta(tree: Tree, run: RunState, event: p.OutputDelta | r.Reasoning) -> None:
    attempt = run.attempt
    assert attempt is not None
    attempt.heard_bytes += len(event.text)
    attempt.shown |= type(event) is p.OutputDelta


def _retracted(tree: Tree, run: RunState, event: p.OutputRetracted) -> None:
    run.to_retract = None


def _model_failed(tree: Tree, run: RunState, event: r.ModelFailed) -> None:
    assert run.attempt is not None
    if event.finished:
        run.spent.add(event.usage)
    elif event.estimate:
        run.spent.estimated_input_tokens += event.estimate.input_tokens
        run.spent.estimated_generation_tokens += event.estimate.generation_tokens
    run.to_retract = event.attempt if run.attempt.shown else None
    # A crash says nothing about the provider, so it uses up no retry.
    run.failure = None if run.attempt.dead else event
    run.failures += not run.attempt.dead
    run.attempt = None


def _model_completed(tree: Tree, run: RunState, event: r.ModelCompleted) -> None:
    assert run.attempt is not None
    purpose = run.attempt.purpose
    run.attempt = run.failure = None
    run.failures = 0
    run.spent.add(event.usage)
    if event.usage and run.draft is None:
        estimate = run.fixed_tokens + run.context.tokens
        run.context.undercount = max(0, event.usage.input_tokens - estimate)
    if event.calls:
        _open_turn(tree, run, event)
    elif event.invalid:
        run.draft, run.invalid = event.text, event.invalid
        run.repairs += 1
    elif purpose == "work" and run.presents:
        run.draft = event.text
    else:
        _say(run, Message("assistant", event.text, provider_state=event.provider_state))
        typed = run.agent.output_schema is not None
        run.output = jsontext.decode(jsontext.unwrap(event.text)) if typed else event.text
        run.answered, run.invalid = True, None


# Tool calls


def _open_turn(tree: Tree, run: RunState, event: r.ModelCompleted) -> None:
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
    _say(run, Message("assistant", event.text, tool_calls=tuple(echoes), provider_state=state))


def _move(tree: Tree, call_id: str, phase: Phase) -> Call:
    """Put a call in a new phase, and let go of what it held in the old one."""
    call = tree.calls[call_id]
    call.phase = phase
    if tree.awaiting.pop(call_id, None):
        _set_status(tree, "running")
    if tree.writer is call and phase in ("ready", "settled"):
        tree.writer = None
    return call


def _ask(
    tree: Tree, run: RunState, event: p.ApprovalRequested | p.InputRequested | p.ToolUncertain
) -> None:
    kind = _PENDING[type(event)]
    call = _move(tree, event.call_id, "uncertain" if kind == "uncertain" else "asking")
    tree.revision += 1
    tree.awaiting[event.call_id] = Pending(
        run_id=tree.id, kind=kind, call_id=event.call_id, tool=event.tool, arguments=call.arguments
    )


_PENDING: dict[type, Literal["approval", "uncertain", "input"]] = {
    p.ApprovalRequested: "approval",
    p.InputRequested: "input",
    p.ToolUncertain: "uncertain",
}


def _approval_resolved(tree: Tree, run: RunState, event: p.ApprovalResolved) -> None:
    _move(tree, event.call_id, "ready").approval = event


def _tool_started(tree: Tree, run: RunState, event: p.ToolStarted) -> None:
    call = _move(tree, event.call_id, "running")
    run.spent.tool_calls += not call.attempts
    call.attempts += 1
    if call.writes:
        tree.writer = call
        call.may_have_happened = True


def _tool_doubted(tree: Tree, run: RunState, event: r.ToolDoubted) -> None:
    _move(tree, event.call_id, "doubted")


def _tool_checking(tree: Tree, run: RunState, event: r.ToolChecking) -> None:
    _move(tree, event.call_id, "checking")


def _tool_cleared(tree: Tree, run: RunState, event: r.ToolCleared) -> None:
    _move(tree, event.call_id, "ready").may_have_happened = event.may_have_happened


def _tool_reconciled(tree: Tree, run: RunState, event: r.ToolReconciled) -> None:
    call = _move(tree, event.call_id, "ready")
    call.reconciled = call.may_have_happened = event.happened


def _tool_result(tree: Tree, run: RunState, event: r.ToolResult) -> None:
    call = tree.calls[event.call_id]
    if call.phase != "uncertain":  # which outlives its Run, though the model is given a result
        _move(tree, event.call_id, "settled")
    earlier = call.result
    echo_id = call.request.echo_id or event.call_id
    call.result = Message("tool", event.content, tool_call_id=echo_id, is_error=event.is_error)
    if earlier is not None:
        for messages in (run.messages, run.context.messages):
            messages[:] = [call.result if message is earlier else message for message in messages]
        return
    run.unanswered -= 1
    if not run.unanswered:
        for settled in run.calls:
            assert settled.result is not None
            _say(run, settled.result)
        run.calls = []


_CHANGES: dict[type, Callable[[Tree, RunState, Any], None]] = {
    p.RunWaiting: _waiting,
    r.RunStopping: _stopping,
    r.RunInterrupted: _interrupted,
    **dict.fromkeys(_STATUS, _ended),
    r.ModelStarted: _model_started,
    p.OutputDelta: _delta,
    r.Reasoning: _delta,
    p.OutputRetracted: _retracted,
    r.ModelFailed: _model_failed,
    r.ModelCompleted: _model_completed,
    **dict.fromkeys(_PENDING, _ask),
    r.ToolDoubted: _tool_doubted,
    r.ToolChecking: _tool_checking,
    r.ToolCleared: _tool_cleared,
    p.ApprovalResolved: _approval_resolved,
    p.ToolStarted: _tool_started,
    r.ToolReconciled: _tool_reconciled,
    r.ToolResult: _tool_result,
}
