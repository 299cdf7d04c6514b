"""Cost in `ar runs list` and `show`, `ar runs usage`, `--max-cost`, and sleeping on a quota."""

import asyncio
import json
import re
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from purra import Budgets, Hooks, Quota, Setup, SqliteRepository
from purra.process import clock
from purra.testing import ScriptedModel
from tests import ROOT
from tests.cli import trips
from tests.cli.command import PATIENCE_S, ar, started, stored_runs, submit, until
from tests.cli.trips import store, target, travel
from tests.support import agent_of


@pytest.fixture(autouse=True)
def db(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")


def data(*arguments, code=0):
    done = ar("runs", *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def rows(by, *arguments):
    """By name: the Runs, the calls, the cost, and the Runs whose cost is unknown."""
    return {
        it["name"]: (it["runs"], it["model_calls"], it["cost"], it["unknown_cost_runs"])
        for it in data("usage", "--by", by, *arguments)["groups"]
    }


def sql(statement):
    with closing(sqlite3.connect("runs.db")) as db, db:
        db.execute(statement)


def test_list_and_show_tell_cost_from_an_estimate_and_from_unknown():
    store(trips.mixed, "unknown", "intern")
    store(travel, "died", "email die")
    listed = {it["run_id"]: it["usage"] for it in data("list")}
    estimate = listed["died"]["estimated_cost"]
    assert (listed["died"]["cost"], listed["unknown"]["cost"]) == ("0.0045", None)
    header, died, unknown = (line.split() for line in ar("runs", "list").stdout.splitlines())
    assert header[5:8] == ["SESSION", "COST", "ESTIMATED"]
    assert (died[7:9], unknown[7:8]) == (["0.0045", estimate], ["unknown"])
    assert f"Cost: 0.0045, and an estimated {estimate} for" in ar("runs", "show", "died").stdout
    calls = [it for it in data("show", "died")["timeline"] if it["step"] == "model"]
    assert [(it["cost"], it["estimated_cost"]) for it in calls] == [
        ("0.0045", None),
        (None, estimate),
    ]
    text = ar("runs", "show", "unknown").stdout
    assert "Cost: unknown.\n" in text and re.search(r"\| model .* out +unknown +done", text)


def test_small_amounts_are_plain_strings_everywhere():
    run_id = "run"
    store(trips.scout, run_id, "pay")
    printed = [ar("runs", "cancel", run_id, "--json")]
    printed.append(ar("resume", target("scout"), run_id, "--output", "json"))
    for arguments in ["list"], ["show", run_id], ["events", run_id, "--private"], ["usage"]:
        printed += ar("runs", *arguments), ar("runs", *arguments, "--json")
    for done in printed:
        assert "0.0000005" in done.stdout and "E-" not in done.stdout, done.args
        assert not re.search(r'cost": ?[0-9]', done.stdout)


def test_text_that_looks_like_an_amount_is_left_alone():
    store(trips.scout, "run", "5E-7")
    events = ar("runs", "events", "run", "--private", "--json").stdout
    assert '"5E-7"' in events and '"cost":"0.0000005"' in events


def test_each_call_counts_once_under_its_own_model():
    store(travel, "team", "scout", labels={"tenant": "a"})
    store(trips.spare, "spare", "email", labels={"tenant": "a"})
    store(trips.mixed, "partly known", "intern", labels={"tenant": "b"})
    store(travel, "failed", "scout fail")
    Path("mended").touch()
    assert ar("retry", target("travel"), "failed").returncode == 0
    submit(travel, "unbegun", start=False)
    assert list(rows("model").items()) == [
        ("large", (4, 8, "0.0315", 0)),
        ("small", (3, 8, "0.000004", 0)),
        ("down", (1, 2, "0", 0)),
        ("unpriced", (1, 3, "0", 1)),
        (None, (1, 0, "0", 0)),
    ]
    assert rows("label:tenant") == {
        "a": (2, 9, "0.0090025", 0),
        "b": (1, 5, "0.009", 1),
        None: (3, 7, "0.0135015", 0),
    }
    assert rows("agent", "--agent", "travel", "--status", "failed") == {
        "travel": (1, 5, "0.0045015", 0)
    }
    totals = [data("usage", "--by", by)["total"] for by in ("agent", "model", "label:tenant")]
    assert totals[0] == totals[1] == totals[2]
    assert totals[0]["model_calls"] == sum(it.usage.model_calls for it in stored_runs())
    table = [line.split() for line in ar("runs", "usage", "--by", "model").stdout.splitlines()]
    assert table[4] == ["unpriced", "1", "3", "3000", "300", "unknown", "0", "1"]
    assert table[-1] == ["(total)", "6", "21", "18000", "1800", "0.031504+", "0", "1"]


def test_an_attempt_that_died_is_kept_apart():
    async def cancel_in_a_call():
        asked = asyncio.Event()

        async def hang():
            asked.set()
            await asyncio.Event().wait()

        model = ScriptedModel([["Half", hang]], price=trips.DEAR)
        async with (
            SqliteRepository("runs.db") as runs,
            travel.replace(model=model, repository=runs) as stored,
        ):
            run = await stored.submit("Go", budgets=Budgets(None, max_cost="1"))
            await asked.wait()
            await run.cancel()
            return await run.wait()

    run = asyncio.run(cancel_in_a_call())
    [call] = [it for it in data("show", run.run_id)["timeline"] if it["step"] == "model"]
    assert Decimal(call["estimated_cost"]) == run.usage.estimated_cost
    for by in "agent", "model":
        total = data("usage", "--by", by)["total"]
        assert total["cost"] == "0"
        assert Decimal(total["estimated_cost"]) == run.usage.estimated_cost > 0


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ("x'00'", "store_damaged"),
        ("CAST(replace(data, 'run.started', 'run.novel') AS BLOB)", "run_too_new"),
        ("CAST(replace(data, 'run.configured', 'run.guarded') AS BLOB)", "store_damaged"),
    ],
)
def test_an_unreadable_run_stops_nothing_else(damage, code):
    submit(travel, "bad", "good", message="email")
    sql(f"UPDATE segments SET data = {damage} WHERE place = (SELECT min(place) FROM segments)")
    report = data("usage", "--by", "model", code=1)
    assert (report["unreadable"], report["total"]["runs"]) == (["bad"], 1)
    assert f"error [{code}]: Run bad is not" in ar("runs", "usage", "--by", "model").stderr
    assert rows("agent") == {"travel": (2, 4, "0.018", 0)}  # for which no journal is read


