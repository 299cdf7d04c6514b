"""`invoke` and `stream` store no Run, but reserve on the Agent's repository."""

import asyncio
from contextlib import aclosing

import pytest

from purra import Charge, MemoryRepository, PurraError, Quota
from purra.process import clock as engine_clock
from purra.testing import Clock, call
from tests.durability.faulty_link import FAULT, FaultyLink
from tests.hooks.test_costs import Counting
from tests.money.support import BOUND, USED, ended, look, priced, raises, said, small_agent
from tests.support import by_turn, forever, other_tasks, until

pytestmark = pytest.mark.usefixtures("new_month")

QUOTA = Quota("q", per="day", requests=2, tokens=10**6)


async def counts(repository):
    usage = await repository.quota_usage(QUOTA)
    return usage.used, usage.reserved


def linked(model, *, hangs=False, **options):
    link = FaultyLink(MemoryRepository(), hangs=hangs)
    link.supports_quotas = True
    return small_agent(model, quotas=[QUOTA], repository=link, **options), link


async def test_they_share_a_count_with_stored_runs():
    async with small_agent(priced(), quotas=[QUOTA]) as agent:
        await agent.invoke("Hi")
        assert await agent.repository.list_runs() == []
        await ended(agent)
        with raises("shared_quota_spent"):
            await agent.invoke("Hi")
        last = [event async for event in agent.stream("Hi")][-1]
        assert (last.kind, last.payload.code) == ("run.failed", "shared_quota_spent")
        assert await counts(agent.repository) == (USED + USED, Charge())


async def test_each_call_costs_two_transactions_and_none_without_a_quota():
    for quotas, calls in ([QUOTA], {"change_quotas": 4, "is_reserved": 2}), ([], {}):
        model, store = priced(by_turn(call("look"), "Done.")), Counting()
        await small_agent(model, look, quotas=quotas, repository=store).invoke("Hi")
        assert store.calls == calls


async def test_invoke_waits_for_the_next_period():
    agent = small_agent(priced(), quotas=[Quota("q", per="hour", requests=1, wait=True)])
    with Clock(agent) as clock:
        await agent.invoke("Hi")
        second = asyncio.create_task(agent.invoke("Hi"))
        await clock.advance(3000)
        assert len(agent.model.requests) == 1
        await clock.advance(700)
        assert (await second).output == "Done."


async def test_leaving_a_stream_settles_its_call_at_the_bound():
    agent = small_agent(priced([["Hel", forever]]), quotas=[QUOTA])
    async with aclosing(agent.stream("Hi")) as events:
        await anext(event async for event in events if event.kind == "output.delta")
        assert await counts(agent.repository) == (Charge(), BOUND)
    assert await counts(agent.repository) == (BOUND, Charge())


@pytest.mark.parametrize("steps", range(0, 40, 2))
async def test_cancelling_invoke_at_any_moment_leaves_nothing_reserved(steps):
    agent = small_agent(model := priced([[forever]]), quotas=[QUOTA])
    task = asyncio.create_task(agent.invoke("Hi"))
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    used, reserved = await counts(agent.repository)
    assert (used.requests >= len(model.requests), reserved) == (True, Charge())
    assert not other_tasks()


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
async def test_no_call_is_sent_while_the_store_is_away(hangs):
    agent, link = linked(priced(), hangs=hangs, lease_s=0.1)
    link.cut()
    with raises("storage_failed"):
        await agent.invoke("Hi")
    assert (agent.model.requests, await counts(link.repository)) == ([], (Charge(), Charge()))


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
async def test_a_short_outage_is_waited_out(hangs):
    agent, link = linked(priced(), hangs=hangs)
    link.cut()
    task = asyncio.create_task(agent.invoke("Hi"))
    await until(lambda: link.refused)
    link.restore()
    assert (await task).output == "Done."
    assert await counts(link.repository) == (USED, Charge())


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
async def test_an_answer_outlives_an_outage_and_its_reservation_expires(hangs):
    async def cut():
        link.cut()

    agent, link = linked(priced([said("Done.", cut)]), hangs=hangs, lease_s=0.2)
    assert (await agent.invoke("Hi")).output == "Done."
    engine_clock.ahead_s += 3000
    assert await counts(link.repository) == (Charge(), BOUND)
    engine_clock.ahead_s += 601
    assert await counts(link.repository) == (BOUND, Charge())


@pytest.mark.parametrize("lost", range(4))
async def test_a_change_whose_reply_is_lost_is_counted_once(lost):
    class Forgetful(MemoryRepository):
        changes = 0

        async def change_quotas(self, changes):
            await super().change_quotas(changes)
            self.changes += 1
            if self.changes == lost + 1:
                raise PurraError(*FAULT)

    model = priced(by_turn(said(call("look")), said("Done.")))
    await small_agent(model, look, quotas=[QUOTA], repository=(store := Forgetful())).invoke("Hi")
    assert await counts(store) == (USED + USED, Charge())
