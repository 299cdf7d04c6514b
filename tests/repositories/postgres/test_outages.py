"""A real server that restarts, and a network that cuts or swallows what is sent."""

import asyncio
from contextlib import suppress

import pytest

from purra import PostgresRepository, Quota, Run, tool
from purra.repositories.postgres import pool
from purra.testing import call
from purra.testing.repository_suite.quotas import charged, reserve, settle, tokens
from purra.testing.repository_suite.steps import (
    COMPLETED,
    LONG_S,
    decision,
    journal,
    new_run,
    owned,
    refused,
    start,
)
from tests.support import agent_of, by_turn, until


class Proxy:
    """`cut` ends the connection of the next COMMIT, "before" or "after" the server has it.

    While `silent`, nothing passes, and a connection that was used then never recovers.
    """

    def __init__(self, port):
        self.port, self.cut, self.silent, self.swallowed = port, None, False, 0
        self.open, self.cuts, self.tasks = asyncio.Event(), 0, set()
        self.open.set()

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        pumps, writers, state = [], [writer], {}
        try:
            await self.open.wait()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            writers.append(far_writer)
            ways = (reader, far_writer), (far_reader, writer)
            pumps = [asyncio.create_task(self.pump(*way, state)) for way in ways]
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            pass  # or the server that called us logs it
        finally:
            for pump in pumps:
                pump.cancel()
            for end in writers:
                end.close()

    async def pump(self, reader, writer, state):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if self.silent or state.get("dead"):
                    state["dead"] = True
                    self.swallowed += 1
                    continue
                # The client's query is Q, and the server's word that it is done is C.
                if data.startswith({"before": b"Q", "after": b"C"}.get(self.cut, b"-")) and (
                    b"COMMIT\0" in data
                ):
                    self.cut, self.cuts = None, self.cuts + 1
                    return
                writer.write(data)


@pytest.fixture
async def proxy(postgres):
    proxy = Proxy(postgres.port)
    async with await asyncio.start_server(proxy.serve, "127.0.0.1") as server:
        proxy.near_port = server.sockets[0].getsockname()[1]
        yield proxy
        for task in proxy.tasks:
            task.cancel()
        await asyncio.gather(*proxy.tasks)


@pytest.fixture
async def far(proxy, postgres_store):
    dsn = postgres_store.replace(f":{proxy.port}/", f":{proxy.near_port}/")
    async with PostgresRepository(dsn) as repository:
        yield repository


@pytest.fixture
async def near(postgres_store):
    async with PostgresRepository(postgres_store) as repository:
        yield repository


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_commit_that_is_cut_off_happens_once_and_says_so(proxy, far, near, when):
    async def cut(write):
        proxy.cut = when
        return await write

    lease = await cut(far.create(new_run(session="chat")))
    assert await cut(far.append(owned(lease, 1)))
    assert await cut(far.append(decision(2)))
    await cut(far.release(lease))
    await far.release(await cut(far.claim("run", LONG_S)))
    (lease,) = await cut(far.claim_next("agent", LONG_S, limit=5, skip_configs=()))
    assert await cut(far.append(owned(lease, 3, summary=COMPLETED)))
    assert [s.data for s in await journal(near)] == [b"first", b"owned", b"decided", b"owned"]
    await cut(far.delete("run"))
    assert (proxy.cuts, await near.list_runs()) == (8, [])


async def test_a_change_to_a_quota_that_is_cut_off_counts_once(proxy, far):
    lease, quota = await start(far), Quota("cut off", per="day", tokens=10)
    call = reserve(1, 2, quota), settle(1, 1)
    for seq, when in enumerate(["before", "after"], 1):
        proxy.cut = when
        assert await far.append(charged(owned(lease, seq), *call))
        proxy.cut = when
        await far.change_quotas(call)
    assert (proxy.cuts, await tokens(far, quota)) == (4, (4, 0))


