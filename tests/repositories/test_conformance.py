import pytest
import pytest_asyncio

from purra import MemoryRepository, PostgresRepository, SqliteRepository
from purra.testing import (
    LabelConformance,
    PriorityConformance,
    PruningConformance,
    QueueConformance,
    QuotaConformance,
    RepositoryConformance,
    TimerConformance,
)
from tests.repositories.plain import PlainRepository

SUITES = (
    RepositoryConformance,
    TimerConformance,
    LabelConformance,
    PriorityConformance,
    PruningConformance,
    QueueConformance,
    QuotaConformance,
)
# The suites' parts, but for the last of each, which has only the `peer` fixture.
PARTS = [part for suite in SUITES for part in suite.__bases__[:-1]]


class TestMemory(*SUITES):
    @pytest.fixture
    def repository(self):
        return MemoryRepository()


class TestPlain(RepositoryConformance):
    """The suite asks no more of a user's repository than it did in 0.1."""

    @pytest.fixture
    def repository(self):
        return PlainRepository()


class TestSqlite(*SUITES):
    @pytest.fixture
    async def repository(self, tmp_path):
        async with SqliteRepository(tmp_path / "runs.db") as repository:
            yield repository

    @pytest.fixture
    async def peer(self, tmp_path):
        async with SqliteRepository(tmp_path / "runs.db") as peer:
            yield peer


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def postgres_handles(postgres):
    """Two repositories on one store, and a plain connection to it."""
    import asyncpg

    dsn = postgres.new_database()
    async with PostgresRepository(dsn) as repository, PostgresRepository(dsn) as peer:
        db = await asyncpg.connect(dsn)
        yield repository, peer, db
        await db.close()
    postgres.recycle(dsn)


class TestPostgres(*PARTS):
    """The whole suite on one event loop, since connecting takes longer than most of its tests.

    It inherits from the suite's parts, as the suite's own asyncio mark would override this one.
    """

    pytestmark = pytest.mark.asyncio(loop_scope="class")

    @pytest_asyncio.fixture(loop_scope="class")
    async def repository(self, postgres_handles):
        repository, peer, db = postgres_handles
        for handle in repository, peer:
            await handle.claim("none", 1)  # waits for any write that the last test left queued
        tables = "runs", "segments", "quotas", "reservations"
        await db.execute("; ".join(f"DELETE FROM purra.{it}" for it in tables))
        return repository

    @pytest.fixture
    def peer(self, postgres_handles, repository):
        return postgres_handles[1]
