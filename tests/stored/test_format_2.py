"""What was stored in format 2 opens whole, and resumes, in this release and at any later date."""

import asyncio
import json
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import AsyncExitStack, closing
from hashlib import sha256
from pathlib import Path

import pytest

from purra import Run
from purra.core.journal.events import KINDS
from purra.repositories import open_repository
from purra.repositories.sqlite.opening import MIGRATIONS
from purra.testing import Clock
from tests.stored import records, scenes, workflows
from tests.stored.format2 import cast, conversations, unfinished
from tests.support import first

HERE = Path(__file__).parent
TABLES = (
    "runs",
    "segments",
    "labels",
    "message_keys",
    "quotas",
    "reservations",
    "specs",
    "milestones",
)


@pytest.fixture(params=["sqlite-2.db", "postgres-2.sql"])
def fixture(request):
    return HERE / request.param


@pytest.fixture
def record(fixture):
    return records.load(fixture)


@pytest.fixture
def postgres_or_none(fixture, request):
    return request.getfixturevalue("postgres") if fixture.suffix == ".sql" else None


@pytest.fixture
def location(fixture, postgres_or_none, request, tmp_path):
    if not postgres_or_none:
        return str(shutil.copy(fixture, tmp_path))
    dsn = request.getfixturevalue("postgres_dsn")
    postgres_or_none.restore(f"BEGIN; {fixture.read_text('utf-8')} COMMIT;", dsn)
    return dsn


@pytest.fixture(params=[0, 20], ids=["today", "in 20 years"])
def any_date(request, clock):
    """PostgreSQL's own clock does not move."""
    clock.skip(request.param * 365 * cast.DAY_S)


@pytest.fixture
def column(location, postgres_or_none):
    """The values of one column of a table, as text."""

    def read(table, name):
        if postgres_or_none:
            value = f"encode({name}, 'escape')" if name == "data" else name
            return postgres_or_none.sql(f"SELECT {value} FROM purra.{table}", location).splitlines()
        with closing(sqlite3.connect(location)) as db:
            values = [it for (it,) in db.execute(f"SELECT {name} FROM {table}")]
        return [it.decode() if isinstance(it, bytes) else str(it) for it in values]

    return read


def test_it_has_not_changed(fixture, record):
    assert sha256(fixture.read_bytes()).hexdigest() == record["sha256"]


def test_it_has_every_kind_of_event(record):
    assert records.kinds_in(record["seen"]) == set(record["kinds"]) <= set(KINDS.values())
    if len(MIGRATIONS) == 2:
        assert set(record["kinds"]) == set(KINDS.values()), "A new kind needs a new format."


def test_it_has_rows_in_every_table_and_each_stored_form(column):
    assert [table for table in TABLES if not column(table, "1")] == []
    assert any(cast.INSTRUCTIONS in it for it in column("specs", "data"))
    assert {"1", "t"} & set(column("runs", "follows_deleted"))
    segments = "\n".join(column("segments", "data"))
    for letter in "opr":
        assert re.search(rf'\["{letter}",\d+,\["(\\+.|[^"\\])*","', segments), letter


def test_it_has_no_erased_text_and_no_path(fixture, record):
    stored = fixture.read_bytes() + json.dumps(record).encode()
    for text in conversations.SECRET, "/tmp/", "/tests/stored/", "site-packages":
        assert text.encode() not in stored
        assert text.encode().hex().encode() not in stored


async def test_its_schema_is_that_of_a_new_store(location, postgres_or_none, tmp_path):
    new = postgres_or_none.new_database() if postgres_or_none else tmp_path / "new.db"
    for it in location, new:
        async with open_repository(it):  # in a later release, this migrates the fixture
            pass
    assert schema(location, postgres_or_none) == schema(new, postgres_or_none)


def schema(location, postgres):
    if postgres:
        data = "INSERT INTO purra.", "SELECT pg_catalog.setval"
        return [it for it in postgres.dump(location).splitlines() if not it.startswith(data)]
    with closing(sqlite3.connect(location)) as db:
        marks = [f"PRAGMA {it}" for it in ("application_id", "user_version", "auto_vacuum")]
        queries = ["SELECT name, sql FROM sqlite_master ORDER BY name", *marks]
        return [row for query in queries for row in db.execute(query)]


@pytest.mark.usefixtures("any_date")
async def test_it_opens_as_it_was_recorded(location, record):
    async with open_repository(location, create=False) as repository:
        seen = await records.observe(repository)
    assert list(records.differences(record["seen"], seen)) == []


@pytest.mark.usefixtures("any_date")
async def test_its_runs_resume_and_repeat_no_write(location, record):
    listing, ledger = record["seen"]["listing"], []
    unended = [it for it in listing if it["status"] in ("running", "waiting")]
    builders = scenes.build, scenes.build_planner, workflows.build, cast.desk, cast.metered
    async with open_repository(location, create=False) as repository, AsyncExitStack() as stack:
        built = [await stack.enter_async_context(it(repository, ledger)) for it in builders]
        agents = {it.name: it for it in built}

        async def finish(info):
            return await cast.finish(await agents[info["agent"]].resume(info["run_id"]))

        with Clock(agents["desk"]) as clock:
            await clock.advance(2 * cast.DAY_S)  # past each due time, whatever today's date
            snapshots = await asyncio.gather(*map(finish, unended))
        assert [it for it in snapshots if it.status != "completed"] == []
        assert Counter(ledger) == Counter(unfinished.OWED)
        await first(await Run.open(repository, "expires"), "approval.expired")
        assert not any(it.reserved.requests for it in await repository.list_quotas())
