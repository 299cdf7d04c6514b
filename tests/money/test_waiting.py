"""Quotas with `wait`, and periods that end."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from purra import (
    Budgets,
    Charge,
    Hooks,
    MemoryRepository,
    ModelError,
    ModelWorkPlanner,
    Quota,
    Setup,
)
from purra.models import Fallback
from purra.process import clock as engine_clock
from purra.testing import Clock, call, crash_points
from tests.money.support import BOUND, USED, ended, look, payloads, priced, said, small_agent
from tests.support import by_turn, first, kinds

pytestmark = pytest.mark.usefixtures("new_month")

HOUR = 3600
ONE_AN_HOUR = Quota("q", per="hour", requests=1, wait=True)
PLAN = '{"steps": [{"id": "1", "goal": "Answer."}]}'


async def requests_by_period(agent):
    counts = await agent.repository.list_quotas()
    assert all(it.reserved == Charge() for it in counts)
    return [it.used.requests for it in counts if it.used.requests]


@pytest.mark.parametrize(("per", "hours"), [("hour", 1), ("day", 24)])
async def test_a_run_sleeps_until_the_next_period_with_no_lease(new_month, per, hours):
    quota = Quota("q", per=per, requests=1, wait=True)
    model = priced(by_turn(said(call("look")), said("Done.")))
    async with small_agent(model, look, quotas=[quota]) as agent:
        with Clock(agent) as clock:
            run = await agent.submit("Hi", budgets=Budgets(None, deadline_s=60, max_model_calls=2))
            await clock.advance(hours * HOUR - 300)
            (sleep,) = await payloads(run, "run.sleeping")
            late = sleep.until - new_month - timedelta(hours=hours)
            assert (sleep.reason, 0 <= late.total_seconds() <= 1) == ("shared_quota_spent", True)
            while (await agent.repository.head(run.id)).lease_left_s:
                await asyncio.sleep(0.002)
            assert len(model.requests) == 1
            await clock.advance(400)
            assert (await run.result()).usage.cost == 2 * USED.cost
            assert await requests_by_period(agent) == [1, 1]
            assert (await agent.repository.quota_usage(quota, at=new_month)).used == USED


async def test_many_runs_get_through_a_few_in_each_period():
    quota = Quota("q", per="hour", requests=3, wait=True)
    async with small_agent(priced(), quotas=[quota]) as agent:
        with Clock(agent) as clock:
            runs = [await agent.submit("Hi") for _ in range(8)]
            await clock.advance(2.5 * HOUR)
            assert {(await it.snapshot()).status for it in runs} == {"completed"}
            assert await requests_by_period(agent) == [3, 3, 2]


async def test_it_tries_again_ever_less_often_while_calls_in_flight_hold_the_room(new_month):
    quota, go_on = Quota("q", per="day", tokens=200, wait=True), asyncio.Event()
    store = MemoryRepository()
    holder = small_agent(priced([said("Hel", go_on.wait)]), name="holder", quotas=[quota])
    async with (
        holder.replace(repository=store) as holder,
        small_agent(priced(), quotas=[quota], repository=store) as agent,
    ):
        await first(held := await holder.submit("Hi"), "output.delta")
        with Clock(agent) as clock:
            run = await agent.submit("Hi")
            await clock.advance(150)
            sleeps = [it async for it in run.events(follow=False) if it.kind == "run.sleeping"]
            for number, it in enumerate(sleeps):
                longest = min(0.25 * 2**number, 30)
                assert (
                    longest / 2.01 <= (it.payload.until - it.at).total_seconds() <= longest * 1.01
                )
            assert len(sleeps) > 8
            go_on.set()
            await held.result()
            await clock.advance(31)
            assert (await run.snapshot()).status == "completed"


async def test_a_spent_quota_that_does_not_wait_wins_over_one_that_does():
    async with small_agent(
        priced(), quotas=[ONE_AN_HOUR, Quota("cap", per="day", requests=1)]
    ) as agent:
        await ended(agent)
        assert "'cap'" in (await ended(agent))[1].error.message


async def test_a_raised_limit_is_learnt_at_waking_or_by_a_retry():
    quotas = [Quota("q", per="day", requests=1, wait=True)]
    async with small_agent(priced(), quotas=quotas) as agent:
        await ended(agent)
        await first(run := await agent.submit("Hi"), "run.sleeping")
        quotas[0] = Quota("q", per="day", requests=2, wait=True)
        await run.cancel()
        assert (await (await agent.retry(run.id)).result()).output == "Done."


async def test_a_message_is_read_when_the_sleep_is_over():
    async with small_agent(model := priced(), quotas=[ONE_AN_HOUR]) as agent:
        with Clock(agent) as clock:
            await ended(agent)
            await first(run := await agent.submit("Hi"), "run.sleeping")
            await run.steer("And this.")
            await clock.advance(0)
            assert len(model.requests) == 1
            await clock.advance(1.5 * HOUR)
            await run.result()
    assert [it.text for it in model.requests[-1].messages] == ["Hi", "And this."]


async def test_sub_agents_sleep_each_for_itself():
    clerk = small_agent(priced(), name="clerk").as_tool()
    model = priced(by_turn(said(*[call("clerk", task="t")] * 3), said("Done.")))
    quota = Quota("q", per="hour", requests=2, wait=True)
    async with small_agent(model, clerk, quotas=[quota]) as agent:
        with Clock(agent) as clock:
            run = await agent.submit("Hi")
            await clock.advance(2.5 * HOUR)
            assert (await run.result()).usage.model_calls == 5
            assert await requests_by_period(agent) == [2, 2, 1]


async def test_a_planner_sleeps_and_pays_for_no_call_twice():
    class Planner(ModelWorkPlanner):
        async def plan(self, request):
            await self._tasks.call(request.messages)
            return await super().plan(request)

    model = priced(["Thoughts.", PLAN, "Done."])
    async with small_agent(model, quotas=[ONE_AN_HOUR], planner_factory=Planner) as agent:
        with Clock(agent) as clock:
            run = await agent.submit("Hi", planning_mode="planned")
            await clock.advance(2.5 * HOUR)
            assert (await run.result()).output == "Done."
            assert await requests_by_period(agent) == [1, 1, 1]
    assert [it.purpose for it in model.requests] == ["planning", "planning", "work"]


@pytest.mark.parametrize("wait", [True, False])
async def test_a_compaction_sleeps_or_fails_like_any_call(wait):
    model, quota = priced(context_window=2000), Quota("q", per="hour", requests=1, wait=wait)
    async with small_agent(model, quotas=[quota]) as agent:
        with Clock(agent) as clock:
            await ended(agent, "word " * 800, session="chat")
            run = await agent.submit("word " * 600, session="chat")
            await clock.advance(2.5 * HOUR)
            error = (await run.snapshot()).error
    purposes = [it.purpose for it in model.requests[1:]]
    expected = (None, ["compaction", "work"]) if wait else ("shared_quota_spent", [])
    assert (error and error.code, purposes) == expected


async def test_a_sleep_uses_no_retry_and_a_fallback_goes_on_after_it():
    away = ModelError("provider_error", "Away.", retryable=True)
    model = Fallback(priced([said("Hi."), away]), priced())
    quota = Quota("q", per="hour", requests=2, wait=True)
    async with small_agent(model, quotas=[quota], retries=0) as agent:
        with Clock(agent) as clock:
            await ended(agent)
            run = await agent.submit("Hi")
            await clock.advance(1.5 * HOUR)
            assert (await run.result()).output == "Done."


async def test_after_any_crash_a_sleeping_run_goes_on_within_its_quota():
    model = priced(by_turn(call("look"), "Done."))
    hooks = Hooks(setup=lambda ctx: Setup(quotas=[replace(ONE_AN_HOUR, name=ctx.run_id)]))
    agent = small_agent(model, look, hooks=hooks)
    async for crash in crash_points(agent, "Hi"):
        assert crash.snapshot.final_output == "Done."
        assert "run.sleeping" in await kinds(crash.run)
        assert set(await requests_by_period(agent)) == {1}


async def test_a_call_is_counted_in_the_period_in_which_it_was_sent(new_month):
    async def an_hour_passes():
        engine_clock.ahead_s += HOUR

    async with small_agent(priced([said(an_hour_passes, "Done.")]), quotas=[ONE_AN_HOUR]) as agent:
        await ended(agent)
        assert (await agent.repository.quota_usage(ONE_AN_HOUR, at=new_month)).used == USED
        assert (await agent.repository.quota_usage(ONE_AN_HOUR)).used == Charge()


@pytest.mark.parametrize("start", ["submit", "invoke"])
async def test_a_call_whose_period_ends_before_it_is_sent_is_reserved_again(new_month, start):
    class Slow(MemoryRepository):
        delays = iter([700])

        async def is_reserved(self, *call):
            engine_clock.ahead_s += next(self.delays, 0)
            return await super().is_reserved(*call)

    quota = Quota("q", per="hour", tokens=BOUND.tokens)
    engine_clock.ahead_s += HOUR - 600
    async with small_agent(model := priced(), quotas=[quota], repository=Slow()) as agent:
        await (agent.invoke("Hi") if start == "invoke" else (await agent.submit("Hi")).result())
        earlier = await agent.repository.quota_usage(quota, at=new_month)
        assert (earlier.used, earlier.reserved) == (Charge(), Charge())
        assert ((await agent.repository.quota_usage(quota)).used, len(model.requests)) == (USED, 1)
