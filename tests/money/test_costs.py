"""What a Run says that it cost."""

import json
from decimal import Decimal

import pytest
from msgspec.structs import asdict

from purra import (
    Budgets,
    Finish,
    Hooks,
    ModelError,
    Price,
    ReasoningDelta,
    Run,
    Setup,
    Usage,
    tool,
)
from purra.models import Fallback
from purra.testing import call, crash_points
from tests.money.support import BOUND, USED, ended, look, priced, said, small_agent, up_to
from tests.support import by_turn, first, forever

TIERED = Price(1, 2, cached_input="0.1", tiers={1000: Price(10, 20), 100: Price(3, 4)})


@pytest.mark.parametrize(
    ("price", "counts", "millionths"),
    [
        (Price(3, 15), {"input": 1000, "generated": 200, "reasoning_tokens": 150}, 6000),
        (
            Price(3, 15),
            {"input": 1000, "cached_input_tokens": 600, "cache_write_tokens": 300},
            3150,
        ),
        (
            Price(3, 15, cached_input="0.3", cache_write="3.75"),
            {"input": 1000, "cached_input_tokens": 600, "cache_write_tokens": 300},
            300 + 180 + 1125 + 150,
        ),
        (TIERED, {"input": 100}, 120),
        (TIERED, {"input": 101}, 343),
        (TIERED, {"input": 1001, "cached_input_tokens": 1000}, 10_210),
        (Price(0, 0), {}, 0),
        (Price("0.000000000001", 0), {"input": 1}, "0.000000000001"),
    ],
)
async def test_a_call_is_priced_by_its_kinds_of_token_and_its_tier(price, counts, millionths):
    result = await small_agent(priced([said("Done.", **counts)], price)).invoke("Hi")
    assert (result.usage.cost, result.usage.estimated_cost) == (Decimal(millionths) / 10**6, 0)


async def test_each_call_is_priced_by_its_own_model():
    away = priced(lambda _: ModelError("provider_error", "Away.", retryable=True), Price(999, 999))
    clerk = small_agent(Fallback(away, priced(price=Price(100, 0))), name="clerk")
    own = priced(by_turn(said(call("clerk", task="t")), said("Done.")), Price(1, 0))
    agent = small_agent(priced(), clerk.as_tool(), hooks=Hooks(setup=lambda ctx: Setup(own)))
    assert (await agent.invoke("Hi")).usage.cost == Decimal("0.00204")


@pytest.mark.parametrize("lack", [{"price": None}, {"reports_usage": False}])
async def test_the_cost_is_unknown_if_that_of_any_call_is(lack):
    clerk = small_agent(priced(["Done."], **lack), name="clerk")
    agent = small_agent(priced(by_turn(call("clerk", task="t"), "Done.")), clerk.as_tool())
    assert (await agent.invoke("Hi")).usage.cost is None


@tool(policy="confirm")
async def pay():
    return "paid"


@pytest.mark.parametrize(
    ("new_price", "status", "cost"),
    [
        (Price(100, 200), "completed", "0.044"),
        (None, "completed", "0.08"),
        (Price(100_000, 200), "failed", "0.04"),
    ],
    ids=["lower", "gone", "too high"],
)
async def test_a_new_price_applies_only_to_the_calls_that_follow(new_price, status, cost):
    script = by_turn(said(call("pay")), said("Done."))
    async with small_agent(priced(script), pay) as old:
        run, waiting = await ended(old, budgets=up_to(1))
    await (await Run.open(old.repository, run.id)).approve(waiting.pending[0].call_id)
    async with old.replace(model=priced(script, new_price)) as new:
        assert await new.stranded() == []
        snapshot = await (await new.resume(run.id)).wait()
    assert (snapshot.status, snapshot.usage.cost) == (status, Decimal(cost))


def error(code):
    return ModelError(code, "It failed.", retryable=True)


DEATHS = {
    "truncated": [error("truncated_stream")],
    "timed out": [error("model_timeout")],
    "after text": ["Hel", error("provider_error")],
    "after empty text": ["", error("provider_error")],
    "after unseen reasoning": [ReasoningDelta(""), error("rate_limited")],
    "after a tool call": [call("look"), error("provider_error")],
    "another exception": [ConnectionResetError()],
    "a bad count": [Finish("stop", usage=Usage(input_tokens=-1, generation_tokens=1))],
}


@pytest.mark.parametrize("death", DEATHS)
async def test_under_a_ceiling_an_attempt_that_died_is_charged_its_bound(death):
    async with small_agent(priced([DEATHS[death]]), retries=0) as agent:
        _, snapshot = await ended(agent, budgets=up_to(1))
    assert (snapshot.usage.cost, snapshot.usage.estimated_cost) == (0, BOUND.cost)


async def test_elsewhere_it_is_charged_for_its_estimated_tokens():
    usage = (await small_agent(priced([DEATHS["truncated"], said("Done.")])).invoke("Hi")).usage
    estimate = usage.estimated_input_tokens + 2 * usage.estimated_generation_tokens
    assert (usage.cost, usage.estimated_cost) == (USED.cost, Decimal(estimate) / 1000)
    assert estimate


async def test_a_refused_call_costs_nothing():
    agent = small_agent(priced([error("rate_limited"), error("provider_error"), said("Done.")]))
    usage = (await agent.invoke("Hi", budgets=up_to(BOUND.cost))).usage
    assert (usage.cost, usage.estimated_cost) == (USED.cost, 0)


async def test_a_reply_that_cannot_be_used_is_paid_for():
    refusal = Finish("refusal", usage=Usage(input_tokens=20, generation_tokens=10))
    async with small_agent(priced([[refusal]])) as agent:
        _, snapshot = await ended(agent)
    assert (snapshot.error.code, snapshot.usage.cost) == ("model_refused", USED.cost)


async def test_a_reply_with_no_usage_fails_a_run_with_a_ceiling():
    class Silent:
        capabilities = priced().capabilities

        async def stream(self, request):
            yield Finish("stop", applied_max_generation_tokens=request.max_generation_tokens)

    async with small_agent(Silent()) as agent:
        _, snapshot = await ended(agent, budgets=up_to(1))
    assert snapshot.error.code == "usage_unavailable"
    assert (snapshot.usage.cost, snapshot.usage.estimated_cost) == (None, BOUND.cost)


async def test_a_stop_charges_the_call_that_it_cuts_off():
    async with small_agent(priced([["Hel", forever]])) as agent:
        await first(run := await agent.submit("Hi", budgets=up_to(1)), "output.delta")
        await run.cancel()
        usage = (await run.snapshot()).usage
    assert (usage.cost, usage.estimated_cost) == (0, BOUND.cost)


async def test_after_any_crash_the_bill_is_between_the_cost_and_its_estimate():
    model = priced(by_turn(said(call("look")), said("Done.")))
    estimates = set()
    async for crash in crash_points(
        small_agent(model, look), "Hi", budgets=Budgets(None, max_cost=5)
    ):
        usage, billed = crash.snapshot.usage, len(model.requests) * USED.cost
        assert usage.cost == 2 * USED.cost <= billed <= usage.cost + usage.estimated_cost
        estimates.add(bool(usage.estimated_cost))
        model.requests.clear()
    assert estimates == {False, True}


async def test_with_no_price_the_usage_is_still_plain_json():
    usage = (await small_agent(priced(price=None)).invoke("Hi")).usage
    assert json.loads(json.dumps(asdict(usage)))["estimated_cost"] is None
