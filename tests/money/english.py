"""Measures how much of `max_cost` a Run in English has spent when it stops for money.

Each Run reads one passage after another, until it is stopped. The tokenizer makes a token of four
bytes. Run it with `python -m tests.money.english`.
"""

import argparse
import asyncio
import math
import random
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from statistics import median

from purra import Agent, Budgets, tool
from purra.testing import call
from tests.money.provider import Provider, Reply, Tariff, Tokenizer, total

PROSE = (
    "The parcel left the warehouse on Tuesday, and the customer has asked twice where it is. "
    "Our carrier says that it was held at the border, because the invoice did not match the order. "
    "We can send a corrected invoice today, or refund the order and have the goods returned. "
)
TOKENIZER = Tokenizer(bytes_per_token=4, markers=4, hidden_prompt=300)
PLAIN, CACHED = Tariff("3", "15"), Tariff("3", "15", "0.30", "3.75")
TIER_TOKENS = 20_000
TARIFFS = {
    "one price": PLAIN,
    "a tier": replace(PLAIN, tiers=((TIER_TOKENS, PLAIN.times(2)),)),
    "caching": CACHED,
    "caching and a tier": replace(CACHED, tiers=((TIER_TOKENS, CACHED.times(2)),)),
}
BANDS = (10, 19), (20, 49), (50, 99), (100, 199), (200, 400)


def english(rng, least, most):
    size = rng.randint(least, most)
    return (PROSE * (size // len(PROSE) + 1))[:size]


async def spend(tariff, max_cost, seed):
    """The Run's bill. A passage has 100 to 700 tokens, and a reply about 25 to 150."""
    rng, bill = random.Random(seed), []

    @tool(policy="read")
    async def read(page: int):
        """Read a page of the case file."""
        return english(rng, 400, 2800)

    async def think(request):
        return Reply(english(rng, 100, 600), (call("read", page=len(bill)),))

    model = Provider("model", tariff, think, bill, tokenizer=TOKENIZER)
    async with Agent(model, instructions=english(rng, 2000, 2000), tools=[read]) as agent:
        budgets = Budgets(None, max_model_calls=None, max_cost=max_cost)
        snapshot = await (await agent.submit(english(rng, 200, 600), budgets=budgets)).wait()
    assert "max_cost" in snapshot.error.message
    assert Fraction(snapshot.usage.cost) == total(bill) <= Fraction(max_cost)
    return bill


async def shares(tariff, seeds, most_turns=BANDS[-1][1]):
    """For each seed, the number of its Run's turns, and the share of its ceiling that it spent."""
    found = []
    for seed in seeds:
        # A ceiling that buys about this many turns.
        turns = math.exp(random.Random(f"turns {seed}").uniform(math.log(10), math.log(most_turns)))
        rate = float(tariff.at(turns * 400).cached or tariff.at(turns * 400).input)
        max_cost = Decimal(f"{turns * 0.005 + turns**2 * 250 * rate / 1e6:.4f}")
        bill = await spend(tariff, max_cost, seed)
        found.append((len(bill), total(bill) / Fraction(max_cost)))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=300, help="Runs for each tariff")
    seeds = range(parser.parse_args().seeds)
    for name, tariff in TARIFFS.items():
        found = asyncio.run(shares(tariff, seeds))
        for least, most in BANDS:
            if band := [float(share) for turns, share in found if least <= turns <= most]:
                figures = f"worst {min(band):.1%}, median {median(band):.1%}"
                print(f"{name}, {least} to {most} turns: {figures}, of {len(band)} Runs")
        short = max((turns for turns, share in found if share < Fraction(4, 5)), default=None)
        print(f"{name}: the most turns of any Run that spent under 80%: {short}")


if __name__ == "__main__":
    main()
