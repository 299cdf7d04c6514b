"""The tool calls that take writes back, for an undo's own Run or for a workflow's `flow.undo`.

Each is a write like any other: it is claimed, may become uncertain, and can be reconciled. The next
is opened only once it has succeeded. A stretch of a sub-agent's writes is undone by a child Run,
which has that Agent's `deps` and hooks.
"""

import math
from itertools import count

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import children, repeats, spending, tool_calls
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values.budgets import Allowance
from purra.core.values.tool_results import unquoted

# Decisions


def advance(tree: Tree, run: RunState, call: Call, may_write: bool) -> list[Payload]:
    if call.undoes or (call.is_outdated and not call.child):
        return tool_calls.advance(tree, run, may_write, calls=[call])
    if call.child:
        return children.collect(run, call)
    left = run.budget_left
    if left.max_tool_calls < math.inf:  # each write may take a call at each level below this one
        needed = sum(len(write.path) - run.depth + 1 for write in call.handed_down)
        left = left._replace(max_tool_calls=min(needed, left.max_tool_calls - 1))
    if stop := spending.stop_if_short(run, Allowance(max_tool_calls=1)):
        return stop
    budgets = Allowance._make(max(0, it) for it in left).as_budgets(None)
    return children.start_one(tree, call, private.RunRequest((), budgets))


def explain_failure(call: Call) -> str:
    """Which undo failed, and in its tool's own words, why."""
    if call.child and call.child.stop:
        stop = call.child.stop
        return f"{stop.message} {stop.detail}".strip() or stop.code
    assert call.result is not None
    return f"{failure_message(call)} {unquoted(call.result.text):.2000}"


def failure_message(call: Call) -> str:
    return f"The undo of {call.tool_name} (call {call.id}) failed, so no earlier write was undone."


# Changes


def open_next(tree: Tree, run: RunState, todo: list[private.Write]) -> Call | None:
    """Open the call for the last write in `todo`, or for the last stretch of a sub-agent's."""
    if not todo:
        return None
    write, level, stretch = todo[-1], run.depth - 1, list[private.Write]()
    if sub_agent := write.path[level : level + 1]:
        while todo and todo[-1].path[level : level + 1] == sub_agent:
            stretch.append(todo.pop())
        id, name, arguments = f"undo{level}-{write.call_id}", sub_agent[0], "{}"
    else:
        # In an undo's own Run it has its write's id. In a workflow, the write is in the same tree.
        id = write.call_id if tree.undoing else f"undo-{write.call_id}"
        name, arguments = todo.pop().tool, write.arguments
    if (tool := next((it for it in run.agent.tools if it.name == name), None)) is None:
        raise ValueError("a write is to be undone by a tool that is not there")
    call = tool_calls.add(tree, run, private.CheckedCall(_unused(tree, id), name, arguments), tool)
    call.handed_down = tuple(stretch)
    if not sub_agent:
        call.undoes = write
    if call.undoes and tree.undoing:
        # With this in place of a Run's id, its idempotency key is its own, and a retry has it too.
        call.first_run_id = f"undo\n{tree.first_id}"
    return call


def _unused(tree: Tree, call_id: str) -> str:
    """A workflow can ask again for an undo that has failed."""
    ids = (call_id if number == 1 else f"{call_id}-{number}" for number in count(1))
    return next(it for it in ids if it not in tree.calls)


def record_result(tree: Tree, event: private.ToolResult) -> None:
    """As `tool_calls.record_result`, for a call that may have undone a write of its own tree."""
    tool_calls.record_result(tree, event)
    write = tree.calls[event.call_id].undoes
    if write and not (event.is_error or tree.undoing):
        repeats.mark_undone(tree, tree.calls[write.call_id])
