"""The queries with which `SqliteRepository` reads Runs and quotas. `schema` has the tables."""

import json
import time
from collections.abc import Collection
from operator import itemgetter

from purra.core.journal.segments import Segment
from purra.core.values.quotas import QuotaUsage
from purra.process import clock
from purra.repositories import agent_specs, columns, quota_rows, rules
from purra.repositories.ledger import PeriodKey
from purra.repositories.protocol import Head
from purra.repositories.rules import key_of
from purra.repositories.sqlite.erasing import SPEC
from purra.repositories.sqlite.opening import MAX_SEQ
from purra.repositories.sqlite.reader import Reader, Rows
from purra.repositories.sqlite.writes import CLAIMABLE, CLAIMABLE_IN_FORMAT_1, claimable_parameters

_HEADS = """
    SELECT asked.key, seq, status, lease_until, {waits}
    FROM json_each(?) AS asked CROSS JOIN runs ON run_id = asked.value
"""
# Each key is [run_id, after]. A page ends with the segment that fills it, or with the journal.
_AFTER = "(number << 32) + json_extract(asked.value, '$[1]')"
_END = f"(number << 32) + {MAX_SEQ}"
_PAGES = f"""
    SELECT asked.key, first, place & {MAX_SEQ}, CAST(data AS BLOB), {{spec}}
    FROM json_each(?) AS asked
    CROSS JOIN runs ON run_id = json_extract(asked.value, '$[0]')
    CROSS JOIN segments ON place > {_AFTER} AND place <= coalesce((
        SELECT place FROM (
            SELECT place, sum(length(data)) OVER (ORDER BY place ROWS UNBOUNDED PRECEDING) AS size
            FROM segments WHERE place > {_AFTER} AND place <= {_END}
        ) WHERE size >= {rules.PAGE_BYTES} LIMIT 1
    ), {_END})
"""
# A Run that has no history gives one row of NULLs.
_HISTORY = """
    SELECT transcript, whole AND {marked}
    FROM (SELECT session AS name, {turn} AS own FROM runs WHERE run_id = ?)
    LEFT JOIN runs {index} ON session = name AND transcript IS NOT NULL
    AND {turn} < own AND {turn} >= coalesce((
        SELECT {turn} FROM runs {index} WHERE session = name AND {turn} > 0 AND {turn} < own
        AND transcript IS NOT NULL AND whole ORDER BY {turn} DESC LIMIT 1
    ), 1) ORDER BY {turn}
"""
_IS_RESERVED = """
    SELECT 1 FROM reservations
    WHERE run_id = ? AND attempt = ? AND (expires_at IS NULL OR expires_at > ?)
"""


def turn_index(migrated: bool) -> tuple[str, str]:
    """The SQL for the order in which Runs held their session, and for the index on that."""
    if migrated:
        return columns.TURN, "INDEXED BY runs_by_turn"
    return "number", "INDEXED BY runs_by_session"


async def fetch_run(reader: Reader, sql: str, run_id: str) -> Rows:
    if rows := await reader.fetch(sql, key_of(run_id)):
        return rows
    raise rules.unknown_run(run_id)


async def read(reader: Reader, run_id: str, after: int) -> list[Segment]:
    spec = SPEC if await reader.has_format_2() else "NULL"
    rows = await reader.look_up(_PAGES.format(spec=spec), (key_of(run_id), min(after, MAX_SEQ)))
    rows.sort(key=itemgetter(2))  # ORDER BY would copy every segment into a temporary table
    return [agent_specs.join(*row[1:]) for row in rows]


async def head(reader: Reader, run_id: str) -> Head:
    waits = columns.WAITS if await reader.has_format_2() else columns.WAITS_IN_FORMAT_1
    rows = await reader.look_up(_HEADS.format(waits=waits), key_of(run_id))
    for _, seq, status, lease_until, *rest in rows:
        return rules.head(seq, status, lease_until - time.time(), *rest)
    raise rules.unknown_run(run_id)


async def history(reader: Reader, run_id: str) -> list[bytes]:
    turn, index = turn_index(migrated := await reader.has_format_2())
    sql = _HISTORY.format(turn=turn, index=index, marked="follows_deleted" if migrated else "0")
    rows = await fetch_run(reader, sql, run_id)
    return [b"" if withheld else text for text, withheld in rows if text is not None]


async def follows_deleted(reader: Reader, run_id: str) -> bool:
    column = "follows_deleted" if await reader.has_format_2() else "0"
    [(marked,)] = await fetch_run(reader, f"SELECT {column} FROM runs WHERE run_id = ?", run_id)
    return bool(marked)


async def find_message(reader: Reader, session: str, key: str) -> str | None:
    if not await reader.has_format_2():
        return None
    sql = "SELECT run_id FROM message_keys WHERE session = ? AND key = ?"
    rows = await reader.fetch(sql, key_of(session), key_of(key))
    return rows[0][0] if rows else None


async def quota_usages(reader: Reader, asked: PeriodKey | None = None) -> list[QuotaUsage]:
    """The count of the period that is `asked` for, or else every count."""
    rows = []
    if await reader.has_format_2():
        where = "WHERE name = ? AND per = ? AND starts_at = ?" if asked else ""
        sql = quota_rows.USAGES.format(schema="", where=where, now="?")
        rows = await reader.fetch(sql, *(asked or ()), clock.now())
    return quota_rows.unpack_usages(rows, asked)


async def is_reserved(reader: Reader, run_id: str, attempt: int) -> bool:
    if not await reader.has_format_2():
        return False
    return bool(await reader.fetch(_IS_RESERVED, run_id, attempt, clock.now()))


async def any_claimable(
    reader: Reader, agent: str, limit: int, skip_configs: Collection[str]
) -> bool:
    sql = CLAIMABLE if await reader.has_format_2() else CLAIMABLE_IN_FORMAT_1
    return bool(await reader.fetch(sql, *claimable_parameters(agent, min(limit, 1), skip_configs)))


async def progress(reader: Reader, run_ids: list[str]) -> tuple[dict[str, int], list[str]]:
    """Each Run's last `seq`, and the Runs that have come from a queue to hold their sessions."""
    promoted = columns.PROMOTED if await reader.has_format_2() else "0"
    asked = "SELECT value FROM json_each(?)"
    sql = f"SELECT run_id, seq, {promoted} FROM runs WHERE run_id IN ({asked})"
    rows = await reader.fetch(sql, json.dumps(run_ids))
    return {row[0]: row[1] for row in rows}, [row[0] for row in rows if row[2]]
