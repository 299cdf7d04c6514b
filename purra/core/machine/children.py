"""Child Runs: starting them on shares of their parent's budget, and taking their results."""

import math

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values import prompts
from purra.core.values.budgets import BUDGET_NAMES, NO_BUDGETS, Allowance, Budgets
from purra.core.values.config import AgentSpec, Grant
from purra.core.values.limits import exceeded
from purra.core.values.messages import Message
from purra.core.values.tool_results import to_content


def agent_for(tree: Tree, grant: Grant) -> AgentSpec:
    """Only its parent reads a child's answer, so that needs no presentation call."""
    return replace(tree.agents[grant.agent], presentation="none")


def can_write(tree: Tree, grant: Grant, allowed_tools: tuple[str, ...] | None = None) -> bool:
    """Whether the sub-agent, or one below it, may use a tool that writes."""
    allowed_tools = grant.narrow(allowed_tools)
    return any(
        tool.policy in ("write", "confirm")
        or (tool.child and can_write(tree, tool.child, allowed_tools))
        for tool in tree.agents[grant.agent].tools
        if allowed_tools is None or tool.name in allowed_tools
    )


def start(tree: Tree, run: RunState, calls: list[Call]) -> list[Payload]:
    """Start a child for each call, on an equal share.

    A share is also left for each call of the turn that still waits for its review or approval.
    """
    held_back = sum(map(_may_yet_start, run.calls)) - len(calls)
    limits = tree.root.agent.limits
    if run.depth >= limits.tree_depth:
        most, error = 0, exceeded("Another level of sub-agents", "tree_depth", limits.tree_depth)
    else:
        most, error = limits.children, exceeded("Another sub-agent", "children", limits.children)
    events = [it for call in calls[most:] for it in call.failure_events(error.code, error.message)]
    if calls := calls[:most]:
        amounts = share(run, len(calls) + held_back)
        for call in calls:
            events += _start_task(tree, run, call, amounts)
    return events


def _may_yet_start(call: Call) -> bool:
    is_open = not (call.child or call.result or call.request.fault)
    return bool(is_open and call.tool and call.tool.child)


def share_again(tree: Tree, run: RunState) -> None:
    """Give its children, and theirs, new shares of a budget that has just been replaced."""
    children, run.children = run.children, []  # so that their old shares are not set aside
    if children:
        amounts = share(run, len(children))
        for child in children:
            tool = tree.calls[child.call_id or ""].tool
            assert tool is not None and tool.child is not None
            child.set_budgets(budgets_for(tool.child, amounts))
            share_again(tree, child)
    run.children = children


def leave_enough_to_finish(run: RunState) -> None:
    """Take back what the parent now needs of its children's shares, as after an adoption.

    Each child gives up the same part of what it has not spent.
    """
    unspent = [child.spent.left_of(child.allowance) for child in run.children]
    budgets = zip(BUDGET_NAMES, run.program.needed_to_finish(run), run.budget_left, strict=True)
    for name, needed, left in budgets:
        amounts = [max(0, getattr(it, name)) for it in unspent]
        if needed > left and (total := sum(amounts)):
            for child, amount in zip(run.children, amounts, strict=True):
                taken = min(amount, math.ceil((needed - left) * amount / total))
                kept = getattr(child.allowance, name) - taken
                child.allowance = child.allowance._replace(**{name: kept})


def share(run: RunState, count: int) -> Allowance:
    """What each child may spend.

    The parent keeps enough to finish. If it calls a model, then of its tokens and its money it
    keeps at least as much as a child gets, up to a quarter.
    """
    left, part = run.budget_left, min(1 / (count + 1), 1 / 4)
    to_finish = run.program.needed_to_finish(run)
    kept = Allowance(
        max_run_generation_tokens=max(
            left.max_run_generation_tokens * part, to_finish.max_run_generation_tokens
        ),
        max_model_calls=to_finish.max_model_calls,
        max_tool_calls=sum(call.result is None and not call.attempts for call in run.calls),
        max_run_input_tokens=max(left.max_run_input_tokens * part, to_finish.max_run_input_tokens),
        max_cost=max(left.max_cost // max(count + 1, 4), to_finish.max_cost),
    )
    if not run.program.calls_a_model:
        kept = Allowance(max_tool_calls=kept.max_tool_calls)
    return Allowance._make(
        whole if whole == math.inf else max(0, (whole - keep) // count)
        for whole, keep in zip(left, kept, strict=True)
    )


def budgets_for(grant: Grant, amounts: Allowance) -> Budgets:
    own = grant.budgets or NO_BUDGETS
    return Allowance._make(map(min, amounts, Allowance.of(own))).as_budgets(own.deadline_s)


def _start_task(tree: Tree, run: RunState, call: Call, amounts: Allowance) -> list[Payload]:
    assert call.tool is not None and call.tool.child is not None
    grant = call.tool.child
    request = private.RunRequest(
        (Message("user", call.arguments["task"]),),
        budgets_for(grant, amounts),
        allowed_tools=grant.narrow(run.request.allowed_tools),
        planning_mode="reactive" if run.request.planning_mode == "reactive" else "auto",
        max_generation_tokens=run.request.max_generation_tokens,
    )
    return start_one(tree, call, request)


def start_one(tree: Tree, call: Call, request: private.RunRequest) -> list[Payload]:
    assert call.tool is not None and call.tool.child is not None
    child_id, grant = f"{tree.id}.{call.id}", call.tool.child
    return [
        public.ToolStarted(call.id, call.tool_name),
        public.ChildStarted(child_id, call.id, tree.agents[grant.agent].name),
        private.ChildEvent(child_id, private.ChildConfigured(call.id, request)),
    ]


def collect(run: RunState, call: Call, *, withhold: bool = False) -> list[Payload]:
    """Settle the call with its child's result, once the child has ended.

    A Run that is stopping calls no `on_result`, and so must `withhold` an answer that needs one.
    """
    child = call.child
    if child is None or child.ending is None:
        return []
    ended = public.ChildCompleted(child.id, call.id, child.status)
    if child.stop is None:
        output = prompts.RESULT_WITHHELD if withhold else child.program.output
        return [ended, *call.success_events(to_content(output, run.agent))]
    # The parent must not take a failure to mean that nothing happened.
    writes = [
        prompts.write_fact(write.tool_name, write.request.arguments, write.result.text)
        for write in child.writes
        if write.result and (write.phase == "uncertain" or not write.result.is_error)
    ]
    text = prompts.child_failure(child.stop.code, child.stop.message, writes)
    return [ended, *call.failure_events("child_failed", to_content(text, run.agent))]


def stop(run: RunState) -> list[Payload]:
    """Cancel each child that is not already stopping."""
    cancel = private.RunStopping("canceled", by=run.stop.by if run.stop else None)
    return [private.ChildEvent(child.id, cancel) for child in run.children if child.stop is None]
