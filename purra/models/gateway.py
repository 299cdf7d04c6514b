"""The protocol through which the engine calls a model."""

from collections.abc import AsyncIterator
from typing import Protocol

from purra.core.values.checks import check_count
from purra.core.values.errors import invalid
from purra.core.values.model import ModelCapabilities, ModelRequest, ReplyPart


class ModelGateway(Protocol):
    """Streams a model's reply to a request. `docs/models.md` shows how to write one."""

    @property
    def capabilities(self) -> ModelCapabilities: ...

    def stream(self, request: ModelRequest) -> AsyncIterator[ReplyPart]:
        """Make one attempt: yield deltas and whole tool calls, then one `Finish`.

        A failure raises `ModelError`; retrying is the engine's job. The engine closes the iterator
        when it stops early, and that must release the connection.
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
