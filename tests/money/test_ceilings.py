"""`max_cost`: what it leaves room for, and how a Run ends at it."""

from decimal import Decimal

import pytest

from purra import Budgets, Limits, ModelError, ModelWorkPlanner, Price, Quota
from purra.models import Fallback
from purra.testing import call
from tests.money.support import (
    BOUND,
    USED,
    bounds,
    ended,
    look,
    payloads,
    priced,
    said,
    small_agent,
    up_to,
)
from tests.support import agent_of, by_turn, journal

AWAY = ModelError("provider_error", "Away.", retryable=True)


def limits_of(model):
    return [request.max_generation_tokens for request in model.requests]


@pytest.mark.parametrize(
    ("max_cost", "limits"),
    [(5, [100]), ("0.234", [100]), ("0.233999", [99]), ("0.036", [1]), ("0.035999", []), (0, [])],
)
async def test_the_generation_limit_is_what_is_left_after_the_input(max_cost, limits):
    async with small_agent(model := priced([said("Hi", input=34, generated=1)])) as agent:
        _, snapshot = await ended(agent, budgets=up_to(max_cost))
    assert limits_of(model) == limits
    if not limits:
        assert (snapshot.error.code, snapshot.usage.cost) == ("budget_exceeded", 0)
        assert f"max_cost={max_cost}" in snapshot.error.message


@pytest.mark.parametrize(
    ("price", "cost"),
    [
        (Price(1000, 2000, cached_input=100), "0.234"),
        (Price(1000, 2000, cache_write=2000), "0.268"),
        (Price(1000, 2000, tiers={34: Price(2000, 3000)}), "0.234"),
        (Price(1000, 2000, tiers={33: Price(2000, 3000)}), "0.368"),
        (Price(1000, 2000, tiers={33: Price(1, 1)}), "0.234"),
    ],
)
async def test_a_call_is_bounded_at_the_highest_rates_that_could_apply(price, cost):
    async with small_agent(priced(price=price)) as agent:
        run, _ = await ended(agent, budgets=up_to(1))
        assert [it.cost for it in await bounds(run)] == [Decimal(cost)]


async def test_a_free_model_runs_under_a_ceiling_of_nothing():
    result = await small_agent(priced(price=Price(0, 0))).invoke("Hi", budgets=up_to(0))
    assert result.usage.cost == 0


@pytest.mark.parametrize(
    ("options", "capabilities", "limit"),
    [
        ({}, {}, None),
        ({"budgets": up_to(1000)}, {}, 16_384),
        ({"budgets": up_to(1000), "max_generation_tokens": 50_000}, {}, 50_000),
        ({"budgets": up_to(1000)}, {"max_generation_tokens": 64_000}, 16_384),
        ({"budgets": up_to(1000)}, {"max_generation_tokens": 4096}, 4096),
        ({"budgets": Budgets(500, max_cost=1000)}, {}, 500),
    ],
)
async def test_a_bounded_call_generates_at_most_the_reserved_tokens(options, capabilities, limit):
    await agent_of(model := priced(**capabilities)).invoke("Hi", **options)
    assert limits_of(model) == [limit]


async def test_a_planners_own_limit_replaces_the_reserved_tokens():
    class Planner(ModelWorkPlanner):
        async def plan(self, request):
            await self._tasks.call(request.messages, max_generation_tokens=700)
            return await super().plan(request)

    model = priced(["Thoughts.", '{"steps": [{"id": "1", "goal": "Answer."}]}', "Done."])
    agent = small_agent(model, planner_factory=Planner)
    await agent.invoke("Hi", budgets=up_to(10), planning_mode="planned")
    assert limits_of(model) == [700, 100, 100]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"budgets": up_to("0.1")}, "budget_exceeded"),
        ({"budgets": up_to(5)}, "output_limit"),
        ({"quotas": [Quota("q", per="day", tokens=10**6)]}, "output_limit"),
    ],
)
async def test_a_reply_that_is_cut_off_names_what_cut_it(options, code):
    async with small_agent(priced([["word"] * 200]), **options) as agent:
        _, snapshot = await ended(agent)
    assert snapshot.error.code == code


