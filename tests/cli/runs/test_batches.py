"""`approve`, `reject`, `cancel` and `delete` on many Runs."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from purra import Session, SqliteRepository
from tests.cli import agents, billing, trips
from tests.cli.command import AR, ar
from tests.cli.runs.fleet import (
    add,
    data,
    fill,
    ids,
    json_lines,
    on_store,
    refusal,
    replace_commit,
    rows,
    sql,
    statuses,
)
from tests.cli.terminal import Terminal

ACME, OF_ACME = {"tenant": "acme"}, ("--label", "tenant=acme")


@pytest.fixture
def meanwhile(monkeypatch):
    """Has a person answer, but only once something else has happened in the store."""

    def arrange(change, *, answer=True):
        class Person:
            is_terminal = True

            async def confirm(self, question):
                async with SqliteRepository("runs.db") as runs:
                    await change(runs)
                return answer

        monkeypatch.setattr("ar_cli.actions.batches.Keyboard", lambda console: Person())

    return arrange


def outcomes(done):
    return [(it["run_id"], it.get("refused", {}).get("code")) for it in json_lines(done)]


def test_several_runs_are_decided_by_their_ids_and_a_failure_stops_none():
    fill(dict.fromkeys(["run-1", "run-2", "run-3", "run-4"], "pay") | {"ended": "email"})
    fill({"double": "Go"}, agents.double_payer)
    done = ar("runs", "approve", "run-1", "gone", "ended", "run-2", "run-1", "--json")
    assert (done.returncode, outcomes(done)) == (
        1,
        [("run-1", None), ("gone", "unknown_run"), ("ended", "run_ended"), ("run-2", None)],
    )
    assert done.stderr.endswith("2 done, 2 refused.\n")
    assert refusal("approve", "run-3", "run-4", "--arguments", "{}") == (2, "invalid_argument")
    done = ar("runs", "reject", "double", "run-3", "--reason", "No.")
    assert (done.returncode, "error [ambiguous_id]: Run double" in done.stderr) == (2, True)
    assert "of Run run-3: pay" in done.stdout and "The Runs continue" in done.stderr
    assert ids("pending") == ["run-4", "double", "double"]
    assert "rejected by ada: No." in ar("runs", "show", "run-3").stdout


def test_a_second_id_that_can_be_a_calls_never_decides_for_another_run():
    fill({"first": "Go"}, agents.double_payer)
    ann, bob = (it["call_id"] for it in data("pending"))
    fill({ann[:8]: "pay", "second": "pay", "ended": "email"})
    done = ar("runs", "approve", "first", ann[:8])
    assert f"call {ann} of Run first" in done.stdout and "was taken for a call" in done.stderr
    assert refusal("approve", "first", "sec") == (1, "unknown_call")
    assert refusal("approve", "first", ann, bob) == (2, "invalid_argument")
    assert refusal("reject", "second", "--reason", "not", "this", "one") == (2, "invalid_argument")
    assert "give each id whole" in ar("runs", "approve", "sec", "ended").stderr
    assert ids("pending") == ["first", ann[:8], "second"]
    assert "already approved, so nothing changed" in ar("runs", "approve", "first", ann).stderr


def test_a_filter_shows_its_calls_and_needs_a_yes(clock):
    fill({"expired": "refund"}, billing.plain, labels=ACME)
    clock.skip(billing.DAY_S + 1)
    fill({"double": "Go"}, agents.double_payer, labels=ACME)
    fill({"question": "ask", "refund": "refund"}, billing.plain, labels=ACME)
    fill({"other": "pay"})
    before = data("pending")
    shown = ar("runs", "approve", *OF_ACME, stdin="y\n")
    assert (shown.returncode, shown.stdout, data("pending")) == (2, "", before)
    assert list(rows(shown.stderr)) == ["double", "refund", "error"]
    assert '{"to": "Bob"}' in shown.stderr and "Add --yes." in shown.stderr
    done = ar("runs", "approve", *OF_ACME, "--tool", "pay", "--yes", "--json")
    assert [it["arguments"]["to"] for it in json_lines(done)] == ["Ann", "Bob"]
    assert (done.returncode, '{"to": "Bob"}' in done.stderr) == (0, True)
    assert ids("pending") == ["expired", "question", "refund", "other"]
    again = ar("runs", "reject", *OF_ACME, "--tool", "pay", "--json")
    assert (again.returncode, again.stdout, "No call" in again.stderr) == (0, "", True)


@pytest.mark.parametrize("command", ["approve", "reject", "cancel", "delete"])
def test_nothing_never_means_everything(command):
    fill({"waiting": "pay", "ended": "email"}, labels=ACME)
    for arguments in (
        [],
        [""],
        ["", ""],
        ["--agent", ""],
        ["--session", "", *OF_ACME],
        ["--label", "tenant="],
        ["--since", ""],
        ["--tool" if command in ("approve", "reject") else "--status", ""],
        ["", *OF_ACME],
    ):
        assert refusal(command, *arguments, "--yes")[0] == 2, arguments
    assert statuses() == {"waiting": "waiting", "ended": "completed"}


def test_a_second_value_of_a_filter_changes_nothing_and_a_listing_warns_of_it():
    fill({"waiting": "pay"}, session="chat")
    fill({"ended": "email"})
    for command in (
        "approve --tool book --tool pay --yes",
        "reject --agent scout --agent travel --yes",
        "cancel --session other --session chat --yes",
        "delete --since 0s --since 1w --yes",
        "prune --older-than 30d --older-than 0s",
    ):
        assert refusal(*command.split()) == (2, "invalid_argument"), command
    assert statuses() == {"waiting": "waiting", "ended": "completed"}
    done = ar("runs", "list", "--session", "other", "--session", "chat")
    assert (list(rows(done.stdout)), "only the last" in done.stderr) == (["waiting"], True)
    assert ar("runs", "approve", "--tool", "pay", "--tool", "pay", "--yes").returncode == 0


def test_only_the_calls_that_were_shown_are_approved(meanwhile):
    async def change(runs):
        await add(runs, {"new": "pay"}, labels=ACME)
        async with trips.travel.replace(repository=runs) as agent:
            run = await agent.resume("moved-on")
            await run.reject((await run.snapshot()).pending[0].call_id)
            assert (await run.wait()).pending

    fill({"moved-on": "pay pay", "same": "pay"}, labels=ACME)
    meanwhile(change)
    done = ar("runs", "approve", *OF_ACME, "--json")
    assert outcomes(done) == [("moved-on", "already_decided"), ("same", None)]
    assert (done.returncode, ids("pending")) == (1, ["moved-on", "new"])


def test_only_the_runs_that_were_shown_are_deleted(meanwhile):
    async def change(runs):
        await runs.delete("job-1")
        await runs.delete("reused")
        await add(runs, {"job-10": "fail", "reused": "fail"})

    fill(dict.fromkeys(["same", "job-1", "reused"], "fail"))
    meanwhile(change)
    done = ar("runs", "delete", "--status", "failed", "--json")
    assert outcomes(done) == [("reused", "unknown_run"), ("job-1", "unknown_run"), ("same", None)]
    assert list(statuses()) == ["reused", "job-10"]


def test_cancel_by_ids_and_by_a_filter():
    fill({"named": "pay", "ended": "email", "damaged": "pay", "waiting": "pay"}, labels=ACME)
    fill({"other": "pay"})

    async def queue(runs):
        async with trips.travel.replace(repository=runs) as agent:
            await agent.submit("email", run_id="unstarted", labels=ACME, start=False)

    on_store(queue)
    replace_commit("damaged", b"\0", first=False)
    done = ar("runs", "cancel", "nam", "named", "end")
    assert done.stdout == "Run named is canceled.\nRun ended had already completed.\n"
    assert done.stderr == "Run ended had already ended, so nothing changed.\n2 done.\n"
    assert refusal("cancel", "--status", "failed", "--yes") == (2, "invalid_argument")
    done = ar("runs", "cancel", *OF_ACME, "--yes", "--json")
    assert outcomes(done) == [("unstarted", None), ("waiting", None), ("damaged", "store_damaged")]
    assert ids("list", "--status", "canceled") == ["unstarted", "waiting", "named"]


def test_delete_looks_every_id_up_first_and_says_what_it_had_to_keep():
    fill({"job-1": "email", "job-10": "email", "damaged": "email", "waiting": "pay"}, labels=ACME)
    replace_commit("damaged", b"\0", first=True)
    assert outcomes(ar("runs", "delete", "job-1", "job-1", "--json")) == [("job-1", None)]
    done = ar("runs", "delete", *OF_ACME, "--yes", "--json")
    assert outcomes(done) == [("waiting", "run_active"), ("damaged", None), ("job-10", None)]
    assert (done.returncode, list(statuses())) == (1, ["waiting"])


def test_a_delete_of_several_goes_newest_first_and_is_safe_to_repeat():
    generated = "7c1e52b0d9a34f6e8b21c0aa"
    fill(dict.fromkeys(["damaged", "job-1", generated, "job-2", "job-10"], "email"))
    replace_commit("damaged", b"\0", first=True)
    done = ar("runs", "delete", "job-1", "damaged", "job-2", "7c1e", "--json")
    assert outcomes(done) == [(it, None) for it in ("job-2", generated, "job-1", "damaged")]
    again = ar("runs", "delete", "job-1", "job-2")
    assert (again.returncode, list(statuses())) == (1, ["job-10"])
    assert "error [unknown_run]: No Run has the whole id 'job-1'" in again.stderr


@pytest.mark.parametrize("how", [["gone"], ["--session", "gone", "--yes"]])
def test_a_delete_that_finds_no_run_still_clears_what_an_interrupted_one_left(how):
    fill({"kept": "email"})
    sql("CREATE TABLE leftover AS SELECT 'Secret' || 'ville'")
    with closing(sqlite3.connect("runs.db")) as db:
        db.executescript("PRAGMA secure_delete = OFF; DROP TABLE leftover")
    assert b"Secretville" in Path("runs.db").read_bytes()
    ar("runs", "delete", *how)
    assert not any(b"Secretville" in path.read_bytes() for path in Path().iterdir())


def test_a_session_is_deleted_whole_or_not_at_all(meanwhile):
    fill({"first": "email", "second": "pay"}, session="chat")
    fill({"other": "email"}, session="chat-2")
    assert refusal("delete", "--session", "chat", "--yes") == (1, "run_active")
    data("cancel", "second")
    meanwhile(lambda runs: add(runs, {"third": "email"}, session="chat"))
    assert refusal("delete", "--session", "chat") == (1, "session_busy")
    assert len(statuses()) == 4
    done = ar("runs", "delete", "--session", "chat", "--yes", "--json")
    assert outcomes(done) == [("third", None), ("second", None), ("first", None)]
    assert on_store(lambda runs: Session(runs, "chat").messages()) == []
    assert list(statuses()) == ["other"]


@pytest.mark.slow
def test_on_postgresql(postgres_store, monkeypatch):
    fill({"a": "pay", "b": "fail", "c": "pay", "d": "pay", "e": "email"}, labels=ACME)
    data("copy", "--to", postgres_store)
    monkeypatch.setenv("PURRA_DB", postgres_store)
    assert ids("list", "--status", "failed", "--status", "waiting", "--limit", "3") == [*"dcb"]
    assert ids("pending", *OF_ACME, "--after", "a", "--limit", "1") == ["c"]
    for command, expected in ("reject", "acd"), ("cancel", "dca"), ("delete", "edcba"):
        done = ar("runs", command, *OF_ACME, "--yes", "--json")
        assert outcomes(done) == [(run_id, None) for run_id in expected]


def test_a_no_changes_nothing(meanwhile):
    fill({"shown": "pay"})
    meanwhile(lambda runs: runs.list_runs(), answer=False)
    assert refusal("cancel", "--status", "waiting") == (1, None)
    assert statuses() == {"shown": "waiting"}


@pytest.mark.slow
def test_a_terminal_is_asked():
    fill({"shown": "pay"})
    with Terminal(AR, "runs", "cancel", "--status", "waiting") as terminal:
        terminal.expect("shown")
        terminal.expect("Cancel 1 Run? [y/N]")
        fill({"later": "pay"})
        terminal.type("y\n")
        assert terminal.exit_code() == 0
    assert statuses() == {"later": "waiting", "shown": "canceled"}
