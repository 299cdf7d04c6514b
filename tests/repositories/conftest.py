import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

from purra import MemoryRepository
from purra.repositories import open_repository


@pytest.fixture(scope="session")
def _shared_database(postgres):
    return postgres.new_database()


@pytest.fixture
def postgres_store(_shared_database):
    """The DSN of a store with no Runs. Its tables are reused, so a test must not alter them."""
    import asyncpg

    async def empty():
        db = await asyncpg.connect(_shared_database)
        with suppress(asyncpg.UndefinedTableError):  # the first test creates them
            await db.execute(
                "SET synchronous_commit = off; DELETE FROM purra.runs; DELETE FROM purra.segments"
            )
        await db.close()

    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(empty())
    return _shared_database


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_store")
    return tmp_path / "store.db" if request.param == "sqlite" else None


@pytest.fixture
async def repository(location):
    """Each kind of store in turn."""
    async with open_repository(location) if location else MemoryRepository() as store:
        yield store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def raw(path):
    """The store's file as another program would open it."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        yield db


@pytest.fixture
def statements(monkeypatch):
    """Every statement run by a connection that is opened from now on."""
    seen, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(seen.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen
