"""A real PgBouncer, in each of its modes."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from purra import PostgresRepository, PurraError
from purra.repositories.postgres import notices, pooler
from purra.testing.repository_suite.quotas import charged, reserve, tokens
from purra.testing.repository_suite.steps import LONG_S, new_run, owned, refused, start
from tests.pgbouncer_server import PgBouncer, can_keep_prepared_statements
from tests.support import until

REMEDY = "direct URL, or the pooler's in session mode"


@asynccontextmanager
async def connected(dsn):
    db = await asyncpg.connect(dsn, statement_cache_size=0)
    try:
        yield db
    finally:
        await db.close()


async def fill_the_pool(dsn, sessions):
    clients = [await asyncpg.connect(dsn) for _ in range(sessions)]
    for statement in "BEGIN", "COMMIT":
        for client in clients:
            await client.execute(statement)
    for client in clients:
        await client.close()


async def commits_are_made_and_heard(dsn):
    async with PostgresRepository(dsn) as writer, PostgresRepository(dsn) as reader:
        leases = await asyncio.gather(*(start(writer, new_run(f"r{n}")) for n in range(20)))
        heads = await asyncio.gather(*(reader.head(lease.run_id) for lease in leases))
        assert [head.seq for head in heads] == [1] * 20
        heard = []
        reader.watch("r0", lambda seq, segment: heard.append(seq))
        await until(lambda: heard)
        assert await writer.append(charged(owned(leases[0], 1), reserve(1, 3)))
        assert await tokens(reader) == (0, 3)
        async with asyncio.timeout(20):
            await until(lambda: 2 in heard)


@pytest.fixture(autouse=True)
def no_backstop(monkeypatch):
    monkeypatch.setattr(notices, "CHECK_S", LONG_S)


async def test_session_mode_works(postgres_dsn, caplog):
    query = "pgbouncer=true&connect_timeout=5&keepalives=1&tcp_user_timeout=9000&application_name=a"
    with PgBouncer(postgres_dsn, pool_mode="session") as bouncer:
        await commits_are_made_and_heard(f"{bouncer.dsn}?{query}")
    assert caplog.text == ""


@pytest.mark.parametrize("limit", ["default_pool_size", "max_client_conn"])
async def test_session_mode_needs_no_room_for_the_test(postgres_dsn, monkeypatch, limit):
    monkeypatch.setattr(pooler, "_PATIENCE_S", 0.2)
    with PgBouncer(postgres_dsn, pool_mode="session", **{limit: 1}) as bouncer:
        async with PostgresRepository(bouncer.dsn) as repository:
            assert await repository.list_runs() == []


@pytest.mark.parametrize(
    ("mode", "round_robin", "sessions"),
    [
        ("transaction", 0, 0),
        ("transaction", 0, 3),
        ("transaction", 1, 2),
        ("transaction", 1, 3),
        ("statement", 0, 0),
    ],
)
async def test_a_pooler_that_loses_statements_is_refused_at_opening(
    postgres, postgres_dsn, mode, round_robin, sessions
):
    with PgBouncer(postgres_dsn, pool_mode=mode, server_round_robin=round_robin) as bouncer:
        await fill_the_pool(bouncer.dsn, sessions)
        for _ in range(3):
            with pytest.raises(PurraError, match=REMEDY) as caught:
                await PostgresRepository(bouncer.dsn).__aenter__()
            assert caught.value.code == "storage_failed"
        async with connected(bouncer.dsn) as neighbour:
            assert await neighbour.fetchval("SHOW enable_seqscan") == "on"
    assert postgres.sql("SELECT to_regnamespace('purra')", postgres_dsn) == ""


async def test_a_busy_pooler_is_refused_too(postgres_dsn):
    async def chatter(db):
        while not done:
            await db.execute("SELECT")

    with PgBouncer(postgres_dsn, pool_mode="transaction", default_pool_size=4) as bouncer:
        async with connected(bouncer.dsn) as one, connected(bouncer.dsn) as two:
            done, others = False, asyncio.gather(chatter(one), chatter(two))
            try:
                for _ in range(10):
                    with pytest.raises(PurraError, match=REMEDY):
                        await PostgresRepository(bouncer.dsn).list_runs()
            finally:
                done = True
                await others


@pytest.fixture
def keeping_statements(monkeypatch):
    """The settings under which PgBouncer loses no prepared statement."""
    if can_keep_prepared_statements():
        return {"max_prepared_statements": 200, "server_round_robin": 1}
    # An older one cannot, but with one session and one process it has no chance to lose any.
    monkeypatch.setattr(pooler, "_use_prepared_statements", lambda *clients: asyncio.sleep(0))
    return {"default_pool_size": 1}


async def test_transaction_mode_works_if_statements_are_kept(
    postgres, postgres_dsn, keeping_statements, caplog
):
    async with PostgresRepository(postgres_dsn):
        name = postgres_dsn.rpartition("/")[2]
        postgres.sql(
            f"ALTER DATABASE {name} SET synchronous_commit = off;"
            f"ALTER DATABASE {name} SET default_transaction_isolation = serializable;"
            "ALTER TABLE purra.segments ADD settings text DEFAULT "
            "current_setting('synchronous_commit') || ', ' || current_setting('lock_timeout') "
            "|| ', ' || current_setting('transaction_isolation')",
            postgres_dsn,
        )
    with PgBouncer(postgres_dsn, pool_mode="transaction", **keeping_statements) as bouncer:
        await commits_are_made_and_heard(bouncer.dsn)
        async with connected(bouncer.dsn) as neighbour:
            for _ in range(10):
                assert await neighbour.fetchval("SHOW enable_seqscan") == "on"
                assert await neighbour.fetch("SELECT pg_listening_channels()") == []
    used = postgres.sql("SELECT DISTINCT settings FROM purra.segments", postgres_dsn)
    assert used == "on, 12s, read committed"
    assert caplog.text.count(REMEDY) == 2  # once for each repository


async def test_statement_mode_is_not_taken_for_an_outage(postgres_dsn, keeping_statements):
    async with PostgresRepository(postgres_dsn):
        pass
    with PgBouncer(postgres_dsn, pool_mode="statement", **keeping_statements) as bouncer:
        async with PostgresRepository(bouncer.dsn) as repository:
            with pytest.raises(PurraError, match=REMEDY):
                await start(repository)


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("statement_timeout=5000", "statement_timeout"),
        ("options=-c%20work_mem%3D8MB", "options|work_mem"),
        ("password=a&hush=hush", "after its password"),
    ],
)
async def test_a_setting_that_the_pooler_refuses_is_named(postgres_dsn, query, named):
    with (
        PgBouncer(postgres_dsn, pool_mode="session") as bouncer,
        pytest.raises(PurraError, match=f"({named}), which the pooler refuses") as caught,
    ):
        await PostgresRepository(f"{bouncer.dsn}?{query}").list_runs()
    assert "hush" not in str(caught.value)


async def test_a_database_that_the_pooler_lacks_is_missing(postgres_dsn):
    with PgBouncer(postgres_dsn) as bouncer, refused("store_missing"):
        await PostgresRepository(f"{bouncer.dsn}_absent").list_runs()
