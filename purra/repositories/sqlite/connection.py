"""One SQLite connection on its own thread, which does a whole transaction in one visit."""

import asyncio
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from purra.core.values.errors import PurraError
from purra.repositories.group_commit import Group
from purra.repositories.sqlite.opening import explain
from purra.repositories.sqlite.thread import DatabaseThread, gate

T = TypeVar("T")
Query = Callable[[sqlite3.Connection], T]


class Connection:
    """Opens on first use, and again after a fork has closed it.

    Queries that arrive together share a transaction, begun by `begin`. A query that refuses with a
    `PurraError` must do so before it has changed anything.
    """

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection], begin: str) -> None:
        self._path, self._connect, self._begin = path, connect, begin
        self._thread: DatabaseThread | None = None
        self._group = Group(self._perform)

    def run(self, query: Query[T], then: Callable[[T], object] | None = None) -> asyncio.Future[T]:
        return self._group.submit(query, then)

    def close(self) -> None:
        """Refuse new queries."""
        self._group.close()

    async def aclose(self) -> None:
        await self._group.aclose()
        if self._thread:
            await self._thread.aclose()

    async def _perform(self, queries: list[Query[Any]]) -> list[Any]:
        with gate:
            if self._thread is None or self._thread.stopping:
                try:
                    self._thread = DatabaseThread(self._path, self._connect)
                except RuntimeError as error:  # the process has no thread to spare
                    raise explain(self._path, error) from error
            thread = self._thread
            done = thread.visit(lambda db: self._attempt(db, queries))
        try:
            return await done
        except Exception as error:  # the file did not open
            await thread.aclose()
            if isinstance(error, sqlite3.Error | OSError):
                raise explain(self._path, error) from error
            raise

    def _attempt(self, db: sqlite3.Connection, queries: list[Query[Any]]) -> list[Any]:
        """Each query's result or exception. Only a fault of the disk or the lock fails them all."""
        try:
            return self._transact(db, queries)
        except Exception as error:
            if len(queries) > 1 and not isinstance(error, sqlite3.OperationalError):
                return [self._attempt(db, [query])[0] for query in queries]
            return [self._failure(error) for _ in queries]

    def _failure(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        failure = explain(self._path, error)
        failure.__cause__ = error
        return failure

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
