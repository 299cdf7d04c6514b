"""Sleeping through an outage of the provider."""

import asyncio
import json
import time

import pytest

from purra import (
    Budgets,
    Message,
    ModelError,
    Plan,
    PlanStep,
    PurraError,
    Retries,
    Run,
    RunFailed,
    TextDelta,
)
from purra.testing import call, crash_points
from tests.clock import lengths
from tests.durability.bank import Bank
from tests.durability.outage import Provider, away, until_listed, until_snapshot
from tests.support import agent_of, first, journal, kinds, other_tasks, until, working

QUICK = Retries(max_retries=0, backoff_s=0, patience_s=3600)
LONG = Retries(max_retries=0, backoff_s=100, patience_s=86_400)


def patient(model, *tools, retries=QUICK, **options):
    return agent_of(model, *tools, retries=retries, **options)


async def test_sleeps_grow_until_patience_has_passed_and_cost_no_budget(clock):
    model, budgets = Provider(error=away()), Budgets(None, max_model_calls=4)
    retries = Retries(max_retries=2, patience_s=1000)
    run = await patient(model, retries=retries, budgets=budgets, lease_s=3600).submit("go")
    events = await clock.follow(run)
    sleeps = lengths(events, "run.sleeping")
    assert len(lengths(events, "model.paused")) == 2
    assert sleeps[0] <= 2.001 < 4 <= sleeps[3]
    assert 60 <= max(sleeps) <= 120.001
    failures = [event.at.timestamp() for event in events if event.kind == "model.failed"]
    assert failures[-2] < failures[0] + 1000 <= failures[-1] + 1e-5
    snapshot = await run.snapshot()
    assert (snapshot.error.code, snapshot.usage.model_calls) == ("provider_error", 3)
    assert len(model.requests) == 3 + len(sleeps)


async def test_a_try_that_may_have_been_billed_is_charged(clock):
    cut = [TextDelta("half"), away()]
    run = await patient([cut, cut, away(), "done"]).submit("go")
    await clock.follow(run)
    assert (await run.result()).usage.model_calls == 3
    assert (await kinds(run))[1:5] == [
        "output.delta",
        "output.retracted",
        "run.sleeping",
        "run.woken",
    ]


async def test_a_retry_after_beyond_max_wait_is_slept_out_unless_patience_ends_first(clock):
    retries = Retries(patience_s=1000)
    run = await patient([away(900), "done"], retries=retries).submit("go")
    assert lengths(await clock.follow(run), "run.sleeping") == [pytest.approx(900)]
    assert (await run.result()).output == "done"
    run = await patient([away(1001), "done"], retries=retries).submit("go")
    assert (await run.wait()).error.code == "provider_error"
    assert "run.sleeping" not in await kinds(run)


async def test_each_call_has_its_own_patience(clock):
    bank, retries = Bank(), Retries(patience_s=1000)
    replies = [away(900), call("pay", order="A"), away(900), "done"]
    run = await patient(replies, bank.tool(), retries=retries).submit("go")
    await clock.follow(run)
    assert ((await run.result()).output, bank.paid) == ("done", ["A"])


async def test_only_a_stored_run_with_a_retryable_error_sleeps():
    with pytest.raises(RunFailed, match="away"):
        await patient([away(), "done"]).invoke("go")
    run = await patient([ModelError("quota_exceeded", "Pay up."), "done"]).submit("go")
    assert (await run.wait()).error.code == "quota_exceeded"


async def test_a_sleeping_run_is_running_and_holds_no_lease_or_task(repository):
    async with patient([away()], retries=LONG, repository=repository) as agent:
        run = await agent.submit("go")
        [info] = await until_listed(repository, lambda infos: infos[0].wake_at)
        sleeping, snapshot = (await journal(run))[-1], await run.snapshot()
        assert json.loads(sleeping.to_json())["payload"]["reason"] == "provider_error"
        assert (snapshot.status, snapshot.wake_at) == ("running", sleeping.payload.until)
        assert (info.status, info.wake_at) == ("running", snapshot.wake_at)
        assert (await repository.head(run.id)).lease_left_s == 0
        await until(lambda: not any(it.get_name() == "purra driver" for it in other_tasks()))
        await (await Run.open(repository, run.id)).cancel()
        snapshot = await run.snapshot()
        assert (snapshot.status, snapshot.wake_at) == ("canceled", None)


