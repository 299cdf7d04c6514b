"""Group commit, and what a commit does when the store fails."""

import asyncio
import json
import sys

import pytest

from purra import Agent, Budgets, Run, SqliteRepository
from purra.repositories.sqlite import opening
from purra.testing import ScriptedModel
from purra.testing.repository_suite.steps import new_run, owned, refused, start, until
from tests.repositories.processes import output, python

BEGIN = "BEGIN IMMEDIATE"


async def test_commits_that_arrive_during_one_share_the_next(path, raw, statements):
    async with SqliteRepository(path) as repository:
        leases = await asyncio.gather(*(start(repository, new_run(str(n))) for n in range(20)))
        raw.execute(BEGIN)
        statements.clear()
        appends = []
        for lease in leases:
            appends.append(asyncio.create_task(repository.append(owned(lease, 1))))
            await until("the first transaction", lambda: BEGIN in statements)
            assert (await repository.head(lease.run_id)).seq == 1  # reads go on meanwhile
        assert not any(append.done() for append in appends)
        raw.execute("ROLLBACK")
        assert all(await asyncio.gather(*appends))
        assert statements.count(BEGIN) == 2


async def test_runs_side_by_side_share_transactions(path, statements):
    model = ScriptedModel(lambda request: ["a", "b"])
    async with SqliteRepository(path) as repository, Agent(model, repository=repository) as agent:
        runs = await asyncio.gather(*(agent.submit("Go", budgets=Budgets(None)) for _ in range(50)))
        await asyncio.gather(*(run.result() for run in runs))
    commits = sum(statement.startswith("INSERT INTO segments") for statement in statements)
    assert statements.count(BEGIN) * 5 < commits


async def test_a_commit_that_breaks_halfway_fails_alone_and_leaves_nothing(path):
    async with SqliteRepository(path) as repository:
        # Its row goes in, and then its first segment does not.
        runs = new_run("a"), new_run("broken", data=None), new_run("b")
        _, error, _ = await asyncio.gather(*map(repository.create, runs), return_exceptions=True)
        assert error.code == "storage_failed"
        assert [info.run_id for info in await repository.list_runs()] == ["b", "a"]


async def test_a_lock_held_too_long_fails_the_commit_unpublished(path, raw, monkeypatch):
    monkeypatch.setattr(opening, "BUSY_TIMEOUT_S", 0.02)
    async with SqliteRepository(path) as repository:
        lease, heard = await start(repository), []
        repository.watch("run", lambda seq, segment: heard.append(seq))
        raw.execute(BEGIN)
        with refused("storage_failed"):
            await repository.append(owned(lease, 1))
        assert 2 not in heard
        raw.execute("ROLLBACK")
        assert await repository.append(owned(lease, 1))


async def test_a_commit_whose_caller_left_is_still_published(path, raw, statements):
    async with SqliteRepository(path) as repository:
        lease, heard = await start(repository), []
        repository.watch("run", lambda seq, segment: heard.append(segment and segment.data))
        raw.execute(BEGIN)
        statements.clear()
        append = asyncio.create_task(repository.append(owned(lease, 1)))
        await until("the transaction", lambda: BEGIN in statements)
        append.cancel()
        await asyncio.wait([append])  # without waiting for the lock
        raw.execute("ROLLBACK")
        await until("the notice", lambda: b"owned" in heard)


_FILL_THE_DISK = """
import resource

async def main():
    shown = asyncio.Event()
    model = ScriptedModel([["Begun. ", shown.wait, "x" * 2**21]])
    async with SqliteRepository(path) as store, Agent(model, repository=store, lease_s=1) as agent:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        run = await agent.submit("Write.", run_id="run", budgets=Budgets(None))
        try:
            async for event in run.events(private=True):
                print(event.to_json())
                if event.kind == "output.delta":
                    shown.set()
        except PurraError as error:
            print(error.code)

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.slow
async def test_a_full_disk_stops_the_driver_and_leaves_the_run_resumable(path, raw):
    async with python(_FILL_THE_DISK, path) as process:
        *published, code = (await output(process)).splitlines()
    assert code == "storage_failed"
    assert json.loads(published[-1])["payload"]["text"] == "Begun. "
    assert raw.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    model = ScriptedModel(["Whole."])
    async with SqliteRepository(path) as repository, Agent(model, repository=repository) as agent:
        stored = (await Run.open(repository, "run")).events(private=True, follow=False)
        assert [event.to_json() async for event in stored] == published
        run = await agent.resume("run")
        assert (await run.result()).output == "Whole."
        assert "output.retracted" in [event.kind async for event in run.events()]
