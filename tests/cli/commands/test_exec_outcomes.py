"""What `ar exec` says of a request that did nothing or a Run that waits, and `--strict`."""

import json
import shlex
from pathlib import Path

import pytest

from tests.cli.command import ar
from tests.cli.commands.test_exec_agent import FUNCTION
from tests.faas.wire import DONE, URN, Server, frames, reply

PAY = {"kind": "approval", "call_id": "c1", "tool": "pay", "arguments": {}}
IDLE = {"run_id": None, "status": "idle", "pending": []}


def returns(status, *pending, **more):
    return reply(frames({"run_id": "r1", "status": status, "pending": pending, **more}), DONE)


def exec_(server, *options, **more):
    return ar("exec", "--agent", URN, "--server", server.address, *options, **more)


def offered(done):
    """The commands on stderr, split as a shell would."""
    lines = done.stderr.splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("  ar exec ")]


@pytest.mark.slow
def test_a_script_is_told_how_to_go_on_and_when_nothing_was_done(server):
    Path("demo.py").write_text(FUNCTION)
    server.deploy()

    def say(message, *options):
        body = json.dumps({"message": message})
        return exec_(server, "--session-ctx", "it's $mine", "--args", body, *options)

    for options, code in ([], 0), (["--strict"], 1):
        idle = say("/approve", *options)
        assert (idle.returncode, idle.stderr) == (code, "There is nothing to approve.\n")

    asked = say("ask", "--strict")
    run_id = json.loads(asked.stdout.splitlines()[-1])["run_id"]
    assert (asked.returncode, f"Run {run_id} is waiting" in asked.stderr) == (4, True)
    misplaced = say("/approve", "--strict")
    assert (misplaced.returncode, "nothing to approve" in misplaced.stderr) == (1, True)
    [answer] = offered(asked)
    assert ar(*answer, "--strict", "--output", "text").stdout == "said\n\nANSWER\n"

    approve, reject = offered(say("pay"))
    assert '"reject"' in reject[-1]
    refused = say("well?", "--strict")
    assert (refused.returncode, "was not taken" in refused.stderr) == (1, True)
    for _ in range(2):  # it names its call, and so is safe to repeat
        done = ar(*approve, "--strict", "--output", "text")
        assert (done.returncode, done.stdout) == (0, "said\n\n已付 茶壶\n")


@pytest.mark.parametrize("output", [["--output", "raw"], ["--output", "text"], ["--json"]])
@pytest.mark.parametrize(
    ("answer", "body", "code", "said"),
    [
        (returns("completed"), {}, 0, ""),
        (returns("waiting", PAY), {}, 4, "Run r1 is waiting."),
        (returns("running", notice="It sleeps."), {}, 4, '"decision": "wait", "run_id": "r1"'),
        (returns("waiting", PAY, ignored=True), {}, 1, "Nothing was done."),
        (returns("canceled"), {"decision": "wait"}, 1, ""),
        (returns("canceled"), {"decision": "cancel"}, 0, ""),
        (returns("canceled"), {"message": " /cancel it"}, 0, ""),
        (reply(frames(IDLE), DONE), {}, 0, ""),
        (
            reply(frames({"run_id": "r1", "status": "waiting", "too_large": True}), DONE),
            {},
            4,
            "r1",
        ),
        # From a handler that does not send `ignored`.
        (reply(frames(IDLE | {"notice": "Nothing to do."}), DONE), {}, 1, "Nothing to do."),
        # From a function that is not Purra's.
        (reply(frames({"status": "waiting"}), DONE), {}, 0, ""),
    ],
)
def test_only_strict_changes_the_exit_code(output, answer, body, code, said):
    options = *output, "--args", json.dumps(body)
    with Server(answer, answer) as server:
        plain, strict = exec_(server, *options), exec_(server, *options, "--strict")
    assert (plain.returncode, strict.returncode) == (0, code)
    assert (plain.stdout, plain.stderr) == (strict.stdout, strict.stderr)
    assert said in plain.stderr and bool(said) == bool(plain.stderr)


def test_a_piped_chat_fails_only_if_it_ends_with_its_run_waiting():
    with Server(returns("waiting", PAY), returns("completed"), returns("waiting", PAY)) as server:
        approved = exec_(server, "--strict", stdin="pay\n/approve\n")
        left = exec_(server, "--strict", stdin="pay\n")
    assert (approved.returncode, offered(approved)) == (0, [])
    assert "Run r1 is waiting. Send /approve, /reject [REASON] or /cancel.\n" in approved.stderr
    context = json.loads(server.requests[-1].headers["x-session-context"])["sessionCtx"]
    assert (left.returncode, [context in command for command in offered(left)]) == (4, [True] * 2)


@pytest.mark.parametrize(
    "answer",
    [
        returns("waiting", PAY, caller_approvals=False),
        returns("waiting", PAY | {"kind": "uncertain"}),
    ],
)
def test_no_decision_is_offered_that_only_an_operator_can_make(answer):
    with Server(answer) as server:
        done = exec_(server, "--args", "{}")
    assert "Run r1 is waiting for an operator" in done.stderr
    assert [json.loads(command[-1])["decision"] for command in offered(done)] == ["wait"]


def test_the_offered_command_quotes_what_the_function_sent_and_has_no_password():
    call_id = "'; touch x #\x1b[2J\n"
    with Server(returns("waiting", PAY | {"call_id": call_id})) as server:
        done = exec_(server, "--args", "{}", "--server", f"http://me:hush@{server.address}")
    assert json.loads(offered(done)[0][-1])["call_id"] == call_id
    assert "hush" not in done.stderr and "\x1b" not in done.stderr


def test_the_offered_command_asks_for_the_same_instance_session():
    with Server(returns("waiting", PAY), returns("completed")) as server:
        options = "--session-id", "i", "--session-ttl", "600", "--concurrency", "4"
        ar(*offered(exec_(server, *options, "--args", "{}"))[0])
    first, second = (it.headers["x-instance-session"] for it in server.requests)
    assert first == second


def test_json_makes_each_payload_one_line_of_json():
    payloads = b"plain\ntext", b'{\n\t"n": 1.10000000000000000001}', b"null", b"NaN", b"\xff\x1b"
    with Server(reply(frames(*payloads), DONE)) as server:
        lines = exec_(server, "--args", "{}", "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == ["plain\ntext", {"n": 1.1}, None, "NaN", "\udcff\x1b"]
    assert "1.10000000000000000001" in lines[1]
