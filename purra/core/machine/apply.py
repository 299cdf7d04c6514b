"""The fold: how each event changes the state, in place, at a cost that ignores the Run's length."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import apply_calls, apply_chores
from purra.core.machine.state import Attempt, History, Planning, RunState, Tree, Window
from purra.core.values import jsontext, prompts, tokens
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec, ToolEntry
from purra.core.values.messages import Message
from purra.core.values.plans import WRAP_UP
from purra.core.values.snapshot import Status


def apply(tree: Tree, event: public.Payload) -> None:
    tree.seq += 1
    run_id = tree.id
    if type(event) is private.ChildEvent:
        run_id, event = event.child_run_id, event.event
    if change := _CHANGES.get(type(event)):
        change(tree, tree.runs[run_id], event)
    elif type(event) is public.RunStarted:
        tree.session = event.session
    elif type(event) is private.RunConfigured:
        tree.agents, tree.trace = event.agents, event.trace
        _begin(tree, run_id, event.agents[0], event.order, tree.history)
    elif type(event) is private.ChildConfigured:
        _begin_child(tree, run_id, event)


# The Run as a whole

_MAKE_PLAN = ToolEntry(
    prompts.PLAN_TOOL,
    prompts.PLAN_TOOL_HELP,
    {"type": "object", "properties": {}},
    "read",
    requires_planning=True,
)


def _begin(
    tree: Tree, id: str, agent: AgentSpec, order: private.Order, history: History
) -> RunState:
    earlier = history.messages
    inherited = None if history.rebuilt else len(earlier)
    allowed, plans = order.allowed_tools, agent.plans and order.planning_mode != "reactive"
    text = prompts.instructions(
        agent.instructions, order.result_capacity_target_tokens, agent.output_schema
    )
    run = tree.runs[id] = tree.active[id] = RunState(
        id=id,
        agent=agent,
        order=order,
        allowance=Allowance.of(order.budgets),
        instructions=(Message("system", text),) if text else (),
        window=Window(list(earlier), tokens.of_messages(earlier), inherited),
        granted={
            tool.name: tool
            for tool in agent.tools
            if (allowed is None or tool.name in allowed) and (plans or not tool.requires_planning)
        },
        plan=Planning("start") if order.planning_mode == "planned" else None,
        idle_s=tree.driven_s,
    )
    asks = run.may_plan and agent.model.tools
    run.offer(run.granted | {_MAKE_PLAN.name: _MAKE_PLAN} if asks else run.granted)
    for message in order.input:
        run.say(message)
        if message.role == "user":
            run.window.pinned["request"] = message
    tree.echo_ids.update(call.id for it in run.window.messages for call in it.tool_calls)
    return run


def _begin_child(tree: Tree, id: str, event: private.ChildConfigured) -> None:
    call = tree.calls[event.call_id]
    assert call.tool is not None and call.tool.child is not None
    # Its answer is for its parent alone, so it needs no presenting.
    agent = replace(tree.agents[call.tool.child.agent], presentation="none")
    parent = tree.runs[call.run_id]
    child = _begin(tree, id, agent, replace(event.order, scope=parent.order.scope), History())
    child.call_id, child.depth = event.call_id, parent.depth + 1
    call.phase, call.child = "delegated", child
    parent.children.append(child)


def _waiting(tree: Tree, run: RunState, event: public.RunWaiting) -> None:
    if not tree.awaiting:
        raise ValueError("the Run waits for nothing, so it would wait for ever")
    tree.listed = set(tree.awaiting)
    tree.set_status("waiting")


def _stopping(tree: Tree, run: RunState, event: private.RunStopping) -> None:
    if run.ending is None:  # a host can cancel a child just as it ends
        run.stop = run.stop or event
    tree.set_status("running")


def _recovered(tree: Tree, run: RunState, event: private.RunRecovered) -> None:
    tree.crashes += 1


def _interrupted(tree: Tree, run: RunState, event: private.RunInterrupted) -> None:
    run.chore = False
    if run.task:
        run.task = run.failure = None
    if run.attempt:
        run.attempt.dead = True
    for call in run.calls:
        if call.phase in ("running", "checking"):
            call.phase = "doubted" if call.writes else "ready"


_STATUS: dict[type, Status] = {
    public.RunCompleted: "completed",
    public.RunFailed: "failed",
    public.RunCanceled: "canceled",
}


def _ended(tree: Tree, run: RunState, event: public.Ending) -> None:
    run.ending, run.status = event, _STATUS[type(event)]
    del tree.active[run.id]
    if parent := tree.parent(run):
        parent.children = [child for child in parent.children if child is not run]
    else:
        tree.set_status(run.status)


# Model calls


def _model_started(tree: Tree, run: RunState, event: private.ModelStarted) -> None:
    tree.attempts = event.attempt
    run.attempt = Attempt(event.attempt, event.purpose, event.limit)
    for payer in tree.lineage(run):
        payer.spent.model_calls += 1


def _delta(
    tree: Tree, run: RunState, event: public.OutputDelta | public.PlanningDelta | private.Reasoning
) -> None:
    attempt = run.attempt
    assert attempt is not None
    attempt.chunks += 1
    attempt.size += jsontext.utf8_size(event.text)
    attempt.shown |= type(event) is public.OutputDelta


def _progress(tree: Tree, run: RunState, event: private.ModelProgress) -> None:
    assert run.attempt is not None
    run.attempt.progress = event.tokens


def _retracted(tree: Tree, run: RunState, event: public.OutputRetracted) -> None:
    run.to_retract = None


def _model_failed(tree: Tree, run: RunState, event: private.ModelFailed) -> None:
    assert run.attempt is not None
    for payer in tree.lineage(run):
        if event.finished:
            payer.spent.add(event.usage)
        if event.estimate:
            payer.spent.estimated_input_tokens += event.estimate.input_tokens
            payer.spent.estimated_generation_tokens += event.estimate.generation_tokens
    if run.attempt.shown:
        run.to_retract = event.attempt
    # A crash says nothing about the provider, so it uses up no retry.
    run.failure = None if run.attempt.dead else event
    run.failures += not run.attempt.dead
    run.attempt = None


def _model_completed(tree: Tree, run: RunState, event: private.ModelCompleted) -> None:
    attempt = run.attempt
    assert attempt is not None
    run.attempt = run.failure = None
    run.failures = 0
    for payer in tree.lineage(run):
        payer.spent.add(event.usage)
    if run.task:
        run.replies[run.task.key], run.task = event.text, None
        return
    window = run.window
    window.overflowed = False
    if event.usage and run.draft is None:
        window.undercount = max(0, event.usage.input_tokens - run.fixed_tokens - window.tokens)
    if event.calls:
        apply_calls.open_turn(tree, run, event)
    else:
        tree.crashes = 0
        _replied(run, attempt, event)


def _replied(run: RunState, attempt: Attempt, event: private.ModelCompleted) -> None:
    """A reply with no tool calls: a step's report, a draft, or the answer."""
    reply = Message("assistant", event.text, provider_state=event.provider_state)
    if (plan := run.plan) and plan.step:
        gave_up = event.text.lstrip(" \n*#").startswith(prompts.STEP_FAILED)
        plan.succeeded = plan.step == WRAP_UP or not (gave_up or plan.stumbled)
        if plan.todo or not plan.succeeded:
            run.say(reply)
            if attempt.shown and not plan.succeeded:
                run.to_retract = attempt.number
            return
    if event.invalid:
        run.draft, run.invalid = event.text, event.invalid
        run.repairs += 1
    elif attempt.purpose == "work" and run.presents:
        run.draft = event.text
    else:
        run.say(reply)
        typed = run.agent.output_schema is not None
        run.output = jsontext.decode(jsontext.unwrap(event.text)) if typed else event.text
        run.answered, run.invalid = True, None


_CHANGES: dict[type, Callable[[Tree, RunState, Any], None]] = {
    public.RunWaiting: _waiting,
    private.RunStopping: _stopping,
    private.RunRecovered: _recovered,
    private.RunInterrupted: _interrupted,
    **dict.fromkeys(_STATUS, _ended),
    private.ModelStarted: _model_started,
    **dict.fromkeys([public.OutputDelta, public.PlanningDelta, private.Reasoning], _delta),
    private.ModelProgress: _progress,
    public.OutputRetracted: _retracted,
    private.ModelFailed: _model_failed,
    private.ModelCompleted: _model_completed,
    **apply_calls.CHANGES,
    **apply_chores.CHANGES,
}
