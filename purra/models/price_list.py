"""Reads a model's price from `genai-prices`. Import it on a thread: that library loads slowly.

A price backs a hard ceiling. So where the list has several, this takes the highest, and where it
cannot tell, it gives none.
"""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from decimal import Decimal

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices, TimeOfDateConstraint

from purra.core.values.prices import Price

# Models that only their maker sets a price for. Each host of an open model has its own price.
_MAKERS = {
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-"),
    "openai": re.compile(r"gpt-(?!oss)|o\d(-|$)"),
    "x-ai": re.compile(r"grok-"),
}
# Models that search the web unasked, for a fee.
_SEARCHES = re.compile(r"\bsearch|deep-?research|sonar|:online")

# The list's keys for each of our prices. `Usage` does not count images apart from text.
_INPUT = "input_mtok", "input_image_mtok"
_OUTPUT = "output_mtok", "output_reasoning_mtok", "output_image_mtok"
_CACHED_INPUT = "cache_read_mtok", "cache_image_read_mtok"
_CACHE_WRITE = ("cache_write_mtok",)
# Charges for what our gateways neither send nor ask for.
_UNUSED = re.compile(r"audio|video|searches|cache_write_\d")

_Charges = dict[str, Decimal | TieredPrices]


class NoPrice(Exception):
    """Its message says why a model has no price."""


def listed_price(name: str, host: str | None, provider: str | None, day: date) -> Price:
    """The most that the model charges on that day, in US dollars."""
    name = name.lower()
    seller = _seller(name, host, provider)
    model = seller.find_model(name, all_providers=get_snapshot().providers)
    if model is None:
        raise NoPrice(f"genai-prices does not list it for {seller.name}")
    if _SEARCHES.search(name):
        raise NoPrice("it charges for searches, as well as for tokens")
    periods = [_charges(model.get_prices(moment)) for moment in _moments(model, day)]
    if not any(periods) and model.id.endswith(":free"):
        return Price(0, 0, cached_input=0, cache_write=0)
    for charges in periods:
        _check_by_the_token(charges)
    edges = _tier_edges(periods)
    return _highest_price(
        periods, 1, tiers={edge: _highest_price(periods, edge + 1, {}) for edge in edges}
    )


def _seller(name: str, host: str | None, provider: str | None) -> Provider:
    """The provider that sends the bill."""
    snapshot = get_snapshot()
    try:
        # A gateway's `provider` may only name the API that it speaks, so the host comes first.
        if host:
            return snapshot.find_provider(None, None, f"https://{host}/")
        if provider:
            return snapshot.find_provider(None, provider, None)
    except LookupError:
        pass
    if host and host.endswith(".api.openai.com"):
        raise NoPrice("OpenAI's regional hosts may charge more than its list says")
    for maker, pattern in _MAKERS.items():
        if pattern.match(name):
            return snapshot.find_provider(None, maker, None)
    raise NoPrice(f"genai-prices does not know what {host or provider or 'its server'} charges")


def _moments(model: ModelInfo, day: date) -> set[datetime]:
    """A moment in each period of the day that may have a price of its own."""
    times = {time(tzinfo=UTC)}
    for conditional in [] if isinstance(model.prices, ModelPrice) else model.prices:
        if isinstance(hours := conditional.constraint, TimeOfDateConstraint):
            for edge in hours.start_time, hours.end_time:
                times.add(datetime.combine(day, edge, edge.tzinfo or UTC).astimezone(UTC).timetz())
    return {datetime.combine(day, it) for it in times}


def _charges(prices: ModelPrice) -> _Charges:
    return {key: value for key, value in vars(prices).items() if value is not None}


def _check_by_the_token(charges: _Charges) -> None:
    for key in sorted(charges.keys() - {*_INPUT, *_OUTPUT, *_CACHED_INPUT, *_CACHE_WRITE}):
        if charges[key] and not _UNUSED.search(key):
            raise NoPrice(f"it has a charge that a Price cannot express ({key})")
    if not {"input_mtok", "output_mtok"} <= charges.keys():
        raise NoPrice("genai-prices does not give both its input and its output price")


def _tier_edges(periods: list[_Charges]) -> set[int]:
    values = (value for charges in periods for value in charges.values())
    tiers = (tier for value in values if isinstance(value, TieredPrices) for tier in value.tiers)
    return {tier.start for tier in tiers if tier.start}


def _highest_price(periods: list[_Charges], input_tokens: int, tiers: dict[int, Price]) -> Price:
    """The highest of each price over the periods, for a call of that size."""

    def highest(keys: tuple[str, ...]) -> Decimal:
        # Cached tokens with no price of their own are charged as other input is.
        return max(
            rate
            for charges in periods
            for rate in _rates(charges, keys if keys[0] in charges else _INPUT, input_tokens)
        )

    return Price(
        highest(_INPUT),
        highest(_OUTPUT),
        cached_input=highest(_CACHED_INPUT),
        cache_write=highest(_CACHE_WRITE),
        tiers=tiers,
    )


def _rates(charges: _Charges, keys: tuple[str, ...], input_tokens: int) -> Iterable[Decimal]:
    for key in keys:
        if isinstance(value := charges.get(key), TieredPrices):
            reached = [tier.price for tier in value.tiers if input_tokens > tier.start]
            yield reached[-1] if reached else value.base
        elif value is not None:
            yield value
