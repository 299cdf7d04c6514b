"""Locking and loading what a batch needs.

Every writer locks names, and then rows, each in order and all at once, so none deadlock. A session
is locked by its name. Without that lock, a Run may still end, unless it holds a session with a
queue: whoever starts a queue locks the holder's row, and sets `has_queue` there.

So the end of a Run that nobody waits for needs only its row. If that row turns out to have
`has_queue`, it is too late to lock the name, and the transaction must begin again.

The rows of quotas are locked after all of these, as `quotas` describes, and then `specs`.
"""

import zlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from asyncpg import Connection
from msgspec import Struct

from purra.core.values.checks import is_name
from purra.repositories import columns
from purra.repositories.postgres.batch import Batch, ClaimQuery
from purra.repositories.postgres.queries import claimable
from purra.repositories.postgres.rows import COLUMNS, Row, Session
from purra.repositories.protocol import NewRun

T = TypeVar("T")

# A new id or session has no row to lock, so it is hashed to one of this many advisory locks.
# They are few because the server's lock table is small.
_NAME_LOCKS = 256

_LOCK = f"SELECT {COLUMNS} FROM purra.runs WHERE run_id = ANY($1) ORDER BY run_id FOR UPDATE"
# The Runs that held their session after any of the Runs $1.
LATER = f"""
    SELECT later.run_id FROM (
        SELECT session, min({columns.TURN}) AS turn FROM purra.runs
        WHERE run_id = ANY($1) AND {columns.TURN} > 0 GROUP BY session
    ) AS gone, LATERAL (
        SELECT run_id FROM purra.runs
        WHERE session = gone.session AND {columns.TURN} > gone.turn OFFSET 0
    ) AS later
"""
_LOCK_WITH_LATER = f"""
    SELECT FROM purra.runs WHERE run_id = ANY($2::text[] || ARRAY({LATER}))
    ORDER BY run_id FOR UPDATE
"""
_NAMES = "SELECT DISTINCT session FROM purra.runs WHERE run_id = ANY($1) AND session IS NOT NULL"
_SESSIONS = f"""
    SELECT name, newest.binding, latest.run_id, coalesce(latest.turn, 0), queue.*
    FROM unnest($1::text[]) AS name CROSS JOIN LATERAL (
        SELECT binding FROM purra.runs WHERE session = name ORDER BY number DESC LIMIT 1
    ) AS newest CROSS JOIN LATERAL (
        SELECT coalesce(array_agg(run_id ORDER BY ticket), '{{}}'), coalesce(max(ticket), 0)
        FROM (
            SELECT run_id, ticket FROM purra.runs WHERE session = name AND {columns.QUEUED}
            ORDER BY ticket
        ) AS queued
    ) AS queue LEFT JOIN LATERAL (
        SELECT run_id, {columns.TURN} AS turn FROM purra.runs
        WHERE session = name AND {columns.TURN} > 0 ORDER BY {columns.TURN} DESC LIMIT 1
    ) AS latest ON true
"""
_KEYS = """
    SELECT asked.* FROM unnest($1::text[], $2::text[]) AS asked (name, key), LATERAL (
        SELECT FROM purra.message_keys WHERE session = asked.name AND key = asked.key OFFSET 0
    ) AS seen
"""


class Job(Struct, Generic[T], frozen=True):
    """One write, and what the transaction must lock for it."""

    step: Callable[[Batch], T]
    run_id: str | None = None
    new: NewRun | None = None
    claim_query: ClaimQuery | None = None
    key: str | None = None
    deletes: bool = False
    other_runs: tuple[str, ...] = ()
    joins: bool = False
    ends: bool = False

    @property
    def always_needs_session(self) -> bool:
        return self.deletes or self.joins or self.key is not None


async def session_names(db: Connection, jobs: list[Job[Any]]) -> set[str]:
    """The sessions that the jobs are sure to need. Locking them lets a delete see each new Run."""
    names = {job.new.session for job in jobs if job.new and job.new.session is not None}
    if run_ids := _run_ids([job for job in jobs if job.always_needs_session and not job.new]):
        names.update(name for (name,) in await db.fetch(_NAMES, run_ids))
    return names


def name_locks(jobs: list[Job[Any]], sessions: set[str]) -> list[int]:
    names = sessions | {job.new.run_id for job in jobs if job.new}
    return sorted({zlib.crc32(name.encode()) % _NAME_LOCKS for name in names})


async def load(db: Connection, jobs: list[Job[Any]], batch: Batch, locked: set[str]) -> bool:
    """Lock and load the rows, given the sessions that are `locked`.

    Return False if the transaction must begin again, after adding those that it lacked.
    """
    run_ids = {*_run_ids(jobs), *(it for job in jobs for it in job.other_runs)}
    if locked:
        for name, *state in await db.fetch(_SESSIONS, list(locked)):
            batch.sessions[name] = session = Session(*state)
            run_ids |= session.rows_needed(run_ids)
    if run_ids:
        if to_delete := _run_ids([job for job in jobs if job.deletes]):
            await db.execute(_LOCK_WITH_LATER, to_delete, list(run_ids))
        batch.rows = {it["run_id"]: Row(**it) for it in await db.fetch(_LOCK, list(run_ids))}
    if _lacks_sessions(jobs, batch, locked) or any(
        session.is_stale(batch.rows, run_ids) for session in batch.sessions.values()
    ):
        return False
    await _load_keys(db, jobs, batch)
    await _load_claimable(db, jobs, batch)
    return True


def _run_ids(jobs: list[Job[Any]]) -> list[str]:
    return [job.run_id for job in jobs if job.run_id and is_name(job.run_id)]


def _lacks_sessions(jobs: list[Job[Any]], batch: Batch, locked: set[str]) -> bool:
    wanted, lacks = set(), False
    for job in jobs:
        row = batch.rows.get(job.run_id or "") if job.ends or job.always_needs_session else None
        if row and row.session is not None and row.session not in locked and not job.new:
            wanted.add(row.session)
            lacks = lacks or job.always_needs_session or row.has_queue
    if lacks:
        locked |= wanted  # all of them, since more may have a queue by the next attempt
    return lacks


async def _load_keys(db: Connection, jobs: list[Job[Any]], batch: Batch) -> None:
    if keyed := [job for job in jobs if job.key is not None]:
        # A commit may be for a Run that is created earlier in this batch.
        created = {job.run_id: job.new for job in jobs if job.new}
        runs = [
            job.new or batch.rows.get(job.run_id or "") or created.get(job.run_id) for job in keyed
        ]
        names = [run.session if run else None for run in runs]
        rows = await db.fetch(_KEYS, names, [job.key for job in keyed])
        batch.seen_keys = {(name, key) for name, key in rows}


async def _load_claimable(db: Connection, jobs: list[Job[Any]], batch: Batch) -> None:
    for claim_query in {job.claim_query for job in jobs if job.claim_query}:
        query = claimable(COLUMNS, "FOR UPDATE SKIP LOCKED")
        limit = claim_query.limit * sum(job.claim_query == claim_query for job in jobs)
        rows = await db.fetch(query, claim_query.agent, claim_query.skip_configs, batch.now, limit)
        batch.claimable[claim_query] = [found["run_id"] for found in rows]
        batch.rows = {found["run_id"]: Row(**found) for found in rows} | batch.rows
