"""`ar runs check`, and what the commands say about Runs that are blocked or asleep."""

import asyncio
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from purra import ModelError, Run, SqliteRepository
from purra.operations.timeline import read_timeline
from tests import ROOT
from tests.cli import troubles
from tests.cli.command import agent, ar, ar_process, started, submit
from tests.cli.troubles import target, weather_is
from tests.models.provider import Provider
from tests.support import agent_of, first, working

DB = "--db", "runs.db"
OWN_STORE = """
from purra.repositories import open_repository
from tests.stored import scenes

same = scenes.build(open_repository({!r}), [])
changed = same.replace(tools=[])
"""


def data(*arguments):
    return json.loads(ar("runs", *arguments, *DB, "--json").stdout)


def rest(agent, run_id, kind):
    """Let a worker have the Run until this event, and until it has let go."""

    async def work():
        async with SqliteRepository("runs.db") as runs, working(agent.replace(repository=runs)):
            await first(await Run.open(runs, run_id), kind)

    asyncio.run(work())


def test_check_lists_what_would_be_stranded():
    weather_is("fine")
    submit(troubles.clerk, "waits", message="pay")
    submit(troubles.clerk, "ended")
    for name in "clerk", "adopter":
        done = ar("runs", "check", target(name), *DB)
        assert (done.returncode, done.stdout, done.stderr) == (0, "No Run would be stranded.\n", "")
    done = ar("runs", "check", target("stranger"), *DB)
    [_, row] = done.stdout.splitlines()
    assert (done.returncode, row.split()[:2]) == (1, ["waits", "config_mismatch:"])
    assert data("check", target("stranger")) == [{"run_id": "waits", "reason": row[7:]}]
    assert "no Run of an Agent named 'parrot'" in ar("runs", "check", agent("parrot"), *DB).stderr


@pytest.mark.parametrize("options", [(), DB])
def test_check_leaves_an_old_store_as_it_is(options):
    fixture = ROOT / "tests/stored/sqlite-1.db"
    shutil.copy(fixture, "runs.db")
    Path("bot.py").write_text(OWN_STORE.format("runs.db"))
    assert ar("runs", "check", "bot:same", *options).returncode == 0
    done = ar("runs", "check", "bot:changed", *options)
    assert (done.returncode, "\napproval " in done.stdout) == (1, True)
    assert Path("runs.db").read_bytes() == fixture.read_bytes()


def test_check_leaves_an_old_postgresql_store_as_it_is(postgres):
    dsn = postgres.new_database()
    Path("bot.py").write_text(OWN_STORE.format(dsn))
    assert "store_missing" in ar("runs", "check", "bot:same").stderr
    postgres.restore((ROOT / "tests/stored/postgres-1.sql").read_text("utf-8"), dsn)
    done = ar("runs", "check", "bot:changed")
    assert (done.returncode, "\napproval " in done.stdout) == (1, True)
    assert postgres.sql("SELECT version FROM purra.format", dsn).strip() == "1"


def test_check_does_not_pass_without_a_store():
    Path("bot.py").write_text(OWN_STORE.format("runs.db"))
    for options in (), DB:
        done = ar("runs", "check", "bot:same", *options)
        assert (done.returncode, done.stdout, "store_missing" in done.stderr) == (1, "", True)
    assert not os.path.exists("runs.db")
    Path("runs.db").touch()
    assert (ar("runs", "check", "bot:same").returncode, os.path.getsize("runs.db")) == (1, 0)
    done = ar("runs", "check", target("clerk"))
    assert (done.returncode, "in memory" in done.stderr) == (2, True)


def test_a_blocked_run_says_why_until_it_is_adopted():
    weather_is("fine")
    submit(troubles.clerk, "run-1", start=False)
    rest(troubles.stranger, "run-1", "run.blocked")
    reason = data("show", "r")["blocked"]
    assert reason.startswith("config_mismatch: ") and data("list")[0]["blocked"] == reason
    assert f"It is blocked by {reason}\n" in ar("runs", "show", "r", *DB).stdout
    assert "blocked by config_mismatch: " in ar("runs", "list", *DB).stdout
    ar("resume", target("adopter"), "r", *DB)
    assert [(it["step"], it["outcome"], it["text"]) for it in data("show", "r")["timeline"]][
        1:3
    ] == [
        ("blocked", "unblocked", reason),
        ("adoption", None, "by version 2, with the model newer"),
    ]
    assert "NOTE" not in ar("runs", "list", *DB).stdout


