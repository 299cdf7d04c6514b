"""The program of an undo: one tool call for each write, latest first, and no model call.

`calls.py` opens and moves those calls. This is also the program of each child Run that they start.
"""

from typing import ClassVar

from msgspec import to_builtins

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine.agent_loop.sessions import NO_TURN
from purra.core.machine.state import Call, Changes, Program, RunState, Tree
from purra.core.machine.undo import calls, rules
from purra.core.values import prompts
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message
from purra.core.values.snapshot import Undone

UndoRunState = RunState["UndoProgram"]


def open_next(tree: Tree, run: UndoRunState) -> None:
    calls.open_next(tree, run, run.program.todo)


def _tool_result(tree: Tree, run: UndoRunState, event: private.ToolResult) -> None:
    call = tree.calls[event.call_id]
    is_late = call.result is not None  # an uncertain undo was reconciled after its Run had stopped
    calls.record_result(tree, event)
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
    failed: Call | None = None

    @classmethod
    def begin(cls, plan: private.RunUndoing) -> "UndoProgram":
        undone = [*plan.undone_before, *(it.call_id for it in plan.writes)]
        output = Undone(undone, [it.call_id for it in plan.kept])
        return cls(todo=list(reversed(plan.writes)), output=output)

    def conclude(self, tree: Tree, run: UndoRunState) -> list[Payload]:
        if self.failed:
            return [_stop_for(tree, self.failed)]
        if run.calls or run.activities or self.todo:
            return []
        final = public.OutputFinal(to_builtins(self.output), run.agent.presentation == "none")
        return [final, public.RunCompleted(run.usage)]

    def advance(self, tree: Tree, run: UndoRunState, may_write: bool) -> list[Payload]:
        return calls.advance(tree, run, run.calls[0], may_write) if run.calls else []

    def reconfigure(self, tree: Tree, run: UndoRunState, former: AgentSpec) -> None:
        """It has nothing to change: each call takes its tool from the Agent when it is opened."""

    def reset_for_retry(self, run: UndoRunState) -> None:
        """Only a workflow's child is retried in place, and only if none of its calls has failed."""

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


def _stop_for(tree: Tree, call: Call) -> private.RunStopping:
    """The tool's own words are for the host alone."""
    if call.child and call.child.stop and call.child.stop.code == "undo_failed":
        return call.child.stop
    assert call.result is not None
    remedy = " Retry this Run to go on from there." if tree.undoing else ""
    message = calls.failure_message(call) + remedy
    return private.RunStopping("undo_failed", message, detail=call.result.text[:2000])
