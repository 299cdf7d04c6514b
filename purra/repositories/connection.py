"""One SQLite connection on its own thread, which does a whole transaction in one visit."""

import asyncio
import sqlite3
from collections.abc import Callable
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
        self._group = Group(self._perform)

    def run(self, query: Query[T], then: Callable[[T], object] | None = None) -> asyncio.Future[T]:
        return self._group.submit(query, then)

    async def aclose(self) -> None:
        await self._group.aclose()
        thread, self._thread = self._thread, None
        if thread:
            await thread.close()

    async def _perform(self, queries: list[Query[Any]]) -> list[Any]:
        try:
            thread = self._thread or await self._open()
            try:
                # The public methods cost a thread hop for each statement, and a cancellation
                # between two of them would leave the transaction open.
                results: list[Any] = await thread._execute(self._transact, thread._conn, queries)  # type: ignore[no-untyped-call]
            except asyncio.CancelledError:
                await (
                    thread.rollback()
                )  # just waits: the thread dies if it reports to a closed loop
                raise
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error
        return results

    async def _open(self) -> aiosqlite.Connection:
        # Opened apart, since aiosqlite's thread outlives a failure to open, and then reports to
        # a loop that may have closed.
        db = await asyncio.to_thread(self._connect)
        thread = aiosqlite.Connection(lambda: db, iter_chunk_size=64)
        thread._thread.daemon = True  # or a repository left open would hang the exit
        self._thread = await thread
        return thread

    def _transact(self, db: sqlite3.Connection, queries: list[Query[Any]]) -> list[Any]:
        results: list[Any] = []
        db.execute(self._begin)
        with db:
            for query in queries:
                try:
                    results.append(query(db))
                except PurraError as refusal:
                    results.append(refusal)
        return results
