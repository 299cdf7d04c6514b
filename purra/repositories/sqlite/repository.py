"""`SqliteRepository`: a `Writer` for group commit, a `Reader` on aiosqlite, and a `Poller`."""

import asyncio
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Self, TypeVar

from msgspec import Struct

from purra.core.journal.segments import Segment
from purra.core.values.errors import PurraError
from purra.core.values.labels import check_labels
from purra.core.values.pending import Pending
from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage
from purra.core.values.snapshot import RunInfo, Status
from purra.process import fork
from purra.repositories import copies, deletions, ledger, pruner, rules
from purra.repositories.listeners import Listeners
from purra.repositories.locations import sqlite_path
from purra.repositories.protocol import Commit, Head, Lease, Listener, NewRun
from purra.repositories.sqlite import deleting, listings, opening, quotas, reads, writes
from purra.repositories.sqlite.poller import Poller
from purra.repositories.sqlite.reader import Reader
from purra.repositories.sqlite.scrubber import Scrubber
from purra.repositories.sqlite.writer import Writer

T = TypeVar("T")

_log = logging.getLogger("purra")


class _Append(Struct, gc=False):
    """A queued commit. Thousands can wait at once, and closures would slow garbage collection."""

    commit: Commit
    listeners: Listeners
    scrubber: Scrubber
    promoted: tuple[str, ...] = ()
    has_erased: bool = False

    def __call__(self, db: sqlite3.Connection) -> int | None:
        promoted: list[str] = []
        erased: list[str] = []
        last = writes.append(db, self.commit, promoted, erased)
        self.promoted, self.has_erased = tuple(promoted), bool(erased)
        return last

    def publish(self, last: int | None) -> None:
        if last is not None:
            self.listeners.notify_commit(self.commit, last)
            for run_id in self.promoted:
                self.listeners.notify_free(run_id)
            if self.has_erased:
                self.scrubber.scrub_soon()


