"""`ar retry`."""

import asyncio
import json
import signal
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from purra import Budgets, SqliteRepository
from tests.cli import agents, troubles
from tests.cli.command import PATIENCE_S, agent, ar, paid, started, stored_runs, submit, until
from tests.cli.troubles import target, weather_is

CLERK = target("clerk")


@pytest.fixture(autouse=True)
def store(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")


def fail(*run_ids, message="Go"):
    """Leave Runs that have booked and then failed, and fix the model."""
    weather_is("down")
    submit(troubles.clerk, *run_ids, message=message)
    weather_is("fine")


def retry(*arguments, code=0, of=CLERK):
    done = ar("retry", of, *arguments, "--json")
    assert done.returncode == code, done.stderr
    return {line["origin"]: line for line in map(json.loads, done.stdout.splitlines())}


def shown(run_id):
    return json.loads(ar("runs", "show", run_id, "--json").stdout)


def test_a_retry_goes_on_and_repeats_no_write():
    fail("run-1")
    done = ar("retry", CLERK, "run", "run-1")
    new = stored_runs()[0].run_id
    assert (done.returncode, done.stdout) == (0, f"Run run-1 is retried as {new}: completed\n")
    assert (
        ar("retry", CLERK, "run").stdout == f"Run run-1 was already retried as {new}: completed\n"
    )
    assert (paid(), len(stored_runs())) == (["booked"], 2)
    assert (shown("run-1")["retry"], shown(new)["origin"]) == (new, "run-1")
    assert f"It was retried as Run {new}." in ar("runs", "show", "run-1").stdout
    assert "It is a retry of Run run-1." in ar("runs", "show", new).stdout


def test_failed_goes_on_from_the_latest_run_of_each_lineage():
    fail("a", "b")
    submit(agents.parrot, "another agent's", message="fail")
    weather_is("down")
    again = retry("--failed", code=1)
    assert {key: it["error"]["code"] for key, it in again.items()} == dict.fromkeys(
        "ab", "quota_exceeded"
    )
    done = ar("retry", CLERK, "a")
    assert "give the id of its retry" in done.stderr
    assert "\\u202egnp.exe" in done.stdout and done.stdout[:-1].isprintable()
    weather_is("fine")
    assert retry("--failed").keys() == {it["run_id"] for it in again.values()}
    assert (retry("--failed"), paid()) == ({}, ["booked"] * 2)


def test_a_refusal_stops_nothing_else():
    fail("bad", "good")
    with closing(sqlite3.connect("runs.db")) as db, db:
        db.execute(
            "UPDATE segments SET data = x'00' WHERE place = (SELECT min(place) FROM segments)"
        )
    submit(troubles.clerk, "done")
    submit(troubles.clerk, "unsure", message="send")
    ar("runs", "cancel", "unsure")
    submit(troubles.clerk, "waits", message="pay")
    lines = retry("bad", "done", "nope", "unsure", "waits", "good", code=1)
    assert {key: it["error"] and it["error"]["code"] for key, it in lines.items()} == {
        "bad": "store_damaged",
        "done": "run_completed",
        "nope": "unknown_run",
        "unsure": "outcome_uncertain",
        "waits": "run_active",
        "good": None,
    }
    fail("later")
    lines = retry("--failed", code=1)
    assert [(key, it["status"]) for key, it in lines.items()] == [
        ("bad", "refused"),
        ("later", "completed"),
    ]


def test_a_retry_that_waits_or_sleeps_is_left_in_the_store():
    fail("pays", message="pay")
    [waiting] = retry("pays", code=4).values()
    assert (waiting["status"], waiting["pending"][0]["tool"]) == ("waiting", "pay")
    fail("a", "b")
    weather_is("busy")
    done = ar("retry", CLERK, "--failed", "--concurrency", "1")
    assert (done.returncode, done.stdout.count(": asleep until ")) == (4, 2)
    assert "2 asleep" in done.stderr and "ar worker" in done.stderr
    assert retry("a", code=4)["a"]["sleep_reason"].startswith("rate_limited: ok")


def test_a_retry_is_left_once_all_of_its_tree_is_asleep():
    submit(troubles.busy_boss, "run-1", start=False)
    ar("runs", "cancel", "run-1")
    weather_is("busy")
    [line] = retry("run-1", code=4, of=target("busy_boss")).values()
    assert line["wake_at"] and line["sleep_reason"].startswith("rate_limited")


def test_children_and_calls_that_the_origin_began():
    submit(troubles.boss, "run-1", start=False)
    weather_is("busy")
    ar("runs", "cancel", "run-1")
    [first] = retry("run-1", code=4, of=target("boss")).values()
    [child] = [it["child_run_id"] for it in shown(first["run_id"])["timeline"] if it["timeline"]]
    assert shown(child)["sleep_reason"].startswith("rate_limited")
    ar("runs", "cancel", first["run_id"])
    refused = ar("retry", target("boss"), child)
    assert refused.returncode == 2 and f"Retry its root, {first['run_id']}." in refused.stderr

    weather_is("fine")
    [second] = retry(first["run_id"], of=target("boss")).values()
    [entry] = [it for it in shown(second["run_id"])["timeline"] if it["step"] == "child"]
    assert (entry["text"], entry["outcome"]) == ('clerk {"task":"Go"}', "done")
    assert [it["step"] for it in shown(entry["child_run_id"])["timeline"]] == [
        it["step"] for it in entry["timeline"]
    ]
    assert paid() == ["booked"]


def test_a_child_that_ended_in_the_origin_can_still_be_shown():
    weather_is("fine")
    submit(troubles.paying_boss, "run-1")
    [child] = [it["child_run_id"] for it in shown("run-1")["timeline"] if it["timeline"]]
    ar("runs", "cancel", "run-1")
    new = retry("run-1", code=4, of=target("paying_boss"))["run-1"]["run_id"]
    done = ar("runs", "show", child.replace("run-1", new))
    assert (
        done.returncode,
        "Its steps are in the original Run, of which its root is a retry." in done.stdout,
    ) == (0, True)
    assert ar("runs", "show", new).returncode == 0


def test_the_timeline_of_a_retry_names_an_inherited_call():
    weather_is("fine")
    submit(troubles.clerk, "run-1", message="pay")
    ar("runs", "cancel", "run-1")
    new = retry("run-1", code=4)["run-1"]["run_id"]
    steps = [(it["step"], it["text"]) for it in shown(new)["timeline"]]
    assert steps[1:] == [("run", "goes on from Run run-1"), ("approval", 'pay {"to":"Ann"}')]


def test_fresh_budgets():
    async def overspend():
        async with (
            SqliteRepository("runs.db") as runs,
            troubles.clerk.replace(repository=runs) as it,
        ):
            await (await it.submit("Go", budgets=Budgets(None, max_model_calls=1))).wait()

    weather_is("fine")
    asyncio.run(overspend())
    done = ar("retry", CLERK, "--failed")
    assert (done.returncode, "--fresh-budgets" in done.stderr) == (1, True)
    assert retry("--failed", "--fresh-budgets", of=target("penniless"), code=2) == {}
    assert [it["status"] for it in retry("--failed", "--fresh-budgets").values()] == ["completed"]


def test_since_goes_by_when_a_run_ended():
    weather_is("fine")
    submit(troubles.clerk, "began early", start=False)
    fail("ended early")
    time.sleep(0.002)  # a journal's times are rounded
    between = datetime.now(UTC).isoformat()
    time.sleep(0.002)
    weather_is("down")
    ar("resume", CLERK, "began")
    weather_is("fine")
    with closing(sqlite3.connect("runs.db")) as db, db:  # as a reconcile after the end would
        db.execute("UPDATE runs SET updated_at = ?", [time.time()])
    assert list(retry("--failed", "--since", between)) == ["began early"]
    assert retry("--failed", "--since", "0s") == {}
    assert list(retry("--failed", "--since", "1h30m")) == ["ended early"]


@pytest.fixture
def oslo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("since", "cause"),
    [
        ("2", "no unit"),
        ("20250101", "no unit"),
        ("", "neither"),
        ("2M", "neither"),
        ("-2h", "neither"),
        ("01/02/2025", "neither"),
        ("2025-01-01+02:00", "neither"),
        ("2025-13-01", "month"),
        ("9" * 400 + "d", "too long ago"),
        ("2999-01-01", "future"),
        ("2025-10-26T02:30", "needs an offset"),
        ("2025-03-30 02:30", "needs an offset"),
    ],
)
def test_a_bad_since_is_explained(oslo, since, cause):
    done = ar("retry", CLERK, "--failed", f"--since={since}")
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)


