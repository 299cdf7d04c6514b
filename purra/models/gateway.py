"""The protocol through which the engine calls a model."""

from collections.abc import AsyncIterator
from typing import Protocol

from purra.core.values.checks import check_count
from purra.core.values.errors import invalid
from purra.core.values.model import ModelCapabilities, ModelRequest, ReplyPart


class ModelGateway(Protocol):
    """The interface through which an Agent calls a model. Implement it to add a provider.

    `purra.models` has the built-in gateways, and `docs/models.md` shows how to write one.
    """

    @property
    def capabilities(self) -> ModelCapabilities:
        """The model's name, sizes and features."""
        ...

    def stream(self, request: ModelRequest) -> AsyncIterator[ReplyPart]:
        """Call the model once. Yield deltas and whole tool calls, and then one `Finish`.

        On a failure, raise `ModelError` and leave the retry to Purra. Release the connection if the
        iterator is closed early.
        """
        ...


def capabilities_of(model: ModelGateway) -> ModelCapabilities:
    """Raises `invalid_argument` unless `model` is a gateway."""
    capabilities = getattr(model, "capabilities", None)
    if not isinstance(capabilities, ModelCapabilities):
        raise invalid(
            f"model must be a gateway, such as purra.models.from_name('provider:model') gives, "
            f"not {model!r:.80}."
        )
    for name in "context_window", "max_generation_tokens":
        if (size := getattr(capabilities, name)) is not None:
            check_count(f"The model's {name}", size, least=1)
    return capabilities
