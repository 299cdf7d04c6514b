"""`flow.undo`: a step that takes back the writes which its own tree has made so far.

It keeps its place in the order of writes. So it begins once each earlier write or agent is settled,
and no later one starts until it has ended.
"""

from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import repeats
from purra.core.machine.state import Tree
from purra.core.machine.undo import calls as undo_calls
from purra.core.machine.undo import rules
from purra.core.machine.workflow import steps
from purra.core.machine.workflow.state import Step, Undoing, WorkflowRunState
from purra.core.values import jsontext
from purra.core.values.snapshot import Undone

# Decisions


def advance(tree: Tree, run: WorkflowRunState, may_write: bool) -> list[Payload]:
    """The next events of the first open undo."""
    state, undoing = run.program, run.program.undoing
    step = undoing.step if undoing else state.undos[0]
    if undoing is None:
        is_behind = any(state.holds_up(step, it) for it in state.open.values())
        return [] if is_behind or tree.open_write else [public.StepStarted(step.id, "undo")]
    if (call := undoing.call) is None:
        return steps.success_events(step.id, undoing.result)
    if call.result is None:
        return undo_calls.advance(tree, run, call, may_write)
    return steps.failure_events(step.id, "undo_failed", undo_calls.explain_failure(call))


# Changes


def begin(tree: Tree, run: WorkflowRunState, step: Step) -> None:
    todo, kept = [], []
    for call in repeats.completed_writes(tree):
        if not call.is_undone:
            entry = rules.entry_for(tree.agents, write := rules.describe(tree, call))
            if entry and entry.has_undo:
                todo.append(write)
            else:
                kept.append(call.id)
    result = Undone([it.call_id for it in reversed(todo)], kept[::-1])
    run.program.undoing = Undoing(step, tuple(todo), todo, jsontext.encode(result).decode())
    open_next(tree, run, run.program.undoing)


def open_next(tree: Tree, run: WorkflowRunState, undoing: Undoing) -> None:
    undoing.call = undo_calls.open_next(tree, run, undoing.todo)
