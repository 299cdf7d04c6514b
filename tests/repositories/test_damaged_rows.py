"""One damaged column spoils only its own field, says so, and leaves the Run there to be deleted."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from purra import Agent, Budgets, Run, tool
from purra.repositories import Summary
from purra.testing import ScriptedModel, call
from purra.testing.repository_suite.steps import new_run, store

EPOCH = datetime.fromtimestamp(0, UTC)
LABELS = {"plan": "gold", "tenant": "a"}
NOT_UTF_8 = "CAST(x'ff' AS TEXT)"
STAND_INS = {
    "labels": {"labels": {}},
    "usage": {"usage": None},
    "error_code": {"error_code": None},
    "blocked": {},
    "agent": {"agent": ""},
    "created_at": {"created_at": EPOCH},
    "updated_at": {"updated_at": EPOCH},
    "seq": {"last_seq": 0},
    "priority": {"priority": 0},
}
# A column of SQLite's can hold a value of any type.
DAMAGE = [
    *(("sqlite", column, NOT_UTF_8) for column in STAND_INS),
    *(("sqlite", "usage", value) for value in ("7", "x''", "'[]'", """'{"cost":"x"}'""")),
    ("sqlite", "labels", """'{"tenant":1}'"""),
    ("sqlite", "error_code", "7"),
    ("sqlite", "created_at", "1e300"),
    ("postgres", "labels", "'{'"),
    ("postgres", "usage", "'{'"),
    ("postgres", "error_code", r"'\xff'"),
    ("postgres", "created_at", "'NaN'"),
    ("postgres", "updated_at", "'Infinity'"),
]
on_disk = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def damage(location, request):
    def update(column, value):
        statement = f"UPDATE runs SET {column} = {value} WHERE run_id = 'bad'"
        if isinstance(location, str):
            request.getfixturevalue("postgres").sql(f"SET search_path=purra; {statement}", location)
        else:
            with closing(sqlite3.connect(location)) as db, db:
                db.execute(statement)

    return update


@tool(policy="confirm")
async def refund() -> str:
    return "refunded"


async def wait_for_approval(repository, *run_ids):
    model = ScriptedModel(lambda request: call("refund"))
    async with Agent(model, tools=[refund], repository=repository, budgets=Budgets(None)) as agent:
        for run_id in run_ids:
            await (await agent.submit("Refund it.", run_id=run_id, labels=LABELS)).wait()


async def cancel_and_delete(repository):
    await (run := await Run.open(repository, "bad")).cancel()
    assert (await run.snapshot()).status == "canceled"
    await repository.delete("bad")
    assert "bad" not in [info.run_id for info in await repository.list_runs()]


@pytest.mark.parametrize(("location", "column", "value"), DAMAGE, indirect=["location"])
async def test_a_damaged_column_is_named_in_every_listing(
    repository, damage, caplog, column, value
):
    for run_id in "old", "bad", "new":
        await store(repository, new_run(run_id, session="chat", labels=LABELS), Summary("failed"))
    new, bad, old = await repository.list_runs()
    damage(column, value)
    problem = f"store_damaged: Its stored {column} cannot be read."
    expected = [new, replace(bad, blocked=problem, **STAND_INS[column]), old]
    for filters in {}, {"labels": LABELS}, {"labels": LABELS, "session": "chat"}:
        assert await repository.list_runs(**filters) == expected
    assert await repository.list_holders("chat") == expected
    assert f"Run 'bad' is listed in part. {problem}" in caplog.messages
    if column not in ("agent", "seq"):  # which a deletion needs, to find the Run's copies
        await repository.delete("bad")
        assert await repository.list_runs() == [new, old]


@on_disk
async def test_damage_does_not_hide_why_a_run_is_blocked(repository, damage):
    await store(repository, new_run("bad"), Summary("running", blocked="config_mismatch: Tools."))
    damage("status", "'runnimg'")
    damage("usage", "'{'")
    [info] = await repository.list_runs()
    assert (info.status, info.blocked) == (
        "running",
        "config_mismatch: Tools. store_damaged: Its stored status and usage cannot be read.",
    )


@on_disk
async def test_a_waiting_run_with_damaged_labels_can_be_canceled(repository, damage):
    await wait_for_approval(repository, "bad")
    damage("labels", "'{'")
    assert [item.run_id for item in await repository.pending(labels=LABELS)] == ["bad"]
    await cancel_and_delete(repository)


@pytest.mark.parametrize(
    ("location", "value"),
    [("sqlite", NOT_UTF_8), ("sqlite", "7"), ("sqlite", "'[{}]'"), ("postgres", "'['")],
    indirect=["location"],
)
async def test_damaged_pending_items_are_reported_and_hide_no_others(
    repository, damage, caplog, value
):
    await wait_for_approval(repository, "old", "bad", "new")
    old, bad, new = await repository.pending()
    damage("pending", value)
    for labels in None, LABELS:
        assert await repository.pending(labels=labels) == [old, new]
        for after in old, bad:
            assert await repository.pending(labels=labels, limit=1, after=after) == [new]
    assert "Run 'bad' is left out. store_damaged" in caplog.text
    assert [*(await (await Run.open(repository, "bad")).snapshot()).pending] == [bad]
    await cancel_and_delete(repository)
