"""Group commit on PostgreSQL.

Each transaction locks the rows that its jobs need, applies the jobs to them in memory (`Batch`),
and writes the changes back. It also stores a receipt: this writer's id and the batch's number. If
the connection breaks, the retry finds from the receipt whether the batch was already committed, so
each batch is committed exactly once.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import asyncpg
from msgspec.structs import astuple

from purra.core.values.errors import PurraError
from purra.repositories.batch_queue import BatchQueue
from purra.repositories.listeners import Listeners
from purra.repositories.postgres import erasing, locking, quotas, specs
from purra.repositories.postgres import notices as notices
from purra.repositories.postgres.batch import Batch
from purra.repositories.postgres.locking import Job
from purra.repositories.postgres.pool import ReconnectingPool
from purra.repositories.postgres.queries import DELETE, NOW
from purra.repositories.postgres.rows import COLUMNS, TYPES, Row, to_columns
from purra.repositories.postgres.server import LOCKS, Server

T = TypeVar("T")

_MAX_JOBS = 1000

# Waits for any earlier attempt at this batch to end, and returns no row if that one committed.
_RECEIPT = f"""
    INSERT INTO purra.receipts VALUES ($1, $2, now())
    ON CONFLICT (writer) DO UPDATE SET batch = $2, at = now() WHERE receipts.batch < $2
    RETURNING {NOW}, (SELECT count(pg_advisory_xact_lock({LOCKS}, n)) FROM unnest($3::int[]) n)
"""
_MARK = f"""
    WITH marked AS (SELECT $2::text[] || ARRAY({locking.LATER}) AS ids), changed AS (
        UPDATE purra.runs SET follows_deleted = true
        WHERE run_id = ANY((SELECT ids FROM marked)::text[]) AND NOT follows_deleted
    )
    SELECT ids FROM marked
"""
_WRITE = f"""
    WITH runs AS (
        INSERT INTO purra.runs ({COLUMNS})
        SELECT * FROM unnest({", ".join(f"${n}::{name}[]" for n, name in enumerate(TYPES, 6))})
        ON CONFLICT (run_id) DO UPDATE
        SET ({COLUMNS}) = ({", ".join(f"excluded.{name}" for name in Row.__struct_fields__)})
    ), segments AS (
        INSERT INTO purra.segments
        SELECT * FROM unnest($2::text[], $3::int8[], $4::int8[], $5::bytea[])
    )
    SELECT count(pg_notify('{notices.CHANNEL}', notice)) FROM unnest($1::text[]) AS notice
"""
_ADD_KEYS = (
    "INSERT INTO purra.message_keys SELECT * FROM unnest($1::text[], $2::text[], $3::text[])"
)
_DELETE_RECEIPTS = """
    DELETE FROM purra.receipts WHERE writer IN (
        SELECT writer FROM purra.receipts WHERE writer = $1 OR at < now() - interval '30 days'
        FOR UPDATE SKIP LOCKED
    )
"""


class Writer:
    """Runs the jobs that arrive together in one transaction, on one connection."""

    def __init__(self, server: Server, listeners: Listeners) -> None:
        # Chosen at the first commit, so that even a fork without Python's hooks cannot copy the id
        # of an unused writer.
        self._id = ""
        self._server, self._pool = server, ReconnectingPool(server, 1, writes=True)
        self._queue: BatchQueue[Job[Any]] = BatchQueue(self._perform)
        self._listeners, self._batches = listeners, 0

    def submit(
        self, job: Job[T], on_result: Callable[[T], object] | None = None
    ) -> asyncio.Future[T]:
        return self._queue.submit(job, on_result)

    def has_id(self, writer_id: str) -> bool:
        return writer_id == self._id

    def close(self) -> None:
        """Refuse new jobs."""
        self._queue.close()

    async def aclose(self) -> None:
        self._pool.start_closing()
        try:
            await self._queue.aclose()
            if self._batches and self._server.has_connected:
                with suppress(PurraError):  # a later writer will delete it
                    await self._pool.run(lambda db: db.execute(_DELETE_RECEIPTS, self._id))
        finally:
            self._pool.close()

    async def _perform(self, jobs: list[Job[Any]]) -> list[Any]:
        results: list[Any] = []
        for start in range(0, len(jobs), _MAX_JOBS):
            chunk = jobs[start : start + _MAX_JOBS]
            try:
                results += await self._commit(chunk)
            except PurraError as error:
                results += [PurraError(error.code, error.message) for _ in chunk]
        return results

    async def _commit(self, jobs: list[Job[Any]]) -> list[Any]:
        """Return each job's result or error, from the one attempt that was committed."""
        self._id = self._id or os.urandom(12).hex()
        self._batches += 1
        number, results, promoted = self._batches, list[Any](), list[str]()

        async def attempt(db: asyncpg.Connection) -> None:
            if batch := await self._begin(db, number, jobs):
                results[:] = [_outcome(job, batch) for job in jobs]
                promoted[:] = batch.promoted
                await self._save(db, batch)
            await db.execute("COMMIT")

        await self._pool.run(attempt)
        for run_id in promoted:
            self._listeners.notify_free(run_id)
        return results

    async def _begin(
        self, db: asyncpg.Connection, number: int, jobs: list[Job[Any]]
    ) -> Batch | None:
        """Begin a transaction and lock all that it needs. None if it was committed before."""
        await self._server.begin(db)
        sessions = await locking.session_names(db, jobs)
        while True:
            client_now = time.time()
            now = await db.fetchval(_RECEIPT, self._id, number, locking.name_locks(jobs, sessions))
            if not now:
                return None
            if await locking.load(db, jobs, batch := Batch(now, client_now), sessions):
                return batch
            await db.execute("ROLLBACK")
            await self._server.begin(db)

    async def _save(self, db: asyncpg.Connection, batch: Batch) -> None:
        if batch.changed or batch.notices:
            await db.execute(
                _WRITE,
                notices.pack(self._id, batch.notices),
                *to_columns(batch.segments, 4),
                *to_columns(list(map(astuple, batch.changed.values())), len(TYPES)),
            )
        if batch.keys:
            await db.execute(_ADD_KEYS, *to_columns(batch.keys, 3))
        if batch.deleted:
            batch.to_erase.update(await db.fetchval(_MARK, [*batch.deleted], [*batch.followers]))
            batch.settle_deleted(map(tuple, await db.fetch(DELETE, list(batch.deleted))))
        if batch.to_erase:
            await erasing.erase_copies(db, batch.to_erase)
        if batch.quota_changes:
            await quotas.change(db, batch.quota_changes)
        if batch.specs:
            await specs.add(db, batch.specs)


def _outcome(job: Job[Any], batch: Batch) -> Any:
    try:
        return job.step(batch)
    except PurraError as refusal:
        return refusal
