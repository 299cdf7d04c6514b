"""Removes deleted text from a SQLite store's file and its WAL, while others go on writing.

1. Under the write lock, the WAL is checkpointed, and a read begins. A checkpoint never passes a
   reader, so the file now stands still, and commits gather in the WAL.
2. Without the lock, the free space of the whole file is zeroed. This is the long step.
3. Under the lock, the read ends, the WAL is checkpointed, and the pages that it held are zeroed
   too. A commit then makes every connection drop its cache, which has pages as they were.
4. The WAL is truncated.
"""

import asyncio
import logging
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from purra.core.values.errors import PurraError
from purra.repositories.batch_queue import BatchQueue
from purra.repositories.sqlite import descriptors, free_space, opening
from purra.repositories.sqlite.connection import Connect, fork_lock
from purra.repositories.sqlite.writer import WriteConnection

# How long the write lock is held while readers finish, before others get their turn.
_READERS_S = 0.05
_TRUNCATE_TRIES = 20
# A file that cannot shrink is rebuilt if it holds no more than this, which takes a moment.
REBUILT_BYTES = 32 << 20
_BY_HAND = 'sqlite3 FILE "PRAGMA auto_vacuum = INCREMENTAL; VACUUM"'

_log = logging.getLogger("purra")


class Scrubber:
    """Scrubs on a thread and connections of its own. Calls that come together share one pass."""

    def __init__(self, path: Path, connect: Connect) -> None:
        self._path, self._connect = path, connect
        self._queue: BatchQueue[None] = BatchQueue(self._perform)
        self._is_closing = self._has_warned = False

    def scrub(self) -> asyncio.Future[None]:
        """Raises `storage_failed` if a reader stays on an old snapshot, which holds the text."""
        return self._queue.submit(None)

    def scrub_soon(self) -> None:
        """Scrub in the background, and only log a failure."""
        self.scrub().add_done_callback(_log_failure)

    def close(self) -> None:
        self._queue.close()

    async def aclose(self) -> None:
        """Finish what has been asked for, but wait for no reader."""
        self._is_closing = True
        await self._queue.aclose()

    async def _perform(self, calls: list[None]) -> list[None]:
        give_up, pause_s = time.monotonic() + opening.BUSY_TIMEOUT_S, 0.02
        while True:
            is_last = self._is_closing or time.monotonic() > give_up
            try:
                if await self._attempt():
                    return calls
            except (sqlite3.Error, OSError, RuntimeError) as error:  # the last: no thread started
                raise opening.to_purra_error(self._path, error) from error
            if is_last:
                raise PurraError(
                    "storage_failed",
                    f"What was deleted is still in the files of {self._path}, since a long read, "
                    "such as a backup, is using them. When that has ended, any delete or prune "
                    "will erase it.",
                )
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(pause_s * 2, 1)

    async def _attempt(self) -> bool:
        with fork_lock:
            connection = WriteConnection(self._path, self._connect)
            done = connection.submit(lambda db: self._scrub(db, lambda: connection.stopping))
        try:
            return await done
        finally:
            await connection.aclose()

    def _scrub(self, db: sqlite3.Connection, must_stop: Callable[[], bool]) -> bool:
        """Return False if a reader or a fork got in the way."""
        self._rebuild_if_old(db)
        [(_, _, path), *_] = db.execute("PRAGMA database_list").fetchall()  # with links followed
        with closing(self._connect()) as reader, descriptors.borrow(path) as descriptor:
            _checkpoint(reader)  # most of it, before others have to wait
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not _checkpoint(reader, _READERS_S):
                    return False
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM sqlite_master").fetchall()
            if not self._scrub_file(free_space.DatabaseFile(descriptor), must_stop):
                return False
            with db:
                db.execute("BEGIN IMMEDIATE")
                reader.execute("COMMIT")
                written = free_space.pages_in_wal(f"{path}-wal")
                if not _checkpoint(reader, _READERS_S):
                    return False
                if (file := free_space.DatabaseFile(descriptor)).is_understood:
                    file.scrub_pages(sorted(written))
                    file.sync()
                db.execute(f"PRAGMA application_id = {opening.APPLICATION_ID}")
            return _truncate(reader, must_stop)

    def _scrub_file(self, file: free_space.DatabaseFile, must_stop: Callable[[], bool]) -> bool:
        if not file.is_understood:
            self._warn("is too large, or has an extension's layout, so it keeps traces of deleted")
            return True
        file.scrub_freelist()
        for chunk in file.chunks():
            if must_stop():
                return False
            file.scrub_chunk(chunk)
        file.sync()
        return True

    def _rebuild_if_old(self, db: sqlite3.Connection) -> None:
        """An earlier version made files that cannot shrink, and only VACUUM can change that."""
        [(can_shrink, size)] = db.execute(
            "SELECT auto_vacuum, (page_count - freelist_count) * page_size FROM "
            "pragma_auto_vacuum, pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchall()
        if not can_shrink and size > REBUILT_BYTES:
            self._warn("was made by an earlier Purra, so it keeps the space of deleted")
        elif not can_shrink:
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("VACUUM")

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            remedy = f"Stop its workers, and run: {_BY_HAND}"
            _log.warning("The store %s %s Runs. %s", self._path, problem, remedy)


def _checkpoint(db: sqlite3.Connection, wait_s: float = 0.0) -> bool:
    """Return whether all of the WAL is now in the file."""
    give_up = time.monotonic() + wait_s
    while True:
        [(is_busy, frames, copied)] = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        if not is_busy and frames == copied:
            return True
        if time.monotonic() >= give_up:
            return False
        time.sleep(0.001)


def _truncate(db: sqlite3.Connection, must_stop: Callable[[], bool]) -> bool:
    """This holds the write lock while it waits for readers, so it waits a little at a time."""
    db.execute(f"PRAGMA busy_timeout = {int(_READERS_S * 1000)}")
    for _ in range(_TRUNCATE_TRIES):
        [(is_busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        if not is_busy or must_stop():
            break
        time.sleep(_READERS_S)
    return not is_busy


def _log_failure(done: asyncio.Future[None]) -> None:
    if not done.cancelled() and (error := done.exception()):
        _log.warning("%s", error)