async def test_a_plan_that_is_cut_off_for_money_is_budget_exceeded():
    model = priced(lambda request: ["word"] * 200, Price(0, 2000))
    async with small_agent(model, planner_factory=ModelWorkPlanner) as agent:
        _, snapshot = await ended(agent, budgets=up_to("0.1"), planning_mode="planned")
    assert (snapshot.error.code, snapshot.usage.cost) == ("budget_exceeded", Decimal("0.1"))


@pytest.mark.parametrize(("input", "status"), [(900, "completed"), (1000, "failed")])
async def test_a_count_above_the_bound_is_charged_as_it_is(input, status):
    async with small_agent(priced([said("Done.", input=input)])) as agent:
        _, snapshot = await ended(agent, budgets=up_to(1))
    assert (snapshot.status, snapshot.usage.cost) == (status, Decimal(input + 20) / 1000)
    assert status == "completed" or snapshot.error.code == "budget_exceeded"


async def test_a_retry_has_what_was_left_unless_it_is_given_more():
    model = priced(by_turn(said(call("look"), input=200), said("Done.")))
    async with small_agent(model, look) as agent:
        run, snapshot = await ended(agent, budgets=up_to("0.5"))
        assert (snapshot.error.code, snapshot.usage.cost) == ("budget_exceeded", Decimal("0.22"))
        run = await agent.retry(run.id)
        assert ((await run.wait()).error.code, len(model.requests)) == ("budget_exceeded", 1)
        result = await (await agent.retry(run.id, budgets=up_to(1))).result()
    assert (result.output, result.usage.cost, len(model.requests)) == ("Done.", USED.cost, 2)


async def test_attempts_that_die_use_the_ceiling_up():
    model = priced(lambda request: ["Hel", AWAY])
    async with small_agent(model) as agent:
        _, snapshot = await ended(agent, budgets=up_to("0.5"))
    assert limits_of(model) == [100, 100]
    assert (snapshot.error.code, snapshot.usage.estimated_cost) == (
        "budget_exceeded",
        2 * BOUND.cost,
    )


async def test_a_later_model_that_is_too_dear_is_passed_over():
    dear, cheap = priced(price=Price(10**6, 10**6)), priced(price=Price(100, 200))
    agent = small_agent(Fallback(priced(lambda request: AWAY), dear, cheap))
    result = await agent.invoke("Hi", budgets=up_to(1))
    assert (result.usage.cost, dear.requests) == (Decimal("0.004"), [])


async def test_if_the_last_is_too_dear_the_first_is_tried_again():
    dear = priced(price=Price(10**6, 10**6))
    agent = small_agent(Fallback(priced([AWAY, said("Done.")]), dear))
    assert (await agent.invoke("Hi", budgets=up_to(1))).usage.cost == USED.cost


async def test_sub_agents_get_shares_of_the_money_within_their_own_ceilings():
    clerk = small_agent(priced(), name="clerk")
    tools = clerk.as_tool(), clerk.as_tool("capped", budgets=up_to(1))
    calls = call("clerk", task="t"), call("capped", task="t")
    async with small_agent(priced(by_turn(said(*calls), said("Done."))), *tools) as agent:
        run, snapshot = await ended(agent, budgets=up_to("8.04"))
        shares = [it.order.budgets.max_cost for it in await payloads(run, "child.configured")]
    assert (shares, snapshot.usage.cost) == ([3, 1], 4 * USED.cost)


async def test_a_parent_finishes_after_a_sub_agent_has_spent_its_share():
    greedy = small_agent(priced(lambda request: ["word"] * 10**4), name="clerk", limits=Limits())
    agent = small_agent(priced(by_turn(call("clerk", task="t"), "Done.")), greedy.as_tool())
    result = await agent.invoke("Hi", budgets=up_to(3))
    assert (result.output, "max_cost" in result.messages[2].text) == ("Done.", True)


@pytest.mark.parametrize(
    ("own", "childs", "is_guarded"),
    [(None, None, False), (1, None, True), (None, 1, True)],
)
async def test_a_run_with_a_ceiling_has_an_event_that_release_0_1_refuses(own, childs, is_guarded):
    clerk = small_agent(priced(), name="clerk").as_tool(budgets=up_to(childs))
    async with small_agent(priced(), clerk) as agent:
        run = await agent.submit("Hi", budgets=up_to(own), start=False)
        assert ("run.guarded" in [it.kind for it in await journal(run)]) == is_guarded
