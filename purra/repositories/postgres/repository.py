"""`PostgresRepository`: a pool of readers, a `Writer` for group commit, and a `Subscriber`."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Self, TypeVar

from purra.core.journal.segments import Segment
from purra.core.values.errors import PurraError
from purra.core.values.labels import check_labels
from purra.core.values.pending import Pending
from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage
from purra.core.values.snapshot import ENDED, RunInfo, Status
from purra.process import fork
from purra.repositories import copies, ledger, pruner, rules
from purra.repositories.listeners import Listeners
from purra.repositories.postgres import deleting, listings, quotas, specs
from purra.repositories.postgres import queries as sql
from purra.repositories.postgres.batch import Batch, ClaimQuery
from purra.repositories.postgres.locking import Job
from purra.repositories.postgres.notices import Subscriber
from purra.repositories.postgres.pool import GRACE_S, SILENCE_S, ReconnectingPool
from purra.repositories.postgres.schema import RUNS
from purra.repositories.postgres.server import Server
from purra.repositories.postgres.writer import Writer
from purra.repositories.protocol import Commit, Head, Lease, Listener, NewRun

T = TypeVar("T")

_READERS = 4


class PostgresRepository:
    """Stores Runs in PostgreSQL, which many machines can share. It needs the extra `postgres`.

    `dsn` is a postgresql:// URL. It connects on first use, and creates its tables in the schema
    `purra` unless `create` is False. After that, a call made while the server is down waits for it
    to come back. With `create=False`, a store in an older format is read as it is, and migrated
    only by the first write.
    """

    supports_timers = supports_labels = supports_priorities = supports_queues = supports_quotas = (
        True
    )
    supports_pruning = _keeps_marks = True

    def __init__(self, dsn: str, *, create: bool = True) -> None:
        self._server = Server(dsn, RUNS, create=create)
        # A closure, so that the password is in no attribute that a debugger or a log would show.
        self._open_existing: Callable[[], PostgresRepository] = lambda: PostgresRepository(
            dsn, create=False
        )
        self._closed = False
        self._create_parts()
        fork.register(self)

    def __repr__(self) -> str:
        return f"PostgresRepository({self._server.address!r})"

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
        filters = equal, prefix, limit, after, check_labels(labels), rules.earliest(since)
        page = await self._readers.run(lambda db: listings.list_runs(db, self._server, *filters))
        return _or_unknown_run(after or "", page)

    async def pending(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: Pending | None = None,
    ) -> list[Pending]:
        filters = rules.check_pending(labels, limit, after), limit, after
        return await self._readers.run(lambda db: listings.pending(db, self._server, *filters))

    async def delete(self, run_id: str) -> None:
        """Delete an ended Run, and erase its text from later Runs."""

        def attempt(followers: copies.Followers) -> asyncio.Future[bool]:
            others = tuple(it for it in followers.read_to if it != run_id)
            step = partial(Batch.delete, run_id=run_id, followers=followers)
            return self._writer.submit(Job(step, run_id, deletes=True, other_runs=others))

        await copies.delete(deleting.Journals(self._server, self._readers), run_id, attempt)
        await self._remove_unused_specs()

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
        if not await self._readers.run(self._server.has_format_2):
            if wanted:
                return 0
            if not dry_run:
                await self._writer.submit(Job(lambda batch: None))  # which migrates the store
        now = await self._readers.run(lambda db: db.fetchval(f"SELECT {sql.NOW}"))
        store = deleting.Pruning(self._server, self._readers, now - older_than_s, wanted)
        count = await pruner.prune(store, dry_run=dry_run, on_progress=on_progress)
        if not dry_run:
            await self._remove_unused_specs()
        return count

    async def aclose(self) -> None:
        """Finish the queued commits, unless the server is down, and disconnect."""
        self._closed = True
        self._readers.close()
        await self._subscriber.aclose()
        await self._writer.aclose()
        self._listeners.notify_all()

    async def __aenter__(self) -> Self:
        await self._readers.run(lambda db: db.execute("SELECT"))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def create(self, run: NewRun) -> Lease | None:
        on_result = (lambda _: self._listeners.notify(None)) if run.lease_s is None else None
        return await self._writer.submit(
            Job(lambda batch: batch.create(run), run.run_id, run, key=run.key), on_result
        )

    async def append(self, commit: Commit) -> bool:
        def publish(last: int | None) -> None:
            if last is not None:
                self._listeners.notify_commit(commit, last)

        ends = commit.summary is not None and commit.summary.status in ENDED
        job = Job(lambda batch: batch.append(commit), commit.run_id, key=commit.key, ends=ends)
        return await self._writer.submit(job, publish) is not None

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await self._readers.run(lambda db: sql.read(db, self._server, run_id, after))

    async def head(self, run_id: str) -> Head:
        found = await self._readers.run(lambda db: sql.head(db, self._server, run_id))
        return _or_unknown_run(run_id, found)

    async def history(self, run_id: str) -> list[bytes]:
        found = await self._readers.run(lambda db: sql.history(db, self._server, run_id))
        return _or_unknown_run(run_id, found)

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        return await self._writer.submit(Job(lambda batch: batch.claim(run_id, lease_s), run_id))

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        claim_query = ClaimQuery(agent, tuple(skip_configs), min(limit, 1 << 31))
        try:  # checked first, so that an idle worker writes nothing
            if not await self._readers.run(
                lambda db: sql.any_claimable(db, self._server, claim_query), wait_for_server=False
            ):
                return []
        except PurraError as error:
            if error.code == "storage_failed" and self._server.is_down:
                return []  # the worker will ask again, and can be stopped meanwhile
            raise
        job = Job(lambda batch: batch.claim_next(claim_query, lease_s), claim_query=claim_query)
        return await self._writer.submit(job)

    async def renew(self, lease: Lease, lease_s: float) -> None:
        await self._writer.submit(Job(lambda batch: batch.renew(lease, lease_s), lease.run_id))

    async def release(self, lease: Lease) -> None:
        job = Job(lambda batch: batch.release(lease), lease.run_id)
        done = self._writer.submit(job, lambda _: self._listeners.notify_free(lease.run_id))
        # Bounded, so that a driver can stop during an outage. The lease would lapse anyway.
        try:
            async with asyncio.timeout(GRACE_S if self._server.is_down else SILENCE_S):
                await done
        except TimeoutError as error:
            raise self._server.to_purra_error(error) from None

    async def put_to_sleep(self, lease: Lease, *, seq: int, until: float) -> bool:
        return await self._writer.submit(
            Job(lambda batch: batch.put_to_sleep(lease, seq, until), lease.run_id),
            lambda asleep: asleep and self._listeners.notify(lease.run_id),
        )

    async def list_due(
        self, agent: str, *, until: float, limit: int, skip: Collection[str] = ()
    ) -> list[str]:
        try:
            return await self._readers.run(
                lambda db: listings.list_due(db, self._server, agent, until, limit, skip),
                wait_for_server=False,
            )
        except PurraError as error:
            if error.code == "storage_failed" and self._server.is_down:
                return []  # as for `claim_next`
            raise

    async def join_session(self, lease: Lease, *, seq: int) -> bool:
        return await self._writer.submit(
            Job(lambda batch: batch.join_session(lease, seq), lease.run_id, joins=True),
            lambda holds: holds or self._listeners.notify(lease.run_id),
        )

    async def list_holders(
        self, session: str, *, limit: int = 100, after: str | None = None
    ) -> list[RunInfo]:
        rules.check_listing(None, limit)
        page = await self._readers.run(
            lambda db: listings.list_holders(db, self._server, session, limit, after)
        )
        return _or_unknown_run(after or "", page)

    async def list_queued(self, session: str) -> list[RunInfo]:
        return await self._readers.run(lambda db: listings.list_queued(db, self._server, session))

    async def find_message(self, session: str, key: str) -> str | None:
        return await self._readers.run(lambda db: sql.find_message(db, self._server, session, key))

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        asked = ledger.asked_period(quota, at)
        return (await self._readers.run(lambda db: quotas.usages(db, self._server, asked)))[0]

    async def list_quotas(self) -> list[QuotaUsage]:
        return await self._readers.run(lambda db: quotas.usages(db, self._server))

    async def change_quotas(self, changes: Sequence[QuotaChange]) -> None:
        given = tuple(changes)
        await self._writer.submit(Job(lambda batch: batch.quota_changes.extend(given)))

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        call = run_id, attempt
        return await self._readers.run(lambda db: quotas.is_reserved(db, self._server, *call))

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        self._subscriber.start()
        return self._listeners.add(run_id, listener)

    async def _remove_unused_specs(self) -> None:
        await self._readers.run(lambda db: specs.remove_unused(db, self._server))

    def _create_parts(self) -> None:
        """Create the parts that a forked child cannot share with its parent."""
        self._readers = ReconnectingPool(self._server, _READERS)
        self._listeners = Listeners()
        self._writer = Writer(self._server, self._listeners)
        self._subscriber = Subscriber(self._server, self._listeners, self._writer.has_id)

    def _after_fork(self) -> None:
        fork.keep(self._readers, self._writer, self._subscriber)
        self._create_parts()
        if self._closed:
            self._readers.close()
            self._writer.close()

    def _without_creating(self) -> "PostgresRepository":
        """A new repository on this store, whose reads neither create nor migrate it."""
        return self._open_existing()

    async def _follows_deleted(self, run_id: str) -> bool:
        found = await self._readers.run(lambda db: sql.follows_deleted(db, self._server, run_id))
        return _or_unknown_run(run_id, found)

    async def _mark_follows_deleted(self, run_id: str) -> None:
        await self._writer.submit(Job(lambda batch: batch.mark_follows_deleted(run_id), run_id))

    async def _scrub(self) -> None:
        """The server's files are its own: its vacuum removes what has been deleted."""


def _or_unknown_run(run_id: str, found: T | None) -> T:
    if found is None:
        raise rules.unknown_run(run_id)
    return found
