"""The handler's amendments, outside results, steering, repeated requests and coded errors."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Event
from types import SimpleNamespace

import pytest

from purra import Hooks, NotHappened, PurraError, Run, SqliteRepository
from purra.faas import handler
from purra.faas.agent_handler import _await
from purra.process import clock
from purra.testing import ScriptedModel
from tests.cli import billing, trips
from tests.cli.billing import CARD, DAY_S, SECRET
from tests.cli.command import paid, until
from tests.repositories.plain import PlainRepository


class Function:
    """Calls a handler as the platform does. `written` is what the latest call streamed."""

    def __init__(self, agent, **options):
        self.agent, self.handle = agent, handler(agent, **options)

    def __call__(self, message=None, **body):
        written = self.written = []
        stream = SimpleNamespace(write=lambda line: written.append(json.loads(line)))
        body |= {} if message is None else {"message": message}
        return self.handle(body, SimpleNamespace(get_stream=lambda: stream))

    def runs(self):
        return _await(self.agent.repository.list_runs())

    def refuses(self, code, message=None, **body):
        before = self.runs()
        with pytest.raises(PurraError) as raised:
            self(message, **body)
        [frame] = self.written
        assert (raised.value.code, frame["status"], frame["error"]["code"]) == (code, "error", code)
        assert str(raised.value) == f"{code}: {frame['error']['message']}"
        assert self.runs() == before
        return frame["error"]["message"]


@pytest.fixture
def session(monkeypatch):
    return lambda name: monkeypatch.setenv("YR_SESSION_CTX_ID", name)


@pytest.fixture
def make(tmp_path, monkeypatch, session):
    monkeypatch.chdir(tmp_path)
    session("c1")
    runs, agents = SqliteRepository("runs.db"), []

    def make(caller_approvals=True, **changes):
        agents.append(billing.make().replace(**{"repository": runs} | changes))
        return Function(agents[-1], caller_approvals=caller_approvals)

    yield make
    for closable in *agents, runs:
        _await(closable.aclose())


def call_id(reply):
    return reply["pending"][0]["call_id"]


@pytest.mark.parametrize("form", ["decision", "command", "command with an id"])
def test_an_approval_with_other_arguments(make, form):
    function = make()
    id = call_id(function("refund"))
    body = {
        "decision": {"decision": "approve", "arguments": {"cents": 300}},
        "command": {"message": '/approve {"cents": 300}'},
        "command with an id": {"message": f'/approve {id} {{"cents": 300}}'},
    }[form]
    assert (function(**body)["status"], paid()) == ("completed", [300])


def test_a_malformed_decision_changes_nothing(make):
    function = make()
    id = call_id(function("refund"))
    for message in (
        *("/approve {", "/approve []", f"/approve {id} null", '/approve {"cents": "x"}', "/steer"),
        *("/resolve", f"/resolve {id}", f"/resolve {id} --error", "/resolve --error no"),
    ):
        function.refuses("invalid_argument", message)
    for body in (
        {"decision": "approve", "arguments": None},
        {"decision": "approve", "arguments": {}},
        {"decision": "reject", "arguments": {"cents": 1}},
        {"decision": "resolve"},
        {"decision": "resolve", "result": 1, "error": "no"},
        {"decision": "steer"},
        {"decision": "steer", "message": "Hi", "key": ""},
        {"message": "Hi", "run_id": 7},
        {"message": "Hi", "run_id": ""},
    ):
        function.refuses("invalid_argument", **body)
    function.refuses("not_pending", f"/resolve {id} done")
    function.refuses("unknown_call", "/resolve nope done")


def test_a_late_approval_does_not_fall_on_the_next_call(make, monkeypatch):
    function = make()
    function("both")
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    left = function("/wait")
    assert f"/approve {call_id(left)}" in function.refuses("approval_expired", "/approve")
    assert (function(f"/approve {call_id(left)}")["status"], paid()) == ("completed", ["receipt"])


def test_an_approval_that_comes_too_late(make, monkeypatch):
    function = make()
    waiting = function("refund")
    assert waiting["pending"][0]["note"].startswith("Over the limit.")
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    with pytest.raises(PurraError, match=r"^approval_expired: "):
        function(f"/approve {call_id(waiting)}")
    assert (function("/wait")["status"], paid()) == ("completed", [])


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"decision": "resolve", "result": {"rows": 3}}, "3}"),
        ({"decision": "resolve", "error": "disk full"}, "disk full"),
        ({"message": "/resolve ID a b.csv"}, "| a b.csv"),
        ({"message": "/resolve ID --error disk full"}, "disk full"),
    ],
)
def test_a_call_returns_while_a_result_is_awaited(make, body, told):
    function = make()
    id = call_id(function("export"))
    assert f"send /resolve {id} RESULT" in function("well?")["notice"]
    assert function(**json.loads(json.dumps(body).replace("ID", id)))["output"].endswith(told)
    kinds = [event["kind"] for event in function.written]
    assert ("tool.failed" in kinds) == (told == "disk full")


def test_results_can_be_kept_from_callers(make):
    function = make(caller_approvals=False)
    function("export")
    function.refuses("forbidden", decision="resolve", result="forged")
    assert "/resolve" not in function("well?")["notice"]


def test_a_caller_settles_an_uncertain_write_only_with_its_late_result(make, session, monkeypatch):
    function = make()
    function.refuses("forbidden", f"/resolve {call_id(function('send'))} sent")
    session("c2")
    id = call_id(function("export"))
    monkeypatch.setattr(clock, "ahead_s", DAY_S + 1)
    assert function("/wait")["pending"][0]["kind"] == "uncertain"
    assert function(f"/resolve {id} a.csv")["output"] == "export | a.csv"


def test_a_call_leaves_a_sleeping_tool_and_a_message_wakes_it(make):
    function = make()
    asleep = function("sleep")
    assert (asleep["status"], bool(asleep["wake_at"])) == ("running", True)
    assert asleep["notice"].startswith("remind sleeps until ")
    assert function("/steer Now, please")["output"].endswith("it is time | Now, please")
    function.refuses("run_ended", "/steer Thanks")


class SlowStore(PlainRepository):
    """A call then reads its own decision before the driver has acted on it."""

    async def append(self, commit):
        await asyncio.sleep(0.02)
        return await super().append(commit)


def test_a_decision_is_followed_through_while_another_call_sleeps(make):
    function = make(repository=SlowStore())
    function("doze")
    assert function("/approve")["status"] == "running"
    assert function.written[-1]["kind"] == "tool.completed"
    assert function("/steer Wake up")["status"] == "completed"


def test_a_steering_key_is_taken_once_in_a_session(make):
    function, body = make(), {"decision": "steer", "message": "as CSV", "key": "k"}
    function("export")
    assert "read when the Run continues" in function(**body)["notice"]
    function(**body)
    done = function(decision="resolve", result="a.csv")
    assert done["output"] == "export | a.csv | as CSV"
    function("refund")
    assert function(**body)["output"] == done["output"]
    assert function("/approve")["output"].count("as CSV") == 1


def test_hooks_filter_what_a_caller_sends_and_keep_their_exceptions(make):
    function = make(hooks=billing.MASKING)
    assert function.refuses("input_refused", "rude") == "Please be polite."
    assert SECRET not in function.refuses("hook_failed", "crash")
    id = call_id(function("export"))
    function.refuses("input_refused", "/steer rude")
    assert SECRET not in function.refuses("hook_failed", f"/resolve {id} crash")
    function(f"/steer {CARD}")
    assert function(f"/resolve {id} {CARD}")["output"] == "export | [card] | [card]"


def test_a_call_leaves_a_run_that_cannot_be_set_up(make, monkeypatch):
    monkeypatch.setattr("purra.faas.turn._LINGER_S", 0)
    function = make(hooks=Hooks(setup=billing.setup))
    reply = function("Hi")
    assert (reply["status"], "could not be set up" in reply["notice"]) == ("running", True)
    assert SECRET not in json.dumps([reply, function.written])


def test_the_hosts_queued_and_scheduled_runs_hold_no_call(make):
    function, tomorrow = make(), datetime.now(UTC) + timedelta(days=1)
    function("refund")
    _await(function.agent.submit("next", run_id="queued", session="c1", if_busy="queue"))
    _await(function.agent.submit("later", run_id="later", session="c1", start_at=tomorrow))
    assert "is queued" in function(decision="wait", run_id="queued")["notice"]
    assert "starts at" in function(decision="wait", run_id="later")["notice"]
    assert function("/approve")["output"] == "refund | refunded 700"
    assert function(decision="wait", run_id="queued")["output"].endswith("next")


@pytest.mark.parametrize("name", ["c1", ""])
def test_a_repeated_message_adds_nothing(make, session, name):
    session(name)
    function = make()
    first = function("one", run_id="job-1")
    function("two", run_id="job-10")
    waiting = function("refund", run_id="job-11")
    before = function.runs()
    assert (first["run_id"], function("one", run_id="job-1")) == ("job-1", first)
    assert function("refund", run_id="job-11") == waiting
    assert function.runs() == before
    function.refuses("run_conflict", "other", run_id="job-1")
    assert function("/approve", run_id="job-11")["status"] == "completed"
    assert make(tools=[])("one", run_id="job-1") == first
    session("c2")
    function.refuses("run_conflict", "one", run_id="job-1")


def test_a_repeat_joins_the_first_request_while_it_runs(make):
    release = Event()

    async def slowly(request):
        while not release.is_set():
            await asyncio.sleep(0.005)
        return "Done."

    model = ScriptedModel(slowly)
    instances = [make(model=model) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(function, "Hi", run_id="job") for function in instances]
        try:
            until(lambda: all(getattr(function, "written", None) for function in instances))
        finally:
            release.set()
    assert [call.result()["output"] for call in calls] == ["Done."] * 2
    assert (len(instances[0].runs()), len(model.requests)) == (1, 1)
    assert not any("earlier_turn" in event for it in instances for event in it.written)


def test_a_repeated_answer_starts_no_run(make):
    function = make()
    function("ask", run_id="job-1")
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: function("Visa", run_id="job-2"), range(4)))
    replies.append(function("Visa", run_id="job-2"))
    assert {(it["run_id"], it["output"]) for it in replies} == {("job-1", "ask | Visa")}
    assert len(function.runs()) == 1


def test_a_repeated_command_does_not_reach_the_next_call(make):
    function = make()
    function("both")
    for _ in range(2):
        assert function("/approve", run_id="step-2")["pending"][0]["tool"] == "receipt"
    assert paid() == [700]


def test_a_store_with_no_keys_says_what_it_cannot_keep(make):
    function = make(repository=PlainRepository())
    assert function("ask", run_id="job-1") == function("ask", run_id="job-1")
    function.refuses("capability_missing", "Visa", run_id="job-2")
    assert function("Visa")["output"] == "ask | Visa"


def test_an_earlier_turn_is_marked(make):
    function = make()
    waiting = function("both")
    run = _await(Run.open(function.agent.repository, waiting["run_id"]))
    _await(run.approve(call_id(waiting)))
    not_taken = function("next", run_id="job")
    assert (not_taken["run_id"], not_taken["earlier_turn"]) == (run.id, True)
    _await(run.approve(call_id(not_taken)))
    reply = function("next", run_id="job")
    assert (reply["run_id"], "earlier_turn" in reply) == ("job", False)
    marks = {(event["run_id"], event.get("earlier_turn")) for event in function.written}
    assert marks == {(run.id, True), ("job", None)}


@pytest.fixture
def serve(make):
    """Makes a function of another Agent, on the same store."""
    runs, agents = make().agent.repository, []

    def serve(agent):
        agents.append(agent.replace(repository=runs))
        return Function(agents[-1])

    yield serve
    for agent in agents:
        _await(agent.aclose())


def test_amounts_go_out_as_plain_strings(serve):
    function = serve(trips.scout)
    function("pay")
    function("/cancel")
    usage = function.written[-1]["payload"]["usage"]
    assert (usage["cost"], usage["estimated_cost"]) == ("0.0000005", "0")


def test_a_sleep_on_a_quota_does_not_name_it(serve, new_month):
    reply = serve(trips.capped)("email")
    assert reply["status"] == "running"
    assert reply["notice"].startswith("A quota has no room") and "acme" not in reply["notice"]


def test_an_undo_is_not_the_callers_to_see_or_stop(serve):
    function = serve(trips.travel)
    run_id = function("Oslo Rome")["run_id"]
    trips.desk_is("cut off")
    undo = _await(function.agent.undo(run_id))
    [item] = _await(undo.wait()).pending
    reply = function("Lima")
    assert reply["notice"].startswith("The message was not taken. An operator's undo has")
    assert function.written == []
    function.refuses("forbidden", "/cancel")
    trips.desk_is("open")
    _await(undo.reconcile(item.call_id, NotHappened()))
    reply = function("/wait")
    assert (reply["status"], "output" in reply, function.written) == ("completed", False, [])
    assert paid() == ["cancel Rome", "cancel Oslo"]
    assert function("Lima")["output"] == "Done."
