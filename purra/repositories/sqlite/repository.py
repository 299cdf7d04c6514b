"""A repository in one SQLite file, which any number of processes on one machine may share."""

import os
import sqlite3
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Self

from msgspec import Struct

from purra.core.journal.segments import Segment
from purra.core.values.errors import invalid
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo, Status
from purra.process import fork
from purra.repositories import rules
from purra.repositories.listeners import Listeners
from purra.repositories.protocol import Commit, Head, Lease, Listener, NewRun
from purra.repositories.sqlite import opening
from purra.repositories.sqlite import queries as sql
from purra.repositories.sqlite.connection import Connection
from purra.repositories.sqlite.poller import Poller


class _Append(Struct, gc=False):
    """A commit in the queue. Thousands wait at once, and closures would weigh on the collector."""

    commit: Commit
    listeners: Listeners

    def __call__(self, db: sqlite3.Connection) -> int | None:
        return sql.append(db, self.commit)

    def publish(self, last: int | None) -> None:
        if last is not None:
            self.listeners.committed(self.commit, last)


class SqliteRepository:
    """Keeps Runs at `path`, on a local disk. A commit is synced before it is acknowledged.

    The file is opened on first use, and made unless `create` is False. With `create=False`, a store
    in an older format is read as it is, and migrated only by the first write.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
            raise invalid(f"SqliteRepository needs a file's path, not {path!r:.80}.")
        if "://" in os.fspath(path):  # taken for a path, its password would be quoted in errors
            raise invalid(
                "SQLite takes a path, not a URL. For postgresql://, use PostgresRepository."
            )
        if os.fspath(path) in ("", ":memory:"):
            raise invalid("SqliteRepository needs a file's path. For memory, use MemoryRepository.")
        self._path = Path(path).expanduser().absolute()
        self._may_create, self._closed = create, False
        self._assemble()
        fork.register(self)

    def __repr__(self) -> str:
        return f"SqliteRepository({str(self._path)!r})"

    async def list_runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        session: str | None = None,
        prefix: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunInfo]:
        rules.check_listing(status, limit)
        equal = {"status": status, "agent": agent, "session": session}
        return await self._reader.run(lambda db: sql.list_runs(db, equal, prefix, limit, after))

    async def pending(self) -> list[Pending]:
        return rules.gather_pending(await self._reader.run(sql.pending))

    async def delete(self, run_id: str) -> None:
        await self._writer.run(lambda db: sql.delete(db, run_id))

    async def aclose(self) -> None:
        """Finish the commits already asked for, and close the file."""
        self._closed = True
        await self._poller.aclose()
        await self._reader.aclose()
        await self._writer.aclose()
        self._listeners.tell_all()

    async def __aenter__(self) -> Self:
        await self._reader.run(lambda db: None)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def create(self, run: NewRun) -> Lease | None:
        then = (lambda _: self._listeners.tell(None)) if run.lease_s is None else None
        return await self._writer.run(lambda db: sql.create(db, run), then)

    async def append(self, commit: Commit) -> bool:
        append = _Append(commit, self._listeners)
        return await self._writer.run(append, append.publish) is not None

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await self._reader.run(lambda db: sql.read(db, run_id, after))

    async def head(self, run_id: str) -> Head:
        return await self._reader.run(lambda db: sql.head(db, run_id))

    async def history(self, run_id: str) -> list[bytes]:
        return await self._reader.run(lambda db: sql.history(db, run_id))

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        return await self._writer.run(lambda db: sql.claim(db, run_id, lease_s))

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        free = partial(sql.claimable, agent=agent, limit=limit, skip_configs=list(skip_configs))
        if not await self._reader.run(free):  # an idle worker leaves the write lock alone
            return []
        leases = await self._writer.run(lambda db: [sql.claim(db, id, lease_s) for id in free(db)])
        return [lease for lease in leases if lease]

    async def renew(self, lease: Lease, lease_s: float) -> None:
        await self._writer.run(lambda db: sql.renew(db, lease, lease_s))

    async def release(self, lease: Lease) -> None:
        await self._writer.run(lambda db: sql.release(db, lease))
        self._listeners.tell(lease.run_id)
        self._listeners.tell(None)

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        self._poller.start()
        return self._listeners.add(run_id, listener)

    def _assemble(self) -> None:
        """Make the parts that belong to one process."""
        path, create = self._path, self._may_create
        connect = partial(opening.connect, path, create=create)
        self._writer = Connection(path, partial(connect, migrate=True), "BEGIN IMMEDIATE")
        self._reader = Connection(path, partial(connect, migrate=create), "BEGIN")
        self._listeners = Listeners()
        self._poller = Poller(self._reader, self._listeners)

    def _after_fork(self) -> None:
        fork.keep(self._writer, self._reader, self._poller)
        self._assemble()
        if self._closed:
            self._writer.close()
            self._reader.close()

    async def _follows_deleted(self, run_id: str) -> bool:
        return await self._reader.run(lambda db: sql.follows_deleted(db, run_id))

    async def _mark_follows_deleted(self, run_id: str) -> None:
        await self._writer.run(lambda db: sql.mark_follows_deleted(db, run_id))
