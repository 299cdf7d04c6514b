"""Group commit on SQLite, with plain `sqlite3` on a thread of our own.

aiosqlite does not fit here. It takes a round trip to its thread for each statement, while the
write lock is held, and an event loop that stopped between two would leave the transaction open.
This thread runs a whole transaction as one job.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from purra.core.values.errors import PurraError
from purra.repositories.batch_queue import BatchQueue
from purra.repositories.sqlite.connection import Connect, Connection, fork_lock
from purra.repositories.sqlite.opening import to_purra_error

T = TypeVar("T")
Write = Callable[[sqlite3.Connection], T]


class Writer:
    """Runs the writes that arrive together in one transaction.

    It opens the file on first use, and again after a fork has closed it. A write that raises a
    `PurraError` is not undone, so it must do so before it has made the change that it refuses.
    """

    def __init__(self, path: Path, connect: Connect) -> None:
        self._path, self._connect = path, connect
        self._connection: WriteConnection | None = None
        self._queue = BatchQueue(self._perform)

    def run(
        self, write: Write[T], on_result: Callable[[T], object] | None = None
    ) -> asyncio.Future[T]:
        """Queue a write. `on_result` is called once it commits, even if the caller has left."""
        return self._queue.submit(write, on_result)

    def close(self) -> None:
        """Refuse new writes."""
        self._queue.close()

    async def aclose(self) -> None:
        """Finish the queued writes, and close the connection."""
        await self._queue.aclose()
        if self._connection:
            await self._connection.aclose()

    async def _perform(self, writes: list[Write[Any]]) -> list[Any]:
        with fork_lock:
            if self._connection is None or self._connection.stopping:
                try:
                    self._connection = WriteConnection(self._path, self._connect)
                except RuntimeError as error:  # the process cannot start another thread
                    raise to_purra_error(self._path, error) from error
            connection = self._connection
            done = connection.submit(lambda db: self._commit(db, writes))
        try:
            return await done
        except Exception as error:  # the file did not open
            await connection.aclose()
            if isinstance(error, sqlite3.Error | OSError):
                raise to_purra_error(self._path, error) from error
            raise

    def _commit(self, db: sqlite3.Connection, writes: list[Write[Any]]) -> list[Any]:
        """Return each write's result or exception. Only a disk or lock error fails them all."""
        try:
            return _transaction(db, writes)
        except Exception as error:
            if len(writes) > 1 and not isinstance(error, sqlite3.OperationalError):
                return [self._commit(db, [write])[0] for write in writes]
            if isinstance(error, sqlite3.Error):
                return [to_purra_error(self._path, error) for _ in writes]
            return [error] * len(writes)


def _transaction(db: sqlite3.Connection, writes: list[Write[Any]]) -> list[Any]:
    results: list[Any] = []
    db.execute("BEGIN IMMEDIATE")
    with db:
        for write in writes:
            try:
                results.append(write(db))
            except PurraError as refusal:
                results.append(refusal)
    return results


class WriteConnection(Connection):
    """A thread that runs jobs in order. The first job opens the file."""

    def __init__(self, path: Path, connect: Connect) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        super().__init__(path, connect, self._run_jobs)

    def submit(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        job, future = self._job_for(lambda: work(self._db or self._open_file()))
        self._jobs.put(job)
        return future

    def _run_last(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()