def put_to_sleep():
    weather_is("busy")
    submit(troubles.clerk, "origin", start=False)
    ar("runs", "cancel", "origin", *DB)
    return json.loads(ar("retry", target("clerk"), "origin", *DB, "--json").stdout)["run_id"]


def test_a_sleeping_run_says_why_and_until_when():
    run_id = put_to_sleep()
    asleep, ended = data("list")
    assert asleep["sleep_reason"] == f"rate_limited: {troubles.HOSTILE}"
    assert data("show", run_id)["sleep_reason"] == asleep["sleep_reason"]
    assert asleep["wake_at"] and data("show", run_id)["wake_at"]
    assert (ended["wake_at"], ended["sleep_reason"]) == (None, None)
    for arguments in ["list"], ["show", run_id]:
        text = ar("runs", *arguments, *DB).stdout
        assert "asleep until " in text and ") after rate_limited: ok\\u001b" in text


@pytest.mark.slow
def test_resuming_a_sleeping_run_says_so():
    with started("resume", target("clerk"), run_id := put_to_sleep(), *DB) as process:
        assert process.stderr.readline().startswith(f"Run {run_id} is asleep until ")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert data("show", run_id)["wake_at"]


@pytest.mark.parametrize("output", ["text", "json"])
def test_pauses_sleeps_and_fallbacks_are_shown(output):
    done = ar("run", target("survivor"), "Hi", *DB, "--output", output)
    assert (done.returncode, done.stderr.count("[model] asleep until ")) == (0, 1)
    timeline = data("show", data("list")[0]["run_id"])["timeline"]
    failed = "failed (provider_error)"
    assert [
        (it["step"], it["text"].split(", until")[0], it["outcome"]) for it in timeline[1:-2]
    ] == [
        ("model", "work", failed),
        ("model", "work, by second", failed),
        ("pause", "before a retry", "done"),
        ("model", "work, by first", failed),
        ("model", "work, by second", failed),
        ("sleep", "after provider_error", "done"),
        ("model", "work, by first", failed),
        ("model", "work, by second", "done"),
    ]
    shown = ar("runs", "show", data("list")[0]["run_id"], *DB).stdout
    assert "  reply, by second\n" in shown and "work" not in shown


async def test_a_deferred_call_is_in_the_timeline():
    errors = [ModelError("rate_limited", "Later.", retryable=True, retry_after=0.5)]
    async with agent_of(lambda request: errors.pop() if errors else "Done.") as limited:
        await first(await limited.submit("One"), "model.failed")
        run = await limited.submit("Two")
        entries = await read_timeline(run, last_seq=(await run.wait()).last_seq)
    steps = [(entry.step, entry.outcome) for entry in entries[1:4]]
    assert steps == [("model", "not sent"), ("deferred", "done"), ("model", "done")]


@pytest.mark.slow
async def test_the_connections_of_a_fallback_are_closed():
    async with Provider() as down, Provider() as up:
        down.send(b'{"error": {"message": "Away."}}', status=503)
        Path("bot.py").write_text(
            "from purra import Agent\n"
            "from purra.models import Fallback, OpenAIChat\n"
            f"models = [OpenAIChat('m', base_url=url) for url in {[down.url, up.url]}]\n"
            "agent = Agent(Fallback(*models), response_presentation='direct')\n"
        )
        done = await asyncio.to_thread(ar_process, "run", "bot:agent", "Hi", PYTHONDEVMODE="1")
    assert (done.stdout, "ResourceWarning" in done.stderr) == ("Hello\n", False), done.stderr


@pytest.mark.parametrize("command", ["retry", "resume"])
def test_a_mistyped_id_does_not_migrate_the_agents_own_store(command):
    shutil.copy(ROOT / "tests/stored/sqlite-1.db", "old.db")
    Path("own_store.py").write_text(OWN_STORE.format("old.db"))
    before = Path("old.db").read_bytes()
    done = ar(command, "own_store.py:same", "typo")
    assert (done.returncode, "unknown_run" in done.stderr) == (1, True)
    assert Path("old.db").read_bytes() == before


@pytest.mark.slow
def test_a_decision_is_asked_for_while_a_sub_agent_sleeps():
    weather_is("busy")
    with started("run", target("split_boss"), "Go", *DB) as process:
        line = next(line for line in process.stderr if "ar runs approve" in line)
        [item] = data("pending")
        assert (item["tool"], item["call_id"] in line) == ("pay", True)
        process.send_signal(signal.SIGINT)
        process.communicate()
