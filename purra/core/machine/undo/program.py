"""The program of an undo: one tool call for each write, latest first, and no model call.

Each call has the id of the write that it undoes, and is a write like any other: it is claimed, may
become uncertain, and can be reconciled. The next is opened only once it has succeeded. A stretch of
a sub-agent's writes is undone by a child Run, which has that Agent's `deps` and hooks.
"""

from typing import ClassVar

from msgspec import field, to_builtins

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import children, tool_calls
from purra.core.machine.agent_loop.sessions import NO_TURN
from purra.core.machine.state import Call, Changes, Program, RunState, Tree
from purra.core.machine.undo import rules
from purra.core.values import prompts
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message
from purra.core.values.snapshot import Undone

UndoRunState = RunState["UndoProgram"]


def open_next(tree: Tree, run: UndoRunState) -> None:
    """Open the call for the next write, or for the next stretch of a sub-agent's."""
    todo, level = run.program.todo, run.depth - 1
    if not todo:
        return
    write, tools = todo[-1], {tool.name: tool for tool in run.agent.tools}
    if sub_agent := write.path[level : level + 1]:
        stretch = run.program.handed_down = []
        while todo and todo[-1].path[level : level + 1] == sub_agent:
            stretch.append(todo.pop())
        request = private.CheckedCall(f"undo{level}-{write.call_id}", sub_agent[0], "{}")
    else:
        request = private.CheckedCall(todo.pop().call_id, write.tool, write.arguments)
    if request.tool not in tools:
        raise ValueError("a write is to be undone by a tool that is not there")
    tool_calls.add(tree, run, request, tools[request.tool])
    if not sub_agent:
        # With this in place of a Run's id, its idempotency key is its own, and a retry has it too.
        run.calls[-1].first_run_id = f"undo\n{tree.first_id}"
        run.calls[-1].undoes = write


def _tool_result(tree: Tree, run: UndoRunState, event: private.ToolResult) -> None:
    call = tree.calls[event.call_id]
    is_late = call.result is not None  # an uncertain undo was reconciled after its Run had stopped
    tool_calls.record_result(tree, event)
    if is_late:
        return
    run.calls = []
    if event.is_error:
        run.program.failed = call
    elif not tree.is_stopping(run):
        open_next(tree, run)


class UndoProgram(Program, kw_only=True):
    changes: ClassVar[Changes] = {private.ToolResult: _tool_result}
    calls_a_model: ClassVar[bool] = False

    # The writes whose calls have not been opened. The next is the last.
    todo: list[private.Write]
    # Those that its open call gives to a child Run, in the order in which they are to be undone.
    handed_down: list[private.Write] = field(default_factory=list)
    failed: Call | None = None

    @classmethod
    def begin(cls, plan: private.RunUndoing, parent: RunState | None) -> "UndoProgram":
        if parent is not None:
            assert isinstance(parent.program, UndoProgram)
            return cls(todo=parent.program.handed_down[::-1], output="")
        undone = [*plan.undone_before, *(it.call_id for it in plan.writes)]
        output = Undone(undone, [it.call_id for it in plan.kept])
        return cls(todo=list(reversed(plan.writes)), output=output)

    def conclude(self, run: UndoRunState) -> list[Payload]:
        if self.failed:
            return [_stop_for(self.failed)]
        if run.calls or run.activities or self.todo:
            return []
        final = public.OutputFinal(to_builtins(self.output), run.agent.presentation == "none")
        return [final, public.RunCompleted(run.usage)]

    def advance(self, tree: Tree, run: UndoRunState, may_write: bool) -> list[Payload]:
        call = run.calls[0] if run.calls else None
        if call is None or call.undoes or (call.is_outdated and not call.child):
            return tool_calls.advance(tree, run, may_write, Allowance())
        if call.child:
            return children.collect(run, call)
        return children.start_one(tree, call, private.RunRequest((), rules.NO_BUDGETS))

    def reconfigure(self, tree: Tree, run: UndoRunState, former: AgentSpec) -> None:
        """It has nothing to change: each call takes its tool from the Agent when it is opened."""

    def needed_to_finish(self, run: UndoRunState) -> Allowance:
        return Allowance()

    def transcript(self, tree: Tree) -> tuple[list[Message], bool]:
        return session_note(tree) or NO_TURN, False


def session_note(undo: Tree) -> list[Message]:
    """The turn that tells a session's later Runs what has been undone, if anything has."""
    facts = [
        prompts.undo_fact(write.tool, write.arguments, Message("tool", write.content).text, is_sure)
        for write, is_sure in rules.attempted(undo)
    ]
    return prompts.undo_turn(facts) if facts else []


def _stop_for(call: Call) -> private.RunStopping:
    """The tool's own words are for the host alone."""
    if call.child and call.child.stop and call.child.stop.code == "undo_failed":
        return call.child.stop
    assert call.result is not None
    message = (
        f"The undo of {call.tool_name} (call {call.id}) failed, so no earlier write was undone. "
        "Retry this Run to go on from there."
    )
    return private.RunStopping("undo_failed", message, detail=call.result.text[:2000])
