"""When a store in format 1 moves to format 2, and when it must not."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, closing

import pytest

from purra import Run
from purra.repositories import Summary, open_repository
from purra.testing.repository_suite.steps import new_run, start, store
from tests.repositories.processes import output, python
from tests.stored.test_formats import HERE, location  # noqa: F401 (a fixture)
from tests.support import run_script

pytestmark = pytest.mark.usefixtures("location")


@pytest.fixture
def db(request):
    return str(request.getfixturevalue("location"))


@pytest.fixture
def version(db, request):
    def read():
        if "://" in db:
            query = "SELECT version FROM purra.format"
            return int(request.getfixturevalue("postgres").sql(query, db))
        with closing(sqlite3.connect(db)) as raw:
            return raw.execute("PRAGMA user_version").fetchone()[0]

    return read


async def test_it_is_migrated_on_opening(db, version):
    async with open_repository(db):
        assert version() == 2


async def test_without_create_it_is_migrated_by_the_first_write(db, version):
    async with open_repository(db, create=False) as repository:
        assert await repository.history("completed") == []
        assert await repository.claim_next("nobody", 1, limit=1, skip_configs=()) == []
        await (await Run.open(repository, "completed")).result()
        assert version() == 1
        await repository.delete("retry")
        assert version() == 2


async def test_a_reader_that_opened_before_the_migration_sees_later_deletions(db):
    async with open_repository(db, create=False) as reader:
        assert await reader.history("completed") == []
        async with open_repository(db) as writer:
            for run_id in "ab":
                summary = Summary("completed", b"", run_id.encode(), whole=True)
                await store(writer, new_run(run_id, session="chat"), summary)
            await start(writer, new_run("c", session="chat"))
            await writer.delete("a")
        assert await reader.history("c") == [b""]


@pytest.mark.slow
def test_a_command_that_only_reads_does_not_migrate(db, version, tmp_path):
    for command in (
        ["list"],
        ["pending"],
        ["show", "approval", "--private"],
        ["events", "completed", "--follow"],
        ["copy", "--to", str(tmp_path / "copy.db")],
    ):
        ar = [sys.executable, "-c", "import ar_cli; ar_cli.purra()"]
        done = subprocess.run(
            [*ar, "runs", *command, "--db", db], capture_output=True, cwd=HERE.parents[1]
        )
        assert (done.returncode, done.stderr, version()) == (0, b"", 1), command


@pytest.mark.slow
async def test_many_processes_may_migrate_it_at_once(db, version):
    script = """
        from purra.repositories import open_repository

        async def main():
            repository = open_repository(path)
            print(flush=True)
            input()
            async with repository:
                print(len(await repository.list_runs()))

        asyncio.run(main())
    """
    async with AsyncExitStack() as stack:
        processes = [await stack.enter_async_context(python(script, db)) for _ in range(4)]
        for process in processes:
            await process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
        assert await asyncio.gather(*map(output, processes)) == ["14\n"] * 4
    assert version() == 2


async def test_a_kill_during_the_migration_leaves_format_1(db, version):
    script = """
        import asyncio, os, signal, sqlite3, sys
        import asyncpg
        from purra.repositories import open_repository

        def die_before(statement):
            if "user_version = 2" in statement or "SET version = 2" in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        def connect(*arguments, connect=sqlite3.connect, **options):
            db = connect(*arguments, **options)
            db.set_trace_callback(die_before)
            return db

        def execute(db, statement, execute=asyncpg.Connection.execute):
            die_before(statement)
            return execute(db, statement)

        sqlite3.connect, asyncpg.Connection.execute = connect, execute
        asyncio.run(open_repository(sys.argv[1]).list_runs())
    """
    assert (run_script(script, db).returncode, version()) == (-signal.SIGKILL, 1)
    async with open_repository(db) as repository:
        assert (len(await repository.list_runs()), version()) == (14, 2)