@pytest.mark.parametrize("arguments", [[], ["a", "--failed"], ["a", "--since", "2h"], [""], ["a"]])
def test_a_usage_error_retries_nothing(arguments):
    fail("a1", "a2")
    assert (ar("retry", CLERK, *arguments).returncode, len(stored_runs())) == (2, 2)


def test_it_needs_a_store(monkeypatch):
    assert "store_missing" in ar("retry", CLERK, "--failed").stderr
    monkeypatch.delenv("PURRA_DB")
    assert ar("retry", agent("parrot"), "--failed").returncode == 2


def test_many_pages_of_runs_are_retried_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("purra.operations.selection._PAGE", 7)
    fail(*map(str, range(20)))
    assert len(retry("--failed", "--concurrency", "3")) == len(paid()) == 20
    assert int(Path("peak").read_text()) <= 3


def test_a_run_that_is_deleted_between_two_pages_does_not_stop_the_rest(monkeypatch):
    monkeypatch.setattr("purra.operations.selection._PAGE", 2)
    fail(*"abcd")
    list_runs, to_delete = SqliteRepository.list_runs, ["c"]

    async def delete_first(self, **options):
        if options.get("after") in to_delete:
            await self.delete(to_delete.pop())
        return await list_runs(self, **options)

    monkeypatch.setattr(SqliteRepository, "list_runs", delete_first)
    assert sorted(retry("--failed")) == [*"abd"]
    assert not to_delete


@pytest.mark.slow
def test_ctrl_c_lets_a_write_end_and_starts_no_more():
    fail("a", "b", message="wire")
    with started("retry", CLERK, "--failed", "--concurrency", "1") as process:
        until(lambda: "wired" in paid())
        process.send_signal(signal.SIGINT)
        assert "Handing" in process.stderr.readline()
        Path("go").touch()
        out, _ = process.communicate(timeout=PATIENCE_S)
    new, _, _ = stored_runs()
    assert (process.returncode, out) == (130, f"Run a is retried as {new.run_id}: running\n")
    assert ar("resume", CLERK, new.run_id).stdout == "Done.\n"
    assert (list(retry("--failed")), paid().count("wired")) == (["b"], 2)


def test_failed_skips_a_run_whose_session_has_moved_on():
    async def converse():
        async with (
            SqliteRepository("runs.db") as runs,
            troubles.clerk.replace(repository=runs) as it,
        ):
            for run_id, weather in ("first", "down"), ("second", "fine"):
                weather_is(weather)
                await (await it.submit("Go", run_id=run_id, session="s")).wait()

    asyncio.run(converse())
    done = ar("retry", CLERK, "--failed")
    assert (done.returncode, "1 skipped" in done.stderr) == (0, True)
    assert retry("first", code=1)["first"]["error"]["code"] == "session_moved_on"
