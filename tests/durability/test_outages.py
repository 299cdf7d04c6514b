"""An owner and a store that cannot reach each other, for a moment or for longer than a lease."""

import asyncio
import threading
import time

import pytest

from purra import (
    Happened,
    MemoryRepository,
    NotHappened,
    PostgresRepository,
    PurraError,
    Run,
    ToolError,
    tool,
)
from tests.durability.bank import Bank
from tests.durability.line import Line
from tests.durability.test_resume import PAY, working
from tests.support import agent_of, first, forever, journal, other_tasks, until

LEASE_S = 0.6


class Gate:
    """A write that waits to be let through before it pays."""

    def __init__(self):
        self.open, self.entered, self.cancelled, self.paid = asyncio.Event(), 0, 0, []
        self.error = None

    async def direct(self, order: str):
        self.entered += 1
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        self.paid.append(order)
        if self.error:
            raise self.error
        return "paid"

    async def in_a_task(self, order: str):
        return await asyncio.create_task(self.direct(order))

    async def look_up(self, ctx, order):
        return Happened("paid") if order in self.paid else NotHappened()

    def tool(self, kind="direct", **options):
        return tool(policy="write", name="pay", **options)(getattr(self, kind))


async def lapsed(repository, run_id):
    while (await repository.head(run_id)).lease_left_s:
        await asyncio.sleep(0.002)


async def kinds(repository, run_id):
    return [event.kind for event in await journal(await Run.open(repository, run_id))]


@pytest.mark.parametrize("hangs", [True, False])
@pytest.mark.parametrize("kind", ["direct", "in_a_task"])
async def test_an_owner_that_is_cut_off_stops_its_write_before_another_can_take_over(
    repository, kind, hangs
):
    gate, line = Gate(), Line(repository, hangs=hangs)
    pay = gate.tool(kind, reconcile=gate.look_up)
    async with agent_of(PAY, pay, repository=line, lease_s=2) as old:
        run = await old.submit("go")
        await until(lambda: gate.entered)
        line.cut()
        await lapsed(repository, run.id)
        assert gate.cancelled == 1
        gate.open.set()
        await (await old.replace(repository=repository).resume(run.id)).result()
        line.mend()
    assert gate.paid == ["a"]


async def test_a_write_is_held_after_a_stall_until_the_store_says_whose_run_it_is(repository):
    gate, line = Gate(), Line(repository, hangs=True)
    async with agent_of(PAY, gate.tool(), repository=line, lease_s=LEASE_S) as old:
        run = await old.submit("go")
        await until(lambda: gate.entered)
        line.cut()
        gate.open.set()
        time.sleep(LEASE_S * 1.1)  # the stall itself
        await repository.claim(run.id, 60)
        line.mend()
        await until(lambda: gate.cancelled or gate.paid)
    assert gate.paid == []


async def test_a_stall_costs_a_lone_process_nothing(repository):
    gate = Gate()
    async with (
        agent_of(PAY, gate.tool(), repository=repository, lease_s=1.5) as agent,
        working(agent),
    ):
        runs = [await agent.submit("go") for _ in range(5)]
        await until(lambda: gate.entered == 5)
        time.sleep(1.6)  # the stall itself
        await (await agent.submit("go", start=False)).cancel()  # which wakes the worker
        gate.open.set()
        assert [(await run.wait()).status for run in runs] == ["completed"] * 5
    assert (gate.entered, gate.cancelled) == (5, 0)


@pytest.mark.parametrize("made", [False, True], ids=["not made", "acknowledgement lost"])
@pytest.mark.parametrize("kind", ["tool.started", "tool.completed", "run.waiting", "run.completed"])
async def test_a_failed_commit_is_made_once_and_disturbs_nothing(repository, kind, made):
    bank, line = Bank(), Line(repository)
    line.trap(kind, made=made)
    run = await agent_of(PAY, bank.tool("confirm"), repository=line).submit("go")
    await run.approve((await run.wait()).pending[0].call_id)
    assert ((await run.result()).output, bank.paid, line.refused) == ("done", ["a"], 1)
    stored = await kinds(repository, run.id)
    assert (stored.count(kind), stored.count("run.interrupted")) == (1, 0)


async def test_failed_renewals_inside_the_lease_cancel_no_write(repository):
    gate, line = Gate(), Line(repository)
    run = await agent_of(PAY, gate.tool(), repository=line, lease_s=3).submit("go")
    await until(lambda: gate.entered)
    line.cut()
    await until(lambda: line.refused >= 3)
    line.mend()
    gate.open.set()
    assert ((await run.result()).output, gate.cancelled) == ("done", 0)


async def test_nor_does_a_network_error_from_a_store_of_the_hosts_own():
    gate, repository, errors = Gate(), MemoryRepository(), [ConnectionResetError()]
    renew = repository.renew

    async def flaky(lease, lease_s):
        if errors:
            raise errors.pop()
        await renew(lease, lease_s)
        gate.open.set()

    repository.renew = flaky
    run = await agent_of(PAY, gate.tool(), repository=repository, lease_s=1.5).submit("go")
    assert ((await run.result()).output, gate.cancelled) == ("done", 0)


