"""The queries with which `PostgresRepository` reads or deletes a Run. Each is safe to repeat."""

from asyncpg import Connection

from purra.core.journal.segments import Segment
from purra.repositories import agent_specs, columns, rules
from purra.repositories.postgres.batch import ClaimQuery
from purra.repositories.postgres.server import Server
from purra.repositories.protocol import Head
from purra.repositories.rules import key_of

# More than any count or `seq`, and well within a bigint.
MAX_COUNT = 1 << 48
NOW = "extract(epoch FROM statement_timestamp())::float8"
_RUNNING = "purra.runs WHERE status = 'running' AND agent = $1"
_FREE = f"""
    {_RUNNING} AND config <> ALL($2) AND run_id <> ALL($2) AND lease_until <= coalesce($3, {NOW})
"""

_READ = f"""
    SELECT first, last, data, {{spec}} FROM (
        SELECT *, sum(length(data)) OVER (ORDER BY last ROWS UNBOUNDED PRECEDING) AS size
        FROM purra.segments WHERE run_id = $1 AND last > $2 ORDER BY last LIMIT 2000
    ) AS page WHERE size - length(data) < {rules.PAGE_BYTES} ORDER BY last
"""
# The description that was cut from a segment of the Run $1.
SPEC = """CASE WHEN first = 1 THEN (
    SELECT data FROM purra.runs JOIN purra.specs ON digest = spec WHERE run_id = $1
) END"""
# Deletes the Runs $1, and gives their open reservations.
DELETE = """
    WITH runs AS (DELETE FROM purra.runs WHERE run_id = ANY($1)),
        segments AS (DELETE FROM purra.segments WHERE run_id = ANY($1))
    SELECT run_id, attempt FROM purra.reservations WHERE run_id = ANY($1)
"""
_HISTORY = """
    SELECT ARRAY(
        SELECT CASE WHEN whole AND {marked} THEN '' ELSE transcript END FROM purra.runs
        WHERE session = name AND {turn} < own AND transcript IS NOT NULL AND {turn} >= coalesce((
            SELECT {turn} FROM purra.runs WHERE session = name AND {turn} > 0 AND {turn} < own
            AND transcript IS NOT NULL AND whole ORDER BY {turn} DESC LIMIT 1
        ), 1)
        ORDER BY {turn}
    ) FROM (SELECT session AS name, {turn} AS own FROM purra.runs WHERE run_id = $1) AS run
"""


def claimable(wanted: str, locking: str = "") -> str:
    """The query for the first $4 Runs to claim for the agent $1 at the time $3, skipping $2.

    It steps from each priority to the next, so it never scans the Runs that are leased or asleep.
    The loops give the order. An outer ORDER BY would read and lock Runs of every priority.
    """
    highest = "ORDER BY priority DESC LIMIT 1"
    return f"""
        WITH RECURSIVE levels (level) AS (
            (SELECT priority FROM {_RUNNING} {highest})
            UNION ALL
            SELECT (SELECT priority FROM {_RUNNING} AND priority < level {highest})
            FROM levels WHERE level IS NOT NULL
        )
        SELECT free.* FROM levels, LATERAL (
            SELECT {wanted} FROM {_FREE} AND priority = level
            ORDER BY lease_until LIMIT $4 {locking}
        ) AS free LIMIT $4
    """


async def read(db: Connection, server: Server, run_id: str, after: int) -> list[Segment]:
    query = _READ.format(spec=SPEC if await server.has_format_2(db) else "NULL")
    rows = await db.fetch(query, key_of(run_id), min(after, MAX_COUNT))
    return [agent_specs.join(*row) for row in rows]


async def head(db: Connection, server: Server, run_id: str) -> Head | None:
    waits = columns.WAITS if await server.has_format_2(db) else columns.WAITS_IN_FORMAT_1
    query = f"SELECT seq, status, lease_until - {NOW}, {waits} FROM purra.runs WHERE run_id = $1"
    row = await db.fetchrow(query, key_of(run_id))
    return rules.head(*row) if row else None


async def history(db: Connection, server: Server, run_id: str) -> list[bytes] | None:
    if await server.has_format_2(db):
        query = _HISTORY.format(turn=columns.TURN, marked="follows_deleted")
    else:
        query = _HISTORY.format(turn="number", marked="false")
    transcripts: list[bytes] | None = await db.fetchval(query, key_of(run_id))
    return transcripts


async def follows_deleted(db: Connection, server: Server, run_id: str) -> bool | None:
    column = "follows_deleted" if await server.has_format_2(db) else "false"
    query = f"SELECT {column} FROM purra.runs WHERE run_id = $1"
    marked: bool | None = await db.fetchval(query, key_of(run_id))
    return marked


async def find_message(db: Connection, server: Server, session: str, key: str) -> str | None:
    if not await server.has_format_2(db):
        return None
    query = "SELECT run_id FROM purra.message_keys WHERE session = $1 AND key = $2"
    run_id: str | None = await db.fetchval(query, key_of(session), key_of(key))
    return run_id


async def any_claimable(db: Connection, server: Server, claim_query: ClaimQuery) -> bool:
    in_format_1 = f"SELECT true FROM {_FREE} ORDER BY lease_until LIMIT $4"
    query = claimable("true") if await server.has_format_2(db) else in_format_1
    return bool(await db.fetchval(query, claim_query.agent, claim_query.skip_configs, None, 1))


async def progress(
    db: Connection, server: Server, run_ids: list[str]
) -> tuple[dict[str, int], list[str]]:
    """Each Run's last `seq`, and the Runs that have come from a queue to hold their sessions."""
    promoted = columns.PROMOTED if await server.has_format_2(db) else "false"
    query = f"SELECT run_id, seq, {promoted} FROM purra.runs WHERE run_id = ANY($1)"
    rows = await db.fetch(query, list(map(key_of, run_ids)))
    return {row[0]: row[1] for row in rows}, [row[0] for row in rows if row[2]]
