"""The threads that hold SQLite's connections, and closing them all before a fork.

SQLite keeps one record for each open file of the locks that the process holds on it. A child
inherits that record but not the locks, so it could corrupt the file even through a new connection.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import RLock
from typing import Any, TypeVar

import aiosqlite

from purra.core.values.errors import PurraError
from purra.process import fork

T = TypeVar("T")

# How long a transaction may have lasted before a fork stops waiting for it.
FORK_WAIT_S = 2.0

# Held to start, stop or use a thread, and all through a fork.
gate = RLock()
_open: set["DatabaseThread"] = set()
# The files, by device and inode, on which this process inherited a connection.
_inherited: set[tuple[int, int]] = set()


class DatabaseThread:
    """A thread, and the connection that it opens when first asked. Once `stopping`, it is spent."""

    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self.stopping = False
        self._path, self._connect = path, connect
        self._db: sqlite3.Connection | None = None
        self._busy_since: float | None = None
        # aiosqlite's public methods cost a thread hop for each statement, a cancellation between
        # two would leave the transaction open, and its thread dies if it reports to a closed loop.
        self._runner = aiosqlite.Connection(connect, iter_chunk_size=64)
        self._runner._thread.daemon = True  # or a repository left open would hang the exit
        self._runner._thread.start()
        _open.add(self)

    def visit(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        return self._send(lambda: work(self._db or self._open_file()))

    async def aclose(self) -> None:
        with gate:
            if self.stopping:
                return
            closed = self._send(self._close)
            self._stop()
        await closed
        self._runner._thread.join()  # it has nothing left to do but return

    def _send(self, step: Callable[[], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[T] = loop.create_future()

        def report(settle: Callable[[Any], None], outcome: object) -> None:
            if not done.cancelled():
                settle(outcome)

        def run() -> None:
            self._busy_since = time.monotonic()
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = done.set_result, step()
            except Exception as error:
                outcome = done.set_exception, error
            self._busy_since = None
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(report, *outcome)

        self._runner._tx.put_nowait((None, run))
        return done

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
            _open.discard(self)

    def _stop(self) -> None:
        """Close the connection and end the thread, after the work that has been sent."""
        if not self.stopping:
            self.stopping = True
            # On any other thread, aiosqlite's `stop` would look for an event loop, or make one.
            for step in self._close, self._runner.stop:
                self._runner._tx.put_nowait((None, step))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _close_all() -> None:
    gate.acquire()
    threads, now = _open.copy(), time.monotonic()
    for thread in threads:
        thread._stop()
    for thread in threads:
        give_up = min(thread._busy_since or now, now) + FORK_WAIT_S
        thread._runner._thread.join(max(0, give_up - time.monotonic()))


def _set_aside_the_rest() -> None:
    gate.release()
    while _open:
        fork.keep(thread := _open.pop())
        if identity := _identity(thread._path):
            _inherited.add(identity)


fork.around(before=_close_all, in_parent=gate.release, in_child=_set_aside_the_rest)
