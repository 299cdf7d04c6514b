"""Reads share statements, and outlive the event loops that aiosqlite reports to."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from purra import PurraError, SqliteRepository
from purra.testing.repository_suite.steps import new_run, owned, start, until
from tests.repositories.processes import output, python


class Brake:
    """While `on`, holds up any statement that looks Runs up by id."""

    def __init__(self):
        self.on, self.holding, self.released = False, threading.Event(), threading.Event()

    def __call__(self, statement):
        if self.on and "json_each" in statement:
            self.on = False
            self.holding.set()
            self.released.wait(30)


@pytest.fixture
def brake(monkeypatch):
    brake, connect = Brake(), sqlite3.connect

    def braked(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(brake)
        return db

    monkeypatch.setattr(sqlite3, "connect", braked)
    return brake


async def held_read(repository, brake):
    await start(repository)
    brake.on = True
    read = asyncio.create_task(repository.head("run"))
    await until("the read", brake.holding.is_set)
    return read


async def read_and_close(repository):
    async with asyncio.timeout(30), repository:
        return (await repository.head("run")).seq


async def test_concurrent_reads_share_a_statement_and_each_gets_its_own_answer(path, statements):
    async with SqliteRepository(path) as repository:
        for n in range(1, 6):
            lease = await start(repository, new_run(f"r{n}", count=n, data=b"a%d" % n))
            await repository.append(owned(lease, n, b"b%d" % n))
        statements.clear()
        *heads, unknown = await asyncio.gather(
            *map(repository.head, ["r3", "r1", "r3", "r9"]), return_exceptions=True
        )
        asked = [("r2", 0), ("r9", 0), ("r2", 2), ("r5", 6), ("r4", 3)]
        pages = await asyncio.gather(*(repository.read(*key) for key in asked))
        assert len(statements) == 2
    assert ([head.seq for head in heads], unknown.code) == ([4, 2, 4], "unknown_run")
    data = [[segment.data for segment in page] for page in pages]
    assert data == [[b"a2", b"b2"], [], [b"b2"], [], [b"a4", b"b4"]]


async def test_an_unreadable_run_fails_only_its_own_read(path, raw):
    async with SqliteRepository(path) as repository:
        for run_id in "ab":
            await start(repository, new_run(run_id))
        raw.execute("UPDATE runs SET status = CAST(x'ff' AS TEXT) WHERE run_id = 'a'")
        bad, good = await asyncio.gather(*map(repository.head, "ab"), return_exceptions=True)
    assert (bad.code, good.status) == ("storage_failed", "running")


def test_a_loop_that_shuts_down_during_a_read(path, brake, monkeypatch):
    repository, crashes = SqliteRepository(path), []
    monkeypatch.setattr(threading, "excepthook", crashes.append)

    async def main():
        read = await held_read(repository, brake)
        # Far enough ahead that a loop which did not wait for the read would be closed by then.
        asyncio.get_running_loop().call_later(0.05, brake.released.set)
        return read

    assert asyncio.run(main()).cancelled()
    assert brake.released.is_set()
    assert (asyncio.run(read_and_close(repository)), crashes) == (1, [])


async def test_a_loop_that_is_closed_abruptly_during_a_read(path):
    script = """
        import sqlite3, threading, warnings
        from tests.repositories.sqlite.test_reads import Brake, held_read, read_and_close

        def connect(*arguments, connect=sqlite3.connect, **options):
            db = connect(*arguments, **options)
            db.set_trace_callback(brake)
            return db

        brake, sqlite3.connect = Brake(), connect
        threading.excepthook = lambda crash: print(crash.exc_value)
        repository, loop = SqliteRepository(path), asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, context: None)  # it is left with pending tasks
        loop.run_until_complete(held_read(repository, brake))
        loop.close()
        brake.released.set()
        seq = asyncio.run(read_and_close(repository))
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
        print(seq)
    """
    async with python(script, path) as process:
        assert (await output(process)).splitlines()[-1] == "1"
    assert [file.name for file in path.parent.iterdir()] == [path.name]


async def test_a_read_that_fails_half_way_leaves_no_old_snapshot_behind(tmp_path):
    async with SqliteRepository(tmp_path / "r.db") as repository:
        for run_id in "abc":
            await repository.create(new_run(run_id))
        with closing(sqlite3.connect(tmp_path / "r.db")) as db, db:
            db.execute("UPDATE runs SET agent = CAST(x'ff' AS TEXT) WHERE run_id = 'b'")
        with pytest.raises(PurraError) as kept:  # which keeps its traceback alive
            await repository.delete("b")
        await repository.create(new_run("later"))
        assert (await repository.head("later")).status == "running", kept
