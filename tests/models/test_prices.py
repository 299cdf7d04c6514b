"""A gateway's `price`, and the lookup of "auto". Nothing here calls a model."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import genai_prices
import pytest
from genai_prices import data_snapshot, types

from purra import ModelCapabilities, Price, PurraError
from purra.models import Fallback, from_name, prices
from purra.models.prices import with_price
from purra.testing import ScriptedModel
from tests.models.fake_api import APIS, LOOPBACK


async def price_of(name, host=None, provider="openai"):
    model = ModelCapabilities(name, provider=provider, server=host and (host, 443), price="auto")
    return (await with_price(model)).price


def rates(**amounts):
    return types.ModelPrice(**{key: Decimal(amount) for key, amount in amounts.items()})


@pytest.fixture
def list_model(request):
    """Replaces the list by one with a single model, and returns that model's name and host."""

    def list_model(charges):
        name = request.node.name.lower()
        model = types.ModelInfo(name, types.ClauseEquals(name), prices=charges)
        shop = types.Provider("shop", "Shop", r"https://shop\.test", models=[model])
        data_snapshot.set_custom_snapshot(data_snapshot.DataSnapshot([shop], False))
        return name, "shop.test"

    yield list_model
    data_snapshot.set_custom_snapshot(None)


@pytest.mark.parametrize("api", [*APIS, "scripted"])
async def test_every_gateway_takes_a_price(api):
    def gateway(**options):
        if api == "scripted":
            return ScriptedModel([], model="gpt-4.1-mini", **options)
        return from_name(f"{api}:gpt-4.1-mini", base_url=LOOPBACK, **options)

    for given in gateway().capabilities, gateway(price=Price(1, 2, cache_write=1)).capabilities:
        assert await with_price(given) == given
    plain = Price(4, 8, tiers={10: Price(8, 16)})
    dearer = Price(4, 8, cache_write=5, tiers={10: Price(8, 16, cache_write=10)})
    found = await with_price(gateway(price=plain).capabilities)
    assert found.price == (dearer if api == "anthropic" else plain)
    assert Fallback(gateway(price=Price(1, 2)), gateway()).capabilities.price == Price(1, 2)
    auto = gateway(price="auto").capabilities
    listed = Price("0.4", "1.6", cached_input="0.1", cache_write="0.4")
    assert await with_price(auto) == replace(auto, price=listed)
    for junk in 2.5, "2.50", "Auto", (1, 2), True:
        with pytest.raises(PurraError, match=r"price must be a Price\(input, output\), or 'auto'"):
            gateway(price=junk)


@pytest.mark.parametrize(
    ("standard", "dearer"),
    [
        ({"service_tier": "flex"}, {"service_tier": "priority"}),
        ({"speed": "standard"}, {"speed": "fast"}),
        ({"cache_control": {"type": "ephemeral"}}, {"cache_control": {"ttl": "1h"}}),
        ({"prompt_cache_options": {"ttl": "30m"}}, {"prompt_cache_options": {"ttl": "12h"}}),
        ({"plugins": []}, {"web_search_options": {}}),
        ({"best_of": 1}, {"best_of": 3}),
    ],
)
def test_auto_refuses_options_that_cost_more(standard, dearer):
    for api in APIS:
        from_name(f"{api}:m", base_url=LOOPBACK, price="auto", extra_body=standard)
        from_name(f"{api}:m", base_url=LOOPBACK, price=Price(1, 2), extra_body=dearer)
        with pytest.raises(PurraError, match=f"{next(iter(dearer))}.* may cost more"):
            from_name(f"{api}:m", base_url=LOOPBACK, price="auto", extra_body=dearer)


@pytest.mark.parametrize(
    ("name", "host", "provider", "seller"),
    [
        ("gpt-4o-2024-08-06", "api.openai.com", "openai", "openai"),
        ("openai/gpt-oss-120b", "api.groq.com", "openai", "groq"),
        ("openai/gpt-oss-120b", "openrouter.ai", "openai", "openrouter"),
        ("openai/gpt-oss-120b", None, "groq", "groq"),
        ("gpt-4.1", "mine.openai.azure.com", "openai", "azure"),
        ("deepseek-chat", "api.deepseek.com", "anthropic", "deepseek"),
        ("claude-sonnet-4-6", "127.0.0.1", "openai", "anthropic"),
        ("gemini-2.5-pro", None, "mine", "google"),
    ],
)
async def test_the_price_is_that_of_whoever_sends_the_bill(name, host, provider, seller):
    usage = genai_prices.Usage(output_tokens=1_000_000)
    listed = genai_prices.calc_price(usage, name, provider_id=seller).total_price
    assert (await price_of(name, host, provider)).output == listed


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("no-such-model", "api.openai.com"),
        ("claude-sonnet-4-6", "api.openai.com"),
        ("gpt-4o", "eu.api.openai.com"),
        ("gpt-oss-120b", "127.0.0.1"),
        ("deepseek-chat", "127.0.0.1"),
        ("sonar", "api.perplexity.ai"),
        ("gpt-4o-search-preview", "api.openai.com"),
        ("gemma-3", "generativelanguage.googleapis.com"),
    ],
)
async def test_an_unknown_price_names_the_model_and_the_remedy(name, host):
    with pytest.raises(PurraError, match=rf"'{name}'.*Pass price=Price\(") as caught:
        await price_of(name, host)
    assert caught.value.code == "price_unknown"


