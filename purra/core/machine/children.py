"""Starting child Runs on shares of their parent's budget, and taking their results."""

import math

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import spending
from purra.core.machine.state import Call, RunState, Tree, failed, succeeded
from purra.core.values import jsontext, prompts
from purra.core.values.budgets import BUDGET_NAMES, Allowance, Budgets
from purra.core.values.limits import exceeded
from purra.core.values.messages import Message
from purra.core.values.tool_results import to_content


def start(tree: Tree, run: RunState, calls: list[Call]) -> list[public.Payload]:
    """Start a turn's children together, so that they share evenly."""
    limits = tree.root.agent.limits
    if run.depth >= limits.tree_depth:
        most, error = 0, exceeded("Another level of sub-agents", "tree_depth", limits.tree_depth)
    else:
        most, error = limits.children, exceeded("Another sub-agent", "children", limits.children)
    events = [event for call in calls[most:] for event in failed(call, error.code, error.message)]
    if calls := calls[:most]:
        share = _share(run, len(calls))
        for call in calls:
            events += _start(tree, run, call, share)
    return events


def _share(run: RunState, count: int) -> Allowance:
    """What each child may spend. The parent keeps a part of its tokens, and enough to finish."""
    left, to_finish = run.left, spending.calls_to_finish(run)
    part = min(1 / (count + 1), 1 / 4)
    kept = Allowance(
        max(left.max_run_generation_tokens * part, to_finish),
        to_finish,
        sum(call.result is None and not call.attempts for call in run.calls),
        max(left.max_run_input_tokens * part, to_finish * run.input_tokens),
    )
    return Allowance._make(
        whole if whole == math.inf else max(0, (whole - keep) // count)
        for whole, keep in zip(left, kept, strict=True)
    )


def _start(tree: Tree, run: RunState, call: Call, share: Allowance) -> list[public.Payload]:
    assert call.tool is not None and call.tool.child is not None
    grant, call_id = call.tool.child, call.request.call_id
    own = grant.budgets or Budgets(None, max_model_calls=None)
    amounts = {
        name: None if (amount := min(pair)) == math.inf else int(amount)
        for name, *pair in zip(BUDGET_NAMES, share, Allowance.of(own), strict=True)
    }
    order = private.Order(
        (Message("user", call.arguments["task"]),),
        Budgets(**amounts, deadline_s=own.deadline_s),
        allowed_tools=narrow(run.order.allowed_tools, grant.allowed_tools),
        planning_mode="reactive" if run.order.planning_mode == "reactive" else "auto",
        max_generation_tokens=run.order.max_generation_tokens,
    )
    child_id, name = f"{tree.id}.{call_id}", tree.agents[grant.agent].name
    return [
        public.ToolStarted(call_id, call.request.tool),
        public.ChildStarted(child_id, call_id, name),
        private.ChildEvent(child_id, private.ChildConfigured(call_id, order)),
    ]


def narrow(a: tuple[str, ...] | None, b: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if a is None or b is None:
        return b if a is None else a
    return tuple(name for name in a if name in b)


def collect(run: RunState, call: Call) -> list[public.Payload]:
    """The call's result, once its child has ended."""
    child = call.child
    if child is None or child.ending is None:
        return []
    ended = public.ChildCompleted(child.id, call.request.call_id, child.status)
    if child.stop is None:
        output = child.output
        text = output if isinstance(output, str) else jsontext.encode(output).decode()
        return [ended, *succeeded(call, to_content(text, run.agent))]
    # The parent must not take a failure to mean that nothing happened.
    writes = [
        prompts.write_fact(write.request.tool, write.request.arguments, write.result.text)
        for write in child.writes
        if write.result and (write.phase == "uncertain" or not write.result.is_error)
    ]
    text = prompts.child_failure(child.stop.code, child.stop.message, writes)
    return [ended, *failed(call, "child_failed", to_content(text, run.agent))]


def stop(run: RunState) -> list[public.Payload]:
    by = run.stop.by if run.stop else None
    going = [child for child in run.children if child.stop is None]
    return [private.ChildEvent(child.id, private.RunStopping("canceled", by=by)) for child in going]
