"""Gateways to model providers."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["OpenAIChat", "from_name"]

# Loaded on first use: the engine imports this package for the protocol alone.
_HOMES = {"OpenAIChat": "openai_chat", "from_name": "names"}

if TYPE_CHECKING:
    from purra.models.names import from_name
    from purra.models.openai_chat import OpenAIChat
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
