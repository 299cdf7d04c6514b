"""Waits that have a due time. These tests open them by hand, to mix them with approvals."""

import math

from msgspec.structs import replace

from purra import Budgets
from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import waits
from purra.core.machine.state import Wait
from tests.core.machine import Machine, checked


def with_timer(**options):
    """A Run with two approvals. The first has been turned into a timer that grants it at 100."""
    machine = Machine(**options)
    machine.reply(checked("a", "refund"), checked("b", "refund"))
    grant = public.ApprovalResolved("a", "refund", True, "", "timer")
    waits.end(machine.tree, "a")
    waits.begin(machine.tree, Wait("a", "r", due_at=100, when_due=(grant,)))
    return machine


def test_a_run_with_a_timer_stays_running_until_that_is_due():
    machine = with_timer()
    machine.clock(now=99.9)
    assert (machine.step(), machine.tree.status) == ([], "running")
    assert [item.call_id for item in machine.tree.pending] == ["b"]
    assert waits.next_due_at(machine.tree) == 100
    machine.clock(now=100)
    assert machine.step() == ["approval.resolved a", "tool.started a"]
    assert waits.next_due_at(machine.tree) == math.inf


def test_a_deadline_comes_before_a_wait_that_is_due():
    machine = with_timer(budgets=Budgets(None, deadline_s=5))
    machine.clock(now=100, driven_s=5)
    assert machine.step()[0] == "run.stopping deadline_exceeded"
    assert machine.tree.calls["a"].approval is None


def test_a_stopping_run_is_not_woken_for_its_timers_and_drops_them_at_its_end():
    machine = Machine()
    machine.step()
    waits.begin(machine.tree, Wait("timer", "r", due_at=100))
    machine.step(private.RunStopping("canceled"))
    assert waits.next_due_at(machine.tree) == math.inf
    machine.step(private.RunInterrupted())
    assert (machine.tree.status, machine.tree.waits) == ("canceled", {})


def test_a_wait_for_the_host_can_expire_too():
    machine = Machine()
    machine.reply(checked("a", "refund"), checked("b", "look"))
    expiry = public.ApprovalResolved("a", "refund", False, "too late", None)
    waits.begin(machine.tree, replace(machine.tree.waits["a"], due_at=100, when_due=(expiry,)))
    machine.clock(now=100)
    assert machine.step() == ["approval.resolved a", "tool.result a", "tool.failed a rejected"]
