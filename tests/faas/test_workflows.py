"""A Workflow as a function: called as the platform calls it, and through a real `ar serve`."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from purra import PurraError, Run, SqliteRepository
from purra.faas import handler
from purra.faas.agent_handler import _await
from tests import ROOT
from tests.cli.command import ar, until
from tests.cli.serving import URN, is_gone, serving
from tests.faas import test_handler
from tests.faas.orders import orders
from tests.repositories.plain import PlainRepository


class Function(test_handler.Function):
    def __init__(self, repository, monkeypatch, ledger, **options):
        self.repository, self.monkeypatch, self.ledger = repository, monkeypatch, ledger
        self.workflow = orders(repository, ledger)
        self.handle = handler(self.workflow, **options)
        self.session("c1")

    @property
    def writes(self):
        return self.ledger.read_text().splitlines() if self.ledger.exists() else []

    @property
    def runs(self):
        return _await(self.repository.list_runs())

    def refusal(self, body):
        with pytest.raises(PurraError) as raised:
            self(body)
        return str(raised.value)


@pytest.fixture
def make(tmp_path, monkeypatch):
    store, made = SqliteRepository(tmp_path / "runs.db"), []

    def make(repository=store, **options):
        made.append(Function(repository, monkeypatch, tmp_path / "ledger", **options))
        return made[-1]

    yield make
    for function in made:
        _await(function.workflow.aclose())
    _await(store.aclose())


def order(steps="", id="a", **more):
    return json.dumps({"id": id, "steps": steps, **more})


def results(reply):
    return reply["output"]["results"]


def test_the_message_is_the_input_and_the_output_is_the_reply(make):
    function = make(scope={"shop": 7})
    for message in order(), {"id": "a"}:
        reply = function({"message": message})
        assert (reply["status"], reply["output"]) == ("completed", {"order": "a", "results": []})
        assert function.kinds == ["run.started", "output.final", "run.completed"]
    snapshot = _await(_await(Run.open(function.repository, reply["run_id"])).snapshot())
    assert (snapshot.session, snapshot.scope) == (None, {"shop": 7})
    assert snapshot.labels == {"purra.context": "c1"}
    assert (len(function.runs), function("/wait")) == (2, reply)


@pytest.mark.parametrize(
    ("message", "problem"), [("hello", "column 1"), ("", "wrong"), ("{}", "id"), ([], "wrong")]
)
def test_any_other_message_is_refused(make, message, problem):
    function = make()
    refusal = function.refusal({"message": message})
    assert refusal.startswith("invalid_argument: The input of the workflow 'fulfil' is wrong")
    assert problem in refusal and refusal.endswith("The message must be the input's JSON.")
    assert function.runs == []


def test_later_calls_decide_what_it_waits_for_on_any_instance(make):
    assert make()(order("pay ask export pay"))["pending"][0]["kind"] == "approval"
    refused = make()(order(id="b"))
    assert refused["earlier_turn"] and "not taken. pay needs approval" in refused["notice"]
    assert make()('/approve {"order": "z"}')["pending"][0]["kind"] == "input"
    [item] = make()("the blue one")["pending"]
    [item] = make()(f"/resolve {item['call_id']} a file")["pending"]
    function, decision = make(), {"decision": "approve", "call_id": item["call_id"]}
    done = function(decision)
    assert results(done) == ["paid z", "the blue one", "a file", "paid a"]
    assert (function(decision), function("/approve")["status"]) == (done, "idle")
    assert (function.writes, len(function.runs)) == (["paid z", "paid a"], 1)


@pytest.mark.parametrize("context", ["c1", ""])
def test_a_repeated_request_adds_nothing(make, context):
    function = make()
    function.session(context)
    body = {"message": order("ask pay"), "run_id": "job"}
    waiting = function(body)
    assert function(body) == waiting and waiting["run_id"] == "job"
    answer = {"decision": "answer", "run_id": "job", "call_id": waiting["pending"][0]["call_id"]}
    assert function(answer | {"value": "red"}) == function(answer | {"value": "red"})
    done = function({"message": "/approve", "run_id": "job"})
    function(order(id="b"))
    assert function(body) == function(body | {"message": {"steps": "ask pay", "id": "a"}}) == done
    assert function.refusal(body | {"message": order(id="c")}).startswith("run_conflict")
    assert (results(done), function.writes, len(function.runs)) == (
        ["red", "paid a"],
        ["paid a"],
        2,
    )


def test_a_run_id_that_could_not_be_remembered_is_refused(make):
    function = make()
    waiting = function(order("ask pay"))
    for message in "red", "/cancel":
        refusal = function.refusal({"message": message, "run_id": "reply-1"})
        assert refusal.startswith("capability_missing") and "call_id" in refusal
    assert function("/wait") == waiting


def test_a_caller_cannot_reach_another_contexts_run(make):
    function = make()
    body = {"message": order("pay"), "run_id": "job"}
    function(body)
    for other in "c2", "":
        function.session(other)
        assert function({"decision": "approve", "run_id": "job"})["status"] == "idle"
        assert function("/approve")["status"] == "idle"
        assert function.refusal(body).startswith("run_conflict")
        assert function(order(id="b"))["status"] == "completed"
    assert function.writes == []


def test_approvals_can_be_kept_from_callers_and_nothing_steers(make):
    function = make(caller_approvals=False)
    function(order("pay"))
    assert function.refusal("/approve").startswith("forbidden")
    assert "is a workflow" in function.refusal("/steer faster")


def test_a_call_stays_for_a_short_sleep(make):
    function = make()
    assert results(function(order("sleep sleep", seconds=0.02))) == ["slept", "slept"]


@pytest.mark.parametrize(("step", "who"), [("sleep", "The workflow"), ("nap", "nap")])
def test_a_call_leaves_a_long_sleep(make, step, who):
    function = make()
    asleep = function(order(step))
    assert (asleep["status"], function.kinds[-1]) == ("running", "run.sleeping")
    assert asleep["wake_at"] == json.loads(function.lines[-1])["payload"]["until"]
    assert asleep["notice"].startswith(f"{who} sleeps until") and "/steer" not in asleep["notice"]
    assert (function("/wait"), function.lines) == (asleep, [])
    assert function(order())["notice"] == f"The message was not taken. {asleep['notice']}"
    assert function("/cancel") == {"run_id": asleep["run_id"], "status": "canceled", "pending": []}


def test_an_approval_that_races_a_sleep_is_pending_meanwhile(make):
    function = make()
    asleep = function(order("race"))
    assert (asleep["status"], asleep["pending"][0]["tool"]) == ("running", "pay")
    assert asleep["notice"].startswith("Unless it is given what it waits for")
    assert "send /approve" in function(order())["notice"]
    assert results(function("/approve")) == ["paid a"]


def test_an_interrupted_run_is_finished_before_the_new_message(make):
    function = make()
    function.approve_as_operator(function(order("pay")))
    assert function(order(id="b"))["output"]["order"] == "b"
    assert (function.kinds.count("run.completed"), function.writes) == (2, ["paid a"])


def test_a_failed_run_is_a_failed_call_and_its_retry_is_found(make):
    function = make()
    function(order("pay"))
    assert function.refusal("/reject secret") == (
        "workflow_failed: The workflow raised ToolError, after flow.call(pay) failed."
    )
    retry = _await(function.workflow.retry(function.runs[0].run_id))
    _await(retry.wait())
    done = function("/approve")
    assert (done["run_id"], results(done)) == (retry.id, ["paid a"])


def test_with_two_open_runs_a_request_must_say_which_it_means(make):
    function = make()
    first = function(order("pay"))["run_id"]
    function("/cancel")
    second = function(order("pay", "b"))["run_id"]
    _await((retry := _await(function.workflow.retry(first))).wait())
    refusal = function.refusal("/approve")
    assert refusal.startswith("ambiguous_id") and f"{retry.id}, {second}" in refusal
    assert results(function({"decision": "approve", "run_id": retry.id})) == ["paid a"]
    assert results(function("/approve")) == ["paid b"]


def test_an_operators_undo_does_not_hide_the_callers_run(make):
    function = make()
    function(order("pay"))
    done = function("/approve")
    _await(_await(function.workflow.undo(done["run_id"])).result())
    assert (function("/wait"), function.writes) == (done, ["paid a", "refunded a"])


def test_calls_at_once_in_one_context_start_one_run_at_a_time(make):
    function = make()
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(function, [order(id=it) for it in "abcdef"]))
        assert [it["output"]["order"] for it in replies] == list("abcdef")
        replies = list(threads.map(function, [order("pay", it) for it in "abcdef"]))
    assert (len({it["run_id"] for it in replies}), len(function.runs)) == (1, 7)


def test_changed_code_is_a_failed_call_and_can_still_cancel(make):
    async def changed(flow, order) -> None:
        await flow.sleep(1)

    function = make()
    function(order("pay"))
    function.workflow = function.workflow.replace(function=changed, name="fulfil")
    function.handle = handler(function.workflow)
    assert function.refusal("/approve").startswith("workflow_changed")
    assert function.refusal(order()).startswith("workflow_changed")
    assert (function("/cancel")["status"], function.writes) == ("canceled", [])


def test_a_store_with_no_labels_serves_only_calls_with_no_context(make):
    function = make(PlainRepository())
    assert function.refusal(order()).startswith("capability_missing")
    function.session("")
    run_id = function(order("pay"))["run_id"]
    assert results(function({"decision": "approve", "run_id": run_id})) == ["paid a"]


SERVED = """
import os, pathlib
from purra import SqliteRepository, faas
from tests.faas.orders import orders

