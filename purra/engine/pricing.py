"""Gives the descriptions that a Run stores their models' prices, with each "auto" looked up."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from purra.core.values.config import AgentSpec
from purra.core.values.errors import PurraError
from purra.core.values.model import ModelCapabilities
from purra.models.prices import with_price


async def priced(agents: Sequence[AgentSpec]) -> tuple[AgentSpec, ...]:
    """Raises `price_unknown` for a model that the price data does not have."""
    return tuple([it.with_models([await with_price(m) for m in it.models]) for it in agents])


async def repriced(
    agents: Sequence[AgentSpec], former: Sequence[AgentSpec]
) -> tuple[AgentSpec, ...]:
    """As `priced`, for a Run that has begun. A model whose price is now unknown keeps its last."""
    last = {(it.name, model.model): model.price for it in former for model in it.models}

    async def today(agent: AgentSpec, model: ModelCapabilities) -> ModelCapabilities:
        if model.price is not None:
            with suppress(PurraError):
                return await with_price(model)
        price = last.get((agent.name, model.model))
        return model if price is model.price else replace(model, price=price)

    return tuple([it.with_models([await today(it, m) for m in it.models]) for it in agents])
