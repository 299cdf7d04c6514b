"""A workflow's stored Runs: their timelines, retries and undos, and a function that has changed."""

import json
import signal
from pathlib import Path

import pytest

from tests.cli.bookings import BOOKING, GREETING, data, last_run, order, run
from tests.cli.command import AR, agent, ar, paid, started, until
from tests.cli.terminal import Terminal
from tests.cli.trips import desk_is

CHANGE = "has flow.call(book) as its step 1, but its function now asks for flow.call(email)"


@pytest.fixture(autouse=True)
def store(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))


def rows(run_id, *options):
    timeline = data("show", run_id, *options)["timeline"]
    return [(it["step"], it["text"].partition(" 20")[0], it["outcome"]) for it in timeline]


def test_the_timeline_has_a_row_for_each_step():
    run("forecast", "book", "nap", "scout", "email", "undo")
    id = last_run()
    assert rows(id)[:-2] == [
        ("input", '{"steps":["forecast","book","nap","scout","email","undo"]}', None),
        ("step", "forecast", "done"),
        ("tool", 'book {"city":"Oslo"}', "done"),
        ("sleep", "until", "done"),
        ("child", 'scout {"task":"Paris"}', "done"),
        ("tool", "email {}", "done"),
        ("undo", "of the writes so far: 2 undone, 1 kept", "done"),
        ("child", "undo of writes by scout", "done"),
        ("tool", 'undo of book {"city":"Oslo"}', "done"),
    ]
    assert ("result", '"a private forecast"', None) in rows(id, "--private")
    agents, undos = (it["child_run_id"] for it in data("show", id)["timeline"] if it["timeline"])
    assert ("tool", 'book {"city":"Paris"}', "done") in rows(agents)
    assert ("tool", 'undo of book {"city":"Paris"}', "done") in rows(undos)
    assert "Model calls: 2." in ar("runs", "show", id).stdout
    assert [it["name"] for it in data("usage", "--by", "model")["groups"]] == ["small"]
    assert [it["name"] for it in data("usage")["groups"]] == ["trip"]


def test_a_workflow_is_not_shown_with_a_model_and_its_failure_has_a_cause():
    run("book", "stock")
    shown = ar("runs", "show", last_run()).stdout
    assert "model" not in shown.lower() and "token" not in shown.lower()
    assert "failed. Sold out. ok\\u001b" in shown and "\x1b" not in shown
    assert ("step", "check_stock", "failed (tool_error)") in rows(last_run())


def test_a_step_that_a_crash_cuts_off_is_shown_twice():
    with started("run", BOOKING, order("linger")) as process:
        assert process.stderr.readline() == "[linger] running\n"
    Path("go").touch()
    assert ar("resume", BOOKING, last_run()).returncode == 0
    steps = [it[2] for it in rows(last_run()) if it[0] == "step"]
    assert steps == ["interrupted", "done"]


def test_a_changed_function_is_explained_by_each_command():
    run("book", "pay")
    id = last_run()
    assert ar("runs", "check", BOOKING).returncode == 0
    Path("changed").touch()
    for done in ar("runs", "check", BOOKING), ar("resume", BOOKING, id):
        assert done.returncode == 1 and (done.stdout + done.stderr).count(CHANGE) == 1
    assert f"ar runs cancel {id} --db" in done.stderr

    data("approve", id)
    with started("worker", BOOKING) as worker:
        assert "Working for trip" in worker.stderr.readline()
        assert CHANGE in worker.stderr.readline()
        until(lambda: data("show", id)["blocked"])
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
    shown = ar("runs", "show", id).stdout
    assert f"It is blocked by workflow_changed: Run {id} {CHANGE}" in shown
    assert f"ar resume TARGET {id} --db" in shown and "interrupted" not in shown
    assert paid() == []

    Path("changed").unlink()
    assert (ar("resume", BOOKING, id).returncode, paid()) == (0, ["Ann"])


