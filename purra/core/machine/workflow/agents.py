"""The child Runs of `flow.run`: their shares of the budget, and going on with one in a retry."""

from operator import add
from typing import cast

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.workflow_events import ChildReopened
from purra.core.machine import children, phases, setups, submission
from purra.core.machine.agent_loop import replies
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Call, Changes, Tree
from purra.core.machine.workflow.state import WorkflowRunState
from purra.core.values.budgets import Allowance, Budgets, Spend
from purra.core.values.config import ToolEntry
from purra.core.values.messages import Message

# Decisions


def start(tree: Tree, run: WorkflowRunState, calls: list[Call]) -> list[Payload]:
    """Start as many as `Limits.children` has room for. The others wait."""
    if run.depth >= run.agent.limits.tree_depth:
        return children.start(tree, run, calls)  # which refuses them
    events: list[Payload] = []
    for call, budgets in _with_budgets(run, calls):
        task = call.arguments["task"]
        if isinstance(task, str):
            input: tuple[Message, ...] = (Message("user", task),)
        else:
            input = submission.as_stored(task)
        assert call.tool is not None and call.tool.child is not None
        request = private.RunRequest(input, budgets, allowed_tools=call.tool.child.allowed_tools)
        events += children.start_one(tree, call, request)
    return events


def reopen(run: WorkflowRunState) -> list[Payload]:
    """Go on with the stopped children that a retry has asked for again."""
    events: list[Payload] = []
    state = run.program
    calls = [it.call for it in state.ready.values() if it.call and not state.waits_for_undo(it)]
    for call, budgets in _with_budgets(run, calls) if calls else ():
        assert call.child is not None
        events.append(public.ChildStarted(call.child.id, call.id, call.child.agent.name))
        events.append(ChildReopened(call.id, budgets))
    return events


def _with_budgets(run: WorkflowRunState, calls: list[Call]) -> list[tuple[Call, Budgets]]:
    """Each other open step may lead to a child too, so an equal share is kept for it."""
    # With too few model calls left for all of them, some wait for what the others do not spend.
    model_calls = run.budget_left.max_model_calls
    room = run.agent.limits.children - len(run.children)
    room = int(min(room, model_calls if run.children else max(1, model_calls)))
    if room <= 0:
        return []
    calls = calls[:room]
    sharers = max(len(calls), min(room, len(run.program.open) - len(run.children)))
    share = children.share(run, sharers)
    grants = ((call, _entry(run, call).child) for call in calls)
    return [(call, children.budgets_for(grant, share)) for call, grant in grants if grant]


def _entry(run: WorkflowRunState, call: Call) -> ToolEntry:
    """Today's, since a deploy does not bring the entry of a settled call up to date."""
    tool = next((it for it in run.agent.tools if it.name == call.tool_name and it.child), None)
    if tool is None:
        raise ValueError("a step runs an agent that is not there")
    return tool


# Changes


def share_what_was_kept(tree: Tree, run: WorkflowRunState) -> None:
    """Once its children are the only open steps, nothing need be kept for any other."""
    if run.program.undelivered:  # each of these may yet lead to a child
        return
    calls = [tree.calls[child.call_id or ""] for child in run.children]
    if not calls or len(calls) != len(run.program.open) or any(it.handed_down for it in calls):
        return
    extra = children.share(run, len(calls))
    for call, child in zip(calls, run.children, strict=True):
        if call.tool and call.tool.child:
            total = Allowance._make(map(add, child.allowance, extra))
            child.set_budgets(children.budgets_for(call.tool.child, total))


def _reopened(tree: Tree, run: WorkflowRunState, event: ChildReopened) -> None:
    call = tree.calls[event.call_id]
    child = call.child
    if child is None or child.stop is None or not run.program.ready.pop(call.id, None):
        raise ValueError("a child is reopened, though it was not stopped")
    call.tool, call.result, call.content = _entry(run, call), None, None
    phases.set_phase(tree, call.id, "delegated")
    run.calls = [*(it for it in run.calls if it is not call), call]
    run.children.append(child)
    tree.active[child.id] = child
    child.status, child.stop, child.ending, child.has_wound_down = "running", None, None, False
    child.spent, child.idle_s = Spend(), tree.driven_s
    child.set_budgets(event.budgets)
    assert call.tool.child is not None
    setups.set_agent(tree, child, children.agent_for(tree, call.tool.child))
    child.program.reset_for_retry(child)
    replies.reopen_turn(tree, cast(AgentRunState, child))


CHANGES: Changes = {ChildReopened: _reopened}
