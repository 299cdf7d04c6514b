"""What a model call costs, and what `max_cost` leaves room for.

A call is announced only if the Run could pay for it at its highest: the most input that it can have
and all that it may generate, at the highest rates that could apply. Amounts that are not `Decimal`s
are in the units of `money.py`.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

from purra.core.machine.agent_loop import input_bound
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.values import money
from purra.core.values.messages import Message
from purra.core.values.model import ModelCapabilities, Usage
from purra.core.values.prices import Price
from purra.core.values.quotas import Charge


def price_of(model: ModelCapabilities) -> Price | None:
    """A Run stores the price that was looked up for "auto", and never that word."""
    return model.price if isinstance(model.price, Price) else None


def needs_price(model: ModelCapabilities, limit: str) -> str:
    return (
        f"The model {model.model} has no price, so {limit} cannot be kept. Give its gateway "
        'price=Price(input, output), or price="auto".'
    )


def of_usage(run: AgentRunState, usage: Usage | None) -> Decimal | None:
    """The cost of a call to the current model. None if its price or its usage is unknown."""
    if usage is None or (price := price_of(current_model(run))) is None:
        return None
    rates = price._rates_for(usage.input_tokens)
    cached, written = usage.cached_input_tokens or 0, usage.cache_write_tokens or 0
    return money.from_units(
        max(0, usage.input_tokens - cached - written) * rates.input
        + cached * rates.cached_input
        + written * rates.cache_write
        + usage.generation_tokens * rates.output
    )


def upper_bound(run: AgentRunState, limit: int) -> Charge:
    """The most that the next call can use, if it may generate that many tokens."""
    most_input, input_rate, output_rate = _highest_cost(run, run.program.model_index)
    cost = money.from_units(most_input * input_rate + limit * output_rate)
    return Charge(cost, most_input + limit, requests=1)


def affordable_tokens(run: AgentRunState) -> float:
    """How many tokens the next call can generate with what `max_cost` has left after its input."""
    if run.request.budgets.max_cost is None:
        return math.inf
    most_input, input_rate, output_rate = _highest_cost(run, run.program.model_index)
    left = run.budget_left.max_cost - most_input * input_rate
    return left // output_rate if output_rate else math.inf


def least_needed(
    run: AgentRunState, model_index: int, calls: int, size: int, added: Sequence[Message]
) -> int:
    """What must be left for that many calls of about `size` tokens, if each generates just one.

    The last must be affordable at its highest, though those before it may be read from a cache.
    """
    if (price := price_of(run.agent.model_at(model_index))) is None:
        return 0
    most_input, input_rate, output_rate = _highest_cost(run, model_index, added)
    rates = price._rates_for(size)
    earlier = (calls - 1) * (size * min(rates.input, rates.cached_input) + rates.output)
    return earlier + most_input * input_rate + output_rate


def _highest_cost(
    run: AgentRunState, model_index: int, added: Sequence[Message] = ()
) -> tuple[int, int, int]:
    """The most input of the next call, and the highest rates for its input and its output."""
    most_input = input_bound.most_tokens(run, model_index, added)
    price = price_of(run.agent.model_at(model_index))
    return most_input, *(price._highest_rates(most_input) if price else (0, 0))
