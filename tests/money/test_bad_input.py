"""Each mistake is an error before any model is called."""

import decimal
from decimal import Decimal

import pytest

from purra import Budgets, Hooks, Price, Quota, RunFailed, Setup
from purra.models import Fallback
from purra.testing import call
from tests.money.support import ended, priced, raises, said, small_agent, up_to
from tests.support import by_turn

PLACES = {
    "Price.input": lambda amount: Price(amount, 1),
    "Price.output": lambda amount: Price(1, amount),
    "Price.cached_input": lambda amount: Price(1, 1, cached_input=amount),
    "Price.cache_write": lambda amount: Price(1, 1, cache_write=amount),
    "Budgets.max_cost": up_to,
    "Quota.cost": lambda amount: Quota("q", per="day", cost=amount),
}
BAD_AMOUNTS = (
    *(
        0.5,
        float("nan"),
        -1,
        "-0.01",
        Decimal(-1),
        True,
        False,
        "1,50",
        "$5",
        "",
        "five",
        [1],
        b"1",
    ),
    *("NaN", "sNaN", Decimal("NaN"), "Infinity", "1e999999999", "1e-999999999", 10**5000),
)
ALL_TRAPS = list(decimal.getcontext().traps)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("traps", [[], ALL_TRAPS], ids=["no traps", "all traps"])
def test_a_bad_amount_is_refused_by_name(place, traps):
    for amount in BAD_AMOUNTS:
        with decimal.localcontext(decimal.Context(traps=traps)), raises("invalid_argument", place):
            PLACES[place](amount)


def test_an_amount_is_a_decimal_a_string_or_an_int():
    assert Price(3, "15.0") == Price(Decimal("3"), Decimal(15))
    assert [up_to(it).max_cost for it in ("2.50", 0, "-0")] == [Decimal("2.5"), 0, 0]
    with raises("invalid_argument", "'0.1'"):
        up_to(0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Price(None, 1),
        lambda: Price(1, 1, tiers=[Price(2, 2)]),
        lambda: Price(1, 1, tiers={0: Price(2, 2)}),
        lambda: Price(1, 1, tiers={"200k": Price(2, 2)}),
        lambda: Price(1, 1, tiers={10: (2, 2)}),
        lambda: Price(1, 1, tiers={10: Price(2, 2, tiers={20: Price(3, 3)})}),
        lambda: priced(price=(3, 15)),
        lambda: priced(price="Auto"),
        lambda: Quota("q", per="day"),
        lambda: Quota("", per="day", requests=1),
        lambda: Quota("q", per="week", requests=1),
        lambda: Quota("q", per="day", tokens=-1),
        lambda: Quota("q", per="day", tokens=1.5),
        lambda: Quota("q", per="day", requests=True),
        lambda: Quota("q", per="day", tokens=10**19),
        lambda: Quota("q", per="day", requests=1, wait="yes"),
        lambda: Setup(quotas=Quota("q", per="day", requests=1)),
        lambda: Setup(quotas=["q"]),
    ],
)
def test_a_bad_price_or_quota_is_refused(make):
    with raises("invalid_argument"):
        make()


async def test_the_hosts_decimal_context_changes_no_sum(new_month):
    quota = Quota("q", per="day", cost="123456.789012345678")
    reply = said("Done.", input=1_234_567, generated=89)
    model = priced(
        by_turn([call("clerk", task="t"), reply[-1]], reply), Price("1.234567891", "7.7")
    )
    clerk = small_agent(priced(lambda _: reply, model.capabilities.price), name="clerk")
    with decimal.localcontext(decimal.Context(prec=2, Emax=2, Emin=-2, traps=ALL_TRAPS)):
        async with small_agent(model, clerk.as_tool(), quotas=[quota]) as agent:
            _, snapshot = await ended(agent, budgets=up_to("98765.4321"))
            used = (await agent.repository.quota_usage(quota)).used
    each = (1_234_567 * Decimal("1.234567891") + 89 * Decimal("7.7")) / 1_000_000
    assert (snapshot.status, snapshot.usage.cost, used.cost) == ("completed", 3 * each, 3 * each)


async def stream_all(agent, input, **options):
    return [event async for event in agent.stream(input, **options)]


