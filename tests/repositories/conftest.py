import sqlite3
from contextlib import closing

import pytest

from purra import MemoryRepository
from purra.repositories import open_repository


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
def no_counts(repository, location, request):
    """A store with no counts of quotas. Tests share one PostgreSQL store."""

    def empty():
        if isinstance(location, str):
            statements = "DELETE FROM purra.quotas; DELETE FROM purra.reservations"
            request.getfixturevalue("postgres").sql(statements, location)

    empty()
    yield
    empty()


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
