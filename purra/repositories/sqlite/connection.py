"""The base of the reader's and the writer's connections, and closing them all before a fork.

For each open file, SQLite records the locks that the process holds on it. A forked child inherits
that record but not the locks, so it could corrupt the file even through a new connection.
"""

import asyncio
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import RLock, Thread
from typing import Any, TypeVar

from purra.core.values.errors import PurraError
from purra.process import fork

T = TypeVar("T")
Connect = Callable[[], sqlite3.Connection]

# A fork waits for a transaction until the transaction is this old.
FORK_WAIT_S = 2.0

# Held to create or stop a connection, or to queue a write, and for the whole of a fork.
fork_lock = RLock()
_connections: set["Connection"] = set()
# The files, by device and inode, on which this process inherited an open connection.
_inherited: set[tuple[int, int]] = set()


class Connection(ABC):
    """A SQLite connection that works off the event loop. Once `stopping`, it cannot be reused.

    Create one while holding `fork_lock`. `first_job` is run on a new thread.
    """

    def __init__(self, path: Path, connect: Connect, first_job: Callable[[], None]) -> None:
        self.stopping = False
        self._path, self._connect = path, connect
        self._db: sqlite3.Connection | None = None
        self._busy_since: float | None = None
        self._start_thread(first_job)
        _connections.add(self)

    def stop(self) -> None:
        """Close in the background, after the work in progress. Safe from any thread."""
        self._stop(self._close)

    async def aclose(self) -> None:
        job, closed = self._job_for(self._close)
        if self._stop(job):
            await closed
            self._thread.join()  # does not block: that was its last job

    @abstractmethod
    def _run_last(self, job: Callable[[], None]) -> None:
        """Have `_thread` run `job` after the work in progress, and then end."""

    def _stop(self, close: Callable[[], None]) -> bool:
        with fork_lock:
            if self.stopping:
                return False
            self.stopping = True
            self._run_last(close)
            return True

    def _start_thread(self, target: Callable[[], None]) -> None:
        # A daemon, or a repository that is left open would hang the exit.
        thread = Thread(target=target, name="purra sqlite", daemon=True)
        thread.start()
        self._thread = thread

    def _job_for(self, function: Callable[[], T]) -> tuple[Callable[[], None], asyncio.Future[T]]:
        """Wrap `function` as a job for a thread, with a future for its result on this loop."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()

        def report(settle: Callable[[Any], None], outcome: object) -> None:
            if not future.cancelled():
                settle(outcome)

        def job() -> None:
            self._busy_since = time.monotonic()
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = future.set_result, function()
            except Exception as error:
                outcome = future.set_exception, error
            self._busy_since = None
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(report, *outcome)

        return job, future

    def _open_file(self) -> sqlite3.Connection:
        if _inherited and _identity(self._path) in _inherited:
            raise PurraError(
                "closed",
                f"The store {self._path} is closed to this process, which was forked during a "
                "slow transaction on it: SQLite could corrupt the file. Fork when the store is "
                "idle, or start the process afresh, as multiprocessing's 'spawn' does.",
            )
        self._db = self._connect()
        return self._db

    def _close(self) -> None:
        db, self._db = self._db, None
        try:
            if db:
                db.close()
        finally:
            _connections.discard(self)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _before_fork() -> None:
    """Close every connection and end its threads. Each repository reopens at its next call."""
    fork_lock.acquire()
    now = time.monotonic()
    busy_since = {it: min(it._busy_since or now, now) for it in _connections.copy()}
    for connection in busy_since:
        connection.stop()
    for connection, since in busy_since.items():
        connection._thread.join(max(0, since + FORK_WAIT_S - time.monotonic()))


def _in_child() -> None:
    """Refuse the files whose connections did not close in time."""
    fork_lock.release()
    while _connections:
        fork.keep(connection := _connections.pop())
        if identity := _identity(connection._path):
            _inherited.add(identity)


fork.register_hooks(before=_before_fork, in_parent=fork_lock.release, in_child=_in_child)
