"""The handler, called as the platform calls it: from plain threads, with a stream to write to."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from purra import ModelError, PurraError, Retries, Run, SqliteRepository
from purra.faas import agent_handler, handler
from purra.testing import call
from purra.tools import ask_user
from tests.durability.bank import Bank
from tests.support import agent_of

SCRIPTS = {
    "pay": [call("pay", order="a")],
    "pay twice": [call("pay", order="a"), call("pay", order="b")],
    "ask": [call("ask_user", question="Which?")],
    "fail": [ModelError("quota_exceeded", "No credit.")],
}


def reply(request):
    if request.purpose == "presentation":  # repeat the draft, in the same two pieces
        return request.messages[-2].text.splitlines(keepends=True)
    said = [message for message in request.messages if message.role == "user"]
    start = list(request.messages).index(said[-1])
    turn = sum(message.role == "assistant" for message in request.messages[start:])
    script = SCRIPTS.get(said[-1].text, [])
    return script[turn] if turn < len(script) else [f"#{len(said)}:\n", request.messages[-1].text]


class Function:
    def __init__(self, repository, monkeypatch, presentation=None, script=reply, **options):
        self.bank, self.repository, self.monkeypatch = Bank(), repository, monkeypatch
        tools = self.bank.tool("confirm"), ask_user
        chosen = {"response_presentation": presentation} if presentation else {}
        retries = Retries(max_retries=0, backoff_s=0, patience_s=7200)
        self.agent = agent_of(script, *tools, repository=repository, retries=retries, **chosen)
        self.handle = handler(self.agent, **options)
        self.lines = []
        self.session("c1")

    def session(self, name):
        self.monkeypatch.setenv("YR_SESSION_CTX_ID", name)

    def get_stream(self):
        return self

    def write(self, line):
        assert len(line.splitlines()) == 1
        assert len(line.encode()) <= 4 * 1024 * 1024
        self.lines.append(line)

    def __call__(self, body):
        self.lines = []
        return self.handle({"message": body} if isinstance(body, str) else body, self)

    @property
    def kinds(self):
        return [json.loads(line)["kind"] for line in self.lines]

    def approve_as_operator(self, waiting):
        """Leaves the Run as an instance that died would: able to move, and with no owner."""
        run = agent_handler._await(Run.open(self.repository, waiting["run_id"]))
        agent_handler._await(run.approve(waiting["pending"][0]["call_id"]))


@pytest.fixture
def make(tmp_path, monkeypatch):
    repository = SqliteRepository(tmp_path / "runs.db")
    yield lambda **options: Function(repository, monkeypatch, **options)
    agent_handler._await(repository.aclose())


def test_each_context_is_a_session_and_public_events_stream(make):
    function = make()
    assert function("你好")["output"] == "#1:\n你好"
    assert function.kinds == ["run.started", *["output.delta"] * 2, "output.final", "run.completed"]
    assert function("again")["output"] == "#2:\nagain"
    function.session("c2")
    assert function("new")["output"] == "#1:\nnew"


@pytest.mark.parametrize(
    ("command", "status", "paid", "output"),
    [
        ("/approve", "completed", ["a"], "paid a"),
        (" /reject too much ", "completed", [], "too much"),
        ("/cancel", "canceled", [], ""),
    ],
)
def test_commands_act_on_the_waiting_run(make, command, status, paid, output):
    function = make()
    assert function("pay")["status"] == "waiting"
    assert function.kinds[-1] == "run.waiting"
    assert "send /approve" in function("hello?")["notice"]
    assert function.lines == []
    done = function(command)
    assert (done["status"], function.bank.paid) == (status, paid)
    assert done.get("output", "").endswith(output)
    assert "approval.requested" not in function.kinds
    assert function(command)["status"] == "idle"


def test_a_request_that_does_nothing_is_marked(make):
    function = make()
    requests = "/cancel", "ask", "/approve", "/wait", "blue", "pay", "well?", "/reject", "/reject"
    ignored = [it for it in requests if function(it).get("ignored")]
    assert ignored == ["/cancel", "/approve", "well?", "/reject"]


def test_a_message_answers_a_question(make):
    function = make()
    function("ask")
    assert function("the blue one")["output"] == "#1:\nthe blue one"


def test_an_interrupted_run_is_finished_before_the_new_message(make):
    function = make()
    function.approve_as_operator(function("pay"))
    assert function("next")["output"] == "#2:\nnext"
    assert (function.kinds.count("run.completed"), function.bank.paid) == (2, ["a"])


def test_a_repeated_approve_does_not_approve_a_call_that_the_caller_never_saw(make):
    function = make()
    function.approve_as_operator(function("pay twice"))
    assert function("/approve")["pending"][0]["arguments"] == {"order": "b"}
    assert function.bank.paid == ["a"]


def test_a_caller_cannot_reach_another_sessions_run(make):
    function = make()
    waiting = function("pay")
    decision = {
        "decision": "approve",
        "run_id": waiting["run_id"],
        "call_id": waiting["pending"][0]["call_id"],
    }
    for other in "c2", "":
        function.session(other)
        assert function(decision)["status"] == "idle"
    function.session("c1")
    assert function(decision)["status"] == function(decision)["status"] == "completed"
    assert function.bank.paid == ["a"]


def test_with_no_session_a_decision_names_its_run(make):
    function = make()
    function.session("")
    assert (
        function({"decision": "approve", "run_id": function("pay")["run_id"]})["status"]
        == "completed"
    )


def test_approvals_can_be_kept_from_callers(make):
    function = make(caller_approvals=False)
    assert function("pay")["caller_approvals"] is False
    with pytest.raises(PurraError, match="Only an operator"):
        function("/approve")
    assert "operator's approval" in function("well?")["notice"]
    assert function.bank.paid == []


def test_an_uncertain_write_is_for_the_operator(make):
    function = make()
    function.bank.faults = ["after"]
    function("pay")
    function("/approve")
    assert "An operator must" in function("well?")["notice"]
    with pytest.raises(PurraError, match="malformed"):
        function({"decision": "reconcile"})


def test_a_failed_run_is_a_failed_call_and_the_session_goes_on(make):
    function = make()
    with pytest.raises(PurraError, match="quota_exceeded: No credit"):
        function("fail")
    assert function.kinds[-1] == "run.failed"
    assert function("hi")["status"] == "completed"


def failing_once(retry_after):
    errors = [ModelError("rate_limited", "Later.", retryable=True, retry_after=retry_after)]
    return lambda request: errors.pop() if errors else reply(request)


def test_a_call_stays_for_a_short_sleep(make):
    function = make(script=failing_once(0.05))
    assert function("hi")["output"] == "#1:\nhi"
    assert "run.sleeping" in function.kinds


def test_a_call_leaves_a_long_sleep_and_the_session_keeps_its_run(make):
    function = make(script=failing_once(3600))
    asleep = function("hi")
    assert (asleep["status"], function.kinds[-1]) == ("running", "run.sleeping")
    assert asleep["wake_at"] == json.loads(function.lines[-1])["payload"]["until"]
    assert "Send /wait" in asleep["notice"]
    assert (function("/wait"), function.lines) == (asleep, [])
    assert function("hello?")["notice"] == f"The message was not taken. {asleep['notice']}"
    assert function("/cancel") == {"run_id": asleep["run_id"], "status": "canceled", "pending": []}


@pytest.mark.parametrize("instance", ["lives", "dies"])
def test_the_answer_of_a_run_that_was_left_asleep_is_not_lost(make, monkeypatch, instance):
    monkeypatch.setattr("purra.faas.turn._LINGER_S", 0)
    function = make(script=failing_once(0.5))
    run_id = function("hi")["run_id"]
    if instance == "dies":
        agent_handler._await(function.agent.aclose())
        function = make()
    else:
        run = agent_handler._await(Run.open(function.repository, run_id))
        agent_handler._await(run.wait())
    monkeypatch.setattr("purra.faas.turn._LINGER_S", 10)
    done = function("/wait")
    assert (done["run_id"], done["output"]) == (run_id, "#1:\nhi")
    function.session("c2")
    assert function({"decision": "wait", "run_id": run_id})["status"] == "idle"


def test_a_private_answer_is_in_no_write_or_reply(make):
    function = make(presentation="none")
    assert "secret" not in json.dumps([function("secret"), function.lines])


@pytest.mark.parametrize(
    "body", [[1], 3, {"text": "hi"}, {"message": 3}, {"message": " "}, {"decision": "answer"}]
)
def test_a_bad_body_is_refused(make, body):
    with pytest.raises(PurraError) as raised:
        make()(body)
    assert raised.value.code == "invalid_argument"


def test_the_empty_body_that_ends_a_session_is_no_turn(make):
    function = make()
    assert (function({})["status"], function.agent.model.requests) == ("idle", [])


def test_what_the_platform_could_not_carry_is_marked(make):
    function = make()
    assert function("x" * 5_000_000)["too_large"]
    assert function.kinds[-1] == "run.completed"


def test_calls_at_once_in_one_session_take_turns(make):
    function = make()
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(function, [f"m{n}" for n in range(6)]))
    assert sorted(done["output"][:2] for done in replies) == [f"#{n}" for n in range(1, 7)]


def test_it_warns_when_runs_would_not_survive():
    with pytest.warns(UserWarning, match="durable repository"):
        handler(agent_of([]))
