"""Group commit on PostgreSQL.

Each transaction locks the rows that its jobs need, applies the jobs to them in memory (`Batch`),
and writes the changes back. It also stores a receipt: this writer's id and the batch's number. If
the connection breaks, the retry finds from the receipt whether the batch was already committed, so
each batch is committed exactly once.
"""

import asyncio
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import asyncpg
from msgspec import Struct
from msgspec.structs import astuple

from purra.core.values.checks import is_name
from purra.core.values.errors import PurraError
from purra.repositories.batch_queue import BatchQueue
from purra.repositories.postgres import notices as notices
from purra.repositories.postgres.batch import Batch, ClaimQuery, Row
from purra.repositories.postgres.pool import ReconnectingPool
from purra.repositories.postgres.queries import CLAIMABLE, NOW
from purra.repositories.postgres.server import LOCKS, Server
from purra.repositories.protocol import NewRun

T = TypeVar("T")

_MAX_JOBS = 1000
# A new id or session has no row to lock, so it is hashed to one of this many advisory locks.
# They are few because the server's lock table is small.
_NAME_LOCKS = 256

_COLUMNS = ", ".join(Row.__struct_fields__)
# Waits for any earlier attempt at this batch to end, and returns no row if that one committed.
_RECEIPT = f"""
    INSERT INTO purra.receipts VALUES ($1, $2, now())
    ON CONFLICT (writer) DO UPDATE SET batch = $2, at = now() WHERE receipts.batch < $2
    RETURNING {NOW}, (SELECT count(pg_advisory_xact_lock({LOCKS}, n)) FROM unnest($3::int[]) n)
"""
_LOCK = f"SELECT {_COLUMNS} FROM purra.runs WHERE run_id = ANY($1) ORDER BY run_id FOR UPDATE"
# The unmarked Runs that come after any of the Runs $1 in its session.
_LATER = """
    SELECT later.run_id FROM (
        SELECT session, min(number) AS number FROM purra.runs WHERE run_id = ANY($1)
        GROUP BY session
    ) AS gone, LATERAL (
        SELECT run_id FROM purra.runs
        WHERE session = gone.session AND number > gone.number AND NOT follows_deleted OFFSET 0
    ) AS later
"""
_LOCK_WITH_LATER = f"""
    SELECT FROM purra.runs WHERE run_id = ANY($2::text[] || ARRAY({_LATER}))
    ORDER BY run_id FOR UPDATE
"""
_MARK = f"""
    UPDATE purra.runs SET follows_deleted = true WHERE run_id = ANY($2::text[] || ARRAY({_LATER}))
"""
_SESSIONS = "SELECT DISTINCT session FROM purra.runs WHERE run_id = ANY($1) AND session IS NOT NULL"
_LATEST = f"""
    SELECT latest.* FROM unnest($1::text[]) AS name, LATERAL (
        SELECT {_COLUMNS} FROM purra.runs WHERE session = name ORDER BY number DESC LIMIT 1
    ) AS latest
"""
_WRITE = f"""
    WITH runs AS (
        INSERT INTO purra.runs ({_COLUMNS}) SELECT * FROM unnest(
            $1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::int8[],
            $8::int8[], $9::int8[], $10::float8[], $11::float8[], $12::float8[], $13::bool[],
            $14::bytea[], $15::bytea[], $16::float8[], $17::int8[], $18::bytea[]
        )
        ON CONFLICT (run_id) DO UPDATE
        SET ({_COLUMNS}) = ({", ".join(f"excluded.{name}" for name in Row.__struct_fields__)})
    ), segments AS (
        INSERT INTO purra.segments
        SELECT * FROM unnest($19::text[], $20::int8[], $21::int8[], $22::bytea[])
    )
    SELECT count(pg_notify('{notices.CHANNEL}', notice)) FROM unnest($23::text[]) AS notice
"""
_DELETE = """
    WITH runs AS (DELETE FROM purra.runs WHERE run_id = ANY($1))
    DELETE FROM purra.segments WHERE run_id = ANY($1)
"""
_DELETE_RECEIPTS = """
    DELETE FROM purra.receipts WHERE writer IN (
        SELECT writer FROM purra.receipts WHERE writer = $1 OR at < now() - interval '30 days'
        FOR UPDATE SKIP LOCKED
    )
"""


