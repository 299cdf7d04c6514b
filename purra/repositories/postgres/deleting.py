"""Deleting and pruning in a PostgreSQL store. The rules are in `copies` and `pruner`."""

from collections.abc import Collection, Sequence
from typing import Any

from asyncpg import Connection

from purra.core.journal.segments import Segment
from purra.core.values.quotas import Settlement
from purra.repositories import copies, pruner
from purra.repositories.postgres import locking, queries, quotas
from purra.repositories.postgres.erasing import OLDER
from purra.repositories.postgres.pool import ReconnectingPool
from purra.repositories.postgres.server import LOCKS, Server
from purra.repositories.pruner import Group, Page, Size, Unit
from purra.repositories.rules import key_of

_MARKED = """
    SELECT run_id FROM purra.runs
    WHERE follows_deleted AND session IS NULL AND agent = $1 AND number > $2
"""
# The parameters $1, $2 and $3 are the cutoff, and the names and the values of the labels.
_IS_OLD = f"{pruner.DELETABLE} AND updated_at <= $1"
_HAS_LABELS = """cardinality($2::text[]) = (
    SELECT count(*) FROM purra.labels AS own WHERE own.number = runs.number
    AND (own.name, own.value) IN (SELECT * FROM unnest($2::text[], $3::text[]))
)"""
# Always true. PostgreSQL refuses a query that leaves out one of its parameters.
_NO_LABELS = "$2::text[] = $3::text[]"
_PAGE = f"""
    SELECT number, run_id, session, {{sought}} FROM purra.runs WHERE -number < -{{after}}::int8
    ORDER BY -number DESC LIMIT {pruner.PAGE_RUNS}
"""
_IS_FIRST = """session IS NULL OR number = (
    SELECT number FROM purra.runs AS other WHERE other.session = runs.session
    ORDER BY number LIMIT 1
)"""
_ITS_SEGMENTS = "purra.segments WHERE segments.run_id = runs.run_id"
_HAS_SIGN = " OR ".join(f"position('{it}'::bytea IN data) > 0" for it in pruner.SIGNS_OF_SOURCES)
_IS_DERIVED = f"(SELECT {_HAS_SIGN} FROM {_ITS_SEGMENTS} ORDER BY last LIMIT 1)"
_BYTES = f"(SELECT coalesce(sum(length(data)), 0) FROM {_ITS_SEGMENTS})"
# The Runs of the sessions $4, and those of the Runs $5 that have none.
_MEMBERS = """
    SELECT session, NULL AS own_id, {wanted} FROM purra.runs WHERE session = ANY($4::text[])
    UNION ALL
    SELECT NULL, run_id, {wanted} FROM purra.runs
    WHERE run_id = ANY($5::text[]) AND session IS NULL
"""
_LOCK_NAMES = f"SELECT count(pg_advisory_xact_lock({LOCKS}, n)) FROM unnest($1::int[]) AS n"
_LOCK_ROWS = """
    SELECT run_id FROM purra.runs WHERE run_id = ANY(
        $2::text[] || ARRAY(SELECT run_id FROM purra.runs WHERE session = ANY($1::text[]))
    ) ORDER BY run_id FOR UPDATE
"""


async def _fetch(pool: ReconnectingPool, query: str, *parameters: object) -> list[Any]:
    return list(await pool.run(lambda db: db.fetch(query, *parameters)))


class Journals:
    """The store as `copies` reads it."""

    def __init__(self, server: Server, pool: ReconnectingPool) -> None:
        self._server, self._pool = server, pool

    async def find(self, run_id: str) -> copies.Stored | None:
        query = f"SELECT {', '.join(copies.Stored._fields)} FROM purra.runs WHERE run_id = $1"
        rows = await _fetch(self._pool, query, key_of(run_id))
        return copies.Stored(*rows[0]) if rows else None

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await self._pool.run(lambda db: queries.read(db, self._server, run_id, after))

    async def marked_after(self, run: copies.Stored) -> list[str]:
        return [it for (it,) in await _fetch(self._pool, _MARKED, run.agent, run.number)]


class Pruning:
    """The store as `pruner` sees it. Without labels, it can read one in format 1.

    It deletes on a connection of the pool, so that it holds up no commit of this process either.
    """

    def __init__(
        self, server: Server, pool: ReconnectingPool, cutoff: float, labels: dict[str, str]
    ) -> None:
        self._server, self._pool = server, pool
        self._given = cutoff, list(labels), list(labels.values())
        self._expired = f"{_IS_OLD} AND {_HAS_LABELS if labels else _NO_LABELS}"

    async def find_expired(self, after: int) -> Page:
        query = _PAGE.format(sought=f"{self._expired} AND ({_IS_FIRST})", after="$4")
        return await _fetch(self._pool, query, *self._given, after)

    async def find_derived(self, after: int) -> Page:
        return await _fetch(self._pool, _PAGE.format(sought=_IS_DERIVED, after="$1"), after)

    async def first_commit(self, run_id: str) -> Segment | None:
        return next(iter(await Journals(self._server, self._pool).read(run_id, 0)), None)

    async def sessions(self, run_ids: Collection[str], before: int) -> dict[str, str | None]:
        return dict(await _fetch(self._pool, OLDER, list(map(key_of, run_ids)), before))

    async def sizes(self, groups: Collection[Group]) -> dict[Group, Size]:
        members = _MEMBERS.format(wanted=f"CASE WHEN {self._expired} THEN {_BYTES} END AS size")
        query = (
            f"SELECT session, own_id, count(*), sum(size) FROM ({members}) AS members "
            "GROUP BY session, own_id HAVING count(size) = count(*)"
        )
        rows = await _fetch(self._pool, query, *self._given, *pruner.split(groups))
        return {Group(session, id): Size(runs, int(size)) for session, id, runs, size in rows}

    async def remove(self, units: Sequence[Unit]) -> int:
        """It is safe to repeat, though Runs whose commit was not acknowledged go uncounted."""
        return await self._pool.run(lambda db: self._remove(db, units))

    async def _remove(self, db: Connection, units: Sequence[Unit]) -> int:
        """It locks as a writer does. While a session's name is locked, no Run can join it."""
        sessions, run_ids = pruner.split([group for unit in units for group in unit])
        await self._server.begin(db)
        await db.execute(_LOCK_NAMES, locking.name_locks([], set(sessions)))
        await db.execute(_LOCK_ROWS, sessions, run_ids)
        query = _MEMBERS.format(wanted=f"run_id, {self._expired}")
        members, kept = dict[Group, list[str]](), set[Group]()
        for *group, run_id, has_expired in await db.fetch(query, *self._given, sessions, run_ids):
            members.setdefault(Group(*group), []).append(run_id)
            if not has_expired:
                kept.add(Group(*group))
        groups = [group for unit in units if kept.isdisjoint(unit) for group in unit]
        gone = [run_id for group in groups for run_id in members.get(group, ())]
        if calls := await db.fetch(queries.DELETE, gone):
            settled = [Settlement(run_id=id, attempt=it, charge=None) for id, it in calls]
            await quotas.change(db, settled)
        await db.execute("COMMIT")
        return len(gone)
