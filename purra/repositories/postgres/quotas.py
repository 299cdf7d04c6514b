"""The SQL with which `PostgresRepository` keeps quotas. The rules are in `ledger`.

A transaction makes all of its changes last, since many processes may wait for one count. It locks
the reservations and then the counts, each in order and all at once, so none deadlock. A row that
does not exist is locked by inserting it blank. It is filled in or deleted before the commit.
"""

from collections.abc import Collection, Sequence
from typing import Any

from asyncpg import Connection

from purra.core.values.quotas import QuotaChange, QuotaUsage
from purra.process import clock
from purra.repositories import ledger, quota_rows
from purra.repositories.ledger import PeriodKey
from purra.repositories.postgres.rows import to_columns
from purra.repositories.postgres.server import Server
from purra.repositories.quota_rows import CALL, COUNT, HOLD, PERIOD

_CALL_TYPES = "text", "int8"
_HOLD_TYPES = *_CALL_TYPES, "text", "float8", *["numeric"] * 3
_PERIOD_TYPES = "text", "text", "int8"
_COUNT_TYPES = *_PERIOD_TYPES, "int8", *["numeric"] * 6


def _table(first: int, types: Sequence[str]) -> str:
    """A query for rows that are given as one array for each column, from the parameter `first`."""
    return (
        f"SELECT * FROM unnest({', '.join(f'${n}::{it}[]' for n, it in enumerate(types, first))})"
    )


def _overwrite(key: str, columns: str) -> str:
    given = ", ".join(f"excluded.{name}" for name in columns.split(", "))
    return f"ON CONFLICT ({key}) DO UPDATE SET ({columns}) = ({given})"


_LOCK_HOLDS = f"""
    INSERT INTO purra.reservations ({CALL})
    {_table(2, _CALL_TYPES)} UNION (
        SELECT {CALL} FROM purra.reservations WHERE expires_at <= $1
        ORDER BY expires_at LIMIT {ledger.SWEPT_AT_ONCE}
    ) ORDER BY 1, 2
    ON CONFLICT ({CALL}) DO UPDATE SET periods = reservations.periods RETURNING {CALL}, {HOLD}
"""
_LOCK_COUNTS = f"""
    INSERT INTO purra.quotas ({PERIOD}) {_table(1, _PERIOD_TYPES)} ORDER BY 1, 2, 3
    ON CONFLICT ({PERIOD}) DO UPDATE SET open_calls = quotas.open_calls RETURNING {PERIOD}, {COUNT}
"""
# Each lookup is a subquery of its own, so that a plan made while a table is tiny never scans it.
_SAVE = f"""
    WITH closed AS (
        DELETE FROM purra.reservations WHERE ctid = ANY(ARRAY(
            SELECT (SELECT ctid FROM purra.reservations WHERE ({CALL}) = (a, b))
            FROM ({_table(1, _CALL_TYPES)}) AS asked (a, b)
        ))
    ), unused AS (
        DELETE FROM purra.quotas WHERE ctid = ANY(ARRAY(
            SELECT (SELECT ctid FROM purra.quotas WHERE ({PERIOD}) = (a, b, c))
            FROM ({_table(3, _PERIOD_TYPES)}) AS asked (a, b, c)
        ))
    ), opened AS (
        INSERT INTO purra.reservations ({CALL}, {HOLD}) {_table(6, _HOLD_TYPES)}
        {_overwrite(CALL, HOLD)}
    )
    INSERT INTO purra.quotas ({PERIOD}, {COUNT}) {_table(13, _COUNT_TYPES)}
    {_overwrite(PERIOD, COUNT)}
"""
# These rows are locked out of order, so it must not wait. The next period drops any that it skips.
_DROP_OLD_PERIODS = f"""
    DELETE FROM purra.quotas WHERE ctid = ANY(ARRAY(
        SELECT old.ctid FROM ({_table(1, _PERIOD_TYPES)}) AS new (a, b, c), LATERAL (
            SELECT ctid FROM purra.quotas
            WHERE (name, per) = (a, b) AND open_calls = 0 AND starts_at <= (
                SELECT starts_at FROM purra.quotas WHERE (name, per) = (a, b) AND starts_at <= c
                ORDER BY starts_at DESC LIMIT 1 OFFSET {ledger.KEPT_PERIODS}
            ) FOR UPDATE SKIP LOCKED
        ) AS old
    ))
"""
_IS_RESERVED = """
    SELECT true FROM purra.reservations
    WHERE run_id = $1 AND attempt = $2 AND (expires_at IS NULL OR expires_at > $3)
"""


async def change(db: Connection, changes: Sequence[QuotaChange]) -> None:
    """Make all the changes of a transaction, which must wait for no other lock afterwards."""
    now = clock.now()
    locked = await db.fetch(_LOCK_HOLDS, now, *_arrays(ledger.calls_in(changes), _CALL_TYPES))
    holds = quota_rows.unpack_holds(row for row in locked if row["periods"] is not None)
    blank_calls = [tuple(row[:2]) for row in locked if row["periods"] is None]

    periods = ledger.periods_in(changes, holds)
    locked = await db.fetch(_LOCK_COUNTS, *_arrays(periods, _PERIOD_TYPES)) if periods else []
    counts = quota_rows.unpack_counts(row for row in locked if row["open_calls"] is not None)

    update = ledger.apply(changes, holds, counts, now)
    closed = update.closed + [call for call in blank_calls if call not in update.opened]
    await db.execute(
        _SAVE,
        *_arrays(closed, _CALL_TYPES),
        *_arrays(periods - counts.keys() - update.counts.keys(), _PERIOD_TYPES),
        *_arrays([quota_rows.pack_hold(*it) for it in update.opened.items()], _HOLD_TYPES),
        *_arrays([quota_rows.pack_count(*it) for it in update.counts.items()], _COUNT_TYPES),
    )
    if update.new_periods:
        await db.execute(_DROP_OLD_PERIODS, *_arrays(update.new_periods, _PERIOD_TYPES))


async def usages(
    db: Connection, server: Server, asked: PeriodKey | None = None
) -> list[QuotaUsage]:
    """The count of the period that is `asked` for, or else every count."""
    rows = []
    if await server.has_format_2(db):
        where = f"WHERE ({PERIOD}) = ($2, $3, $4)" if asked else ""
        query = quota_rows.USAGES.format(schema="purra.", where=where, now="$1")
        rows = await db.fetch(query, clock.now(), *(asked or ()))
    return quota_rows.unpack_usages(rows, asked)


async def is_reserved(db: Connection, server: Server, run_id: str, attempt: int) -> bool:
    if not await server.has_format_2(db):
        return False
    return bool(await db.fetchval(_IS_RESERVED, run_id, attempt, clock.now()))


def _arrays(rows: Collection[Sequence[Any]], types: Sequence[str]) -> list[list[Any]]:
    return to_columns(rows, len(types))
