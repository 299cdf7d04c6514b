"""Pages of a varied fleet are right, and cost no more in a larger one. Nothing is timed."""

import random
import sqlite3

import asyncpg
import msgspec
import pytest

from benchmarks import fleet
from purra import Pending
from purra.repositories import Summary, open_repository
from purra.testing.repository_suite.steps import new_run, store

SMALL, LARGE = 8000, 20_000
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int FROM pg_class
    WHERE relnamespace = 'purra'::regnamespace
"""


@pytest.fixture(scope="module")
def fleets():
    return [fleet.fleet(SMALL), fleet.fleet(LARGE)]


async def what_grows(fleets, locations, work, slack):
    """The questions for which the larger store adds half as much again to the list `work`.

    `slack` allows for the first stretch of an index, which the smaller store may not fill.
    """
    costs = []
    for members, location in zip(fleets, locations, strict=True):
        costs.append({})
        async with open_repository(location) as repository:
            for name, question in (fleet.questions(members) | fleet.SEARCHES).items():
                work.clear()
                page = await question.ask(repository)
                costs[-1][name] = sum(work)
                if members is fleets[0]:
                    assert [it.run_id for it in page] == question.answer(members), name
    small, large = costs
    return {name for name in small if large[name] > 1.5 * small[name] + slack}


async def check_random_pages(members, location):
    """The filters of any two questions combine, and a page may begin anywhere."""
    rng, questions = random.Random(1), [*(fleet.questions(members) | fleet.SEARCHES).values()]
    async with open_repository(location) as repository:
        for _ in range(60):
            first, second = rng.sample(questions, 2)
            labels = second.filters.get("labels", {}) | first.filters.get("labels", {})
            if first.method == "pending":
                filters, after = {}, rng.choice(members[::10])
            else:
                filters, after = second.filters | first.filters, rng.choice(members)
            filters["labels"] = labels
            question = fleet.Question(first.method, filters, rng.choice([None, after]))
            page = await question.ask(repository)
            assert [it.run_id for it in page] == question.answer(members), question


async def test_two_labels_find_the_pending_items_of_runs_that_do_not_wait(repository):
    labels = {"plan": "gold", "tenant": "a"}
    for status in "failed", "waiting", "running":
        item = Pending(run_id=status, kind="uncertain", call_id="call", tool="pay", arguments={})
        summary = Summary(status, msgspec.json.encode([item]))
        await store(repository, new_run(status, labels=labels), summary)
    found = await repository.pending(labels=labels)
    assert [item.run_id for item in found] == ["failed", "waiting", "running"]


@pytest.mark.slow
async def test_pages_on_sqlite(fleets, tmp_path, monkeypatch):
    paths = [str(tmp_path / name) for name in ("small.db", "large.db")]
    for path, members in zip(paths, fleets, strict=True):
        await fleet.fill_sqlite(path, members)
    await check_random_pages(fleets[0], paths[0])
    hundreds_of_steps, connect = [], sqlite3.connect

    def counted(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)
    assert await what_grows(fleets, paths, hundreds_of_steps, 10) == set(fleet.SEARCHES)


async def test_pages_on_postgres(fleets, postgres, postgres_dsn, request, monkeypatch):
    dsns = [postgres_dsn, postgres.new_database()]
    request.addfinalizer(lambda: postgres.recycle(dsns[1]))
    for dsn, members in zip(dsns, fleets, strict=True):
        await fleet.fill_postgres(dsn, members, analysed_at=0)
    await check_random_pages(fleets[0], dsns[0])
    rows_read, fetch = [], asyncpg.Connection.fetch

    async def counted(db, query, *values):
        async with db.transaction():  # outside one, the counts may be handed in at any moment
            before = await db.fetchval(ROWS_READ)
            rows = await fetch(db, query, *values)
            rows_read.append(await db.fetchval(ROWS_READ) - before)
        return rows

    monkeypatch.setattr(asyncpg.Connection, "fetch", counted)
    for statistics, plans in ("SELECT", "custom"), ("ANALYZE", "generic"):
        for dsn in dsns:
            postgres.sql(statistics, dsn)
        forced = [f"{dsn}?plan_cache_mode=force_{plans}_plan" for dsn in dsns]
        assert await what_grows(fleets, forced, rows_read, 300) == set(fleet.SEARCHES), plans
