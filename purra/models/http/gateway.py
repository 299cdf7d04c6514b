"""What the gateways to HTTP providers share: one POST, read as a stream of events."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from purra.core.values.errors import ModelError, PurraError, invalid
from purra.core.values.model import ModelCapabilities, ModelRequest, ReplyPart
from purra.models.http.encoding import encode_body
from purra.models.http.endpoint import Endpoint, within
from purra.models.http.errors import MAX_ERROR_BYTES, StreamFault, http_error, stream_error
from purra.models.http.options import Json, check_capabilities, extra_fields, sampling
from purra.process import fork

if TYPE_CHECKING:
    from purra.models.http.pool import Pool, Response

_ERROR_BODY_S = 5.0


@dataclass(frozen=True, slots=True)
class Service:
    """The provider whose protocol a gateway speaks. Its name also names its variables."""

    name: str
    host: str
    root: str = ""
    default_limit: int | None = None

    def variable(self, suffix: str) -> str:
        return f"{self.name.upper()}_{suffix}"

    def base_url(self) -> str:
        return os.environ.get(self.variable("BASE_URL")) or f"https://{self.host}{self.root}"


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
    """A gateway that owns connections, as `from_name` returns. It is exported for annotations.

    Each provider supplies `_service` and the hooks, which are private: a gateway of the host's own
    implements `ModelGateway` instead.
    """

    _service: ClassVar[Service]

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        context_window: int | None = None,
        max_generation_tokens: int | None = None,
        tools: bool = True,
        reports_usage: bool = True,
        structured_output: bool = False,
        images: bool = False,
        temperature: float | None = None,
        reasoning_effort: str | None = None,
        extra_headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, object] | None = None,
        connect_timeout_s: float = 10.0,
        idle_timeout_s: float = 600.0,
    ) -> None:
        if max_generation_tokens is None:
            max_generation_tokens = self._service.default_limit
        self.capabilities = ModelCapabilities(
            model,
            context_window=context_window,
            max_generation_tokens=max_generation_tokens,
            tools=tools,
            reports_usage=reports_usage,
            structured_output=structured_output,
            images=images,
            provider=self._service.name.lower(),
        )
        check_capabilities(self.capabilities)
        base_url = self._service.base_url() if base_url is None else base_url
        self._endpoint = Endpoint(
            base_url,
            self._path(base_url),
            connect_timeout_s=connect_timeout_s,
            idle_timeout_s=idle_timeout_s,
        )
        if not isinstance(api_key, str | None):
            raise invalid(f"api_key must be a string, not {type(api_key).__name__}.")
        self._add_own_headers(api_key)
        self._endpoint.add_headers("extra_headers", extra_headers or {})
        self._settings = self._merge_settings(
            sampling(temperature, reasoning_effort), extra_fields(extra_body or {})
        )
        # A connection belongs to the loop that opened it.
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}
        self._loaded = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.capabilities.model!r} at {self._endpoint}>"

    @abstractmethod
    def _path(self, base_url: str) -> str:
        """Where to post, under `base_url`."""

    def _add_own_headers(self, api_key: str | None) -> None:
        """By default, the key as a bearer token."""
        if api_key is None and "authorization" in self._endpoint.headers:
            return  # From the URL, which is more specific than the environment.
        option, key = self._key(api_key)
        if key:
            self._endpoint.add_headers(option, {"authorization": f"Bearer {key}"})

    def _merge_settings(self, sampling: Json, extras: Json) -> Json:
        """The fields that go in every request."""
        return sampling | extras

    @abstractmethod
    def _body(self, request: ModelRequest) -> object:
        """The JSON data to post."""

    @abstractmethod
    def _reply(self, request: ModelRequest) -> Reply:
        """A reader for the answer."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyPart, None]:
        """Make one attempt. Closing or cancelling the iterator closes the response."""
        self._require_key()
        if not self._loaded:
            await asyncio.to_thread(self._load)
        from purra.models.http.sse import read_events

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

    def _key(self, api_key: str | None) -> tuple[str, str]:
        """Where the key comes from, and the key, which may be empty."""
        if api_key is not None:
            return "api_key", api_key.strip()
        variable = self._service.variable("API_KEY")
        return variable, os.environ.get(variable, "").strip()

    def _require_key(self) -> None:
        endpoint, service = self._endpoint, self._service
        has_key = endpoint.headers.keys() & {"authorization", "x-api-key"}
        if not has_key and within(endpoint.host, service.host):
            raise ModelError(
                "authentication_failed",
                f"{service.name} needs an API key. Set {service.variable('API_KEY')} or pass "
                f"api_key; for another server, set {service.variable('BASE_URL')} or pass "
                "base_url.",
            )

    def _load(self) -> None:
        """The HTTP libraries and the certificates: a tenth of a second, so not on the loop."""
        with fork.postponed:
            import_module("purra.models.http.sse")
            from purra.models.http.pool import warm_up

            warm_up(self._endpoint)
        self._loaded = True

    def _pool(self) -> Pool:
        loop = asyncio.get_running_loop()
        pool = self._pools.get(loop)
        if pool is None or pool.closed:
            from purra.models.http.pool import Pool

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