@pytest.mark.parametrize("waker", ["its Agent", "a handle", "a worker"])
async def test_a_due_run_is_woken(either_repository, waker):
    model = Provider(error=away())
    async with patient(model, repository=either_repository, lease_s=0.6) as agent:
        run = await agent.submit("go")
        await first(run, "run.sleeping")
        reader = await Run.open(either_repository, run.id)
        if waker == "its Agent":
            model.error = None
            assert (await reader.wait()).final_output == "done"
            return
    model.error = None
    async with agent:
        if waker == "a handle":
            assert (await (await agent.resume(run.id)).wait()).final_output == "done"
            return
        async with working(agent):
            assert (await reader.wait()).final_output == "done"
    assert not other_tasks()


async def test_sleepers_take_no_slot_and_are_not_claimed_until_due(
    either_repository, clock, caplog
):
    def reply(request):
        return away() if request.messages[-1].text == "slow" and not clock.ahead_s else "done"

    agent = patient(reply, retries=LONG, repository=either_repository)
    sleepers = [await agent.submit("slow", start=False) for _ in range(2)]
    async with agent, working(agent, concurrency=1):
        for run in sleepers:
            await until_snapshot(run, lambda it: it.wake_at)
        assert (await (await agent.submit("quick", start=False)).result()).output == "done"
        assert len(agent.model.requests) == 3
        assert caplog.text.count("is asleep until its model recovers from provider_error") == 1
        clock.skip(101)
        assert [(await run.result()).output for run in sleepers] == ["done", "done"]


async def test_a_sleeper_is_canceled_at_once_and_leaves_nothing_behind(either_repository):
    async with patient([away(), away()], retries=LONG, repository=either_repository) as agent:
        own, others = await agent.submit("go"), await agent.submit("go")
        for run in own, others:
            await until_snapshot(run, lambda it: it.wake_at)
        await until(lambda: not any(it.get_name() == "purra driver" for it in other_tasks()))
        await own.cancel()
        assert (await own.snapshot()).status == "canceled"
        handle = await Run.open(either_repository, others.id)
        await handle.cancel()
        assert (await handle.wait()).status == "canceled"
    assert not other_tasks()


async def test_sleep_does_not_count_toward_a_deadline(either_repository, clock):
    budgets = Budgets(None, deadline_s=30)
    async with patient([away(), "done"], retries=LONG, repository=either_repository) as agent:
        run = await agent.submit("go", budgets=budgets)
        await first(run, "run.sleeping")
        await until(lambda: not any(it.get_name() == "purra driver" for it in other_tasks()))
        clock.skip(101)
        assert (await run.result()).output == "done"


async def test_a_sibling_goes_on_while_a_child_sleeps(either_repository, clock):
    bank, down = Bank(), Provider(error=away())
    sleeper = patient(down, retries=LONG, name="sleeper").as_tool()
    payer = agent_of(Provider(call("pay", order="A"), "paid"), bank.tool("confirm"), name="payer")
    turn = [call("sleeper", task="go"), call("payer", task="go")]
    model = Provider(turn, "done")
    async with agent_of(model, sleeper, payer.as_tool(), repository=either_repository) as agent:
        run = await agent.submit("go")
        snapshot = await until_snapshot(run, lambda it: it.wake_at and it.pending)
        assert snapshot.status == "running"
        assert (await first(run, "run.sleeping")).child_run_id
        await run.approve(snapshot.pending[0].call_id)
        await until_snapshot(run, lambda it: it.wake_at and bank.paid)
        down.error = None
        clock.skip(101)
        assert ((await run.result()).output, bank.paid) == ("done", ["A"])


