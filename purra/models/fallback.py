"""`Fallback`: several gateways, of which the first that is available gets each call."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

from purra.core.values.errors import ModelError
from purra.core.values.model import Finish, ModelRequest, ReplyPart, is_outage
from purra.models.gateway import ModelGateway, capabilities_of

_ABILITIES = "tools", "streaming", "reports_usage", "structured_output", "images", "files"


class Fallback:
    """A gateway that fails over to other models when the first is unavailable.

    Each call begins with `first`, and moves to the next gateway after a retryable error,
    `quota_exceeded` or `model_not_found`. `capabilities` has the first model's name, sizes and
    price, and only the features that all the models share. See `docs/outages.md`.
    """

    def __init__(self, first: ModelGateway, *others: ModelGateway) -> None:
        self._gateways: tuple[ModelGateway, ...] = tuple(
            gateway for given in (first, *others) for gateway in gateways_of(given)
        )
        each = [capabilities_of(gateway) for gateway in self._gateways]
        shared = {name: all(getattr(it, name) for it in each) for name in _ABILITIES}
        self.capabilities = replace(each[0], **shared)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Fallback({', '.join(repr(it.capabilities.model) for it in self._gateways)})"

    async def stream(self, request: ModelRequest) -> AsyncIterator[ReplyPart]:
        """Call the first model that is available. This is for callers other than an Agent.

        Once part of a reply has been yielded, an error is raised instead of failing over. Only the
        first model is sent, or returns, a `provider_state`.
        """
        for index, gateway in enumerate(self._gateways):
            parts, has_begun = gateway.stream(_fitted(request, gateway, is_first=not index)), False
            try:
                async for part in parts:
                    has_begun = True
                    yield (
                        replace(part, provider_state=None)
                        if index and type(part) is Finish
                        else part
                    )
                return
            except ModelError as error:
                is_last = index == len(self._gateways) - 1
                if has_begun or is_last or not is_outage(error.code, error.retryable):
                    raise
            finally:
                if aclose := getattr(parts, "aclose", None):
                    await aclose()

    async def aclose(self) -> None:
        """Close each of the gateways that has an `aclose` method."""
        async with AsyncExitStack() as stack:
            for gateway in self._gateways:
                if aclose := getattr(gateway, "aclose", None):
                    stack.push_async_callback(aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _fitted(request: ModelRequest, gateway: ModelGateway, *, is_first: bool) -> ModelRequest:
    most, asked = gateway.capabilities.max_generation_tokens, request.max_generation_tokens
    messages = [it if is_first else replace(it, provider_state=None) for it in request.messages]
    limit = min(most, asked) if most and asked else most or asked
    return replace(request, messages=messages, max_generation_tokens=limit)


def gateways_of(model: ModelGateway) -> tuple[ModelGateway, ...]:
    """The gateways that the engine calls, in order."""
    return model._gateways if isinstance(model, Fallback) else (model,)
