"""Adds one event to the state, in place, at a cost that does not grow with the Run's length."""

from typing import Any

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import (
    admission,
    adoption,
    approvals,
    children,
    delayed_results,
    forks,
    lifecycle,
    lineage,
    notifications,
    phases,
    setups,
    tool_calls,
    uncertain_writes,
    waits,
)
from purra.core.machine.agent_loop.program import AgentLoop
from purra.core.machine.state import Call, Changes, History, Program, RunState, Tree
from purra.core.machine.undo import rules as undo_rules
from purra.core.machine.undo.program import UndoProgram, open_next
from purra.core.machine.workflow.program import WorkflowProgram
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec

# These create Runs.
_FIRST_EVENTS = frozenset(
    {public.RunStarted, private.RunConfigured, private.ChildConfigured}
    | {private.RunInherited, private.RunRewound, private.RunUndoing}
)
# The events that mean the same under any program.
_SHARED_CHANGES: Changes = {
    **lifecycle.CHANGES,
    **waits.CHANGES,
    **tool_calls.CHANGES,
    **approvals.CHANGES,
    **delayed_results.CHANGES,
    **uncertain_writes.CHANGES,
    **notifications.CHANGES,
    **setups.CHANGES,
    **admission.CHANGES,
    **adoption.CHANGES,
    **lineage.CHANGES,
    **forks.CHANGES,
    **undo_rules.CHANGES,
}


def apply(tree: Tree, event: Payload) -> None:
    """An event with no entry in any table, such as `tool.progress`, is there only for readers."""
    tree.seq += 1
    run_id = tree.id
    if type(event) is private.ChildEvent:
        run_id, event = event.child_run_id, event.event
    kind = type(event)
    if kind in _FIRST_EVENTS:
        _begin(tree, run_id, event)
        return
    run = tree.runs[run_id]
    if change := run.program.changes.get(kind) or _SHARED_CHANGES.get(kind):
        change(tree, run, event)


def _begin(tree: Tree, run_id: str, event: Payload) -> None:
    """Apply one of a Run's first events. `order` is the stored name of its request."""
    match event:
        case public.RunStarted():
            tree.session, tree.created_at = event.session, tree.now
        case private.RunRewound():
            forks.rewound(tree, event)
        case private.RunUndoing():
            undo_rules.undoing(tree, event)
        case private.RunConfigured():
            tree.agents, tree.trace = event.agents, event.trace
            _add_run(tree, run_id, event.agents[0], event.order, None)
        case private.ChildConfigured():
            _add_child(tree, run_id, event)
        case private.RunInherited():
            for inherited in event.events:
                apply(tree, inherited)
            tree.seq -= len(event.events)


def _add_run(
    tree: Tree, run_id: str, agent: AgentSpec, request: private.RunRequest, call: Call | None
) -> RunState:
    """`call` is the one that has started it, if it is a child."""
    parent = tree.runs[call.run_id] if call else None
    program: Program
    if call and call.handed_down:
        program = UndoProgram(todo=list(reversed(call.handed_down)), output="")
    elif tree.undoing:
        program = UndoProgram.begin(tree.undoing)
    elif agent.is_workflow:
        program = WorkflowProgram.begin(tree, request)
    else:
        program = AgentLoop.begin(tree, agent, request, History() if parent else tree.history)
    run: RunState[Any] = RunState(
        id=run_id,
        agent=agent,
        request=request,
        program=program,
        allowance=Allowance.of(request.budgets),
        idle_s=tree.driven_s,
        call_id=call.id if call else None,
        depth=parent.depth + 1 if parent else 1,
    )
    tree.runs[run_id] = tree.active[run_id] = run
    if isinstance(program, UndoProgram):
        open_next(tree, run)
    return run


def _add_child(tree: Tree, run_id: str, event: private.ChildConfigured) -> None:
    call = tree.calls[event.call_id]
    assert call.tool is not None and call.tool.child is not None
    parent = tree.runs[call.run_id]
    agent = children.agent_for(tree, call.tool.child)
    request = replace(event.order, scope=parent.request.scope)
    child = call.child = _add_run(tree, run_id, agent, request, call)
    parent.children.append(child)
    phases.set_phase(tree, call.id, "delegated")
