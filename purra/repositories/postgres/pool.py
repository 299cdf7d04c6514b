"""A few connections, and waiting out the times when there are none to be had.

asyncpg's own pool is bound to one event loop, and a cancelled caller waits for its server to
confirm, which a server that has vanished never does.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import asyncpg

from purra.core.values.errors import invalid
from purra.process import fork
from purra.process.loops import ShutdownHook
from purra.repositories import rules
from purra.repositories.postgres.server import Server

T = TypeVar("T")
Query = Callable[[asyncpg.Connection], Awaitable[T]]

# A connection that is silent for this long is taken for dead.
SILENCE_S = 15.0
# What work in flight is given once we are closing.
GRACE_S = 2.0
_LONGEST_PAUSE_S = 1.0

_log = logging.getLogger("purra")


class Pool:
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

    async def run(self, query: Query[T], *, patient: bool = True) -> T:
        """Repeat the query until the server answers. If not `patient`, raise `storage_failed`."""
        self._join_loop()
        server, pause_s, limit_s = self._server, 0.02, SILENCE_S
        async with self._slots:
            while not self._closed:
                try:
                    return await self._attempt(query, GRACE_S if self._closing else limit_s)
                except Exception as error:
                    if not server.may_pass(error):
                        raise server.explain(error) from None
                    self._note_outage(error)
                    if self._closing:
                        self._closed = True
                        break
                    if not patient:
                        raise server.explain(error) from None
                    if isinstance(error, TimeoutError):  # it may just be a long query
                        limit_s = min(limit_s * 2, SILENCE_S * 8)
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        raise rules.closed()

    def hurry(self) -> None:
        """From now on, give up at the first sign of an outage."""
        self._closing = True
        for deadline in self._deadlines:
            if self._loop and not deadline.expired():
                deadline.reschedule(self._loop.time() + GRACE_S)

    def close(self) -> None:
        self._closed = True
        self.hurry()
        self.hang_up()

    def hang_up(self) -> None:
        while self._idle:
            with suppress(RuntimeError):  # its loop has closed
                self._idle.pop().terminate()

    def _after_fork(self) -> None:
        """Should the parent's tasks ever run here, they must not reconnect and repeat its work."""
        fork.keep(self._idle)
        self._closed, self._idle = True, []

    async def _attempt(self, query: Query[T], limit_s: float) -> T:
        db = None
        try:
            async with asyncio.timeout(limit_s) as deadline:
                self._deadlines.add(deadline)
                try:
                    db = self._take() or await self._server.connect(writes=self._writes)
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
            self.hang_up()
        if self._server.away:
            self._server.away = False
            _log.warning("The store %s is back.", self._server.place)
        return result

    def _take(self) -> asyncpg.Connection | None:
        while self._idle:
            if not (db := self._idle.pop()).is_closed():
                return db
        return None

    def _note_outage(self, error: Exception) -> None:
        self.hang_up()  # the others have most likely gone the same way
        if not self._server.away:
            self._server.away = True
            _log.warning("Waiting for the store %s: %r", self._server.place, error)

    def _join_loop(self) -> None:
        if self._loop is (loop := asyncio.get_running_loop()):
            return
        if self._loop and self._loop.is_running():
            raise invalid("A repository serves one event loop at a time. Make one for each.")
        self.hang_up()
        self._loop, self._slots = loop, asyncio.Semaphore(self._size)
        if self._shutdown_hook:
            self._shutdown_hook.cancel()
        self._shutdown_hook = ShutdownHook(self._on_loop_shutdown)

    async def _on_loop_shutdown(self) -> None:
        self.hang_up()
