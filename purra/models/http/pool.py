"""Connections to one endpoint on one event loop, for gateways and the platform's client."""

import asyncio
import os
import ssl
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Protocol
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpcore2

from purra.core.values.errors import ModelError, PurraError, describe
from purra.models.http.chunks import Chunks
from purra.models.http.endpoint import Endpoint, is_loopback
from purra.models.http.sockets import Socket, Sockets
from purra.process import fork

_KEEP_ALIVE_S = 30.0
_DRAIN_S = 0.25
_FAULTS = (
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpcore2.TimeoutException,
)


class Failure(Protocol):
    """Words a network fault. `answering` says that the head of the response had come."""

    def __call__(self, error: Exception, endpoint: Endpoint, *, answering: bool) -> PurraError: ...


class Pool:
    """Any number of connections to one endpoint. They close when `owner` or the loop goes."""

    def __init__(self, endpoint: Endpoint, owner: object, failure: Failure | None = None) -> None:
        self.endpoint = endpoint
        self.failure = failure or _failure
        self.closed = self._inherited = False
        self._loop = asyncio.get_running_loop()
        self._sockets = Sockets()
        self._url = httpcore2.URL(
            scheme=endpoint.scheme, host=endpoint.host, port=endpoint.port, target=endpoint.target
        )
        # It only makes connections. Its own pooling visits every connection twice per request,
        # which is quadratic in the number of streams; with one origin, a stack will do.
        self._factory = httpcore2.AsyncConnectionPool(
            ssl_context=_tls_context() if endpoint.scheme == "https" else None,
            proxy=_proxy_for(endpoint),
            keepalive_expiry=_KEEP_ALIVE_S,
            network_backend=self._sockets,
        )
        self._idle: deque[httpcore2.AsyncConnectionInterface] = deque()
        # A loop tells nobody that it is ending, but it does close its suspended generators.
        self._watch = self._close_with_loop()
        with suppress(StopIteration):
            self._watch.asend(None).send(None)
        self._finalizer = weakref.finalize(owner, self.close)
        fork.register(self)

    async def request(self, method: str, body: bytes) -> "Response":
        endpoint = self.endpoint
        idle_s = endpoint.idle_timeout_s
        request = httpcore2.Request(
            method,
            self._url,
            headers=[*endpoint.headers.items(), ("content-length", str(len(body)))],
            content=body,
            extensions={
                "timeout": {"connect": endpoint.connect_timeout_s, "read": idle_s, "write": idle_s}
            },
        )
        while self._idle and self._idle[0].has_expired():
            await self._idle.popleft().aclose()
        while True:
            connection = (
                self._idle.pop()
                if self._idle
                else self._factory.create_connection(self._url.origin)
            )
            try:
                return Response(await connection.handle_async_request(request), connection, self)
            except httpcore2.ConnectionNotAvailable:
                continue  # The server closed it while it was idle, and nothing has been sent.
            except BaseException as error:
                await connection.aclose()
                if isinstance(error, _FAULTS):
                    raise self.failure(error, endpoint, answering=False) from None
                raise

    async def release(self, connection: httpcore2.AsyncConnectionInterface, *, keep: bool) -> None:
        if keep and connection.is_idle() and not self.closed:
            self._idle.append(connection)
        else:
            await connection.aclose()

    def close(self) -> None:
        """Close every connection at the loop's next turn. Safe from any thread."""
        self.closed = True
        if self._inherited:
            return
        try:
            self._loop.call_soon_threadsafe(self._stop_watch)
        except RuntimeError:  # The loop is closed.
            self._finalizer.detach()

    def _after_fork(self) -> None:
        fork.keep(self)
        self.closed = self._inherited = True
        self._finalizer.detach()
        self._sockets.disown()

    def _stop_watch(self) -> None:
        with suppress(StopIteration):
            self._watch.aclose().send(None)

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            self.closed = True
            self._finalizer.detach()
            self._idle.clear()
            self._sockets.close()


