"""A repository's tasks and threads, and the event loops that come and go around it."""

import asyncio
import gc
import threading

import pytest

from purra import Agent, Budgets, SqliteRepository
from purra.testing import ScriptedModel
from purra.testing.repository_suite.steps import (
    decision,
    journal,
    new_run,
    owned,
    refused,
    start,
    until,
)

BEGIN = "BEGIN IMMEDIATE"


def own_threads():
    """All but the event loop's default executor, which the loop ends."""
    return {t for t in threading.enumerate() if not t.name.startswith("asyncio")}


async def blocked_append(repository, raw, statements):
    """An append whose transaction waits for `raw` to roll back."""
    lease = await start(repository)
    raw.execute(BEGIN)
    statements.clear()
    append = asyncio.create_task(repository.append(owned(lease, 1)))
    await until("the transaction", lambda: BEGIN in statements)
    return append


async def assert_still_serves(repository):
    async with asyncio.timeout(30), repository:
        await start(repository, new_run("next"))
        assert [segment.data for segment in await journal(repository)] == [b"first", b"owned"]


def test_one_repository_serves_one_loop_after_another(path):
    repository, peer = SqliteRepository(path), SqliteRepository(path)

    async def turn(n):
        agent = Agent(ScriptedModel([f"Answer {n}"]), repository=repository, budgets=Budgets(None))
        async with agent:
            run = await agent.submit("Go.", session="chat")
            assert (await run.result()).output == f"Answer {n}"
        await start(repository, new_run(str(n)))
        heard = []
        unwatch = repository.watch(str(n), lambda seq, segment: heard.append(seq))
        await peer.append(decision(1, run_id=str(n)))
        await until("the notice", lambda: 2 in heard)
        unwatch()

    for n in range(3):
        asyncio.run(turn(n))
    assert len(asyncio.run(peer.list_runs(session="chat", status="completed"))) == 3
    for handle in repository, peer:
        asyncio.run(handle.aclose())


def test_a_loop_that_shuts_down_during_a_commit(path, raw, statements):
    repository = SqliteRepository(path)
    append = asyncio.run(blocked_append(repository, raw, statements))
    assert append.cancelled()
    raw.execute("ROLLBACK")
    asyncio.run(assert_still_serves(repository))


def test_a_loop_that_is_closed_abruptly_during_a_commit(path, raw, statements):
    repository, loop = SqliteRepository(path), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # it is left with pending tasks
    loop.run_until_complete(blocked_append(repository, raw, statements))
    loop.close()
    raw.execute("ROLLBACK")
    asyncio.run(assert_still_serves(repository))
    gc.collect()


def test_a_task_can_still_commit_while_its_loop_shuts_down(path):
    repository = SqliteRepository(path)

    async def main():
        lease = await start(repository)

        async def clean_up():
            try:
                await asyncio.Event().wait()
            finally:
                await repository.append(owned(lease, 1))

        tasks = asyncio.create_task(clean_up()), asyncio.create_task(repository.renew(lease, 9))
        await asyncio.sleep(0)
        return tasks

    asyncio.run(main())
    asyncio.run(assert_still_serves(repository))


async def test_a_second_loop_at_the_same_time_is_refused(path, raw, statements):
    async with SqliteRepository(path) as repository:
        append = await blocked_append(repository, raw, statements)
        with refused("invalid_argument"):
            await asyncio.to_thread(asyncio.run, repository.create(new_run("other")))
        raw.execute("ROLLBACK")
        assert await append


async def test_aclose_finishes_commits_and_leaves_no_task_thread_or_log(path, raw, statements):
    tasks, threads = asyncio.all_tasks(), own_threads()
    async with SqliteRepository(path) as repository:
        append = await blocked_append(repository, raw, statements)
        repository.watch("run", lambda seq, segment: None)
        await until("a poll", lambda: "PRAGMA data_version" in statements)
        asyncio.get_running_loop().call_soon(raw.close)
    assert await append
    assert asyncio.all_tasks() == tasks
    assert own_threads() <= threads
    assert [file.name for file in path.parent.iterdir()] == [path.name]


async def test_a_failure_to_open_leaves_no_task_or_thread(path):
    tasks, threads = asyncio.all_tasks(), own_threads()
    path.write_text("not a database")
    with refused("not_a_store"):
        async with SqliteRepository(path):
            pytest.fail("It opened.")
    assert asyncio.all_tasks() == tasks
    assert own_threads() <= threads


async def test_closing_wakes_followers_and_refuses_more(path):
    async with SqliteRepository(path) as repository:
        agent = Agent(ScriptedModel([]), repository=repository, budgets=Budgets(None))
        events = (await agent.submit("Go.", start=False)).events()
        await anext(events)
        following = asyncio.ensure_future(anext(events))
        await repository.list_runs()
    for attempt in following, repository.list_runs(), start(repository):
        with refused("closed"):
            await attempt
    await repository.aclose()
