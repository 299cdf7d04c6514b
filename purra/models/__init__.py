"""The built-in gateways. A gateway is the object through which an Agent calls a model provider."""

from typing import TYPE_CHECKING

from purra.process.lazy import on_first_use

# Loaded on first use: the engine imports this package for the protocol alone.
if TYPE_CHECKING:
    from purra.models.anthropic import Anthropic
    from purra.models.fallback import Fallback
    from purra.models.http.gateway import HttpGateway
    from purra.models.names import from_name
    from purra.models.openai_chat import OpenAIChat
    from purra.models.openai_responses import OpenAIResponses
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "Anthropic": "anthropic",
            "Fallback": "fallback",
            "HttpGateway": "http.gateway",
            "OpenAIChat": "openai_chat",
            "OpenAIResponses": "openai_responses",
            "from_name": "names",
        },
    )

__all__ = ["Anthropic", "Fallback", "HttpGateway", "OpenAIChat", "OpenAIResponses", "from_name"]
