"""What is deleted leaves the file and its WAL, and gives its space back."""

import asyncio
import random
import re
import signal
import sys

import pytest

from purra import PurraError, Session, SqliteRepository
from purra.repositories import Summary
from purra.repositories.abilities import deleting_many
from purra.repositories.sqlite import opening, scrubber
from purra.testing.repository_suite.pruning import stored_ids
from purra.testing.repository_suite.steps import COMPLETED, journal, new_run, owned, start, store
from tests.conversations.chat import at_rest, chat_agent, say
from tests.repositories.processes import output, python
from tests.repositories.traces import file_bytes


def names_in(path):
    return {it.decode() for it in re.findall(rb"<\d+>", file_bytes(path))}


async def fill(repository, numbers):
    """Runs that commit side by side, so that pages split. Each has its name in every column."""

    async def add(name):
        chance, text = random.Random(name), name.encode()
        lease = await start(repository, new_run(name, session=name, key=name, labels={"a": name}))
        for after in range(1, 13):
            data = text * chance.randrange(50, 400)
            summary = Summary("running", data) if after < 12 else Summary("completed", b"", data)
            assert await repository.append(owned(lease, after, data, summary=summary))

    names = [f"<{n}>" for n in numbers]
    await asyncio.gather(*map(add, names))
    return names


def make_old(raw):
    """Make the file as an earlier version did, unable to shrink."""
    raw.executescript("PRAGMA auto_vacuum = NONE; VACUUM")


async def test_no_copy_is_left_where_sqlite_moved_a_row(path):
    async with SqliteRepository(path) as repository:
        names = await fill(repository, range(80))
        kept = [await journal(repository, it) for it in names[::2]]
        async with deleting_many(repository):
            for name in names[1::2]:
                await repository.delete(name)
        assert names_in(path) == set(names[::2])
        assert [await journal(repository, it) for it in names[::2]] == kept


async def test_a_large_file_is_not_rebuilt_but_zeroed_and_the_operator_told(
    path, statements, caplog, monkeypatch
):
    monkeypatch.setattr(scrubber, "REBUILT_BYTES", 0)
    async with SqliteRepository(path) as repository:
        for name in "<1>", "<2>", "<3>":
            await store(repository, new_run(name, data=name.encode() * 100), COMPLETED)
        await repository.delete("<1>")
        await repository.delete("<2>")
        assert names_in(path) == {"<3>"}
    assert "PRAGMA secure_delete = ON" in statements  # which is not the default in every build
    assert "VACUUM" not in statements
    [warning] = caplog.messages
    assert "may keep fragments" in warning


@pytest.mark.parametrize("how", ["delete", "prune"])
@pytest.mark.parametrize("is_old", [False, True])
async def test_the_space_of_a_large_run_comes_back(path, raw, how, is_old):
    async with SqliteRepository(path) as repository:
        if is_old:
            make_old(raw)
        await store(repository, new_run("<1>", data=b"<1>" * 300_000), COMPLETED)
        await start(repository, new_run("<2>", data=b"<2>" * 10_000))
        await (repository.delete("<1>") if how == "delete" else repository.prune(older_than_s=0))
        assert (names_in(path), len(file_bytes(path)) < 300_000) == ({"<2>"}, True)


async def test_the_operator_is_told_how_to_let_a_large_old_file_shrink(
    path, raw, caplog, monkeypatch
):
    monkeypatch.setattr(scrubber, "REBUILT_BYTES", 0)
    async with SqliteRepository(path) as repository:
        make_old(raw)
        for _ in range(2):
            assert await repository.prune(older_than_s=0) == 0
        [warning] = caplog.messages
        raw.executescript(warning.split('"')[1])
        await store(repository, new_run(data=b"long" * 250_000), COMPLETED)
        await repository.prune(older_than_s=0)
        assert len(file_bytes(path)) < 300_000


async def test_under_steady_load_with_pruning_the_file_stops_growing(path, statements):
    async with SqliteRepository(path) as repository:
        sizes = []
        for turn in range(3):
            await fill(repository, range(turn * 10, turn * 10 + 10))
            await start(repository, new_run(f"stays {turn}"))
            assert await repository.prune(older_than_s=0) == 10
            sizes.append(len(file_bytes(path)))
    assert max(sizes) <= sizes[0] + 2 * 4096
    assert "VACUUM" not in statements