@pytest.mark.parametrize(
    "charges",
    [rates(), rates(input_mtok=1), rates(input_mtok=1, output_mtok=1, requests_kcount=5)],
    ids=["none", "half", "fee"],
)
async def test_an_entry_that_a_price_cannot_express(list_model, charges):
    with pytest.raises(PurraError, match="has no price"):
        await price_of(*list_model(charges))


async def test_prices_of_zero_are_free(list_model):
    price = await price_of(*list_model(rates(input_mtok=0, output_mtok=0)))
    assert (price.input, price.output) == (0, 0)


async def test_each_price_is_that_of_its_dearest_hour(list_model):
    peak = types.TimeOfDateConstraint(time(3, 10, tzinfo=UTC), time(3, 11, tzinfo=UTC))
    model = list_model(
        [
            types.ConditionalPrice(prices=rates(input_mtok=1, output_mtok=9, cache_read_mtok=0)),
            types.ConditionalPrice(peak, prices=rates(input_mtok=2, output_mtok=5)),
        ]
    )
    assert await price_of(*model) == Price(2, 9, cached_input=2, cache_write=2)


async def test_a_price_is_kept_until_midnight(list_model, monkeypatch):
    now = datetime(2030, 1, 1, 23, 59, tzinfo=UTC)
    monkeypatch.setattr(prices, "datetime", type("Clock", (), {"now": lambda zone: now}))
    rise = types.StartDateConstraint(date(2030, 1, 2))
    model = list_model(
        [
            types.ConditionalPrice(prices=rates(input_mtok=1, output_mtok=1)),
            types.ConditionalPrice(rise, prices=rates(input_mtok=2, output_mtok=2)),
        ]
    )
    first = await price_of(*model)
    with pytest.raises(StopIteration) as repeat:  # It ends without once waiting.
        price_of(*model).send(None)
    assert (first.input, repeat.value.value) == (1, first)
    now += timedelta(minutes=1)
    assert (await price_of(*model)).input == 2


def cost(price, tokens, cached, written, generated):
    it = [price, *(tier for above, tier in price.tiers if tokens > above)][-1]
    plain = (tokens - cached - written) * it.input
    cache = cached * it.cached_input + written * it.cache_write
    return (plain + cache + generated * it.output) / 1_000_000


def is_priced_higher(model):
    """Whether the list has several prices for one kind of token, of which we take the dearest."""
    return any(word in repr(model.prices) for word in ("TimeOfDate", "image", "reasoning"))


def listed_models():
    for provider in data_snapshot.get_snapshot().providers:
        for model in provider.models:
            if provider.find_model(model.id) is model:
                yield provider, model


async def test_costs_agree_with_the_library():
    compared = 0
    for provider, model in listed_models():
        try:
            price = await price_of(model.id, provider=provider.id)
        except PurraError:
            continue
        compared += 1
        for tokens in 1000, *(above + step for above, _ in price.tiers for step in (0, 1)):
            usage = genai_prices.Usage(
                input_tokens=tokens, cache_read_tokens=300, cache_write_tokens=200, output_tokens=70
            )
            listed = genai_prices.calc_price(usage, model.id, provider_id=provider.id).total_price
            ours = cost(price, tokens, 300, 200, 70)
            assert ours == listed or (ours > listed and is_priced_higher(model)), (model.id, tokens)
    assert compared > 2000


FIRST_USE = """
import asyncio, sys, threading

import purra
from purra.models import from_name
from purra.models.prices import with_price

model = from_name("openai:gpt-4o", base_url="http://127.0.0.1:9", price="auto").capabilities
assert not {"genai_prices", "pydantic"} & sys.modules.keys()
held = []

class Finder:
    def find_spec(self, name, *_):
        if name in ("genai_prices", "genai_prices.data"):
            assert threading.current_thread() is not threading.main_thread()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
            held.append(name)

async def main():
    global loop
    loop = asyncio.get_running_loop()
    sys.modules["genai_prices"] = None
    try:
        await with_price(model)
    except purra.PurraError as error:
        print(error.code)
    del sys.modules["genai_prices"]
    sys.meta_path.insert(0, Finder())
    print((await with_price(model)).price.input, sorted(set(held)))

asyncio.run(main())
"""


async def test_the_list_loads_at_its_first_use_while_the_loop_runs():
    command = [sys.executable, "-c", FIRST_USE]
    printed = await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=60)
    assert printed == "missing_extra\n2.5 ['genai_prices', 'genai_prices.data']\n"