class Response:
    """A response whose head has arrived. It must be closed."""

    def __init__(
        self,
        response: httpcore2.Response,
        connection: httpcore2.AsyncConnectionInterface,
        pool: Pool,
    ) -> None:
        self.status = response.status
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1")
            for name, value in response.headers
        }
        self.failure: PurraError | None = None
        self._response = response
        self._connection = connection
        self._pool = pool
        self._body: AsyncIterator[bytes] | None = None
        self._socket: Socket = response.extensions["network_stream"]
        self._socket.start_body()
        # h11 has refused every transfer encoding but "chunked".
        chunked = "transfer-encoding" in self.headers and self.status not in (204, 304)
        self._chunks = Chunks(self._socket, pool.endpoint.idle_timeout_s) if chunked else None

    async def read(self) -> bytes:
        """The next bytes, or none at the end. If that end was a fault, `failure` says which."""
        try:
            if chunks := self._chunks:
                if chunks.ready or await chunks.fill():
                    return chunks.ready.popleft()
                if not chunks.ended_cleanly:
                    return b""
                # h11 has seen none of the body, and frees the connection only when it sees an end.
                self._chunks = None
                self._socket.unread(b"0\r\n\r\n")
            self._body = self._body or aiter(self._response.stream)  # type: ignore[arg-type]
            return await anext(self._body, b"")
        except _FAULTS as error:
            self.failure = self._pool.failure(error, self._pool.endpoint, answering=True)
            return b""

    async def read_up_to(self, size: int, timeout_s: float) -> bytes:
        body = bytearray()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while len(body) < size and (chunk := await self.read()):
                    body += chunk
        return bytes(body[:size])

    async def drain(self) -> None:
        """Give the body a moment to end, since only then can its connection be used again."""
        await self.read_up_to(4096, _DRAIN_S)

    async def aclose(self) -> None:
        try:
            if isinstance(self._body, AsyncGenerator):
                await self._body.aclose()
            await self._response.aclose()
        finally:
            # llama.cpp promises keep-alive, and then hangs up just after each stream. A request
            # sent in between is lost, and nothing would tell that from one that had started.
            hangs_up = self.headers.get("server") == "llama.cpp"
            await self._pool.release(self._connection, keep=not hangs_up)


def warm_up(endpoint: Endpoint) -> None:
    """Do the blocking work that the first request would otherwise do. For a worker thread."""
    import_module("anyio._backends._asyncio")  # httpcore2's first lock would import it.
    if endpoint.scheme == "https":
        _tls_context()


def _failure(error: Exception, endpoint: Endpoint, *, answering: bool) -> ModelError:
    cause = endpoint.redact(str(error) or describe(error))[:300].rstrip(".")
    if isinstance(error, httpcore2.ConnectTimeout):
        code = "connection_failed"
        message = (
            f"No connection to {endpoint} within {endpoint.connect_timeout_s:g} s. "
            "Check base_url and the network, or raise connect_timeout_s."
        )
    elif isinstance(error, httpcore2.TimeoutException):
        code = "model_timeout"
        message = (
            f"{endpoint} was silent for {endpoint.idle_timeout_s:g} s. "
            "If the model is that slow, raise idle_timeout_s."
        )
    elif answering:
        code = "truncated_stream"
        message = f"The reply from {endpoint} broke off: {cause}. Try again."
    else:
        code = "connection_failed"
        message = (
            f"The connection to {endpoint} failed: {cause}. "
            "Check base_url, and that the server is running."
        )
    return ModelError(code, message, retryable=True)


def _tls_context() -> ssl.SSLContext:
    with fork.postponed:
        return _load_trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _load_trust(*variables: str | None) -> ssl.SSLContext:
    # Loading certificates is slow, so it is done once for each value of the variables.
    return httpcore2.default_ssl_context()


def _proxy_for(endpoint: Endpoint) -> httpcore2.Proxy | None:
    if is_loopback(endpoint.host):
        return None
    proxies = getproxies()
    address = proxies.get(endpoint.scheme) or proxies.get("all")
    if not address or proxy_bypass(f"{endpoint.host}:{endpoint.port}"):
        return None
    with suppress(ValueError, TypeError):
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.hostname:
            login = unquote(url.username or "").encode(), unquote(url.password or "").encode()
            return httpcore2.Proxy(
                httpcore2.URL(scheme=url.scheme, host=url.hostname, port=url.port, target="/"),
                auth=login if url.username else None,
                ssl_context=_tls_context() if url.scheme == "https" else None,
            )
    raise ModelError(
        "connection_failed",
        f"The proxy for {endpoint} is not an http or https URL. "
        "Correct HTTPS_PROXY, HTTP_PROXY or ALL_PROXY, or list the host in NO_PROXY.",
    )
