"""A connection pool that retries queries through an outage.

asyncpg's own pool does not fit. It is bound to one event loop, and it makes a cancelled caller wait
for the server to confirm the cancellation, which an unreachable server never does.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import asyncpg

from purra.process import fork
from purra.process.loops import ShutdownHook
from purra.repositories import rules
from purra.repositories.postgres.server import Server

T = TypeVar("T")
Query = Callable[[asyncpg.Connection], Awaitable[T]]

# A connection that is silent for this long is treated as dead.
SILENCE_S = 15.0
# A migration is silent while it builds indexes, or waits for another process to.
_MIGRATION_S = 1800.0
# How long a query in progress may take once the repository is closing.
GRACE_S = 2.0
_MAX_PAUSE_S = 1.0

_log = logging.getLogger("purra")


class ReconnectingPool:
    """Opens up to `size` connections as they are needed. A query must be safe to repeat."""

    def __init__(self, server: Server, size: int, *, writes: bool = False) -> None:
        self._server, self._size, self._writes = server, size, writes
        self._idle: list[asyncpg.Connection] = []
        self._deadlines: set[asyncio.Timeout] = set()
        self._slots = asyncio.Semaphore(size)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._shutdown_hook: ShutdownHook | None = None
        self._closing = self._closed = False
        fork.register(self)

    async def run(self, query: Query[T], *, wait_for_server: bool = True) -> T:
        """Run the query. In an outage, retry if `wait_for_server`, or raise `storage_failed`."""
        self._bind_to_loop()
        server, pause_s, limit_s = self._server, 0.02, SILENCE_S
        async with self._slots:
            while not self._closed:
                try:
                    return await self._attempt(query, GRACE_S if self._closing else limit_s)
                except Exception as error:
                    if not server.is_transient(error):
                        raise server.to_purra_error(error) from None
                    self._record_outage(error)
                    if self._closing:
                        self._closed = True
                        break
                    if not wait_for_server:
                        raise server.to_purra_error(error) from None
                    if isinstance(error, TimeoutError):  # it may just be a long query
                        limit_s = min(limit_s * 2, SILENCE_S * 8)
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(pause_s * 2, _MAX_PAUSE_S)
        raise rules.closed()

    def start_closing(self) -> None:
        """Stop retrying, and give each query at most `GRACE_S` from now on."""
        self._closing = True
        for deadline in self._deadlines:
            if self._loop and not deadline.expired():
                deadline.reschedule(self._loop.time() + GRACE_S)

    def close(self) -> None:
        self._closed = True
        self.start_closing()
        self.close_idle()

    def close_idle(self) -> None:
        while self._idle:
            with suppress(RuntimeError):  # its loop has closed
                self._idle.pop().terminate()

    def _after_fork(self) -> None:
        """Close, so that a task inherited from the parent cannot reconnect and repeat its work."""
        fork.keep(self._idle)
        self._closed, self._idle = True, []

    async def _attempt(self, query: Query[T], limit_s: float) -> T:
        db = self._take_idle()
        if db is None and not self._closing:
            limit_s += self._server.connect_s
        try:
            async with asyncio.timeout(limit_s) as deadline:
                self._deadlines.add(deadline)
                try:
                    db = db or await self._server.connect(
                        writes=self._writes, more_time=lambda: self._more_time(deadline, limit_s)
                    )
                    result = await query(db)
                finally:
                    self._deadlines.discard(deadline)
        except BaseException as error:
            if db is None:
                raise
            # How asyncpg reports a connection that the server ended between two statements.
            lost = isinstance(error, asyncpg.InternalClientError) or (
                isinstance(error, asyncpg.InterfaceError) and db.is_closed()
            )
            db.terminate()  # which also rolls back
            if lost:
                raise ConnectionResetError("the connection was closed") from None
            raise
        self._idle.append(db)
        if self._closed:
            self.close_idle()
        if self._server.is_down:
            self._server.is_down = False
            _log.warning("The store %s is back.", self._server.address)
        return result

    @contextmanager
    def _more_time(self, deadline: asyncio.Timeout, then_s: float) -> Iterator[None]:
        """Allow for a migration, and then give the query `then_s`. Closing still cuts it short."""

        def allow(seconds: float) -> None:
            if not self._closing and not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)

        allow(_MIGRATION_S)
        yield
        allow(then_s)

    def _take_idle(self) -> asyncpg.Connection | None:
        while self._idle:
            if not (db := self._idle.pop()).is_closed():
                return db
        return None

    def _record_outage(self, error: Exception) -> None:
        self.close_idle()  # they are most likely broken too
        if not self._server.is_down:
            self._server.is_down = True
            _log.warning("Waiting for the store %s: %r", self._server.address, error)

    def _bind_to_loop(self) -> None:
        if self._loop is (loop := asyncio.get_running_loop()):
            return
        if self._loop and self._loop.is_running():
            raise rules.second_loop()
        self.close_idle()
        self._loop, self._slots = loop, asyncio.Semaphore(self._size)
        if self._shutdown_hook:
            self._shutdown_hook.cancel()
        self._shutdown_hook = ShutdownHook(self._on_loop_shutdown)

    async def _on_loop_shutdown(self) -> None:
        self.close_idle()
