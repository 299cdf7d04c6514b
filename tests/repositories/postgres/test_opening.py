"""DSNs, the schema, and event loops."""

import asyncio
import traceback

import pytest

from purra import PostgresRepository, PurraError
from purra.repositories import open_repository
from purra.testing.repository_suite.steps import new_run, owned, refused, start
from tests.servers import free_port
from tests.support import run_script


@pytest.mark.parametrize(
    ("dsn", "code"),
    [
        ("postgresql://purra:hush@127.0.0.1:{unused}/runs", "storage_failed"),
        ("postgresql://nobody:hush@127.0.0.1:{port}/postgres", "storage_failed"),
        ("postgres://purra:hush@127.0.0.1:{port}/absent", "store_missing"),
        ("postgresql://127.0.0.1:{port}/absent?user=purra&password=hush", "store_missing"),
        ("postgresql://purra:hush@127.0.0.1:{port}/runs?sslmode=hush", "invalid_argument"),
        ("postgresql://purra@127.0.0.1:{port}/runs?password=a&hush", "invalid_argument"),
        ("postgresql://purra:hush@127.0.0.1:99999/runs", "invalid_argument"),
        ("postgresql://purra:1/hush@127.0.0.1:{port}/runs", "invalid_argument"),
        ("postgresql://purra:a@hush@127.0.0.1:{port}/runs", "invalid_argument"),
        ("postgresql://purra:hush#@127.0.0.1:{port}/runs", "invalid_argument"),
        ("postgresql://purra:hush", "invalid_argument"),
        ("host=127.0.0.1 password=hush", "invalid_argument"),
    ],
)
async def test_a_wrong_dsn_fails_without_its_password(postgres, caplog, dsn, code):
    with pytest.raises(PurraError) as caught:
        repository = PostgresRepository(dsn.format(port=postgres.port, unused=free_port()))
        assert "hush" not in repr(repository)
        await repository.list_runs()
    assert caught.value.code == code
    error = caught.value
    while error:
        assert "hush" not in "".join(traceback.format_exception(error)) + caplog.text
        error = error.__context__


async def test_a_worker_does_not_wait_on_a_wrong_dsn():
    repository = PostgresRepository(f"postgresql://purra@127.0.0.1:{free_port()}/runs")
    with refused("storage_failed"):
        await repository.claim_next("agent", 1, limit=1, skip_configs=())
    await repository.aclose()


async def test_a_store_is_not_made_unless_asked(postgres, postgres_dsn):
    with refused("store_missing"):
        await open_repository(postgres_dsn, create=False).list_runs()
    assert postgres.sql("SELECT to_regnamespace('purra')", postgres_dsn) == ""


async def test_many_may_make_the_store_at_once(postgres_dsn):
    async def join(run_id):
        async with open_repository(postgres_dsn) as repository:
            await start(repository, new_run(run_id))

    await asyncio.gather(*map(join, "abcdefghij"))
    async with open_repository(postgres_dsn, create=False) as repository:
        assert len(await repository.list_runs()) == 10


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ("UPDATE purra.format SET version = 999", "store_too_new"),
        ("DROP TABLE purra.format", "not_a_store"),
        ("DROP TABLE purra.runs", "store_damaged"),
    ],
)
async def test_a_store_that_cannot_be_read_is_refused(postgres, postgres_dsn, change, code):
    async with PostgresRepository(postgres_dsn):
        postgres.sql(change, postgres_dsn)
    with refused(code):
        async with PostgresRepository(postgres_dsn) as repository:
            await repository.list_runs()


async def test_commits_are_shared_and_synced_on_few_connections(postgres, postgres_dsn):
    async with PostgresRepository(f"{postgres_dsn}?synchronous_commit=off") as repository:
        postgres.sql(
            "ALTER TABLE purra.segments ADD s text DEFAULT current_setting('synchronous_commit')",
            postgres_dsn,
        )
        leases = await asyncio.gather(*(start(repository, new_run(f"r{n}")) for n in range(300)))
        assert all(await asyncio.gather(*(repository.append(owned(one, 1)) for one in leases)))
        await asyncio.gather(*(repository.head(lease.run_id) for lease in leases))
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        assert int(postgres.sql(query, postgres_dsn)) <= 7  # with psql's own
    query = "SELECT count(DISTINCT xmin::text), min(s) FROM purra.segments"
    assert postgres.sql(query, postgres_dsn) == "2|on"
    assert postgres.sql("SELECT count(*) FROM purra.receipts", postgres_dsn) == "0"
    for call in repository.head("r0"), repository.claim("r0", 1):
        with refused("closed"):
            await call


def test_it_serves_one_loop_after_another_and_need_not_be_closed(postgres_dsn):
    source = """
        import asyncio, gc, sys, warnings
        from purra import Agent, Budgets, PostgresRepository
        from purra.testing import ScriptedModel

        warnings.simplefilter("always")
        runs = PostgresRepository(sys.argv[1])

        async def main():
            agent = Agent(ScriptedModel(["Hi."] * 2), repository=runs)
            await (await agent.submit("Go.", budgets=Budgets(None))).result()
            print(len(await runs.list_runs(status="completed")))

        for _ in range(3):
            asyncio.run(main())
            gc.collect()
    """
    done = run_script(source, postgres_dsn)
    assert (done.stdout.split(), done.stderr) == (["1", "2", "3"], "")


def test_without_its_extra_it_says_what_to_install():
    source = """
        import sys
        sys.modules["asyncpg"] = None
        from purra import *
        from purra import PostgresRepository
    """
    assert 'pip install ".[postgres]"' in run_script(source).stderr
