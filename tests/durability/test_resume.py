"""Resuming, workers, leases and the configuration check."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from purra import Limits, MemoryRepository, PurraError, Run, SqliteRepository, tool
from purra.testing import ScriptedModel, call
from tests.durability.bank import Bank, look
from tests.support import (
    agent_of,
    by_turn,
    first,
    forever,
    journal,
    kinds,
    last_work_request,
    other_tasks,
    until,
    working,
)

PAY = by_turn(call("pay", order="a"), "done")


@tool(policy="confirm", name="pay")
async def pay_by_number(order: int): ...


@tool(policy="confirm", name="pay")
async def reworded(order: str):
    """Settle up."""
    return "paid"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"name": "other"}, "agent name"),
        ({"model": ScriptedModel([], model="other")}, "model"),
        ({"response_presentation": "none"}, "response_presentation"),
        ({"tools": []}, "tool 'pay'"),
        ({"tools": [Bank().tool("write")]}, "policy of the tool 'pay'"),
        ({"tools": [pay_by_number]}, "schema of the tool 'pay'"),
    ],
)
async def test_another_configuration_is_refused_by_name(repository, change, field):
    agent = agent_of(PAY, Bank().tool("confirm"), repository=repository)
    run = await agent.submit("go", start=False)
    before = await journal(run)
    with pytest.raises(PurraError, match=field) as raised:
        await agent.replace(**change).resume(run.id)
    assert raised.value.code == "config_mismatch"
    assert await journal(run) == before


async def test_new_wording_and_new_tools_block_no_resume_and_the_old_wording_is_kept(repository):
    agent = agent_of(PAY, Bank().tool("confirm"), repository=repository, instructions="Old.")
    run = await agent.submit("go")
    (item,) = (await run.wait()).pending
    run = await agent.replace(instructions="New.", tools=[look, reworded]).resume(run.id)
    await run.approve(item.call_id)
    await run.result()
    request = last_work_request(agent)
    assert request.messages[0].content == "Old."
    assert [spec.description for spec in request.tools] == ["Pay for an order."]


async def test_many_resumes_at_once_or_after_the_end_pay_once(repository):
    bank = Bank()
    agent = agent_of(PAY, bank.tool(), repository=repository)
    run_id = (await agent.submit("go", start=False)).id
    for _ in range(2):
        runs = await asyncio.gather(*(agent.replace().resume(run_id) for _ in range(5)))
        assert [r.output for r in await asyncio.gather(*(r.result() for r in runs))] == ["done"] * 5
    assert bank.paid == ["a"]


async def test_a_run_id_makes_submit_safe_to_repeat(repository):
    bank = Bank()
    agent = agent_of(PAY, bank.tool(), repository=repository)
    terms = {"run_id": "r1", "session": "s", "scope": {"a": 1, "b": (2,)}}
    runs = await asyncio.gather(*(agent.submit("go", **terms) for _ in range(3)))
    runs.append(await agent.submit("go", **terms | {"scope": {"b": [2], "a": 1}}))
    await asyncio.gather(*(run.result() for run in runs))
    assert bank.paid == ["a"]
    for field, clash in {
        "input": lambda: agent.submit("stop", **terms),
        "scope": lambda: agent.submit("go", **terms | {"scope": None}),
        "agent": lambda: agent.replace(name="other").submit("go", **terms),
    }.items():
        with pytest.raises(PurraError, match=field) as raised:
            await clash()
        assert raised.value.code == "run_conflict"


class Paused:
    """Simulates a paused process: it renews no lease, and receives no notice of a commit."""

    def __init__(self, repository):
        self.repository = repository

    def __getattr__(self, name):
        return getattr(self.repository, name)

    async def renew(self, lease, lease_s):
        pass

    def watch(self, run_id, listener):
        return lambda: None


async def test_a_follower_takes_over_a_lapsed_lease_and_the_old_owner_is_fenced(repository):
    bank, wake = Bank(), asyncio.Event()
    sleeper = agent_of(
        [["Hm", wake.wait, call("pay", order="late")]],
        bank.tool(),
        repository=Paused(repository),
        lease_s=0.05,
        response_presentation="direct",  # only this mode shows text that comes before a tool call
    )
    stale = await sleeper.submit("go")
    await first(await Run.open(repository, stale.id), "output.delta")
    follower = agent_of(PAY, bank.tool(), repository=repository, response_presentation="direct")
    run = await follower.resume(stale.id)
    await run.result()
    ended = await journal(run)
    wake.set()
    assert (await stale.result()).output == "done"
    assert (await journal(run), bank.paid) == (ended, ["a"])
    assert (await kinds(run))[1:3] == ["output.delta", "output.retracted"]
    assert (await run.snapshot()).usage.estimated_generation_tokens > 0


async def test_an_owner_renews_its_lease_through_a_long_call(repository):
    renewals, real = asyncio.Queue(), repository.renew

    async def renew(lease, lease_s):
        renewals.put_nowait(await real(lease, 60))

    repository.renew = renew
    async with agent_of([forever], repository=repository, lease_s=0.03) as agent:
        run = await agent.submit("go")
        for _ in range(4):
            await renewals.get()
        assert await repository.claim(run.id, 1) is None


async def test_a_cancel_ends_a_run_whose_owner_has_died(repository):
    async with agent_of([forever], repository=Paused(repository), lease_s=0.05) as dead:
        run = await Run.open(repository, (await dead.submit("go")).id)
        await first(run, "model.started")
        await run.cancel()
        assert (await run.wait()).status == "canceled"


async def test_a_worker_drives_queued_and_approved_runs_within_its_concurrency(repository):
    bank, now, most = Bank(), 0, 0

    async def reply(request):
        nonlocal now, most
        most = max(most, now := now + 1)
        await until(lambda: most >= 3)
        await asyncio.sleep(0.002)
        now -= 1
        return PAY(request)

    agent = agent_of(reply, bank.tool("confirm"), repository=repository)
    runs = [await agent.submit("go", start=False) for _ in range(7)]
    assert agent.model.requests == []
    async with working(agent, concurrency=3):
        for run in runs:
            await run.approve((await run.wait()).pending[0].call_id)
        await asyncio.gather(*(run.result() for run in runs))
    assert (len(bank.paid), most) == (7, 3)


async def test_a_worker_passes_over_runs_that_are_not_its_own(repository):
    agent = agent_of(PAY, Bank().tool(), repository=repository)
    foreign = [
        await agent.replace(**change).submit("go", start=False)
        for change in [{"name": "other"}, {"tools": [look]}, {"tools": [look]}]
    ]
    own = await agent.submit("go", start=False)
    async with working(agent, concurrency=1):
        await own.result()
    for run in foreign:
        assert await kinds(run) == ["run.started"]
        assert (await repository.head(run.id)).lease_left_s == 0


async def test_a_cancelled_worker_lets_a_write_finish_and_hands_the_run_back(repository):
    entered, release = asyncio.Event(), asyncio.Event()

    @tool(policy="write")
    async def pay(order: str):
        entered.set()
        await release.wait()

    agent = agent_of(PAY, pay, repository=repository)
    run = await agent.submit("go", start=False)
    async with working(agent):
        await entered.wait()
        asyncio.get_running_loop().call_later(0.01, release.set)
    assert (await kinds(run))[-1] == "tool.completed"
    assert (await repository.head(run.id)).lease_left_s == 0
    assert (await (await agent.resume(run.id)).result()).output == "done"


async def test_a_worker_cancelled_during_a_slow_claim_starts_nothing_more():
    paying, claiming, paid, released, answer = (asyncio.Event() for _ in range(5))

    class Slow(MemoryRepository):
        async def claim_next(self, *args, **options):
            if paying.is_set():
                claiming.set()
                await answer.wait()
            return await super().claim_next(*args, **options)

        async def release(self, lease):
            await super().release(lease)
            released.set()

    @tool(policy="write")
    async def pay(order: str):
        paying.set()
        await paid.wait()

    store = Slow()
    agent = agent_of(PAY, pay, repository=store)
    held = await agent.submit("go", start=False)
    async with working(agent) as worker:
        await paying.wait()
        late = await agent.submit("go", start=False)
        await claiming.wait()
        worker.cancel()
        paid.set()
        await released.wait()
        answer.set()
        await asyncio.wait([worker])
    assert (await kinds(held))[-1] == "tool.completed"
    assert await kinds(late) == ["run.started"]
    assert (await store.head(late.id)).lease_left_s == 0


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        ("UPDATE segments SET data = x'00ff'", "store_damaged"),
        ("UPDATE segments SET data = CAST(replace(data, 'order', 'x') AS BLOB)", "store_damaged"),
        (
            "UPDATE segments SET data = CAST(replace(data, 'run.configured', 'run.new') AS BLOB)",
            "run_too_new",
        ),
        ("DELETE FROM segments", "store_damaged"),
    ],
)
async def test_one_unreadable_run_stops_neither_a_worker_nor_a_listing(tmp_path, damage, code):
    async with SqliteRepository(tmp_path / "r.db") as repository:
        agent = agent_of(lambda request: "done", repository=repository)
        bad, good = [await agent.submit("go", start=False) for _ in range(2)]
        with closing(sqlite3.connect(tmp_path / "r.db")) as db, db:
            db.execute(f"{damage} WHERE place >> 32 = 1")
        async with working(agent, concurrency=1):
            await good.result()
        assert [info.run_id for info in await repository.list_runs()] == [good.id, bad.id]
        for attempt in bad.snapshot, bad.cancel, lambda: journal(bad), lambda: agent.resume(bad.id):
            with pytest.raises(PurraError) as raised:
                await attempt()
            assert raised.value.code == code
    assert not other_tasks()


async def test_the_journal_holds_each_message_once(repository):
    turns = [call("look", order=f"order {n}.") for n in range(20)]
    run = await agent_of([*turns, "done"], look, repository=repository).submit("the question")
    await run.result()
    stored = b"".join(segment.data for segment in await repository.read(run.id, 0))
    counts = [stored.count(text) for text in (b"the question", b"order 0.", b"shipped")]
    assert counts == [1, 1, 20]


async def test_a_submit_that_is_cancelled_half_way_strands_no_run(repository):
    async with agent_of(lambda request: "done", repository=repository, lease_s=600) as agent:
        task = asyncio.create_task(agent.submit("go", run_id="r", session="s"))
        await asyncio.sleep(0)
        task.cancel()
        while not await repository.list_runs(status="completed"):
            await asyncio.sleep(0.002)
        assert task.cancelled()
        assert (await (await agent.submit("next", session="s")).result()).output == "done"


async def test_closing_an_agent_does_not_wait_for_ever_on_a_store_that_is_away(repository):
    limits = Limits(stop_grace_s=0)
    async with agent_of([forever], repository=repository, lease_s=0.05, limits=limits) as agent:
        await first(await agent.submit("go"), "model.started")
        repository.append = repository.release = lambda _: forever()
    assert not [task for task in other_tasks() if task.get_name() == "purra driver"]