def test_paging_survives_the_deletion_of_the_last_run_of_a_page(monkeypatch):
    submit(travel, *"abcde", message="email")
    list_runs = SqliteRepository.list_runs

    async def delete_first(self, *, after, **filters):
        if after == "d":
            await self.delete("d")
        return await list_runs(self, after=after, **filters)

    monkeypatch.setattr("purra.operations.selection._PAGE", 2)
    monkeypatch.setattr(SqliteRepository, "list_runs", delete_first)
    assert rows("model") == {"large": (5, 10, "0.045", 0)}


def test_since_goes_by_when_a_run_started():
    store(travel, "early", "pay")
    between = datetime.now(UTC).isoformat()
    ar("runs", "approve", "early")
    ar("resume", target("travel"), "early")
    assert ar("runs", "usage", "--since", between).stdout == "No Runs.\n"
    store(trips.scout, "late", "email")
    assert list(rows("agent", "--since", between)) == ["scout"]
    assert list(rows("agent", "--since", "1h")) == ["travel", "scout"]


def test_an_old_store_is_added_up_and_left_as_it_was():
    old = Path(__file__).parents[2] / "stored" / "sqlite-1.db"
    shutil.copy(old, "runs.db")
    by_model = data("usage", "--by", "model")
    assert (
        by_model["total"] == data("usage", "--by", "label:tenant", "--since", "2001-01-01")["total"]
    )
    assert by_model["total"]["runs"] == 14 and by_model["total"]["unknown_cost_runs"]
    assert all(it["name"] or not it["model_calls"] for it in by_model["groups"])
    assert "unknown" in ar("runs", "list").stdout
    assert Path("runs.db").read_bytes() == old.read_bytes()


