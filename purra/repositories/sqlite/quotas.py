"""The SQL with which `SqliteRepository` changes quotas. The rules are in `ledger`.

Each function runs on the writer's thread, inside a transaction.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from purra.core.values.quotas import QuotaChange, Settlement
from purra.process import clock
from purra.repositories import ledger, quota_rows
from purra.repositories.quota_rows import CALL, COUNT, HOLD, PERIOD

_THE_CALL = "reservations WHERE run_id = ? AND attempt = ?"
_FIND_HOLD = f"SELECT {CALL}, {HOLD} FROM {_THE_CALL}"
_FIND_COUNT = f"SELECT {PERIOD}, {COUNT} FROM quotas WHERE name = ? AND per = ? AND starts_at = ?"
_EXPIRED = f"""
    SELECT {CALL}, {HOLD} FROM reservations WHERE expires_at <= ? LIMIT {ledger.SWEPT_AT_ONCE}
"""
_SAVE_HOLD = f"REPLACE INTO reservations ({CALL}, {HOLD}) VALUES (?, ?, ?, ?, ?, ?, ?)"
_SAVE_COUNT = f"REPLACE INTO quotas ({PERIOD}, {COUNT}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_DROP_OLD_PERIODS = f"""
    DELETE FROM quotas WHERE name = :name AND per = :per AND open_calls = 0 AND starts_at <= (
        SELECT starts_at FROM quotas WHERE name = :name AND per = :per AND starts_at <= :starts_at
        ORDER BY starts_at DESC LIMIT 1 OFFSET {ledger.KEPT_PERIODS}
    )
"""


def change(db: Connection, changes: Sequence[QuotaChange]) -> None:
    now = clock.now()
    rows = [row for call in ledger.calls_in(changes) for row in db.execute(_FIND_HOLD, call)]
    holds = quota_rows.unpack_holds([*rows, *db.execute(_EXPIRED, (now,))])
    periods = ledger.periods_in(changes, holds)
    counts = quota_rows.unpack_counts(row for it in periods for row in db.execute(_FIND_COUNT, it))
    update = ledger.apply(changes, holds, counts, now)
    db.executemany(f"DELETE FROM {_THE_CALL}", update.closed)
    db.executemany(_SAVE_HOLD, [quota_rows.pack_hold(*it) for it in update.opened.items()])
    db.executemany(_SAVE_COUNT, [quota_rows.pack_count(*it) for it in update.counts.items()])
    db.executemany(_DROP_OLD_PERIODS, [period._asdict() for period in update.new_periods])


def settle_run(db: Connection, run_id: str) -> None:
    """Settle each of the Run's open reservations at its charge."""
    query = "SELECT attempt FROM reservations WHERE run_id = ?"
    if rows := db.execute(query, (run_id,)).fetchall():
        change(db, [Settlement(run_id=run_id, attempt=it, charge=None) for (it,) in rows])
