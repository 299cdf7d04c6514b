"""The one thing that the engine asks of a model."""

from collections.abc import AsyncIterator
from typing import Protocol

from purra.core.values.model import ModelCapabilities, ModelRequest, ReplyPart


class ModelGateway(Protocol):
    """A way to reach a model."""

    @property
    def capabilities(self) -> ModelCapabilities: ...

    def stream(self, request: ModelRequest) -> AsyncIterator[ReplyPart]:
        """Make one attempt: yield deltas and whole tool calls, then one `Finish`.

        A failure raises `ModelError`; retrying is the engine's job. The engine closes the iterator
        when it stops early, and that must release the connection.
        """
        ...
