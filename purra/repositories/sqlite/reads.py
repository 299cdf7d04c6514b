"""The queries with which `SqliteRepository` reads. The tables are described in `schema`."""

import json
import time
from collections.abc import Collection
from operator import itemgetter

from purra.core.journal.segments import Segment
from purra.core.values.checks import is_name
from purra.core.values.snapshot import RunInfo
from purra.repositories import rules
from purra.repositories.protocol import Head
from purra.repositories.sqlite.opening import MAX_SEQ
from purra.repositories.sqlite.reader import Reader, Rows
from purra.repositories.sqlite.writes import CLAIMABLE, claimable_parameters


def _since_format_2(expression: str, table: str) -> str:
    """The SQL for an expression over the columns that format 2 adds, on a row of `table`.

    A store in format 1 lacks them until a writer migrates it, which may be at any moment. Until
    then, SQL resolves their names to the defaults in the enclosing query.
    """
    return f"""(
        SELECT (SELECT {expression} FROM runs AS same WHERE same.number = {table}.number)
        FROM (SELECT 0 AS follows_deleted, NULL AS wake_at, NULL AS sleep_token, NULL AS blocked)
    )"""


_WAKE_AT = _since_format_2(rules.WAKE_AT, "runs")
_BLOCKED = _since_format_2("blocked", "runs")
_LISTED = f"run_id, agent, session, status, created_at, updated_at, seq, {_WAKE_AT}, {_BLOCKED}"

_HEADS = f"""
    SELECT asked.key, seq, status, lease_until, {_WAKE_AT}
    FROM json_each(?) AS asked CROSS JOIN runs ON run_id = asked.value
"""
# Each key is [run_id, after]. A page ends with the segment that fills it, or with the journal.
_AFTER = "(number << 32) + json_extract(asked.value, '$[1]')"
_END = f"(number << 32) + {MAX_SEQ}"
_PAGES = f"""
    SELECT asked.key, first, place & {MAX_SEQ}, data FROM json_each(?) AS asked
    CROSS JOIN runs ON run_id = json_extract(asked.value, '$[0]')
    CROSS JOIN segments ON place > {_AFTER} AND place <= coalesce((
        SELECT place FROM (
            SELECT place, sum(length(data)) OVER (ORDER BY place ROWS UNBOUNDED PRECEDING) AS size
            FROM segments WHERE place > {_AFTER} AND place <= {_END}
        ) WHERE size >= {rules.PAGE_BYTES} LIMIT 1
    ), {_END})
"""
_EARLIER = "session = run.session AND number < run.number AND transcript IS NOT NULL"
# A Run that has no history gives one row of NULLs.
_HISTORY = f"""
    SELECT earlier.transcript, earlier.whole AND {_since_format_2("follows_deleted", "earlier")}
    FROM runs AS run LEFT JOIN runs AS earlier
    ON earlier.session = run.session AND earlier.number < run.number
    AND earlier.transcript IS NOT NULL AND earlier.number >= coalesce((
        SELECT number FROM runs WHERE {_EARLIER} AND whole ORDER BY number DESC LIMIT 1
    ), 0)
    WHERE run.run_id = ? ORDER BY earlier.number
"""


def _key(run_id: str) -> str | None:
    """NULL for an invalid id: it matches nothing, where a lone surrogate would be an error."""
    return run_id if is_name(run_id) else None


async def _fetch_run(reader: Reader, sql: str, run_id: str) -> Rows:
    if rows := await reader.fetch(sql, _key(run_id)):
        return rows
    raise rules.unknown_run(run_id)


async def read(reader: Reader, run_id: str, after: int) -> list[Segment]:
    rows = await reader.look_up(_PAGES, (_key(run_id), min(after, MAX_SEQ)))
    rows.sort(key=itemgetter(2))  # ORDER BY would copy every segment into a temporary table
    return [Segment(first, last, data) for _, first, last, data in rows]


async def head(reader: Reader, run_id: str) -> Head:
    for _, seq, status, lease_until, wake_at in await reader.look_up(_HEADS, _key(run_id)):
        return rules.head(seq, status, lease_until - time.time(), wake_at)
    raise rules.unknown_run(run_id)


