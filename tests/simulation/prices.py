"""The provider's prices, and how it counts tokens. None of the engine's arithmetic is used."""

import json
from dataclasses import dataclass
from decimal import Decimal

from purra import Price, Usage

# For a million tokens: fresh input, output, input read from the cache, and input written to it.
_RATES = {
    "simulated": ("3", "15", "0.30", "3.75"),
    "small": ("0.80", "4", "0.08", "1"),
    "large": ("5", "25", "0.50", "6.25"),
}
# What each tariff multiplies those by. A deploy can bring another.
TARIFFS = (Decimal(1), Decimal("1.5"), Decimal("0.7"))
# The provider's own prompt, which it counts in each request.
OVERHEAD_TOKENS = 20
_MILLION = 1_000_000


@dataclass(frozen=True)
class Pricing:
    """A call with more input than `tier_tokens` costs double.

    A provider with one byte to a token comes close to the engine's bound on input.
    """

    bytes_per_token: int
    tier_tokens: int
    reserved_tokens: int

    def price(self, model, tariff):
        """What the application tells the engine."""

        def at(scale, **options):
            input, output, cached, written = (Decimal(it) * scale for it in _RATES[model])
            return Price(input, output, cached_input=cached, cache_write=written, **options)

        return at(TARIFFS[tariff], tiers={self.tier_tokens: at(2 * TARIFFS[tariff])})

    def count_input(self, request, random):
        """The usage of a request before anything is generated. Any part of it may be cached."""
        texts = [it.text for it in request.messages]
        texts += [call.name + call.arguments for it in request.messages for call in it.tool_calls]
        texts += [it.name + json.dumps(it.parameters) for it in request.tools]
        tokens = OVERHEAD_TOKENS + len("".join(texts).encode()) // self.bytes_per_token
        cached = random.choice([0, random.randint(0, tokens)])
        written = random.choice([0, tokens - cached, random.randint(0, tokens - cached)])
        return Usage(
            input_tokens=tokens,
            generation_tokens=0,
            cached_input_tokens=cached,
            cache_write_tokens=written,
        )

    def cost(self, model, tariff, usage):
        cached, written = usage.cached_input_tokens, usage.cache_write_tokens
        counts = usage.input_tokens - cached - written, usage.generation_tokens, cached, written
        total = sum(
            Decimal(rate) * count for rate, count in zip(_RATES[model], counts, strict=True)
        )
        scale = TARIFFS[tariff] * (2 if usage.input_tokens > self.tier_tokens else 1)
        return total * scale / _MILLION


def most_cost(input_tokens, generation_tokens):
    """What no model charges more than, in any tier or tariff."""
    _, output, _, written = map(Decimal, _RATES["large"])
    return (input_tokens * written + generation_tokens * output) * 2 * max(TARIFFS) / _MILLION


def draw_ceiling(random):
    """From too little for one call to enough for all."""
    return Decimal(random.choice([5, 15, 25, 40, 80, 300, 5000]) + random.randint(0, 20)) / 1000
