"""The protocol through which the engine calls a model."""

from collections.abc import AsyncIterator
from typing import Protocol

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