STARTS = {
    "submit": lambda agent, **options: agent.submit("Hi", **options),
    "invoke": lambda agent, **options: agent.invoke("Hi", **options),
    "stream": lambda agent, **options: stream_all(agent, "Hi", **options),
}
PLACINGS = {
    "own": small_agent,
    "fallback": lambda model: small_agent(Fallback(priced(), model)),
    "sub-agent's": lambda model: small_agent(priced(), small_agent(model, name="clerk").as_tool()),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("whose", PLACINGS)
@pytest.mark.parametrize(
    ("lack", "budgets", "code"),
    [
        ({"price": None}, up_to(1), "price_unknown"),
        ({"price": "auto"}, Budgets(None), "price_unknown"),
        ({"reports_usage": False}, up_to(1), "usage_unavailable"),
    ],
    ids=["no price", "unlisted", "no usage"],
)
async def test_a_model_that_cannot_be_priced_is_refused_at_once(start, whose, lack, budgets, code):
    model = priced(model="no-such-model", **lack)
    async with PLACINGS[whose](model) as agent:
        with raises(code):
            await STARTS[start](agent, budgets=budgets)
        assert not model.requests
        assert not await agent.repository.list_runs()


async def test_a_worker_with_an_unlisted_model_claims_nothing():
    async with small_agent(priced(model="no-such-model")) as agent:
        run = await agent.submit("Hi", start=False)
        async with agent.replace(model=priced(model="no-such-model", price="auto")) as worker:
            with raises("price_unknown", "no-such-model"):
                await worker.work()
        assert (await (await agent.resume(run.id)).result()).output == "Done."


async def test_a_sub_agents_own_ceiling_needs_only_its_own_price():
    def parent_of(model):
        clerk = small_agent(model, name="clerk").as_tool(budgets=up_to(1))
        return small_agent(priced(by_turn(call("clerk", task="t"), "Done."), None), clerk)

    assert (await parent_of(priced()).invoke("Hi")).usage.cost is None
    with raises("price_unknown", "clerk"):
        await parent_of(priced(price=None)).invoke("Hi")


async def test_a_sub_agent_that_the_run_may_not_call_needs_no_price():
    agent = PLACINGS["sub-agent's"](priced(price=None))
    assert (await agent.invoke("Hi", budgets=up_to(1), allowed_tools=[])).output == "Done."


@pytest.mark.parametrize(
    ("lack", "code"),
    [
        ({"price": None}, "price_unknown"),
        ({"price": "auto"}, "price_unknown"),
        ({"reports_usage": False}, "usage_unavailable"),
    ],
)
@pytest.mark.parametrize("is_a_spare", [False, True], ids=["first", "spare"])
async def test_such_a_model_from_setup_fails_the_run(lack, code, is_a_spare):
    first, model = priced(), priced(model="no-such-model", **lack)
    setup = Setup(Fallback(first, model) if is_a_spare else model)
    async with small_agent(priced(), hooks=Hooks(setup=lambda ctx: setup)) as agent:
        _, snapshot = await ended(agent, budgets=up_to(1))
    assert (snapshot.error and snapshot.error.code, first.requests, model.requests) == (
        code,
        [],
        [],
    )


async def test_an_agent_needs_no_price_if_setup_gives_a_model_with_one():
    agent = small_agent(priced(price=None), hooks=Hooks(setup=lambda ctx: Setup(priced())))
    assert (await agent.invoke("Hi", budgets=up_to(1))).usage.cost == Decimal("0.04")


async def test_only_a_quota_of_money_needs_a_price():
    model = priced(price=None)
    with pytest.raises(RunFailed, match="a quota's cost") as caught:
        await small_agent(model, quotas=[Quota("cap", per="day", cost=5)]).invoke("Hi")
    assert (caught.value.code, model.requests) == ("price_unknown", [])
    await small_agent(model, quotas=[Quota("rate", per="day", tokens=500)]).invoke("Hi")


async def test_a_retry_that_adds_a_ceiling_needs_a_price():
    async with small_agent(priced(price=None)) as agent:
        run, _ = await ended(agent, budgets=Budgets(None, max_model_calls=0))
        with raises("price_unknown"):
            await agent.retry(run.id, budgets=up_to(1))
        with raises("price_unknown"):
            await agent.fork(run.id, budgets=up_to(1))