class Job(Struct, Generic[T], frozen=True):
    """One write, and what the transaction must lock for it."""

    step: Callable[[Batch], T]
    run_id: str | None = None
    new: NewRun | None = None
    claim_query: ClaimQuery | None = None
    deletes: bool = False


class Writer:
    """Runs the jobs that arrive together in one transaction, on one connection."""

    def __init__(self, server: Server) -> None:
        # Chosen at the first commit, so that even a fork without Python's hooks cannot copy the id
        # of an unused writer.
        self._id = ""
        self._server, self._pool = server, ReconnectingPool(server, 1, writes=True)
        self._queue: BatchQueue[Job[Any]] = BatchQueue(self._perform)
        self._batches = 0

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
        number, results = self._batches, list[Any]()

        async def attempt(db: asyncpg.Connection) -> None:
            await self._server.begin(db)
            sessions = await _sessions(db, jobs)
            client_now = time.time()
            if now := await db.fetchval(_RECEIPT, self._id, number, _name_locks(jobs, sessions)):
                batch = await _load(db, jobs, Batch(now, client_now, sessions))
                results[:] = [_outcome(job, batch) for job in jobs]
                await self._save(db, batch)
            await db.execute("COMMIT")

        await self._pool.run(attempt)
        return results

    async def _save(self, db: asyncpg.Connection, batch: Batch) -> None:
        if batch.changed or batch.notices:
            await db.execute(
                _WRITE,
                *_columns(list(map(astuple, batch.changed.values())), len(Row.__struct_fields__)),
                *_columns(batch.segments, 4),
                notices.pack(self._id, batch.notices),
            )
        if batch.deleted or batch.marked:
            await db.execute(_MARK, list(batch.deleted), list(batch.marked))
        if batch.deleted:
            await db.execute(_DELETE, list(batch.deleted))


def _to_delete(jobs: list[Job[Any]]) -> list[str | None]:
    return [job.run_id for job in jobs if job.deletes and is_name(job.run_id)]


async def _sessions(db: asyncpg.Connection, jobs: list[Job[Any]]) -> set[str]:
    """The sessions that gain or lose a Run. Locking them lets a delete see each new Run."""
    sessions = {job.new.session for job in jobs if job.new and job.new.session is not None}
    if run_ids := _to_delete(jobs):
        sessions.update(session for (session,) in await db.fetch(_SESSIONS, run_ids))
    return sessions


def _name_locks(jobs: list[Job[Any]], sessions: set[str]) -> list[int]:
    names = sessions | {job.new.run_id for job in jobs if job.new}
    return sorted({zlib.crc32(name.encode()) % _NAME_LOCKS for name in names})


async def _load(db: asyncpg.Connection, jobs: list[Job[Any]], batch: Batch) -> Batch:
    """Lock and load the rows. Writers lock names and then rows, in order, so none deadlock."""
    if run_ids := [job.run_id for job in jobs if is_name(job.run_id)]:
        if to_delete := _to_delete(jobs):
            await db.execute(_LOCK_WITH_LATER, to_delete, run_ids)
        batch.rows = {found["run_id"]: Row(**found) for found in await db.fetch(_LOCK, run_ids)}
    if sessions := [job.new.session for job in jobs if job.new and job.new.session]:
        for found in await db.fetch(_LATEST, sessions):
            batch.latest[found["session"]] = batch.rows.get(found["run_id"]) or Row(**found)
    for claim_query in {job.claim_query for job in jobs if job.claim_query}:
        query = f"SELECT {_COLUMNS} {CLAIMABLE} LIMIT $4 FOR UPDATE SKIP LOCKED"
        limit = claim_query.limit * sum(job.claim_query == claim_query for job in jobs)
        rows = await db.fetch(query, claim_query.agent, claim_query.skip_configs, batch.now, limit)
        batch.claimable[claim_query] = [found["run_id"] for found in rows]
        batch.rows = {found["run_id"]: Row(**found) for found in rows} | batch.rows
    return batch


def _outcome(job: Job[Any], batch: Batch) -> Any:
    try:
        return job.step(batch)
    except PurraError as refusal:
        return refusal


def _columns(rows: list[Any], width: int) -> list[list[Any]]:
    return [[row[n] for row in rows] for n in range(width)]
