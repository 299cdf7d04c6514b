"""`ar undo`, and what the other commands make of an undo."""

import asyncio
import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from purra import SqliteRepository
from tests.cli.agents import HOSTILE
from tests.cli.command import AR, PATIENCE_S, ar, paid, started, stored_runs, until
from tests.cli.terminal import Terminal
from tests.cli.trips import desk_is, store, target, travel

TRAVEL = target("travel")
PLAN = """To undo Run trip, in this order:
  1. scout > book {"city": "Paris"}
  2. book {"city": "Rome"}
  3. book {"city": "Oslo"}
Kept, with no undo:
  - scout > email {}
"""
ALL = ["cancel Paris", "cancel Rome", "cancel Oslo"]


@pytest.fixture(autouse=True)
def db(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")


@pytest.fixture
def trip(db):
    store(travel, "trip", "Oslo Rome scout")


def undo(*arguments, code=0):
    done = ar("undo", TRAVEL, *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def cities(writes):
    return [it["arguments"]["city"] for it in writes]


def shown(run_id):
    return json.loads(ar("runs", "show", run_id, "--json").stdout)


def advised(done, start):
    """The first command that was printed and begins so, ready to be given."""
    line = next(it for it in done.stderr.splitlines() if it.startswith(f"  ar {start}"))
    return shlex.split(line)[1:]


def test_it_shows_the_plan_and_undoes_each_write_once(trip):
    done = ar("undo", TRAVEL, "tr", "--yes", "--by", "ada")
    new = stored_runs()[0].run_id
    line = f"The undo of Run trip is Run {new}: completed, with 3 writes undone and 1 kept\n"
    assert (done.returncode, done.stdout, done.stderr, paid()) == (0, line, PLAN, ALL)
    for again in ar("undo", TRAVEL, "trip"), ar("undo", TRAVEL, "trip", "--yes"):
        assert (again.returncode, again.stdout, paid()) == (0, line, ALL)
        assert again.stderr.startswith("Already undone:\n  - scout > book")
    assert shown(new)["timeline"][0]["outcome"] == "asked by ada"


def test_with_no_terminal_it_only_shows_the_plan(trip):
    done = ar("undo", TRAVEL, "trip", stdin="y\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(PLAN) and "Add --yes." in done.stderr
    plan = undo("trip", code=2)
    assert (plan["status"], plan["run_id"], plan["kept"][0]["path"]) == ("planned", None, ["scout"])
    assert cities(plan["to_undo"]) == ["Paris", "Rome", "Oslo"]
    assert "private reference" not in json.dumps(plan)
    assert (paid(), len(stored_runs())) == ([], 1)
    assert undo("trip", "--yes").keys() == plan.keys()


def test_nothing_to_undo_stores_nothing():
    store(travel, "mail", "email")
    done = ar("undo", TRAVEL, "mail", "--yes")
    assert (done.returncode, done.stdout) == (0, "Run mail has nothing to undo.\n")
    assert done.stderr == "Kept, with no undo:\n  - email {}\n"
    assert (undo("mail")["status"], len(stored_runs())) == ("nothing_to_undo", 1)


def test_a_fork_lists_the_writes_that_it_took_from_its_origin():
    async def fork(input):
        async with SqliteRepository("runs.db") as runs, travel.replace(repository=runs) as stored:
            return (await (await stored.fork("trip", input=input)).wait()).run_id

    store(travel, "trip", "Oslo Rome email")
    forked = asyncio.run(fork("Rome email"))
    plan = undo(forked, code=2)
    assert (cities(plan["to_undo"]), plan["kept"][0]["tool"]) == (["Rome"], "email")
    assert cities(undo("trip", "--yes")["undone"]) == ["Rome", "Oslo"]
    after = undo(forked)
    assert (after["status"], cities(after["undone"])) == ("nothing_to_undo", ["Rome"])


def test_refusals(trip):
    store(travel, "waits", "Oslo pay")
    [child] = [it["child_run_id"] for it in shown("trip")["timeline"] if it["timeline"]]
    for agent, run_id, code, cause in (
        (TRAVEL, "waits", 1, "run_active"),
        (TRAVEL, "nope", 1, "unknown_run"),
        (TRAVEL, child, 2, "Undo its root, trip."),
        (target("scout"), "trip", 1, "config_mismatch"),
    ):
        done = ar("undo", agent, run_id, "--yes")
        assert (done.returncode, done.stdout, cause in done.stderr) == (code, "", True)
    assert (paid(), len(stored_runs())) == ([], 2)
    assert "is an undo" in ar("undo", TRAVEL, undo("trip", "--yes")["run_id"], "--yes").stderr


def test_a_refusal_leaves_an_old_store_as_it_was():
    old = Path(__file__).parents[2] / "stored" / "sqlite-1.db"
    shutil.copy(old, "runs.db")
    ended = json.loads(ar("runs", "list", "--status", "completed", "--json").stdout)[0]["run_id"]
    assert "config_mismatch" in ar("undo", TRAVEL, ended, "--yes").stderr
    assert Path("runs.db").read_bytes() == old.read_bytes()


def test_a_failed_undo_goes_on_under_retry():
    store(travel, "trip", f"Oslo Rome {HOSTILE.replace(chr(13), '')}")
    desk_is("closed")
    done = ar("undo", TRAVEL, "trip", "--yes")
    assert (done.returncode, "failed [undo_failed]" in done.stdout) == (1, True)
    for printed in done.stdout, done.stderr:
        assert "\\u202egnp.exe" in printed and printed.replace("\n", "").isprintable()
    first = undo("trip", "--yes", code=1)
    assert (cities(first["to_undo"]), len(first["undone"])) == (["Rome", "Oslo"], 1)

    assert ar(*advised(done, "retry")).returncode == 1
    second = undo("trip", code=1)["run_id"]
    desk_is("open")
    assert ar(*advised(ar("undo", TRAVEL, "trip"), "retry")).returncode == 0
    last = undo("trip")
    assert (last["status"], last["to_undo"], len(last["undone"])) == ("completed", [], 3)
    assert paid()[1:] == ALL[1:]
    assert (shown(first["run_id"])["retry"], shown("trip")["undo"]) == (second, last["run_id"])
    text = ar("runs", "show", last["run_id"]).stdout
    assert f"It is an undo of Run trip.\nIt is a retry of Run {second}.\n" in text


def test_retry_failed_leaves_undos_and_undone_runs_alone():
    store(travel, "trip", "Oslo Rome fail")
    desk_is("closed")
    failed = undo("trip", "--yes", code=1)["run_id"]
    desk_is("open")
    done = ar("retry", TRAVEL, "--failed")
    assert (done.returncode, done.stdout, paid()) == (0, "", [])
    assert "1 skipped" in done.stderr and f"Run {failed} is an undo." in done.stderr
    assert ar("retry", TRAVEL, failed, "--max-cost", "1").returncode == 0
    assert "was already retried" in ar("retry", TRAVEL, failed).stdout
    assert ar("retry", TRAVEL, "--failed").stderr == "No Run was retried.\n"
    assert "already_undone" in ar("retry", TRAVEL, "trip").stderr


def test_an_uncertain_undo_is_reconciled_and_goes_on(trip):
    desk_is("cut off")
    done = ar("undo", TRAVEL, "trip", "--yes")
    assert (done.returncode, done.stdout.endswith(": waiting\n")) == (4, True)
    assert "about the undo" in done.stderr and "about the undo" in ar("runs", "pending").stdout
    assert ar(*advised(done, "runs reconcile")).stdout.startswith("Reconciled the undo of call")
    assert (undo("trip", code=4)["status"], paid()) == ("running", ALL[:1])
    resumed = ar(*advised(done, "resume"))
    assert (resumed.returncode, "is an undo of Run trip" in resumed.stderr) == (0, True)
    assert paid() == ["cancel Paris", "cancel Oslo"]


def test_show_and_list(trip):
    new = undo("trip", "--yes")["run_id"]
    data = shown(new)
    assert (data["undo_of"], data["origin"], data["is_fork"]) == ("trip", "trip", False)
    assert [(it["step"], it["text"]) for it in data["timeline"]] == [
        ("run", "undo of Run trip"),
        ("kept", "email {}"),
        ("child", "undo of writes by scout"),
        ("tool", 'undo of book {"city":"Rome"}'),
        ("tool", 'undo of book {"city":"Oslo"}'),
        ("answer", "3 undone, 1 kept"),
        ("run", "completed"),
    ]
    child = shown(data["timeline"][2]["child_run_id"])["timeline"]
    assert [it["text"] for it in child] == ['undo of book {"city":"Paris"}', "completed"]
    text = ar("runs", "show", new).stdout
    assert "It is an undo of Run trip." in text and "retry" not in text
    text = ar("runs", "show", "trip").stdout
    assert f"Its latest undo is Run {new}." in text and "is to undo 3 of its writes" in text
    assert ar("runs", "list").stdout.splitlines()[1].endswith("undo of Run trip")
    assert [it["undo_of"] for it in json.loads(ar("runs", "list", "--json").stdout)] == [
        "trip",
        None,
    ]


@pytest.mark.slow
def test_an_answer_is_good_only_for_the_plan_that_was_shown(trip):
    with Terminal(AR, "undo", TRAVEL, "trip") as terminal:
        terminal.expect(f"{PLAN}Undo 3 writes? [y/N]")
        ar("runs", "delete", "trip")
        store(travel, "trip", "Lima")
        terminal.type("y\n")
        terminal.expect("changed meanwhile")
        terminal.expect("Undo 1 write? [y/N]")
        assert paid() == []
        terminal.type("y\n")
        assert (terminal.exit_code(), paid()) == (0, ["cancel Lima"])


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "code"), [("\n", 1), ("\x03", 130)])
def test_declining_changes_nothing(trip, keys, code):
    with Terminal(AR, "undo", TRAVEL, "trip") as terminal:
        terminal.expect("[y/N]")
        terminal.type(keys)
        assert (terminal.exit_code(), paid(), len(stored_runs())) == (code, [], 1)


@pytest.mark.slow
def test_ctrl_c_lets_an_undo_end_and_starts_no_more(trip):
    desk_is("slow")
    with started("undo", TRAVEL, "trip", "--yes") as process:
        until(lambda: "cancel Rome" in paid())
        process.send_signal(signal.SIGINT)
        assert any("Handing" in line for line in process.stderr)
        Path("go").touch()
        out, _ = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, out.endswith(": running\n"), paid()) == (130, True, ALL[:2])
    assert (undo("trip", "--yes")["status"], paid()) == ("completed", ALL)