def test_a_function_that_changes_as_it_waits_is_explained_and_its_run_can_be_canceled():
    with Terminal(AR, "run", BOOKING, order("book", "pay")) as terminal:
        terminal.expect("Approve pay? [y/N] ")
        until(lambda: data("list", "--status", "waiting"))
        Path("changed").touch()
        terminal.type("y\n")
        terminal.expect("error [workflow_changed]")
        terminal.expect("ar runs cancel")
        assert terminal.exit_code() == 1
    shown = ar("runs", "show", last_run()).stdout
    assert "blocked" in shown and "interrupted" not in shown
    assert data("cancel", last_run())["status"] == "canceled"


def test_the_wrong_kind_of_target_is_refused():
    run("pay")
    for other in agent("forecaster"), GREETING:
        assert "config_mismatch" in ar("resume", other, last_run()).stderr
    assert "no Run of a Workflow named 'greet'" in ar("runs", "check", GREETING).stderr
    assert "This Workflow keeps its Runs in memory" in ar("worker", GREETING, PURRA_DB="").stderr


def test_retries_go_on_from_the_failed_step_and_skip_what_was_undone():
    run("book", "undo", "stock")
    undone = last_run()
    run("book", "scout", "stock")
    done = ar("retry", BOOKING, "--failed")
    assert done.returncode == 1 and "failed [workflow_failed]" in done.stdout
    assert "Retries: 1 failed, 1 skipped." in done.stderr and "a write undone" in done.stderr
    done = ar("retry", BOOKING, undone)
    assert done.returncode == 1 and "error [already_undone]" in done.stderr

    failed = last_run()
    Path("mended").touch()
    Path("changed").touch()
    for which in failed, "--failed":
        done = ar("retry", BOOKING, which, "--json")
        assert done.returncode == 1 and "the same steps as before" in done.stderr
        assert json.loads(done.stdout)["error"]["code"] == "workflow_changed"
        assert f"Run {failed} {CHANGE}" in done.stderr
    Path("changed").unlink()
    assert ar("retry", BOOKING, "--failed", "--max-cost", "1").returncode == 0
    assert [it[:2] for it in rows(last_run()) if it[2]] == [("step", "check_stock")]


def test_a_canceled_run_is_retried_with_its_open_call():
    run("pay")
    data("cancel", last_run())
    assert ar("retry", BOOKING, last_run()).returncode == 4
    data("approve", last_run())
    assert ar("resume", BOOKING, last_run()).returncode == 0
    assert ("tool", 'pay {"to":"Ann"}', "done") in rows(last_run())


def test_undo_lists_what_the_function_has_taken_back():
    run("book", "undo", "scout", "email")
    id = last_run()
    done = ar("undo", BOOKING, id, "--yes")
    assert done.returncode == 0 and paid() == ["cancel Oslo", "cancel Paris"]
    assert '1. scout > book {"city": "Paris"}\nAlready undone:\n  - book {"city"' in done.stderr
    state = json.loads(ar("undo", BOOKING, id, "--json").stdout)
    assert [len(state[it]) for it in ("to_undo", "undone", "kept")] == [0, 2, 1]
    assert data("list")[0]["undo_of"] == id
    assert ("child", "undo of writes by scout", "done") in rows(last_run())
    assert ar("resume", BOOKING, last_run()).returncode == 0


def test_an_uncertain_undo_is_not_taken_for_its_write():
    desk_is("cut off")
    done = ar("run", BOOKING, '{"steps": ["book", "undo"], "city": "Rome"}')
    assert done.returncode == 4
    call = 'undo of book {"city": "Rome"}'
    assert call in done.stderr and call in ar("runs", "pending").stdout
    assert call in ar("runs", "reconcile", last_run(), "--happened", "ok").stdout
    assert "[undo] done" in ar("resume", BOOKING, last_run()).stderr


def test_a_copied_run_goes_on_in_its_new_store():
    run("forecast", "pay")
    data("approve", last_run())
    assert data("copy", "--to", "new.db")["copied"] == 1
    assert ar("resume", BOOKING, last_run(), "--db", "new.db").returncode == 0