@pytest.mark.parametrize("method", ["claim_next", "list_runs"])
async def test_nor_does_one_end_a_worker(method):
    repository, errors = MemoryRepository(), [ConnectionResetError()]
    sound = getattr(repository, method)

    async def flaky(*args, **options):
        if errors:
            raise errors.pop()
        return await sound(*args, **options)

    setattr(repository, method, flaky)
    agent = agent_of(["done"], repository=repository, lease_s=LEASE_S)
    async with agent, working(agent):
        await until(lambda: not errors)
        run = await Run.open(repository, (await agent.submit("go", start=False)).id)
        assert (await run.result()).output == "done"


async def test_a_suspect_that_is_stuck_on_its_store_holds_up_no_other_worker():
    repository = MemoryRepository()
    ids = [(await agent_of([], repository=repository).submit("go", start=False)).id for _ in "ab"]

    async def drive_both(line):
        agent = agent_of(lambda request: [forever], repository=line, lease_s=LEASE_S)
        for id in ids:
            await agent.resume(id)
        return agent

    for _ in range(2):
        async with await drive_both(line := Line(repository)) as agent:
            await until(lambda: len(agent.model.requests) == 2)
            line.cut()
            await until(lambda: "purra driver" not in [it.get_name() for it in other_tasks()])
    async with await drive_both(line := Line(repository, hangs=True)) as agent:
        for id in ids:
            while (await kinds(repository, id)).count("run.recovered") < 2:
                await asyncio.sleep(0.002)
        line.cut()
        async with agent_of(["done"]) as healthy, working(healthy):
            run = await Run.open(healthy.repository, (await healthy.submit("go", start=False)).id)
            assert (await run.result()).output == "done"
        line.mend()


async def test_outages_do_not_make_a_worker_drive_its_runs_one_at_a_time():
    line = Line(MemoryRepository())
    agent = agent_of(lambda request: [forever], repository=line, lease_s=LEASE_S)
    runs = [await agent.submit("go", start=False) for _ in range(3)]
    async with agent, working(agent):
        for calls in 3, 6:
            await until(lambda calls=calls: len(agent.model.requests) == calls)
            line.cut()
            await until(lambda: "purra driver" not in [it.get_name() for it in other_tasks()])
            line.mend()
        async with asyncio.timeout(25):  # a turn alone would last longer
            await until(lambda: len(agent.model.requests) == 9)
    assert (await kinds(line, runs[0].id)).count("run.recovered") == 2


@pytest.mark.parametrize("error", [None, ToolError("declined")])
async def test_a_result_outlasts_a_fault_that_its_driver_gave_up_on(repository, error):
    gate, line = Gate(), Line(repository)
    gate.error = error
    gate.open.set()
    line.trap("tool.result", made=False, cut=True)
    async with agent_of(PAY, gate.tool(), repository=line, lease_s=LEASE_S) as agent:
        run = await agent.submit("go")
        with pytest.raises(PurraError) as raised:
            await run.result()
        line.mend()
        result = await run.result()
    assert (raised.value.code, result.messages[2].text) == ("storage_failed", str(error or "paid"))
    assert "tool.uncertain" not in await kinds(repository, run.id)


@pytest.mark.parametrize("canceled", [False, True])
@pytest.mark.parametrize("knows", ["its result", "that it never began"])
async def test_a_replaced_owner_settles_the_write_that_it_knows_of(repository, knows, canceled):
    bank, line = Bank(), Line(repository, hangs=True)
    began = knows == "its result"
    line.trap("tool.completed" if began else "tool.started", made=not began, cut=True)
    async with agent_of(PAY, bank.tool(), repository=line, lease_s=LEASE_S) as old:
        run_id = (await old.submit("go")).id
        await until(lambda: line.refused)
        run = await old.replace(repository=repository).resume(run_id)
        assert [item.kind for item in (await run.wait()).pending] == ["uncertain"]
        if canceled:
            await run.cancel()
        line.mend()
        while (await run.snapshot()).pending:
            await asyncio.sleep(0.002)
        assert (await run.wait()).status == ("canceled" if canceled else "completed")
    assert bank.paid == ([] if canceled and not began else ["a"])


async def test_so_it_does_while_a_reconcile_that_cannot_tell_is_being_asked(repository):
    gate, line = Gate(), Line(repository)
    gate.open.set()

    async def cannot_tell(ctx, order):
        line.mend()
        await first(await Run.open(repository, ctx.run_id), "tool.reported")

    pay = gate.tool(reconcile=cannot_tell)
    line.trap("tool.started", made=True, cut=True)
    async with (
        agent_of(PAY, pay, repository=line, lease_s=LEASE_S) as old,
        agent_of(PAY, pay, repository=repository) as new,
    ):
        run_id = (await old.submit("go")).id
        snapshot = await (await new.resume(run_id)).wait()
    assert (snapshot.status, gate.paid) == ("completed", ["a"])