class SqliteRepository:
    """Stores Runs in a SQLite file, which the processes of one machine can share.

    `path` must be on a local disk. Each commit is synced to disk before it is acknowledged. The
    file is opened on first use, and created unless `create` is False. With `create=False`, a store
    in an older format is read as it is, and migrated only by the first write.
    """

    supports_timers = supports_labels = supports_priorities = supports_queues = supports_quotas = (
        True
    )
    supports_pruning = _keeps_marks = True

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._path = sqlite_path(path)
        self._may_create, self._closed = create, False
        self._create_parts()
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
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
    ) -> list[RunInfo]:
        rules.check_listing(status, limit)
        equal = {"status": status, "agent": agent, "session": session}
        return await listings.list_runs(
            self._reader, equal, prefix, limit, after, check_labels(labels), rules.earliest(since)
        )

    async def pending(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: Pending | None = None,
    ) -> list[Pending]:
        wanted = rules.check_pending(labels, limit, after)
        return await listings.pending(self._reader, wanted, limit, after)

    async def delete(self, run_id: str) -> None:
        """Delete an ended Run, and erase its text from later Runs and from the file."""

        def attempt(followers: copies.Followers) -> asyncio.Future[bool]:
            return self._writer.run(lambda db: writes.delete(db, run_id, followers))

        scrubs = not deletions.is_postponed(self._scrub)
        try:
            await copies.delete(deleting.Journals(self._reader), run_id, attempt)
        except PurraError as error:
            if scrubs and error.code == "unknown_run":  # it may repeat a call that was cut short
                await self._scrub()
            raise
        if scrubs:
            await self._scrub()

    async def prune(
        self,
        *,
        older_than_s: float,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete old Runs, and return their number. See `SupportsPruning`."""
        wanted = pruner.check_arguments(older_than_s, labels, dry_run, on_progress)
        if wanted and not await self._reader.has_format_2():
            return 0
        store = deleting.Pruning(self._reader, self._writer, time.time() - older_than_s, wanted)
        count = await pruner.prune(store, dry_run=dry_run, on_progress=on_progress)
        if not dry_run:
            try:
                await self._scrub(rebuild=False)
            except PurraError as error:  # the caller still needs the count
                _log.warning("%s", error)
        return count

    async def aclose(self) -> None:
        """Finish the queued commits, and close the file."""
        self._closed = True
        await self._poller.aclose()
        await self._reader.aclose()
        await self._writer.aclose()
        await self._scrubber.aclose()
        self._listeners.notify_all()

    async def __aenter__(self) -> Self:
        await self._reader.fetch("SELECT 1")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def create(self, run: NewRun) -> Lease | None:
        def publish(_: Lease | None) -> None:
            if run.lease_s is None:
                self._listeners.notify(None)

        return await self._enter(lambda db, promoted: writes.create(db, run, promoted), publish)

    async def append(self, commit: Commit) -> bool:
        append = _Append(commit, self._listeners, self._scrubber)
        return await self._writer.run(append, append.publish) is not None

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await reads.read(self._reader, run_id, after)

    async def head(self, run_id: str) -> Head:
        return await reads.head(self._reader, run_id)

    async def history(self, run_id: str) -> list[bytes]:
        return await reads.history(self._reader, run_id)

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        return await self._writer.run(lambda db: writes.claim(db, run_id, lease_s))

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        # Checked first, so that an idle worker never takes the write lock.
        if not await reads.any_claimable(self._reader, agent, limit, skip_configs):
            return []
        skipped = list(skip_configs)
        return await self._writer.run(
            lambda db: writes.claim_next(db, agent, lease_s, limit, skipped)
        )

    async def renew(self, lease: Lease, lease_s: float) -> None:
        await self._writer.run(lambda db: writes.renew(db, lease, lease_s))

    async def release(self, lease: Lease) -> None:
        await self._writer.run(lambda db: writes.release(db, lease))
        self._listeners.notify_free(lease.run_id)

    async def put_to_sleep(self, lease: Lease, *, seq: int, until: float) -> bool:
        return await self._writer.run(
            lambda db: writes.put_to_sleep(db, lease, seq, until),
            lambda asleep: asleep and self._listeners.notify(lease.run_id),
        )

    async def list_due(
        self, agent: str, *, until: float, limit: int, skip: Collection[str] = ()
    ) -> list[str]:
        return await listings.list_due(self._reader, agent, until, limit, skip)

    async def join_session(self, lease: Lease, *, seq: int) -> bool:
        return await self._enter(
            lambda db, promoted: writes.join_session(db, lease, seq, promoted),
            lambda holds: holds or self._listeners.notify(lease.run_id),
        )

    async def list_holders(
        self, session: str, *, limit: int = 100, after: str | None = None
    ) -> list[RunInfo]:
        rules.check_listing(None, limit)
        return await listings.list_holders(self._reader, session, limit, after)

    async def list_queued(self, session: str) -> list[RunInfo]:
        return await listings.list_queued(self._reader, session)

    async def find_message(self, session: str, key: str) -> str | None:
        return await reads.find_message(self._reader, session, key)

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        return (await reads.quota_usages(self._reader, ledger.asked_period(quota, at)))[0]

    async def list_quotas(self) -> list[QuotaUsage]:
        return await reads.quota_usages(self._reader)

    async def change_quotas(self, changes: Sequence[QuotaChange]) -> None:
        await self._writer.run(partial(quotas.change, changes=tuple(changes)))

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        return await reads.is_reserved(self._reader, run_id, attempt)

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        self._poller.start()
        return self._listeners.add(run_id, listener)

    async def _enter(
        self, write: Callable[[sqlite3.Connection, list[str]], T], on_result: Callable[[T], object]
    ) -> T:
        """Run a write that may give a session to the first in its queue, even as it is refused."""
        promoted: list[str] = []
        try:
            return await self._writer.run(lambda db: write(db, promoted), on_result)
        finally:  # if the caller is cancelled first, the poller tells them
            for run_id in promoted:
                self._listeners.notify_free(run_id)

    def _create_parts(self) -> None:
        """Create the parts that a forked child cannot share with its parent."""
        path, create = self._path, self._may_create
        connect = partial(opening.connect, path, create=create)
        self._writer = Writer(path, partial(connect, migrate=True))
        self._reader = Reader(path, partial(connect, migrate=create), migrates=create)
        self._scrubber = Scrubber(path, partial(opening.connect, path, create=False, migrate=False))
        self._listeners = Listeners()
        self._poller = Poller(self._reader, self._listeners)

    def _after_fork(self) -> None:
        fork.keep(self._writer, self._reader, self._poller, self._scrubber)
        self._create_parts()
        if self._closed:
            self._writer.close()
            self._reader.close()
            self._scrubber.close()

    def _without_creating(self) -> "SqliteRepository":
        """A new repository on this store, whose reads neither create nor migrate it."""
        return SqliteRepository(self._path, create=False)

    async def _follows_deleted(self, run_id: str) -> bool:
        return await reads.follows_deleted(self._reader, run_id)

    async def _mark_follows_deleted(self, run_id: str) -> None:
        await self._writer.run(lambda db: writes.mark_follows_deleted(db, run_id))

    async def _scrub(self, *, rebuild: bool = True) -> None:
        if await self._reader.has_format_2():  # or else nothing was deleted, so do not migrate
            await deleting.shrink(self._writer)
            await self._scrubber.scrub(rebuild=rebuild)
