"""The queries with which `PostgresRepository` reads. Each function is safe to repeat."""

from asyncpg import Connection

from purra.core.journal.segments import Segment
from purra.core.values.checks import is_name
from purra.core.values.snapshot import RunInfo
from purra.repositories import rules
from purra.repositories.postgres.batch import ClaimQuery
from purra.repositories.postgres.server import Server
from purra.repositories.protocol import Head

# More than any count or `seq`, and well within a bigint.
_MAX_COUNT = 1 << 48
_LISTED = "run_id, agent, session, status, created_at, updated_at, seq"
NOW = "extract(epoch FROM statement_timestamp())::float8"
CLAIMABLE = f"""
    FROM purra.runs WHERE status = 'running' AND agent = $1 AND config <> ALL($2)
    AND run_id <> ALL($2) AND lease_until <= coalesce($3, {NOW}) ORDER BY lease_until
"""

_READ = f"""
    SELECT first, last, data FROM (
        SELECT *, sum(length(data)) OVER (ORDER BY last ROWS UNBOUNDED PRECEDING) AS size
        FROM purra.segments WHERE run_id = $1 AND last > $2 ORDER BY last LIMIT 2000
    ) AS page WHERE size - length(data) < {rules.PAGE_BYTES} ORDER BY last
"""
_HISTORY = """
    SELECT ARRAY(
        SELECT CASE WHEN whole AND {marked} THEN '' ELSE transcript END FROM purra.runs
        WHERE session = run.session AND number < run.number AND transcript IS NOT NULL
        AND number >= coalesce((
            SELECT number FROM purra.runs
            WHERE session = run.session AND number < run.number AND transcript IS NOT NULL AND whole
            ORDER BY number DESC LIMIT 1
        ), 0)
        ORDER BY number
    ) FROM purra.runs AS run WHERE run_id = $1
"""


def _key(run_id: str) -> str | None:
    """NULL for an invalid id: it matches nothing, where a NUL or a surrogate would be an error."""
    return run_id if is_name(run_id) else None


async def read(db: Connection, run_id: str, after: int) -> list[Segment]:
    return [Segment(*row) for row in await db.fetch(_READ, _key(run_id), min(after, _MAX_COUNT))]


async def head(db: Connection, server: Server, run_id: str) -> Head | None:
    wake_at = await server.since_format_2(db, rules.WAKE_AT, "NULL")
    query = f"SELECT seq, status, lease_until - {NOW}, {wake_at} FROM purra.runs WHERE run_id = $1"
    row = await db.fetchrow(query, _key(run_id))
    return rules.head(*row) if row else None


async def history(db: Connection, server: Server, run_id: str) -> list[bytes] | None:
    query = _HISTORY.format(marked=await server.since_format_2(db, "follows_deleted", "false"))
    transcripts: list[bytes] | None = await db.fetchval(query, _key(run_id))
    return transcripts


async def follows_deleted(db: Connection, server: Server, run_id: str) -> bool | None:
    column = await server.since_format_2(db, "follows_deleted", "false")
    query = f"SELECT {column} FROM purra.runs WHERE run_id = $1"
    marked: bool | None = await db.fetchval(query, _key(run_id))
    return marked


async def any_claimable(db: Connection, claim_query: ClaimQuery) -> bool:
    query = f"SELECT true {CLAIMABLE} LIMIT 1"
    return bool(await db.fetchval(query, claim_query.agent, claim_query.skip_configs, None))


async def list_runs(
    db: Connection,
    server: Server,
    equal: dict[str, str | None],
    prefix: str | None,
    limit: int,
    after: str | None,
) -> list[RunInfo] | None:
    """List the Runs whose columns have the values in `equal`. None if `after` names no Run."""
    terms: dict[str, object] = {f"{name} =": v for name, v in equal.items() if v is not None}
    if not all(is_name(value) for value in (*terms.values(), prefix or "any")):
        return []
    # Order by an expression that only the most selective index has, so that the planner uses it.
    key, direction = ("number", "DESC") if terms else ("-number", "ASC")
    if terms.keys() == {"agent =", "status ="}:
        key = "number * 1"
    if after is not None:
        number = await db.fetchval("SELECT number FROM purra.runs WHERE run_id = $1", _key(after))
        if number is None:
            return None
        terms |= {f"{key} <": number} if terms else {"-number >": -number}
    values = [min(limit, _MAX_COUNT), *terms.values()]
    where = " AND ".join(f"{term} ${n}" for n, term in enumerate(terms, 2)) or "true"
    newer = await server.since_format_2(db, f"{rules.WAKE_AT}, blocked", "NULL, NULL")
    select = f"SELECT {_LISTED}, {newer} FROM"
    runs = f"purra.runs WHERE {where}"
    if not prefix:
        rows = await db.fetch(f"{select} {runs} ORDER BY {key} {direction} LIMIT $1", *values)
    else:
        # Try to fill the page from recent Runs first: the index on ids must sort all its matches.
        matches = f"run_id >= ${len(values) + 1} AND run_id < ${len(values) + 2}"
        values += [prefix, prefix + "\U0010ffff"]
        order = f"ORDER BY key {direction} LIMIT $1::bigint"
        recent = f"(SELECT *, {key} AS key FROM {runs} {order} * {rules.RECENT_PAGES}) AS recent"
        rows = await db.fetch(f"{select} {recent} WHERE {matches} {order}", *values)
        if len(rows) < limit:
            query = f"{select} {runs} AND {matches} ORDER BY number + 0 DESC LIMIT $1"
            rows = await db.fetch(query, *values)
    return [rules.run_info(*row) for row in rows]


async def pending(db: Connection) -> list[tuple[str, bytes]]:
    query = "SELECT run_id, pending FROM purra.runs WHERE pending IS NOT NULL ORDER BY number"
    return [(run_id, data) for run_id, data in await db.fetch(query)]


async def last_seqs(db: Connection, run_ids: list[str]) -> dict[str, int]:
    query = "SELECT run_id, seq FROM purra.runs WHERE run_id = ANY($1)"
    return dict(await db.fetch(query, list(map(_key, run_ids))))
