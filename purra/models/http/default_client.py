"""The httpx2 client that is used when the application passes none. Slow to import."""

import asyncio
import os
import ssl
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx2

from purra.core.values.hosts import is_loopback
from purra.models.http.endpoint import Endpoint
from purra.models.http.network import Failure, NetworkError
from purra.models.http.sharding import ShardedTransport
from purra.process import fork
from purra.process.loops import ShutdownHook

_KEEP_ALIVE_S = 30.0
# A stream holds its connection for the whole reply, so a cap on connections would queue Runs.
_LIMITS = httpx2.Limits(
    max_connections=None, max_keepalive_connections=None, keepalive_expiry=_KEEP_ALIVE_S
)
_NEW_CONNECTION_EVENTS = (".connect_tcp.complete", ".start_tls.complete")


class DefaultClient:
    """An `httpx2.AsyncClient` for one endpoint on one event loop.

    It closes when `owner` is collected or the loop shuts down. A forked child never touches its
    connections.
    """

    def __init__(self, endpoint: Endpoint, owner: object) -> None:
        self.httpx = httpx2.AsyncClient(
            transport=ShardedTransport(
                _pool_factory(endpoint, _proxy_for(endpoint)), _KEEP_ALIVE_S
            ),
            # One gateway may serve many keys, which must not share a server's session.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            trust_env=False,
        )
        self.closed = False
        self.inherited = False  # from the parent process
        # httpx2 does not list its sockets, and forgets those that are still in their handshake.
        self._connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closing: list[Any] = []
        self._shutdown = ShutdownHook(self._close_connections)
        self._finalizer = weakref.finalize(owner, self.close_soon)
        fork.register(self)

    async def trace(self, event: str, details: Mapping[str, Any]) -> None:
        """Record each new connection. This is the callback of httpx2's `trace` extension."""
        if event.endswith(_NEW_CONNECTION_EVENTS):
            connection = details["return_value"]
            self._connections.add(connection)
            if self.closed:
                await connection.aclose()

    async def aclose(self) -> None:
        """Close every connection. Call it on the client's own loop."""
        if self.inherited:
            return
        try:
            await self._close_connections()
        except BaseException:
            self.close_soon()
            raise
        self._shutdown.cancel()

    def close_soon(self) -> None:
        """Close every connection, in a task on the client's loop. Safe from any thread."""
        self.closed = True
        self._finalizer.detach()
        self._shutdown.run_soon()

    async def _close_connections(self) -> None:
        self.closed = True
        self._finalizer.detach()
        # Strong references, so that a run after a cancelled one still finds the rest.
        self._closing += self._connections
        self._connections.clear()
        while self._closing:
            await self._closing.pop().aclose()
        await self.httpx.aclose()
        await asyncio.sleep(0)  # asyncio closes a transport's socket one iteration later

    def _after_fork(self) -> None:
        connections = [*self._connections, *self._closing]
        fork.keep(self, connections)
        self.closed = self.inherited = True
        self._finalizer.detach()
        self._connections.clear()
        self._closing.clear()
        for connection in connections:
            fork.let_go(connection.get_extra_info("socket"))


def warm_up(endpoint: Endpoint) -> None:
    """Do the imports and file reads that would block the first request. For a worker thread."""
    _pool_factory(endpoint, None)()
    asyncio.run(anyio.sleep(0))  # anyio imports its asyncio backend at first use


def _pool_factory(
    endpoint: Endpoint, proxy: httpx2.Proxy | None
) -> Callable[[], httpx2.AsyncHTTPTransport]:
    tls = _tls_context() if endpoint.scheme == "https" else _empty_tls_context()
    return partial(httpx2.AsyncHTTPTransport, verify=tls, proxy=proxy, limits=_LIMITS)


def _tls_context() -> ssl.SSLContext:
    with fork.postponed:
        return _load_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _load_certificates(*variables: str | None) -> ssl.SSLContext:
    # Loading is slow, so it is done once for each value of the variables, which httpx2 reads.
    return httpx2.create_ssl_context()


@cache
def _empty_tls_context() -> ssl.SSLContext:
    """A context that trusts nobody. It spares a plain HTTP client the loading of certificates."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy_for(endpoint: Endpoint) -> httpx2.Proxy | None:
    """The proxy from the environment. httpx2's own lookup would proxy loopback addresses too."""
    if is_loopback(endpoint.host):
        return None
    proxies = getproxies()
    address = proxies.get(endpoint.scheme) or proxies.get("all")
    if not address or proxy_bypass(f"{endpoint.host}:{endpoint.port}"):
        return None
    address = address if "://" in address else f"http://{address}"
    with suppress(ValueError, httpx2.InvalidURL):
        url = urlsplit(address)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            tls = _tls_context() if url.scheme == "https" else None
            return httpx2.Proxy(address, ssl_context=tls)
    raise NetworkError(
        Failure.MISCONFIGURED,
        f"The proxy for {endpoint} is not an http or https URL. "
        "Correct HTTPS_PROXY, HTTP_PROXY or ALL_PROXY, or list the host in NO_PROXY.",
    )