async def history(reader: Reader, run_id: str) -> list[bytes]:
    rows = await _fetch_run(reader, _HISTORY, run_id)
    return [b"" if withheld else text for text, withheld in rows if text is not None]


async def follows_deleted(reader: Reader, run_id: str) -> bool:
    sql = f"SELECT {_since_format_2('follows_deleted', 'runs')} FROM runs WHERE run_id = ?"
    [(marked,)] = await _fetch_run(reader, sql, run_id)
    return bool(marked)


async def any_claimable(
    reader: Reader, agent: str, limit: int, skip_configs: Collection[str]
) -> bool:
    parameters = claimable_parameters(agent, min(limit, 1), skip_configs)
    return bool(await reader.fetch(CLAIMABLE, *parameters))


async def pending(reader: Reader) -> list[tuple[str, bytes]]:
    sql = "SELECT run_id, pending FROM runs WHERE pending IS NOT NULL ORDER BY number"
    return await reader.fetch(sql)


async def last_seqs(reader: Reader, run_ids: list[str]) -> dict[str, int]:
    sql = "SELECT run_id, seq FROM runs WHERE run_id IN (SELECT value FROM json_each(?))"
    return dict(await reader.fetch(sql, json.dumps(run_ids)))


async def list_runs(
    reader: Reader, equal: dict[str, str | None], prefix: str | None, limit: int, after: str | None
) -> list[RunInfo]:
    """List the Runs whose columns have the values in `equal`, where None matches any."""
    terms: dict[str, object] = {f"{name} = ?": v for name, v in equal.items() if v is not None}
    if not all(is_name(value) for value in (*terms.values(), prefix or "any")):
        return []
    if after is not None:
        [(number,)] = await _fetch_run(reader, "SELECT number FROM runs WHERE run_id = ?", after)
        terms["number < ?"] = number
    # SQLite has no statistics here, so it might choose a less selective index.
    index = (
        "INDEXED BY runs_by_session" if equal["session"]
        else "INDEXED BY runs_by_agent_status" if equal["agent"] and equal["status"]
        else "INDEXED BY runs_by_status" if equal["status"]
        else "INDEXED BY runs_by_agent" if equal["agent"]
        else "NOT INDEXED"
    )  # fmt: skip
    limit = min(limit, MAX_SEQ)
    if prefix:
        rows = await _with_prefix(reader, index, terms, prefix, limit)
    else:
        rows = await _newest(reader, _LISTED, index, terms, limit)
    return [rules.run_info(*row) for row in rows]


async def _with_prefix(
    reader: Reader, index: str, terms: dict[str, object], prefix: str, limit: int
) -> Rows:
    """Try to fill the page from recent Runs first: the index on ids must sort all its matches."""
    matching = terms | {"run_id >= ?": prefix, "run_id < ?": prefix + "\U0010ffff"}
    edge = await _newest(reader, "number", index, terms, 1, skip=limit * rules.RECENT_PAGES)
    recent = {"number > ?": edge[0][0]} if edge else {}
    rows = await _newest(reader, _LISTED, index, matching | recent, limit)
    if len(rows) == limit or not edge:
        return rows
    # The subquery sorts only the numbers, so that only the rows on the page are read.
    among = "number IN (SELECT number FROM runs WHERE run_id >= ? AND run_id < ?)"
    sql = f"SELECT {_LISTED} FROM runs NOT INDEXED WHERE {' AND '.join([*terms, among])}"
    return await reader.fetch(f"{sql} ORDER BY number DESC LIMIT ?", *matching.values(), limit)


async def _newest(
    reader: Reader, columns: str, index: str, terms: dict[str, object], limit: int, skip: int = 0
) -> Rows:
    sql = f"SELECT {columns} FROM runs {index} WHERE {' AND '.join(terms) or 1}"
    sql += " ORDER BY number DESC LIMIT ? OFFSET ?"
    return await reader.fetch(sql, *terms.values(), limit, skip)