pathlib.Path("pid").write_text(str(os.getpid()))
handler = faas.handler(orders(SqliteRepository("runs.db"), pathlib.Path("ledger"), lease_s=1))
"""


@pytest.mark.slow
def test_ar_exec_takes_a_served_workflow_through_the_death_of_its_instance(tmp_path):
    (tmp_path / "demo.py").write_text(SERVED)
    with serving(tmp_path) as server:
        server.deploy(environment={"PYTHONPATH": str(ROOT)})
        command = "exec", "--agent", URN, "--server", server.address, "--session-ctx", "c1"

        def send(body):
            done = ar(*command, "--output", "raw", "--args", json.dumps(body))
            return json.loads(done.stdout.splitlines()[-1])

        refused = ar(*command, "--output", "text", "--args", '{"message": "hello"}')
        assert refused.returncode and "must be the input's JSON" in refused.stderr
        body = {"message": {"id": "a", "steps": "pay sleep ask", "seconds": 0.05}, "run_id": "job"}
        waiting = send(body)
        os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGKILL)
        until(lambda: is_gone(pid))
        assert send(body) == waiting and waiting["status"] == "waiting"
        chat = ar(*command, "--output", "text", stdin="/approve\nthe blue one\n")
        assert "Which?" in chat.stderr, chat
        receipt = {"order": "a", "results": ["paid a", "slept", "the blue one"]}
        assert json.loads(chat.stdout) == send(body)["output"] == receipt
    assert (tmp_path / "ledger").read_text() == "paid a\n"
