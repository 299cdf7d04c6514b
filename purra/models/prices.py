"""Resolves `price="auto"` to a `Price`, without holding up the event loop."""

import asyncio
from dataclasses import replace
from datetime import UTC, date, datetime

from purra.core.values import money
from purra.core.values.errors import PurraError
from purra.core.values.model import ModelCapabilities
from purra.core.values.prices import Price
from purra.process import fork
from purra.process.extras import extra

# A model's name, its host and its provider.
_Key = tuple[str, str | None, str | None]

# The day of each lookup, and its price or the reason why there is none.
_found: dict[_Key, tuple[date, Price | str]] = {}


async def with_price(model: ModelCapabilities) -> ModelCapabilities:
    """`model`, with today's `Price` in place of "auto". Raises `price_unknown` if there is none.

    Do not keep the result: a price may change at midnight UTC, and a repeat is cheap.
    """
    if isinstance(model.price, Price) and model.provider == "anthropic":
        return replace(model, price=_with_cache_writes(model.price))
    if model.price != "auto":
        return model
    key = model.model, model.server[0] if model.server else None, model.provider
    today = datetime.now(UTC).date()
    day, price = _found.get(key, (None, ""))
    if day != today:
        price = await asyncio.to_thread(_look_up, key, today)
        _found[key] = today, price
    if isinstance(price, str):
        raise PurraError(
            "price_unknown",
            f"price='auto' has no price for the model {model.model!r}: {price}. "
            "Pass price=Price(input, output), with the prices of a million tokens.",
        )
    return replace(model, price=price)


def _with_cache_writes(price: Price) -> Price:
    """Our gateway writes to Anthropic's cache unasked, and that costs a quarter more than input."""
    cache_write = price.cache_write
    if cache_write is None:
        cache_write = money.from_units(-(-money.to_units(price.input) * 5 // 4))
    tiers = tuple((above, _with_cache_writes(tier)) for above, tier in price.tiers)
    return replace(price, cache_write=cache_write, tiers=tiers)


def _look_up(key: _Key, day: date) -> Price | str:
    with fork.postponed:  # The first lookup imports the library, and then its data.
        with extra("prices"):
            from purra.models.price_list import NoPrice, listed_price
        try:
            return listed_price(*key, day)
        except NoPrice as error:
            return str(error)
