"""Tool calls and the commands about them."""

import pytest

from purra import Budgets, Limits, PurraError
from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import commands
from tests.core.machine import Machine, checked


def approve(machine, call_id, approved=True):
    if approved:
        return machine.command(commands.approve, call_id, None, by="ann")
    return machine.command(commands.reject, call_id, "", by="ann")


def uncertain_write():
    machine = Machine()
    machine.reply(checked("a", "pay"), checked("b", "pay"))
    assert machine.crash() == ["tool.checking a"]
    assert machine.step(*machine.tree.calls["a"].uncertain_events()) == ["run.waiting"]
    return machine


def test_an_approved_write_is_a_wait_and_then_an_activity():
    machine = Machine()
    tree, run = machine.tree, machine.run
    assert machine.reply(checked("a", "refund", cents=5)) == ["approval.requested a", "run.waiting"]
    assert (tree.status, list(tree.waits), run.activities) == ("waiting", ["a"], {})
    assert [(it.kind, it.arguments) for it in tree.pending] == [("approval", {"cents": 5})]
    assert approve(machine, "a") == ["tool.started a"]
    assert (tree.status, tree.waits, list(run.activities)) == ("running", {}, ["a"])
    assert machine.returns("a", "refunded") == ["model.started"]
    assert run.program.messages[-1].content == "refunded"


def test_a_rejected_write_never_starts():
    machine = Machine()
    machine.reply(checked("a", "refund"))
    assert approve(machine, "a", False) == [
        "tool.result a",
        "tool.failed a rejected",
        "model.started",
    ]


def test_a_command_can_be_repeated_but_not_reversed():
    machine = Machine()
    machine.reply(checked("a", "refund"), checked("q", "ask", question="Why?"))
    approve(machine, "a")
    assert commands.approve(machine.tree, "a", None, by=None) == []
    for call_id, code in ("a", "already_decided"), ("q", "not_pending"), ("z", "unknown_call"):
        with pytest.raises(PurraError) as raised:
            commands.reject(machine.tree, call_id, "", by=None)
        assert raised.value.code == code


def test_reads_run_together_and_writes_one_at_a_time():
    machine = Machine()
    calls = checked("a", "pay"), checked("b", "look"), checked("c", "pay"), checked("d", "look")
    assert machine.reply(*calls) == ["tool.started a", "tool.started b", "tool.started d"]
    assert machine.returns("d", "D") == machine.returns("b", "B") == []
    assert machine.returns("a", "A") == ["tool.started c"]
    assert machine.returns("c", "C") == ["model.started"]
    assert [it.content for it in machine.run.program.messages[-4:]] == ["A", "B", "C", "D"]


def test_a_write_waits_behind_an_earlier_one_that_needs_approval():
    machine = Machine()
    machine.reply(checked("a", "refund"), checked("b", "refund"))
    assert approve(machine, "b") == ["run.waiting"]
    assert machine.last(public.RunWaiting).pending == []  # "a" has been listed before
    assert approve(machine, "a") == ["tool.started a"]


def test_a_tree_makes_one_write_at_a_time():
    machine = Machine()
    machine.reply(checked("h", "helper", task="x"), checked("a", "pay"))
    assert machine.reply(checked("b", "pay"), run="r.h") == []
    assert machine.returns("a") == ["r.h: tool.started b"]


def test_a_write_is_held_back_while_the_driver_has_no_thread():
    machine = Machine()
    assert machine.reply(checked("a", "pay"), may_write=False) == []
    assert machine.tree.status == "running"
    assert machine.step() == ["tool.started a"]


def test_no_write_starts_unless_the_run_can_afford_to_finish():
    machine = Machine(Budgets(None, max_model_calls=2))  # it would need a reply and a presentation
    assert machine.reply(checked("a", "pay"))[0] == "run.stopping budget_exceeded"
    assert machine.tree.calls["a"].attempts == 0


def test_a_duplicate_gets_the_first_calls_result():
    machine = Machine()
    assert machine.reply(checked("a", "pay", "k"), checked("b", "pay", "k")) == ["tool.started a"]
    assert machine.returns("a", "paid") == ["tool.result b", "tool.completed b", "model.started"]
    assert machine.tree.calls["b"].result.content == "paid"


def test_after_a_crash_a_read_runs_again_and_a_write_is_checked():
    machine = Machine(limits=Limits(tool_attempts=2))
    machine.reply(checked("a", "look"), checked("b", "pay"))
    assert machine.crash() == ["tool.started a", "tool.checking b"]
    assert machine.crash() == ["tool.result a", "tool.failed a interrupted", "tool.checking b"]
    assert machine.crash() == ["tool.uncertain b", "run.waiting"]


@pytest.mark.parametrize(("outcome", "next"), [(None, "a"), ("paid", "b")])
def test_an_uncertain_write_holds_back_the_next_until_it_is_reconciled(outcome, next):
    decided = uncertain_write().command(commands.reconcile, "a", outcome, attempt=1, by=None)
    assert decided == [f"tool.started {next}"]


def test_a_late_report_settles_an_uncertain_write_but_only_for_its_own_attempt():
    machine = uncertain_write()
    assert commands.report(machine.tree, private.ToolReported("a", 2, "returned", "paid")) == []
    report = private.ToolReported("a", 1, "returned", "paid")
    assert machine.command(commands.report, report) == ["tool.started b"]
    assert machine.tree.calls["a"].result.content == "paid"


def test_an_uncertain_write_outlives_its_run():
    machine = uncertain_write()
    assert (
        machine.command(commands.stop, "r", private.RunStopping("canceled"))[-1] == "run.canceled"
    )
    assert [item.call_id for item in machine.tree.pending] == ["a"]
    assert machine.command(commands.reconcile, "a", "paid", attempt=1, by=None) == []
    assert (machine.tree.status, machine.tree.waits) == ("canceled", {})
    assert machine.run.program.messages[-2].content == "paid"


def test_word_that_a_write_is_running_does_not_replace_its_outcome():
    machine = Machine()
    machine.reply(checked("a", "pay"))
    machine.apply(private.ToolReported("a", 1, "returned", "paid"))
    machine.apply(private.ToolReported("a", 1, "running"))
    assert machine.crash() == ["tool.result a", "tool.completed a", "model.started"]
