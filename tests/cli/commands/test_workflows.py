"""`ar run` and `ar resume` with a Workflow: its input, its progress and its questions."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ar_cli.output.console import Console
from ar_cli.output.progress import Progress
from tests.cli.bookings import BOOKING, GREETING, data, last_run, order, run, target
from tests.cli.command import AR, ar, paid, started
from tests.cli.in_process import run_main
from tests.cli.terminal import Terminal


@pytest.fixture(autouse=True)
def store(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))


@pytest.mark.parametrize(
    "piped",
    [b'"Zo\xc3\xab"', b'\xef\xbb\xbf"Zo\xc3\xab"\r\n', '\r\n"Zoë"\r\n'.encode("utf-16")],
)
def test_the_input_can_be_piped_in(piped):
    assert run_main(["run", GREETING], piped, {}) == (0, "Hello, Zoë.\n".encode(), b"")


def test_an_argument_wins_over_stdin_and_the_run_is_labelled():
    done = ar("run", GREETING, '\ufeff"Ann\\u001b"\r\n', "--label", "a=b", stdin='"Bob"')
    assert (done.returncode, done.stdout) == (0, "Hello, Ann\\u001b.\n")
    assert data("show", last_run())["labels"] == {"a": "b"}


@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        ([GREETING], "needs its input, as JSON"),
        ([GREETING, " "], 'Its schema: {"type": "string"}'),
        ([GREETING, "Ann Lee"], """shell must keep: '"Ann Lee"'"""),
        ([GREETING, "007"], """shell must keep: '"007"'"""),
        ([GREETING, "12"], "got `int`. A plain string needs double quotes"),
        ([GREETING, "Ann\x1b[2J"], """shell must keep: '"text"'"""),
        ([GREETING, "\u201cAnn\u201d"], "not curly ones"),
        ([GREETING, '"Ann"\n"Bob"'], "this is several"),
        ([BOOKING, "{'steps': []}"], "not single ones"),
        ([BOOKING, '{"steps": [\u201ca\u201d]}'], "not curly ones"),
        ([BOOKING, "{steps: []}"], "the shell has taken its double quotes"),
        ([BOOKING, '{"steps": ['], "not valid JSON: Expecting value: line 1 column 12"),
        ([BOOKING, "Oslo"], '"required": ["steps"]'),
        ([BOOKING, '{"steps": 3}'], "Expected `array`, got `int` - at `$.steps`"),
        ([GREETING, '"Ann"', "--session", "s"], "--session is for an Agent"),
        ([GREETING, '"Ann"', "--planning", "planned"], "--planning is for an Agent"),
        ([target("greet"), '"Ann"'], "Its Workflows: booking, filtered, greeting."),
    ],
)
def test_a_mistake_is_one_line_and_stores_nothing(arguments, explanation):
    done = ar("run", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert explanation in done.stderr
    assert not Path("runs.db").exists()


def test_input_that_cannot_be_read_is_explained():
    code, _, errors = run_main(["run", GREETING], b'"Zo\xeb"', {})
    assert code == 2 and b"not UTF-8" in errors
    assert "json_depth" in ar("run", GREETING, "[" * 100_000).stderr


def test_progress_names_each_step_and_the_output_is_json():
    done = run("forecast", "book", "nap", "scout", "undo")
    assert done.returncode == 0
    assert json.loads(done.stdout)["results"][-2:] == ["Done.", "2"]
    lines = [it for it in done.stderr.splitlines() if not it.endswith("running")]
    assert [it.partition(" until")[0].partition(", Run")[0] for it in lines] == [
        "[forecast] done",
        "[book] done",
        "[workflow] asleep",
        "[scout] sub-agent",
        "[scout > book] done",
        "[scout] done",
        "[undo > scout] sub-agent",
        "[undo > scout > book] done",
        "[undo > scout] done",
        "[undo > book] done",
        "[undo] done",
    ]
    again = ar("resume", BOOKING, last_run())
    assert (again.returncode, again.stdout, again.stderr) == (0, done.stdout, "")


def test_json_output_has_only_public_events():
    done = ar("run", BOOKING, order("forecast", "nap"), "--output", "json")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert [it["kind"] for it in events] == [
        *("run.started", "step.started", "step.completed", "run.sleeping", "run.woken"),
        *("output.final", "run.completed"),
    ]
    assert events[-2]["payload"]["output"]["city"] == "Oslo"
    # This is all that `ar exec` has, to tell a workflow's steps from a plan's.
    progress = Progress(Console(sys.stdout, sys.stderr))
    lines = [line for event in events for line in progress.update(event)]
    assert lines[:2] == ["[forecast] running", "[forecast] done"]


@pytest.mark.parametrize(("step", "cause"), [("stock", "Sold out."), ("fly", "No such step.")])
def test_a_failure_gives_the_text_of_the_exception(step, cause):
    for done in run(step), ar("resume", BOOKING, last_run()):
        assert (done.returncode, done.stdout) == (1, "")
        assert "error [workflow_failed]: The workflow raised" in done.stderr
        assert f"  Cause: {cause} ok\\u001b" in done.stderr and "\x1b" not in done.stderr


def test_each_kind_of_wait_is_decided_and_resumed():
    assert run("pay", "ask", "quote").returncode == 4
    id = last_run()
    assert "is a workflow" in ar("runs", "steer", id, "Hurry").stderr
    data("approve", id, "--arguments", '{"to": "Bob"}')
    assert ar("resume", BOOKING, id).returncode == 4
    data("answer", id, "--value", "12")
    assert ar("resume", BOOKING, id).returncode == 4
    assert ar("runs", "resolve", id, "--result", "990", "--target", BOOKING).returncode == 2
    data("resolve", id, "--result", '{"cents": 990}')
    assert json.loads(ar("resume", BOOKING, id).stdout)["results"] == ["paid", "12", "990"]
    assert paid() == ["Bob"]


def test_a_hook_needs_the_workflow_as_the_target():
    assert ar("run", target("filtered"), order("ask")).returncode == 4
    answer = "runs", "answer", last_run(), "--value", "12A"
    assert "takes the Workflow's code" in ar(*answer).stderr
    assert ar(*answer, "--target", target("filtered")).returncode == 0


def test_a_terminal_is_asked_even_while_another_step_races_the_question():
    with Terminal(AR, "run", BOOKING, order("forecast", "ask", "rush", "race")) as terminal:
        terminal.expect("[forecast] done")
        terminal.expect("The workflow asks: Which seat?\nYour answer: ")
        terminal.type("12A\n")
        terminal.expect("Approve pay? [y/N] ")
        Path("go").touch()
        terminal.expect("the Run no longer waits for it")
        terminal.expect('The workflow wants to call: pay {"to": "Ann"}\nApprove pay? [y/N] ')
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert '"12A", "too late", "in time"]' in terminal.screen and "Plan:" not in terminal.screen
    assert paid() == ["Ann"]


def test_a_terminal_with_no_input_starts_no_chat():
    with Terminal(AR, "run", GREETING) as terminal:
        assert terminal.exit_code() == 2
    assert "needs its input" in terminal.screen


def test_a_sleep_is_shown_and_ctrl_c_cancels_it():
    with started("run", BOOKING, order("sleep")) as process:
        assert process.stderr.readline().startswith("[workflow] asleep until")
        assert data("list")[0]["sleep_reason"] == "workflow"
        assert "h) in flow.sleep" in ar("runs", "show", last_run()).stdout
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert data("show", last_run())["status"] == "canceled"


def test_the_commands_do_not_import_workflows():
    code = (
        "import sys; from ar_cli.actions import conversation, retries, stored_runs, undos, worker; "
        "assert 'purra.workflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
