"""`ar run` with no terminal."""

import json
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cli.agents import HOSTILE
from tests.cli.command import AR, PATIENCE_S, agent, ar, stored_runs


@pytest.fixture
def paused() -> Iterator[subprocess.Popen[str]]:
    """A command that has printed the first line of its answer, and waits for the file `go`."""
    command = [AR, "run", agent("parrot"), "pause", "--db", "runs.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as p:
        try:
            assert p.stdout.readline() == "Thinking.\n"
            yield p
        finally:
            p.kill()


def test_stdout_has_the_answer_and_nothing_else() -> None:
    done = ar("run", agent("forecaster"), "Weather?")
    assert (done.returncode, done.stdout) == (0, "Results: rain\n")
    activity = [line for line in done.stderr.splitlines() if line.startswith("[")]
    assert activity == ["[weather] running", "[weather] asking Oslo", "[weather] done"]
    assert "a stray print" in done.stderr
    assert "no radar" in done.stderr


@pytest.mark.slow
def test_the_answer_streams(paused: subprocess.Popen[str]) -> None:
    Path("go").touch()
    assert paused.communicate(timeout=PATIENCE_S) == ("You said: pause\n", "")
    assert paused.returncode == 0


def test_text_comes_through_whole() -> None:
    message = "退款 [bold]:smile:[/bold]\n\t👩\u200d💻 " + "long " * 100
    assert ar("run", agent("parrot"), message).stdout == f"You said: {message}\n"


def test_what_the_locale_cannot_encode_is_escaped() -> None:
    done = ar("run", agent("parrot"), "退", PYTHONIOENCODING="ascii")
    assert done.stdout == "You said: \\u9000\n"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_json_output_is_one_public_event_to_a_line(encoding: str) -> None:
    done = ar("run", agent("parrot"), "é 👍", "--output", "json", PYTHONIOENCODING=encoding)
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert [event["kind"] for event in events] == [
        "run.started",
        "output.delta",
        "output.delta",
        "output.final",
        "run.completed",
    ]
    assert events[-2]["payload"]["output"] == "You said: é 👍"


def test_withdrawn_text_is_set_apart_from_the_answer() -> None:
    done = ar("run", agent("parrot"), "stumble")
    assert (done.returncode, done.stdout) == (0, "Half an ans\nYou said: stumble\n")
    assert "withdrawn" in done.stderr


def test_a_private_answer_is_not_printed() -> None:
    done = ar("run", agent("private"), "secret")
    assert (done.returncode, done.stdout) == (0, "")
    assert "private" in done.stderr
    assert "secret" not in ar("run", agent("private"), "secret", "--output", "json").stdout


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_failed_run_exits_1_with_its_code(output: str) -> None:
    done = ar("run", agent("parrot"), "fail", "--output", output)
    assert done.returncode == 1
    assert "error [provider_error]: It broke." in done.stderr


def test_the_agents_own_budgets_hold() -> None:
    done = ar("run", agent("budgeted"), "Weather?")
    assert done.returncode == 1
    assert "budget_exceeded" in done.stderr


def test_db_keeps_the_runs() -> None:
    ar("run", agent("parrot"), "one", "--db", "runs.db", PURRA_DB="other.db")
    ar("run", agent("parrot"), "two", PURRA_DB="runs.db")
    assert {run.final_output for run in stored_runs()} == {"You said: one", "You said: two"}
    assert not Path("other.db").exists()


def test_a_file_that_is_not_our_database_is_refused_and_left_alone() -> None:
    notes = Path("notes.txt")
    notes.write_text("milk, eggs\n" * 50)
    done = ar("run", agent("parrot"), "hi", "--db", "notes.txt")
    assert (done.returncode, done.stdout) == (1, "")
    assert "notes.txt" in done.stderr
    assert notes.read_text() == "milk, eggs\n" * 50


def test_a_pipe_cannot_approve() -> None:
    done = ar("run", agent("payer"), "Pay Ann", "--db", "runs.db", stdin="y\n")
    [run] = stored_runs()
    assert (done.returncode, run.status) == (4, "waiting")
    for detail in (run.run_id, run.pending[0].call_id, 'pay {"to": "Ann"}'):
        assert detail in done.stderr
    assert "in memory" not in done.stderr
    assert not Path("ledger").exists()


def test_an_uncertain_write_leaves_the_run_waiting() -> None:
    done = ar("run", agent("sender"), "Send it")
    assert done.returncode == 4
    assert "may or may not" in done.stderr
    assert "ConnectionResetError" in done.stderr
    assert "--db" in done.stderr


@pytest.mark.parametrize("output", ["text", "json"])
@pytest.mark.slow
def test_a_closed_pipe_cancels_the_run_quietly(output: str) -> None:
    command = [AR, "run", agent("parrot"), "ramble", "--db", "runs.db", "--output", output]
    shell = ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-"]
    done = subprocess.run([*shell, *command], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stderr, done.stdout.count("\n")) == (141, "", 1)
    assert stored_runs()[0].status == "canceled"


@pytest.mark.slow
def test_sigint_cancels_the_run(paused: subprocess.Popen[str]) -> None:
    paused.send_signal(signal.SIGINT)
    _, err = paused.communicate(timeout=PATIENCE_S)
    assert (paused.returncode, stored_runs()[0].status) == (130, "canceled")
    assert "Traceback" not in err


def test_piped_lines_are_one_conversation() -> None:
    done = ar("run", agent("parrot"), stdin="one\r\n\ntwo")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "You said: one\nYou said: one | two\n"


@pytest.mark.slow
def test_a_chat_can_read_a_file() -> None:
    Path("lines").write_text("one\n/exit\ntwo\n")
    with open("lines") as lines:
        out = subprocess.check_output([AR, "run", agent("parrot")], stdin=lines, text=True)
    assert out == "You said: one\n"


def test_a_chat_outlives_a_failed_turn_and_exits_1() -> None:
    done = ar("run", agent("parrot"), stdin="fail\nagain\n")
    assert done.returncode == 1
    assert done.stdout.endswith("again\n")


def test_a_chat_stops_at_a_run_that_waits() -> None:
    assert ar("run", agent("payer"), "--db", "runs.db", stdin="Pay Ann\ny\n").returncode == 4
    assert len(stored_runs()) == 1


@pytest.mark.parametrize("output", ["text", "json"])
@pytest.mark.parametrize("name", ["hostile_talker", "hostile_caller", "hostile_payer", "parrot"])
def test_no_control_character_gets_out(name: str, output: str) -> None:
    done = ar("run", agent(name), "fail", "--output", output)
    printed = done.stdout + done.stderr
    assert "\\u202egnp.exe" in printed
    assert printed.replace("\n", "").isprintable()


def test_json_output_keeps_the_exact_text() -> None:
    lines = ar("run", agent("hostile_talker"), "hi", "--output", "json").stdout.splitlines()
    assert json.loads(lines[-2])["payload"]["output"] == HOSTILE