async def test_a_lost_acknowledgement_is_recovered_after_a_crash_and_a_takeover(
    postgres, proxy, far, near
):
    lease, heard = await start(far), []
    proxy.cut = "after"
    proxy.open.clear()
    far.watch("run", lambda seq, segment: heard.append(seq))
    appending = asyncio.create_task(far.append(owned(lease, 1)))
    await until(lambda: proxy.cuts)
    await asyncio.to_thread(postgres.restart, immediate=True)
    await near.release(lease)
    assert await near.append(owned(await near.claim("run", LONG_S), 2))
    assert (appending.done(), heard) == (False, [])
    proxy.open.set()
    assert await appending
    assert len(await journal(near)) == 3


async def test_a_silent_connection_is_replaced_and_its_notices_made_up(
    monkeypatch, proxy, far, near
):
    monkeypatch.setattr(pool, "SILENCE_S", 0.5)
    monkeypatch.setattr("purra.repositories.postgres.notices.CHECK_S", 0.1)
    lease, heard = await start(far), []
    far.watch("run", lambda seq, segment: heard.append(seq))
    await until(lambda: heard)
    proxy.silent = True
    assert await near.append(owned(lease, 1))
    calls = asyncio.gather(far.head("run"), far.renew(lease, LONG_S))
    await until(lambda: proxy.swallowed >= 3)
    proxy.silent = False
    assert (await calls)[0].seq == 2
    await until(lambda: 2 in heard)


async def test_cancelling_and_closing_do_not_wait_for_a_silent_server(monkeypatch, proxy, far):
    monkeypatch.setattr(pool, "SILENCE_S", LONG_S)
    monkeypatch.setattr(pool, "GRACE_S", 0.05)
    lease = await start(far)
    proxy.silent = True
    cancelled, *left = map(
        asyncio.create_task, [far.head("run"), far.head("run"), far.append(owned(lease, 1))]
    )
    await until(lambda: proxy.swallowed >= 3)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    await far.aclose()
    for task in left:
        with refused("closed"):
            await task


@pytest.mark.parametrize("immediate", [False, True])
async def test_runs_workers_and_readers_outlast_a_restart(
    postgres, postgres_store, near, caplog, immediate
):
    looking, stopped, paid = asyncio.Event(), asyncio.Event(), []

    @tool(policy="read")
    async def look():
        """Look."""
        looking.set()
        await stopped.wait()

    @tool(policy="write")
    async def pay():
        """Pay."""
        paid.append("paid")

    async def follow(run):
        return [event async for event in run.events(private=True)]

    script = by_turn(call("look"), call("pay"), "done")
    async with PostgresRepository(postgres_store) as store:
        async with agent_of(script, look, pay, repository=store) as agent:
            run = await agent.submit("go")
            worker = asyncio.create_task(agent.work())
            reader = asyncio.create_task(follow(await Run.open(near, run.id)))
            await looking.wait()
            await asyncio.to_thread(postgres.stop, immediate=immediate)
            try:
                stopped.set()
                await until(lambda: caplog.text.count("Waiting for the store") >= 2)
                assert await store.claim_next("agent", 1, limit=1, skip_configs=()) == []
                assert paid == []
            finally:
                await asyncio.to_thread(postgres.start)
            events = await reader
            assert ((await run.result()).output, paid) == ("done", ["paid"])
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            assert not worker.done()
        await worker


async def test_closing_the_repository_frees_an_agent_that_waits_for_it(
    monkeypatch, proxy, far, near
):
    monkeypatch.setattr(pool, "GRACE_S", 0.05)

    @tool(policy="read")
    async def look():
        """Look."""
        proxy.silent = True

    script = by_turn(call("look"), "done")
    agent = agent_of(script, look, repository=far)
    run = await agent.submit("go")
    await until(lambda: proxy.swallowed)
    await asyncio.gather(agent.aclose(), far.aclose())
    assert (await near.head(run.id)).status == "running"
