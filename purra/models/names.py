"""Builds a gateway from a "provider:model" name, for settings and command lines."""

from collections.abc import Callable
from typing import Any

from purra.core.values.errors import invalid
from purra.models.anthropic import Anthropic
from purra.models.http.gateway import HttpGateway
from purra.models.openai_chat import OpenAIChat
from purra.models.openai_responses import OpenAIResponses

_PROVIDERS: dict[str, Callable[..., HttpGateway]] = {
    "openai": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "anthropic": Anthropic,
}


def from_name(name: str, **options: Any) -> HttpGateway:
    """Return the gateway for a name of the form "provider:model".

    The providers are "openai" (`OpenAIChat`), "openai-responses" (`OpenAIResponses`) and
    "anthropic" (`Anthropic`). `options` are passed to the gateway's constructor.
    """
    # The first colon only: a model's own name may have more, as in "openai:qwen3:8b".
    provider, _, model = name.partition(":") if isinstance(name, str) else ("", "", "")
    if provider not in _PROVIDERS or not model:
        raise invalid(
            f"{name!r:.80} does not name a model. Write provider:model, where model is the "
            f"provider's own name for it. The providers are: {', '.join(_PROVIDERS)}."
        )
    return _PROVIDERS[provider](model, **options)
