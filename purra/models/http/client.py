"""Sends requests through the application's httpx client, or through a default one."""

from __future__ import annotations

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator
from contextvars import ContextVar
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

from purra.core.values.errors import invalid
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import Failure, NetworkError, is_httpx, to_network_error
from purra.models.http.response import Response
from purra.process import fork

if TYPE_CHECKING:
    import httpx
    import httpx2

    from purra.models.http.default_client import DefaultClient

HttpxClient: TypeAlias = "httpx.AsyncClient | httpx2.AsyncClient"

_UPLOAD_STEP = 256 * 1024
_QUERY_VALUE = re.compile(r"([?&][^?&=\s]*=)[^&\s]+")

# What `Client.load` has already done in this process.
_loaded: set[tuple[object, ...]] = set()
# The endpoint of the request that the current task is sending.
_sending_to: ContextVar[Endpoint | None] = ContextVar("purra endpoint", default=None)


class Client:
    """Sends requests to one server, each exactly once, and follows no redirect.

    It never closes an `http_client` that it is given. Without one, it makes a `DefaultClient` for
    each event loop that uses it, since a connection belongs to the loop that opened it.
    """

    def __init__(self, http_client: HttpxClient | None = None) -> None:
        if http_client is not None and not is_httpx(http_client, "AsyncClient"):
            raise invalid(
                "http_client must be an httpx.AsyncClient or an httpx2.AsyncClient, "
                f"not {type(http_client).__name__}."
            )
        self.http_client = http_client
        self._defaults: dict[asyncio.AbstractEventLoop, DefaultClient] = {}

    async def load(self, endpoint: Endpoint, *modules: str) -> None:
        """Load the HTTP libraries, the certificates and `modules`. Call it before `send`.

        The first time takes about a tenth of a second, so it is done on a worker thread.
        """
        trust = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        work = (self.http_client is None, endpoint.scheme, trust, modules)
        if work not in _loaded:
            await asyncio.to_thread(self._load, work, endpoint, modules)

    async def send(self, method: str, endpoint: Endpoint, body: bytes) -> Response:
        """Return the response once its headers have arrived, or raise `NetworkError`.

        Credentials that the client adds are recorded in `endpoint`, to be redacted from errors.
        """
        default = None if self.http_client else self._default_client(endpoint)
        client = default.httpx if default else self.http_client
        assert client is not None
        if client.is_closed:
            raise NetworkError(
                Failure.MISCONFIGURED, "http_client has been closed. Pass an open one."
            )
        token = _sending_to.set(endpoint)
        try:
            request = _build_request(client, method, endpoint, body, default)
            return Response(await _send(client, request, endpoint), default)
        except Exception as error:
            failure = to_network_error(error, in_body=False)
            if failure is None:
                raise
        finally:
            _sending_to.reset(token)
        if default and default.closed:
            failure.reason = "the gateway was closed"
        raise failure  # outside the handler, since the original exception holds the request

    async def aclose(self) -> None:
        """Close the default clients, which fails their requests. `send` may be called again."""
        defaults, self._defaults = self._defaults, {}
        on_this_loop = defaults.pop(asyncio.get_running_loop(), None)
        for default in list(defaults.values()):
            default.close_soon()
        if on_this_loop:
            await on_this_loop.aclose()

    def _load(self, work: tuple[object, ...], endpoint: Endpoint, modules: tuple[str, ...]) -> None:
        with fork.postponed:
            if work in _loaded:  # by a concurrent first call
                return
            for module in modules:
                import_module(module)
            if self.http_client is None:
                from purra.models.http.default_client import warm_up

                warm_up(endpoint)
            _loaded.add(work)

    def _default_client(self, endpoint: Endpoint) -> DefaultClient:
        loop = asyncio.get_running_loop()
        default = self._defaults.get(loop)
        if default is None or default.closed:
            from purra.models.http.default_client import DefaultClient

            for other in list(self._defaults):
                if other.is_closed() and (stale := self._defaults.pop(other, None)):
                    stale.close_soon()
            default = self._defaults[loop] = DefaultClient(endpoint, owner=self)
        return default


def _build_request(
    client: HttpxClient, method: str, endpoint: Endpoint, body: bytes, default: DefaultClient | None
) -> Any:
    idle_s = endpoint.idle_timeout_s
    timeout = {"connect": endpoint.connect_timeout_s, "read": idle_s, "write": idle_s}
    extensions: dict[str, object] = {"timeout": timeout | {"pool": idle_s}}
    if default:
        extensions["trace"] = default.trace
    # The application's auth flow may sign or repeat a request, so it needs the body in one piece.
    in_steps = default is not None and len(body) > _UPLOAD_STEP
    return client.build_request(
        method,
        endpoint.url,
        # A client's own `params` would otherwise replace the query of the URL.
        params=endpoint.query if client.params else None,
        headers=endpoint.headers | {"content-length": str(len(body))},
        content=_upload_steps(body) if in_steps else body,
        extensions=extensions,
    )


async def _upload_steps(body: bytes) -> AsyncIterator[bytes]:
    """Split a large body, so that the write timeout measures a stall and not the whole upload."""
    for start in range(0, len(body), _UPLOAD_STEP):
        yield body[start : start + _UPLOAD_STEP]


async def _send(client: HttpxClient, request: Any, endpoint: Endpoint) -> Any:
    """`request` and the result are of whichever library `client` belongs to."""
    response: Any
    try:
        response = await client.send(request, stream=True, follow_redirects=False)
    except Exception as error:
        # An event hook that calls `raise_for_status` must not hide the status from us.
        response = getattr(error, "response", None) if is_httpx(error, "HTTPStatusError") else None
        if response is None or response.request.url.path != request.url.path:
            raise
    finally:
        _record_credentials(request, endpoint)
    if response.request is not request:  # an auth flow made a new one
        _record_credentials(response.request, endpoint)
    return response


def _record_credentials(request: httpx.Request | httpx2.Request, endpoint: Endpoint) -> None:
    known = endpoint.headers | {"connection": "keep-alive"}
    added = [pair for pair in request.headers.multi_items() if known.get(pair[0]) != pair[1]]
    endpoint.add_secrets(added)
    endpoint.add_query_secrets(request.url.query.decode())


def _redact_log_record(record: logging.LogRecord) -> bool:
    """httpx logs the URL of each request at INFO level, and its query may hold a key."""
    if endpoint := _sending_to.get():
        # Every value goes, since the client may have added some that we have not seen yet.
        message = _QUERY_VALUE.sub(r"\1***", record.getMessage())
        record.msg, record.args = endpoint.redact(message), ()
    return True


for _library in "httpx", "httpx2":
    logging.getLogger(_library).addFilter(_redact_log_record)
