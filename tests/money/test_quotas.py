"""Quotas: what each call reserves and uses, and who shares a count."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest

from purra import Charge, Hooks, ModelError, Price, Quota, Retries, Run, Setup
from purra.models import Fallback
from purra.testing import Clock, call, crash_points
from tests.durability.faulty_link import FaultyLink
from tests.hooks.test_costs import Counting
from tests.money.support import (
    BOUND,
    USED,
    Mortal,
    ended,
    look,
    payloads,
    priced,
    raises,
    said,
    small_agent,
)
from tests.repositories.plain import PlainRepository
from tests.support import by_turn, first, forever

pytestmark = pytest.mark.usefixtures("new_month")

ROOMY = Quota("roomy", per="day", cost=1000)
AWAY = ModelError("provider_error", "Away.", retryable=True)


async def counts(agent, quota=ROOMY):
    usage = await agent.repository.quota_usage(quota)
    return usage.used, usage.reserved


async def codes(agent, runs):
    snapshots = [(await ended(agent))[1] for _ in range(runs)]
    return [it.error and it.error.code for it in snapshots]


async def test_a_call_reserves_its_bound_and_then_uses_what_it_reported(new_month):
    go_on = asyncio.Event()
    reply = said("Hel", go_on.wait, "lo.", cached_input_tokens=15)
    async with small_agent(priced([reply]), quotas=[ROOMY]) as agent:
        await first(run := await agent.submit("Hi"), "output.delta")
        assert await counts(agent) == (Charge(), BOUND)
        go_on.set()
        await run.result()
        assert await counts(agent) == (USED, Charge())
        (usage,) = await agent.repository.list_quotas()
        assert (usage.starts_at, usage.resets_at) == (new_month, new_month + timedelta(days=1))


@pytest.mark.parametrize(
    ("model", "used"),
    [
        (lambda: priced([["Hel", AWAY]]), BOUND),
        (lambda: priced(["Done."], reports_usage=False), BOUND),
        (lambda: priced([AWAY]), Charge(requests=1)),
    ],
    ids=["died", "reported no usage", "was refused"],
)
async def test_a_call_with_no_usage_is_settled(model, used):
    async with small_agent(model(), quotas=[ROOMY], retries=0) as agent:
        await ended(agent)
        assert await counts(agent) == (used, Charge())


async def test_a_call_that_its_gateway_holds_back_uses_nothing():
    closed = ModelError("rate_limited", "Later.", retryable=True, retry_after=3600)
    async with small_agent(model := priced([closed]), quotas=[ROOMY]) as agent:
        assert await codes(agent, 2) == ["rate_limited"] * 2
        assert (len(model.requests), await counts(agent)) == (1, (Charge(requests=1), Charge()))


@pytest.mark.parametrize(
    "limit", [{"cost": BOUND.cost + USED.cost}, {"tokens": 134 + 30}, {"requests": 2}]
)
async def test_a_spent_quota_fails_the_run_and_is_reserved_in_all_or_none(limit):
    tight = Quota("tight", per="month", **limit)
    async with small_agent(model := priced(), quotas=[ROOMY, tight]) as agent:
        assert await codes(agent, 2) == [None, None]
        _, snapshot = await ended(agent)
        assert await counts(agent) == await counts(agent, tight) == (USED + USED, Charge())
    assert (snapshot.error.code, len(model.requests)) == ("shared_quota_spent", 2)
    assert f"'tight' ({next(iter(limit))}=" in snapshot.error.message
    assert "-03-01 00:00 UTC" in snapshot.error.message
    assert (snapshot.usage.model_calls, snapshot.usage.cost) == (0, 0)


async def test_room_that_a_call_in_flight_holds_fails_a_run_that_does_not_wait():
    quota = Quota("q", per="day", tokens=200)
    async with small_agent(priced([["Hel", forever]]), quotas=[quota]) as agent:
        await first(await agent.submit("Hi"), "output.delta")
        _, snapshot = await ended(agent)
    assert "in flight" in snapshot.error.message


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("limit", [{"cost": "0.2"}, {"tokens": 133}, {"requests": 0}])
async def test_a_call_that_could_never_fit_fails(limit, wait):
    async with small_agent(priced(), quotas=[Quota("q", per="day", wait=wait, **limit)]) as agent:
        assert await codes(agent, 1) == ["shared_quota_spent"]
        assert (agent.model.requests, await agent.repository.list_quotas()) == ([], [])


async def test_a_lower_generation_limit_lets_the_last_of_a_quota_be_used():
    async with small_agent(priced(), quotas=[Quota("q", per="day", tokens=134)]) as agent:
        assert await codes(agent, 2) == [None, "shared_quota_spent"]
        assert (await ended(agent, max_generation_tokens=70))[1].status == "completed"


async def test_runs_share_a_count_and_each_has_its_own_limit():
    def setup(ctx):
        return Setup(quotas=[Quota("q", per=ctx.scope[0], requests=ctx.scope[1])])

    async with small_agent(priced(), hooks=Hooks(setup=setup)) as agent:
        scopes = [["day", 1], ["day", 1], ["day", 2], ["day", 2], ["hour", 1]]
        statuses = [(await ended(agent, scope=it))[1].status for it in scopes]
    assert statuses == ["completed", "failed", "completed", "failed", "completed"]


async def test_a_retry_goes_on_under_a_raised_limit():
    quotas = [Quota("q", per="day", requests=1)]
    model = priced(by_turn(said(call("look")), said("Done.")))
    async with small_agent(model, look, quotas=quotas) as agent:
        run, _ = await ended(agent)
        quotas[0] = Quota("q", per="day", requests=2)
        assert (await (await agent.retry(run.id)).result()).output == "Done."
        assert await counts(agent, quotas[0]) == (USED + USED, Charge())


@pytest.mark.parametrize(
    ("parents", "childs", "calls"),
    [([9], None, 4), ([9], [9], 4), ([9], [2], 3), ([2], [9], 2), ([9, 2], [], 2), (None, [9], 2)],
)
async def test_a_quota_covers_sub_agents_once_at_the_lower_limit(parents, childs, calls):
    def named(limits):
        return limits and [Quota("q", per="day", requests=it) for it in limits]

    script = by_turn(said(call("look")), said("Done."))
    clerk = small_agent(priced(script), look, name="clerk", quotas=named(childs))
    model = priced(by_turn(said(call("clerk", task="t")), said("Done.")))
    async with small_agent(model, clerk.as_tool(), quotas=named(parents)) as agent:
        await ended(agent)
        (usage,) = await agent.repository.list_quotas()
    assert (usage.used.requests, usage.reserved) == (calls, Charge())


async def test_each_model_of_a_fallback_reserves_at_its_own_price():
    quota, dear = Quota("q", per="day", cost=1), priced(price=Price(10**6, 10**6))
    model = Fallback(priced([AWAY]), dear, priced(price=Price(100, 200)))
    async with small_agent(model, quotas=[quota]) as agent:
        assert (await codes(agent, 1), dear.requests) == ([None], [])
        assert await counts(agent, quota) == (Charge(Decimal("0.004"), 30, 2), Charge())


async def test_a_later_model_that_what_is_left_of_a_quota_cannot_pay_is_passed_over():
    quota = Quota("q", per="day", cost="0.5")
    dear, cheap = priced(price=Price(2000, 4000)), priced(price=Price(100, 200))
    async with small_agent(
        Fallback(priced([said("Hi."), AWAY]), dear, cheap), quotas=[quota]
    ) as agent:
        assert (await codes(agent, 2), dear.requests) == ([None, None], [])


@pytest.mark.parametrize("retries", [Retries(backoff_s=0), Retries(max_retries=0, patience_s=600)])
async def test_if_it_is_the_last_the_first_is_tried_again(retries):
    model = Fallback(priced([said("Hi."), AWAY, said("Back.")]), priced(price=Price(2000, 4000)))
    quota = Quota("q", per="day", cost="0.5")
    async with small_agent(model, quotas=[quota], retries=retries) as agent:
        with Clock(agent) as clock:
            await ended(agent)
            run = await agent.submit("Hi")
            await clock.advance(60)
            assert (await run.snapshot()).final_output == "Back."
            assert len(await payloads(run, "quota.refused")) == 1


async def test_a_store_without_quotas_fails_the_run():
    async with small_agent(priced(), quotas=[ROOMY], repository=PlainRepository()) as agent:
        assert await codes(agent, 1) == ["capability_missing"]
        with raises("capability_missing", "SupportsQuotas"):
            await agent.invoke("Hi")
    assert not agent.model.requests


async def test_a_cancel_with_no_agent_settles_the_call_of_a_dead_process(repository):
    link = Mortal(repository)
    quota = Quota(f"canceled {id(link)}", per="day", cost=1000)
    async with small_agent(priced([["Hel", forever]]), quotas=[quota], repository=link) as agent:
        await first(run := await agent.submit("Hi"), "output.delta")
        link.is_dead = True
    await link.expire_leases()
    assert (await repository.quota_usage(quota)).reserved == BOUND
    await (run := await Run.open(repository, run.id)).cancel()
    usage = await repository.quota_usage(quota)
    assert (usage.used, usage.reserved) == (BOUND, Charge())
    assert (await run.snapshot()).usage.estimated_cost == BOUND.cost


async def test_after_any_crash_the_count_agrees_with_the_journal():
    model = priced(by_turn(said(call("look")), said("Done.")))
    agent, charged = small_agent(model, look, quotas=[ROOMY]), 0
    async for crash in crash_points(agent, "Hi"):
        charged += crash.snapshot.usage.cost + crash.snapshot.usage.estimated_cost
        used, reserved = await counts(agent)
        assert (crash.snapshot.status, used.cost, reserved) == ("completed", charged, Charge())
        assert used.requests >= len(model.requests)


@pytest.mark.parametrize("kind", ["model.started", "model.completed"])
@pytest.mark.parametrize("made", [False, True])
async def test_a_commit_that_is_sent_again_is_counted_once(kind, made):
    agent = small_agent(model := priced(), quotas=[Quota("roomy", per="day", requests=1)])
    link = FaultyLink(agent.repository)
    link.supports_quotas = True
    link.fail_commit(kind, made=made)
    async with agent.replace(repository=link) as linked:
        assert await codes(linked, 1) == [None]
    assert (link.refused, len(model.requests), await counts(agent)) == (1, 1, (USED, Charge()))


async def test_a_stored_run_waits_out_a_fault_before_it_sends():
    agent = small_agent(model := priced(), quotas=[ROOMY])
    link, faults = FaultyLink(agent.repository), [OSError()]

    async def is_reserved(*call):
        if faults:
            raise faults.pop()
        return await agent.repository.is_reserved(*call)

    link.supports_quotas, link.is_reserved = True, is_reserved
    async with agent.replace(repository=link) as linked:
        assert (await codes(linked, 1), len(model.requests)) == ([None], 1)


async def test_quotas_add_no_commit_and_one_read_for_each_call():
    async def calls_under(quotas):
        model, store = priced(by_turn(call("look"), "Done.")), Counting()
        async with small_agent(model, look, quotas=quotas, repository=store) as agent:
            await (await agent.submit("Hi")).result()
        return store.calls

    plain = await calls_under([])
    assert await calls_under([ROOMY]) == {**plain, "is_reserved": 2}


async def test_a_later_model_that_does_not_fit_is_no_reason_to_sleep_until_next_month():
    model = Fallback(priced([said("Hi."), AWAY, said("Back.")]), priced(price=Price(2000, 4000)))
    async with small_agent(model, quotas=[Quota("q", per="month", cost="0.5", wait=True)]) as agent:
        with Clock(agent) as clock:
            await ended(agent)
            run = await agent.submit("Hi")
            await clock.advance(60)
            assert (await run.snapshot()).final_output == "Back."


async def test_a_quota_of_requests_alone_leaves_the_generation_limit_as_it_is():
    model = priced(max_generation_tokens=64_000)
    for limits in {"requests": 5}, {"tokens": 10**6}:
        await small_agent(model, quotas=[Quota("q", per="day", **limits)]).invoke("Hi")
    assert [it.max_generation_tokens for it in model.requests] == [64_000, 100]


@pytest.mark.parametrize("limits", [{"requests": 0}, {"requests": 1}])
async def test_only_the_host_is_told_which_quota_it_was(limits):
    async with small_agent(priced(), quotas=[Quota("acme", per="day", **limits)]) as agent:
        await ended(agent)
        run, snapshot = await ended(agent)
        assert "'acme'" in snapshot.error.message
        assert "acme" not in "".join([it.to_json() async for it in run.events()])
