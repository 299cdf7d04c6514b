"""What the gateways to HTTP providers share: one POST, read as a stream of events."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from purra.core.errors import ModelError, PurraError
from purra.core.model import ModelCapabilities, ModelRequest, ReplyPart
from purra.models.endpoint import Endpoint
from purra.models.failures import MAX_ERROR_BYTES, StreamFault, http_error, stream_error
from purra.models.wiretext import encode_body

if TYPE_CHECKING:
    from purra.models.pool import Pool, Response

_ERROR_BODY_S = 5.0


class Reply(Protocol):
    """Reads one provider's events. It does no I/O, and raises `StreamFault` for an error event."""

    @property
    def ended(self) -> bool:
        """The end marker has come, so nothing more will."""

    @property
    def whole(self) -> bool:
        """The model has finished, though its usage may still be on the way."""

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        """The deltas in one event."""

    def finish(self) -> Sequence[ReplyPart]:
        """The tool calls and the `Finish` of a whole reply."""


class HttpGateway(ABC):
    """A gateway that owns connections. A provider supplies `_body` and `_reply`."""

    def __init__(self, capabilities: ModelCapabilities, endpoint: Endpoint) -> None:
        self.capabilities = capabilities
        self._endpoint = endpoint
        # A connection belongs to the loop that opened it.
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.capabilities.model!r} at {self._endpoint}>"

    @abstractmethod
    def _body(self, request: ModelRequest) -> object:
        """The JSON data to post."""

    @abstractmethod
    def _reply(self, request: ModelRequest) -> Reply:
        """A reader for the answer."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyPart, None]:
        """Make one attempt. Closing or cancelling the iterator closes the response."""
        from purra.models.sse import read_events  # The HTTP libraries load at the first call.

        try:
            reply = self._reply(request)
            response = await self._pool().request("POST", encode_body(self._body(request)))
            events = read_events(response.read, request.limits.stream_event_bytes)
            try:
                await self._check_status(response)
                async for event in events:
                    if event.event == "error":
                        raise StreamFault(event.data)
                    for part in reply.feed(event.event, event.data):
                        yield part
                    if reply.ended:
                        await response.drain()
                        break
            finally:
                await events.aclose()
                await response.aclose()
            if not reply.whole:
                raise response.failure or self._truncated()
            ending = reply.finish()
        except StreamFault as fault:
            failure = stream_error(self._endpoint, fault.report)
        except ModelError as error:
            failure = error
        except PurraError as error:
            failure = ModelError(error.code, error.message)
        else:
            for part in ending:
                yield part
            return
        # What led to it may quote the server, and so a key. `from None` would only hide that.
        failure.__context__ = None
        raise failure

    async def aclose(self) -> None:
        """Close every connection, failing the calls in flight. A later call opens new ones."""
        pools, self._pools = self._pools, {}
        for pool in list(pools.values()):
            pool.close()
        for _ in range(2):  # One turn of the loop closes the transports, the next their sockets.
            await asyncio.sleep(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _pool(self) -> Pool:
        loop = asyncio.get_running_loop()
        pool = self._pools.get(loop)
        if pool is None or pool.closed:
            from purra.models.pool import Pool

            for other in list(self._pools):
                if other.is_closed() and (stale := self._pools.pop(other, None)):
                    stale.close()
            pool = self._pools[loop] = Pool(self._endpoint, owner=self)
        return pool

    async def _check_status(self, response: Response) -> None:
        if not 200 <= response.status < 300:
            body = await response.read_up_to(MAX_ERROR_BYTES, _ERROR_BODY_S)
            raise http_error(self._endpoint, response.status, response.headers, body)

    def _truncated(self) -> ModelError:
        return ModelError(
            "truncated_stream",
            f"The reply from {self._endpoint} ended before the model had finished. Try again.",
            retryable=True,
        )