async def test_a_reader_that_keeps_the_text_is_waited_for_and_then_reported(path, raw, monkeypatch):
    async with SqliteRepository(path) as repository:
        await fill(repository, [1, 2])
        raw.executescript("BEGIN; SELECT * FROM runs")
        with monkeypatch.context() as patch, pytest.raises(PurraError, match="long read") as raised:
            patch.setattr(opening, "BUSY_TIMEOUT_S", 0.1)
            await repository.delete("<1>")
        assert (raised.value.code, await stored_ids(repository)) == ("storage_failed", {"<2>"})
        deleting = asyncio.create_task(repository.delete("<2>"))
        await store(repository, new_run("meanwhile"), COMPLETED)
        assert not deleting.done()
        raw.execute("COMMIT")
        await deleting
        assert names_in(path) == set()


async def test_a_session_is_deleted_with_one_rebuild(path, statements):
    async with SqliteRepository(path) as repository, chat_agent(repository=repository) as agent:
        for n in range(5):
            await say(agent, f"<{n}>")
        await Session(repository, "s").delete()
        assert statements.count("VACUUM") == 1
        assert names_in(path) == set()


async def test_a_worker_keeps_its_lease_and_its_connections_through_a_rebuild(path):
    async with SqliteRepository(path) as repository, SqliteRepository(path) as worker:
        await fill(worker, [1, 2])
        lease = await start(worker, new_run("theirs"))
        await repository.delete("<1>")
        assert names_in(path) == {"<2>"}
        assert await worker.append(owned(lease, 1, summary=COMPLETED))
        assert await stored_ids(worker) == {"<2>", "theirs"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
async def test_with_no_room_to_rebuild_a_delete_clears_the_wal_and_warns(path):
    script = """
        import logging, os, resource

        async def main():
            logging.basicConfig(stream=sys.stdout)
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path),) * 2)
            await SqliteRepository(path).delete("<1>")

        asyncio.run(main())
    """
    async with SqliteRepository(path) as repository:
        await start(repository, new_run("<2>", data=b"long" * 100_000))
    async with SqliteRepository(path) as repository:
        await store(repository, new_run("<1>"), COMPLETED)
        async with python(script, path) as process:
            assert "could not be rebuilt (disk I/O error)" in await output(process)
        assert (names_in(path), path.with_suffix(".db-wal").stat().st_size) == ({"<2>"}, 0)


async def test_a_lineage_that_was_edited_by_hand_is_still_kept_whole(path, raw):
    async with SqliteRepository(path) as repository, chat_agent(repository=repository) as agent:
        origin = await say(agent, "card 4111", None)
        await at_rest(agent.fork(origin.id, input="hold"))
        raw.execute("UPDATE segments SET data = replace(data, '4111', '0000')")  # now TEXT
        await say(agent, "unrelated", None)
        assert await repository.prune(older_than_s=0) == 1


@pytest.mark.parametrize("damage", ["runs SET seq", "segments SET first", "segments SET data"])
async def test_a_damaged_lineage_stops_no_prune_and_can_be_deleted(path, raw, damage):
    async with SqliteRepository(path) as repository, chat_agent(repository=repository) as agent:
        origin = await say(agent, "a", None)
        fork = await at_rest(agent.fork(origin.id))
        await say(agent, "b", None)
        raw.execute(f"UPDATE {damage} = 'x'")
        assert await repository.prune(older_than_s=0, dry_run=True) >= 1
        for run in origin, fork:
            await repository.delete(run.id)
        assert len(await stored_ids(repository)) == 1


@pytest.mark.parametrize(
    ("moment", "left"), [("UPDATE runs SET transcript", {"<1>", "later"}), ("VACUUM", {"later"})]
)
async def test_a_killed_delete_is_finished_by_repeating_it(path, moment, left):
    script = """
        import os, signal, sqlite3

        def connect(*arguments, connect=sqlite3.connect, **options):
            db = connect(*arguments, **options)
            kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
            db.set_trace_callback(lambda statement: sys.argv[2] in statement and kill())
            return db

        sqlite3.connect = connect
        asyncio.run(SqliteRepository(path).delete("<1>"))
    """
    async with SqliteRepository(path) as repository:
        await store(repository, new_run("<1>", session="s"), COMPLETED)
        whole = Summary("completed", b"", b"<1>", whole=True)
        await store(repository, new_run("later", session="s"), whole)
        async with python(script, path, moment) as process:
            assert await process.wait() == -signal.SIGKILL
        assert (await stored_ids(repository), names_in(path)) == (left, {"<1>"})
        await asyncio.gather(repository.delete("<1>"), return_exceptions=True)  # or `unknown_run`
        assert names_in(path) == set()