async def test_a_replaced_owner_reports_a_thread_that_ends_later(repository):
    release, entered, line = threading.Event(), [], Line(repository, hangs=True)

    @tool(policy="write")
    def pay(order: str):
        entered.append(order)
        release.wait()
        return "paid"

    async with agent_of(PAY, pay, repository=line, lease_s=LEASE_S) as old:
        stale = await old.submit("go")
        await until(lambda: entered)
        line.cut()
        run = await old.replace(repository=repository).resume(stale.id)
        await run.wait()
        line.mend()
        assert (await stale.wait()).status == "waiting"
        release.set()
        assert ((await run.result()).messages[2].text, entered) == ("paid", ["a"])


async def test_jumps_of_the_wall_clock_cancel_no_write(monkeypatch):
    gate, real, line = Gate(), time.time, Line(MemoryRepository())
    run = await agent_of(PAY, gate.tool(), repository=line, lease_s=2).submit("go")
    await until(lambda: gate.entered)
    for hours in 1, 2, 3:
        answered = line.answered
        monkeypatch.setattr(time, "time", lambda hours=hours: real() + hours * 3600)
        await until(lambda answered=answered: line.answered > answered)
    gate.open.set()
    assert ((await run.result()).output, gate.cancelled) == ("done", 0)


async def test_a_verdict_that_an_outage_delays_does_not_settle_a_later_attempt(repository):
    bank, line = Bank(), Line(repository, hangs=True)
    bank.faults = ["before", "after"]
    run = await agent_of(PAY, bank.tool(), repository=repository).submit("go")
    (item,) = (await run.wait()).pending
    append = line.append

    def cut_first(commit):
        line.append = append
        line.cut()
        return append(commit)

    line.append = cut_first
    late = asyncio.create_task(
        (await Run.open(line, run.id)).reconcile(item.call_id, NotHappened())
    )
    await until(lambda: line.refused)
    await run.reconcile(item.call_id, NotHappened())
    await run.wait()
    line.mend()
    await late
    assert ((await run.wait()).pending, bank.paid) == ([item], ["a"])


async def test_an_owner_whose_claim_was_never_made_does_not_speak_for_the_next_ones(repository):
    bank, line = Bank(), Line(repository, hangs=True)
    bank.faults = ["after"]
    line.trap("tool.started", made=False, cut=True)
    async with agent_of(PAY, bank.tool("confirm"), repository=line, lease_s=LEASE_S) as old:
        stale = await old.submit("go")
        await stale.approve((await stale.wait()).pending[0].call_id)
        await until(lambda: line.refused)
        run = await old.replace(repository=repository).resume(stale.id)
        seen = await run.wait()
        line.mend()
        await stale.wait()
    assert (await run.snapshot(), bank.paid) == (seen, ["a"])


@pytest.mark.parametrize("taker", ["worker", "follower"])
async def test_after_an_outage_the_first_one_back_leaves_the_others_their_runs(repository, taker):
    thinking, lines = asyncio.Event(), [Line(repository, hangs=True) for _ in range(2)]
    owner = agent_of([[thinking.wait, "done"]], repository=lines[0], lease_s=LEASE_S)
    async with owner, owner.replace(repository=lines[1]) as other:
        await first(run := await owner.submit("go"), "model.started")
        taking = other.work() if taker == "worker" else (await other.resume(run.id)).result()
        task, answered = asyncio.create_task(taking), lines[1].answered
        await until(lambda: lines[1].answered > answered)
        for line in lines:
            line.cut()
        await lapsed(repository, run.id)
        answered = lines[1].answered
        lines[1].mend()
        await until(lambda: lines[1].answered >= answered + 3)
        lines[0].mend()
        thinking.set()
        await run.result()
    await task
    assert "run.interrupted" not in await kinds(repository, run.id)


async def test_a_database_restart_calls_no_person(postgres, postgres_dsn):
    gate = Gate()
    async with PostgresRepository(postgres_dsn) as one, PostgresRepository(postgres_dsn) as two:
        agent = agent_of(PAY, gate.tool(), repository=one, lease_s=3)
        async with agent, agent.replace(repository=two) as other, working(other):
            runs = await asyncio.gather(*(agent.submit("go") for _ in range(20)))
            await until(lambda: gate.entered == 20)
            await asyncio.to_thread(postgres.stop, immediate=True)
            try:
                gate.open.set()
                await asyncio.sleep(3)  # the outage itself, which outlasts every lease
            finally:
                await asyncio.to_thread(postgres.start)
            assert [(await run.wait()).status for run in runs] == ["completed"] * 20
    assert gate.entered == 20
