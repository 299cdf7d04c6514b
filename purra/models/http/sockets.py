"""asyncio's transports as a network backend for httpcore2.

The stock backend opens a cancel scope and a timer for each read, which is once for each delta.
Here a read costs one future, and a socket closes without waiting, so cancellation cannot stop it.
"""

import asyncio
import selectors
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import httpcore2

from purra.models.http.endpoint import is_loopback
from purra.process import fork

_READ_AHEAD = 256 * 1024
_READ_STEP = 64 * 1024
_WRITE_STEP = 256 * 1024
# select() refuses high descriptors, except on Windows, which has no poll().
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Sockets(httpcore2.AsyncNetworkBackend):
    """Opens sockets, and can close all that are still open."""

    def __init__(self) -> None:
        self._open: set[Socket] = set()
        # Left to itself, asyncio allocates 256 KiB for each read. One buffer serves every socket,
        # as each empties it before the loop turns to the next.
        self._inbox = memoryview(bytearray(_READ_STEP))

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: object = None,
    ) -> httpcore2.AsyncNetworkStream:
        with _connecting():
            async with asyncio.timeout(timeout):
                _, socket = await asyncio.get_running_loop().create_connection(
                    lambda: Socket(self._open, self._inbox),
                    host,
                    port,
                    # Without the race, a route that drops IPv6 would use up the whole timeout.
                    happy_eyeballs_delay=None if is_loopback(host) else 0.25,
                )
        return socket

    def close(self) -> None:
        for socket in list(self._open):
            socket.close()

    def disown(self) -> None:
        while self._open:
            self._open.pop().disown()


class Socket(asyncio.BufferedProtocol, httpcore2.AsyncNetworkStream):
    """After a write, reads stop at each line until `start_body`, so h11 takes only the head."""

    _transport: asyncio.Transport

    def __init__(self, registry: set["Socket"], inbox: memoryview) -> None:
        self._inbox = inbox
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._read_paused = self._write_paused = self._closed = self._in_head = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._registry.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        self._received += self._inbox[:nbytes]
        if len(self._received) > _READ_AHEAD and not self._read_paused:
            self._read_paused = True
            self._transport.pause_reading()
        self._wake(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._error = self._error or exc
        self._registry.discard(self)
        if self._timer:
            self._timer.cancel()
        self._wake(True)

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._wake(True)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        received = self._received
        while not received:
            if self._closed:
                if self._error:
                    raise httpcore2.ReadError(str(self._error))
                return b""
            if self._read_paused:
                self._read_paused = False
                self._transport.resume_reading()
            if not await self._activity(timeout):
                raise httpcore2.ReadTimeout
        if self._in_head:
            max_bytes = received.find(b"\n", 0, max_bytes) + 1 or max_bytes
        data = bytes(received if len(received) <= max_bytes else received[:max_bytes])
        del received[:max_bytes]
        return data

    def start_body(self) -> None:
        self._in_head = False

    def unread(self, data: bytes) -> None:
        self._received[:0] = data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._in_head = True
        # In steps, so that the timeout measures a stall and not the size of the request.
        for start in range(0, len(buffer), _WRITE_STEP):
            if self._closed or self._transport.is_closing():
                raise httpcore2.WriteError
            self._transport.write(buffer[start : start + _WRITE_STEP])
            while self._write_paused and not self._closed:
                if self._received:
                    # The server has answered without reading on. httpcore2 now reads that answer.
                    raise httpcore2.WriteError
                if not await self._activity(timeout):
                    raise httpcore2.WriteTimeout

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        try:
            with _connecting():
                async with asyncio.timeout(timeout):
                    secure = await self._loop.start_tls(
                        self._transport, self, ssl_context, server_hostname=server_hostname
                    )
                if secure is None:
                    raise ConnectionResetError("the server hung up after the TLS handshake")
        except BaseException:
            self.close()
            raise
        self._transport = secure
        return self

    def get_extra_info(self, info: str) -> Any:
        if info == "is_readable":
            return self._closed or bool(self._received) or self._has_news()
        return None

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self.connection_lost(ConnectionAbortedError("the gateway was closed"))
            self._transport.abort()

    def disown(self) -> None:
        """In the child of a fork: take it for closed, and leave the transport to the parent."""
        fork.keep(self)
        self._closed, self._error = True, ConnectionAbortedError("it is the parent process's")
        if socket := self._transport.get_extra_info("socket"):
            fork.let_go(socket)

    def _has_news(self) -> bool:
        """Whether the server has hung up an idle connection, though the loop has yet to see it."""
        if self._transport.is_closing():
            return True
        with _Selector() as selector:
            selector.register(self._transport.get_extra_info("socket"), selectors.EVENT_READ)
            return bool(selector.select(0))

    def _activity(self, timeout: float | None) -> asyncio.Future[bool]:
        """Resolves to True at the socket's next event, or to False after `timeout`."""
        self._deadline = None if timeout is None else self._loop.time() + timeout
        # A timer that is early moves itself when it fires, so a busy stream seldom sets one.
        if self._deadline is not None and not (
            self._timer and self._timer.when() <= self._deadline
        ):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(self._deadline, self._check_deadline)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _check_deadline(self) -> None:
        self._timer = None
        if self._waiter is None or self._deadline is None:
            return
        if self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._check_deadline)
        else:
            self._wake(False)

    def _wake(self, in_time: bool) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(in_time)


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise httpcore2.ConnectTimeout from None
    except (OSError, UnicodeError) as error:
        raise httpcore2.ConnectError(str(error) or type(error).__name__) from None
