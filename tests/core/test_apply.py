"""The fold."""

import pytest

from purra import Budgets, PurraError
from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.segments import Segment, pack
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from tests.core.machine import USAGE, Machine, checked


def folded(events):
    tree = Tree("r")
    fold(tree, [Segment(1, len(events), pack(0.0, 0.0, events))])
    return tree


def test_stored_events_fold_to_the_state_that_decided_them():
    machine = Machine(Budgets(1000))
    machine.reply(checked("a", "refund"), checked("h", "helper", task="x"), checked("b", "look"))
    machine.reply(checked("c", "pay"), run="r.h")
    machine.crash()
    assert [call.phase for call in machine.tree.calls.values()] == [
        "asking",
        "delegated",
        "running",
        "checking",
    ]
    assert folded(machine.journal) == machine.tree


def test_a_childs_spending_counts_for_its_parent_too():
    machine = Machine(Budgets(1000))
    machine.reply(checked("h", "helper", task="x"))
    child = machine.tree.runs["r.h"]
    share = child.allowance.max_run_generation_tokens
    assert machine.run.budget_left.max_run_generation_tokens == 995 - share
    machine.reply(text="found", run="r.h")
    assert (child.status, child.spent.generation_tokens) == ("completed", USAGE.generation_tokens)
    assert machine.run.budget_left.max_run_generation_tokens == 990


def test_a_childs_clock_stands_still_while_it_waits():
    machine = Machine()
    machine.reply(checked("h", "helper", task="x"), checked("a", "look"))
    machine.clock(driven_s=2)
    machine.reply(checked("b", "refund"), run="r.h")
    machine.clock(driven_s=7)
    assert (machine.run.idle_s, machine.tree.runs["r.h"].idle_s) == (0, 5)


def test_only_a_change_to_the_status_or_the_waits_is_a_new_revision():
    machine = Machine()
    machine.reply(checked("a", "look"))
    machine.apply(public.ToolProgress("a", "look", "half", 0.5))
    machine.returns("a")
    assert machine.tree.revision == 0
    machine.reply(checked("b", "refund"), checked("c", "look"))
    assert (machine.tree.revision, machine.tree.status) == (1, "running")


@pytest.mark.parametrize(
    "event",
    [
        public.ToolStarted("a", "look"),
        public.ToolStarted("z", "look"),
        private.ToolChecking("a"),
        private.ModelCompleted(1),
        public.OutputDelta("text", 1),
        public.StepStarted("1", "goal"),
        public.RunWaiting(),
        private.ChildEvent("r.z", private.RunHeartbeat()),
    ],
    ids=repr,
)
def test_an_event_that_is_out_of_place_is_damage(event):
    machine = Machine()
    machine.reply(checked("a", "look"))
    with pytest.raises(PurraError) as raised:
        folded([*machine.journal, event])
    assert raised.value.code == "store_damaged"