async def test_a_planner_is_put_away_during_a_sleep_and_pays_for_no_reply_twice(clock):
    class Planner:
        def __init__(self, tasks):
            self.tasks = tasks

        async def plan(self, request):
            for question in "first", "second":
                await self.tasks.call([Message("user", question)])
            return Plan([PlanStep("1", "Do it.")])

    replies = ["one", away(), away(), "two", "done"]
    agent = patient(replies, retries=LONG, planner_factory=Planner)
    run = await agent.submit("go", planning_mode="planned")
    for _ in range(2):
        [info] = await until_listed(
            agent.repository, lambda it: it[0].wake_at and it[0].wake_at.timestamp() > time.time()
        )
        clock.skip(info.wake_at.timestamp() - time.time())
    assert (await run.result()).output == "done"
    asked = [it.messages[0].text for it in agent.model.requests if it.purpose == "planning"]
    assert asked == ["first", "second", "second", "second"]


async def test_a_compaction_that_a_refusal_forced_is_taken_up_again_after_a_sleep(clock):
    overflow, summaries = ModelError("context_exceeded", "Too long."), [away(), "In short."]

    def reply(request):
        if request.purpose == "compaction":
            return summaries.pop(0) if summaries else "In short."
        return overflow if summaries else "done"

    history = [Message(role, "word " * 400) for role in ("user", "assistant") * 4]
    agent = patient(reply)
    run = await agent.submit([*history, Message("user", "go")])
    await clock.follow(run)
    assert (await run.result()).output == "done"
    assert [it.purpose for it in agent.model.requests].count("work") == 2


@pytest.mark.slow
async def test_a_crash_at_any_commit_of_a_sleep_pays_once():
    bank, failed = Bank(), set()

    def reply(request):
        if (size := len(request.messages)) not in failed:
            failed.add(size)
            return away()
        return "done" if size > 1 else call("pay", order="A")

    agent = patient(reply, bank.tool(reconcile=bank.look_up), response_presentation="direct")
    async for crash in crash_points(agent, "go"):
        assert (crash.snapshot.final_output, bank.paid) == ("done", ["A"]), crash
        bank.ledger.clear()
        failed.clear()


@pytest.mark.parametrize("patience_s", [-1, float("inf"), "1h", True])
def test_a_bad_patience_is_refused(patience_s):
    with pytest.raises(PurraError, match="patience_s"):
        Retries(patience_s=patience_s)


async def test_closing_the_agent_ends_the_wait_for_a_sleeper(either_repository):
    async with patient([away()], retries=LONG, repository=either_repository) as agent:
        run = await agent.submit("go")
        waiting = asyncio.create_task(run.result())
        await first(run, "run.sleeping")
        await until(lambda: not any(it.get_name() == "purra driver" for it in other_tasks()))
    with pytest.raises(PurraError, match="is closed"):
        await waiting


async def test_a_sleeper_that_is_resumed_and_not_awaited_is_woken(either_repository, clock):
    agent = patient([away(), "done"], retries=LONG, repository=either_repository)
    async with agent:
        run = await agent.submit("go")
        await first(run, "run.sleeping")
    async with agent:
        await agent.resume(run.id)
        clock.skip(101)
        assert (await (await Run.open(either_repository, run.id)).wait()).final_output == "done"


async def test_a_short_patience_takes_no_retries_away(clock):
    model = Provider(error=away())
    for _ in range(3):
        await (await patient(model, retries=0).submit("go")).wait()
    agent = patient(model, retries=Retries(backoff_s=10, patience_s=0.01), lease_s=3600)
    run = await agent.submit("go")
    await until(lambda: len(model.requests) == 4)  # it is the probe
    other = await agent.submit("go")
    assert len(lengths(await clock.follow(other), "model.paused")) == 3
    await run.cancel()