def test_bad_options_are_explained():
    store(travel, "run", "fail")
    usage, retry = ["runs", "usage"], ["retry", target("travel"), "run"]
    for arguments, cause in (
        ([*usage, "--by", "tenant"], "label:NAME"),
        ([*usage, "--by", "label:"], "label:NAME"),
        ([*usage, "--since", "2"], "no unit"),
        ([*usage, "--status", "done"], "status"),
        ([*retry, "--max-cost", "1,50"], "--max-cost must be an amount such as '2.50'"),
        ([*retry, "--max-cost", "$5"], "no currency sign"),
        ([*retry, "--max-cost", "-1"], "--max-cost cannot be negative"),
    ):
        done = ar(*arguments)
        assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
    assert len(stored_runs()) == 1


def test_max_cost_replaces_only_the_ceiling():
    def retry(*options):
        done = ar("retry", target("travel"), "--failed", *options, "--json")
        return json.loads(done.stdout)["error"], done.stderr

    store(travel, "run", "email " * 3, budgets=Budgets(None, max_tool_calls=2, max_cost="0.001"))
    error, advice = retry()
    assert "max_cost" in error["message"] and "--max-cost" in advice
    assert "max_tool_calls=2" in retry("--max-cost", "5")[0]["message"]
    assert "max_cost=0.002" in retry("--fresh-budgets", "--max-cost", "0.002")[0]["message"]
    assert "max_cost=0.002" in retry("--fresh-budgets")[0]["message"]
    assert retry("--fresh-budgets", "--max-cost", "5")[0] is None


@pytest.mark.slow
def test_a_run_that_sleeps_on_a_quota_says_so_and_counts_what_it_has_spent(new_month):
    Path("capped.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from purra.process import clock\n"
        "from tests.cli.trips import capped\n"
        f"clock.ahead_s = {clock.ahead_s}\n"
    )
    with started("run", "capped.py:capped", "email") as process:
        lines = []
        while "The Run tries again" not in (line := process.stderr.readline()):
            assert line, lines
            lines.append(line)
        assert "until the quota has room" in line
        assert lines[-2].endswith("after shared_quota_spent\n")
        assert "(requests=1 per month) has too little left" in lines[-1]
        until(lambda: data("list")[0]["wake_at"])  # the store learns of it just after the event
        [listed] = data("list")
        assert (listed["status"], listed["usage"]["cost"]) == ("running", "0.0000005")
        assert listed["sleep_reason"].startswith("shared_quota_spent: the quota 'acme")
        *_, refused, sleep = data("show", listed["run_id"])["timeline"]
        assert (refused["outcome"], "the quota 'acme" in refused["text"]) == ("not sent", True)
        assert sleep["text"].startswith("after shared_quota_spent, until")
        assert rows("agent")["scout"] == rows("model")["small"] == (1, 1, "0.0000005", 0)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 130


def test_show_says_why_a_quota_could_never_fit_a_call():
    quota = Quota("tiny", per="month", tokens=10)
    hooks = Hooks(setup=lambda _: Setup(quotas=[quota]))

    async def refused():
        async with (
            SqliteRepository("runs.db") as runs,
            agent_of(["Hi."], hooks=hooks, repository=runs) as agent,
        ):
            await (await agent.submit("Hi", run_id="small")).wait()

    asyncio.run(refused())
    shown = ar("runs", "show", "small", "--db", "runs.db").stdout
    assert "Error [shared_quota_spent]" in shown
    assert "the quota 'tiny'" in shown
    assert "Limits.reserved_tokens" in shown
