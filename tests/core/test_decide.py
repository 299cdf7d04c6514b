"""Each check in `decide` and in the agent loop, against the ones that come after it."""

from copy import deepcopy

from purra import Budgets, Limits, ModelCapabilities, PlanStep, Retries
from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.decide import decide
from tests.core.machine import USAGE, Machine, checked

CANCEL = private.RunStopping("canceled")


def failure(attempt, code="provider_error", **options):
    return private.ModelFailed(attempt, code, "It failed.", **options)


def test_a_run_works_presents_its_draft_and_completes():
    machine = Machine()
    assert machine.step() == ["model.started"]
    assert machine.reply(checked("a", "look")) == ["tool.started a"]
    assert machine.returns("a") == ["model.started"]
    assert machine.reply(text="a draft") == ["model.started"]
    assert machine.last(private.ModelStarted) == private.ModelStarted(
        3, "presentation", model="model"
    )
    assert machine.reply(text="the answer") == ["output.final", "run.completed"]
    assert machine.last(public.OutputFinal).output == "the answer"
    assert (machine.tree.status, machine.step()) == ("completed", [])


def test_deciding_changes_nothing():
    machine = Machine()
    machine.step()
    calls = checked("a", "look"), checked("b", "refund"), checked("h", "helper", task="x")
    machine.apply(private.ModelCompleted(1, calls=calls))
    before = deepcopy(machine.tree)
    assert decide(machine.tree) == decide(machine.tree) != []
    assert machine.tree == before


def test_an_interrupted_model_call_is_charged_before_the_run_ends():
    machine = Machine()
    machine.step()
    assert machine.step(CANCEL) == []  # until the driver has stopped the call
    assert machine.step(private.RunInterrupted()) == ["model.failed interrupted", "run.canceled"]
    assert machine.last(public.RunCanceled).usage.estimated_generation_tokens == 16


def test_a_cancel_wins_over_an_answer_in_the_same_commit():
    machine = Machine()
    machine.reply(text="a draft")
    assert machine.step(CANCEL, private.ModelCompleted(2, "the answer")) == ["run.canceled"]


def test_an_answer_wins_over_a_deadline_that_passed_meanwhile():
    machine = Machine(Budgets(None, deadline_s=5))
    machine.reply(text="a draft")
    machine.clock(driven_s=6)
    assert machine.reply(text="the answer") == ["output.final", "run.completed"]


def test_a_deadline_wins_over_new_work():
    machine = Machine(Budgets(None, deadline_s=5))
    machine.step()
    machine.clock(driven_s=5)
    assert machine.reply(checked("a", "pay")) == [
        "run.stopping deadline_exceeded",
        "tool.result a",
        "tool.failed a stopped",
        "run.failed deadline_exceeded",
    ]


def test_crashes_in_a_row_stop_the_run_and_use_up_no_retry():
    machine = Machine(limits=Limits(crashes=3), retries=Retries(max_retries=0))
    machine.step()
    for _ in range(2):
        assert machine.crash() == ["model.failed interrupted", "model.started"]
    assert machine.crash()[1:] == ["run.stopping interrupted", "run.failed interrupted"]


def test_a_parents_stop_reaches_its_child_before_the_child_starts_work():
    machine = Machine()
    machine.reply(checked("h", "helper", task="x"))
    machine.apply(private.ModelCompleted(2, calls=(checked("a", "pay"),)), run="r.h")
    assert machine.step(CANCEL) == [
        "r.h: run.stopping canceled",
        "r.h: tool.result a",
        "r.h: tool.failed a stopped",
        "r.h: run.canceled",
        "child.completed h",
        "tool.result h",
        "tool.failed h child_failed",
        "run.canceled",
    ]


def test_a_childs_late_report_holds_back_its_parents_write():
    machine = Machine()
    machine.reply(checked("h", "helper", task="x"), checked("p", "refund"))
    machine.reply(checked("a", "pay"), run="r.h")
    machine.crash()
    # The check says that it did not happen, but its last owner says that it is still running.
    machine.apply(private.ToolCleared("a"), private.ToolReported("a", 1, "running"), run="r.h")
    approval = public.ApprovalResolved("p", "refund", True, "", None)
    assert machine.step(approval) == ["r.h: tool.uncertain a", "run.waiting"]


def test_shown_text_is_retracted_before_a_retry_and_retries_are_bounded():
    machine = Machine(retries=Retries(max_retries=1))
    machine.step()
    machine.apply(public.OutputDelta("Hel", 1))
    assert machine.step(failure(1, retryable=True)) == ["output.retracted", "model.paused"]
    machine.clock(now=machine.last(private.ModelPaused).until)
    assert machine.step() == ["model.resumed", "model.started"]
    assert machine.step(failure(2, retryable=True))[-1] == "run.failed provider_error"


def test_it_gathers_then_compacts_then_plans():
    small = ModelCapabilities("model", context_window=1000)
    machine = Machine(model=small, gathers=True, plans=True, planning_mode="planned")
    assert machine.step() == ["context.gathering"]
    assert machine.step(private.ContextGathered("x" * 3200)) == ["context.compacting"]
    assert machine.step(private.ContextKept("no room was freed")) == ["planning.started"]
    planned = public.PlanningCompleted((PlanStep("1", "Look.", tools=["look"]),))
    assert machine.step(planned) == ["step.started", "model.started"]
    assert list(machine.run.program.offered_tools) == ["look"]


def test_a_model_task_gets_its_call_and_its_failure_goes_to_the_host_activity():
    machine = Machine(plans=True, planning_mode="planned")
    machine.step()
    task = private.TaskRequested("planning", "key", 10, limit=7)
    assert machine.step(task) == ["model.started"]
    assert machine.last(private.ModelStarted) == private.ModelStarted(1, "planning", 7, "model")
    assert machine.step(failure(1)) == ["task.failed provider_error"]
    assert (list(machine.run.activities), machine.run.stop) == (["host activity"], None)


def test_an_interrupted_host_activity_starts_again_with_its_replies_kept():
    machine = Machine(plans=True, planning_mode="planned")
    machine.step()
    machine.step(private.TaskRequested("planning", "first", 10))
    assert machine.step(private.ModelCompleted(1, "a plan", usage=USAGE)) == []
    machine.step(private.TaskRequested("planning", "second", 10))
    assert list(machine.run.activities) == ["host activity", "model task", "model call"]
    assert machine.crash() == ["model.failed interrupted", "planning.started"]
    assert machine.run.program.task_replies == {"first": "a plan"}


def test_a_request_that_is_too_long_is_compacted_once():
    machine = Machine()
    machine.step()
    assert machine.step(failure(1, "context_exceeded")) == ["context.compacting"]
    assert machine.step(private.ContextCompacted((), forced=True)) == ["model.started"]
    assert machine.step(failure(2, "context_exceeded"))[-1] == "run.failed context_exceeded"


def test_a_model_call_may_generate_only_what_the_budget_has_left():
    machine = Machine(Budgets(12))
    machine.reply(checked("a", "look"))
    machine.returns("a")
    assert machine.last(private.ModelStarted).limit == 12 - USAGE.generation_tokens
