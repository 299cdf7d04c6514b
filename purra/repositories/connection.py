"""One SQLite connection on its own thread, which does a whole transaction in one visit."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiosqlite

from purra.core.errors import PurraError
from purra.repositories.group import Group

T = TypeVar("T")
Query = Callable[[sqlite3.Connection], T]


class Connection:
    """Opens on first use. Queries that arrive together share a transaction, begun by `begin`.

    A query that refuses with a `PurraError` must do so before it has changed anything.
    """

    def __init__(
        self,
        connect: Callable[[], sqlite3.Connection],
        explain: Callable[[Exception], PurraError],
        begin: str,
    ) -> None:
        self._connect, self._explain, self._begin = connect, explain, begin
        self._thread: aiosqlite.Connection | None = None
        self._db: sqlite3.Connection
        self._group = Group(self._perform)

    def run(self, query: Query[T], then: Callable[[T], object] | None = None) -> asyncio.Future[T]:
        return self._group.submit(query, then)

    async def aclose(self) -> None:
        await self._group.aclose()
        thread, self._thread = self._thread, None
        if thread:
            await thread.close()
            thread._thread.join()  # it has nothing left to do but return

    async def _perform(self, queries: list[Query[Any]]) -> list[Any]:
        thread = self._thread or await self._open()
        loop = asyncio.get_running_loop()
        done: asyncio.Future[list[Any]] = loop.create_future()

        def report(results: list[Any]) -> None:
            if not done.cancelled():
                done.set_result(results)

        def visit() -> None:
            results = self._attempt(queries)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(report, results)

        # The public methods cost a thread hop for each statement, a cancellation between two of
        # them would leave the transaction open, and the thread dies if it reports to a closed loop.
        thread._tx.put_nowait((None, visit))
        return await done

    async def _open(self) -> aiosqlite.Connection:
        # Opened apart, since aiosqlite's thread outlives a failure to open, and then reports to
        # a loop that may have closed.
        try:
            db = self._db = await asyncio.to_thread(self._connect)
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error
        thread = aiosqlite.Connection(lambda: db, iter_chunk_size=64)
        thread._thread.daemon = True  # or a repository left open would hang the exit
        self._thread = await thread
        return thread

    def _attempt(self, queries: list[Query[Any]]) -> list[Any]:
        """Each query's result or exception. Only a fault of the disk or the lock fails them all."""
        try:
            return self._transact(queries)
        except Exception as error:
            if len(queries) > 1 and not isinstance(error, sqlite3.OperationalError):
                return [self._attempt([query])[0] for query in queries]
            return [self._failure(error) for _ in queries]

    def _failure(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        failure = self._explain(error)
        failure.__cause__ = error
        return failure

    def _transact(self, queries: list[Query[Any]]) -> list[Any]:
        db = self._db
        results: list[Any] = []
        db.execute(self._begin)
        with db:
            for query in queries:
                try:
                    results.append(query(db))
                except PurraError as refusal:
                    results.append(refusal)
        return results
