"""The SQL with which `SqliteRepository` writes. The tables are described in `schema`.

Each function runs on the writer's thread, inside a transaction.
"""

import json
import time
from collections.abc import Collection
from sqlite3 import Connection
from typing import Any

from purra.core.values.checks import is_name
from purra.repositories import rules
from purra.repositories.protocol import Commit, Lease, NewRun
from purra.repositories.sqlite.opening import MAX_SEQ

CLAIMABLE = """
    SELECT run_id FROM runs INDEXED BY runs_to_claim WHERE status = 'running' AND agent = ?
    AND lease_until <= ? AND config NOT IN (SELECT value FROM json_each(?))
    AND run_id NOT IN (SELECT value FROM json_each(?)) ORDER BY lease_until LIMIT ?
"""
_REPLACE_LEASE = (
    "UPDATE runs SET token = token + 1, lease_until = ?, wake_at = NULL, sleep_token = NULL"
)


def claimable_parameters(agent: str, limit: int, skip_configs: Collection[str]) -> list[object]:
    skipped = json.dumps(list(skip_configs))
    return [agent, time.time(), skipped, skipped, limit]


def _find(db: Connection, columns: str, run_id: str) -> Any:
    query = f"SELECT {columns} FROM runs WHERE run_id = ?"
    return db.execute(query, (run_id,)).fetchone() if is_name(run_id) else None


def _row(db: Connection, columns: str, run_id: str) -> Any:
    if row := _find(db, columns, run_id):
        return row
    raise rules.unknown_run(run_id)


def _add_segment(db: Connection, number: int, first: int, last: int, data: bytes) -> None:
    db.execute("INSERT INTO segments VALUES (?, ?, ?)", (number << 32 | last, first, data))


def create(db: Connection, run: NewRun) -> Lease | None:
    if _find(db, "1", run.run_id):
        return None
    if run.session is not None:
        query = (
            "SELECT run_id, binding, status FROM runs WHERE session = ? "
            "ORDER BY number DESC LIMIT 1"
        )
        for last_id, binding, status in db.execute(query, (run.session,)).fetchall():
            rules.check_session(run, last_id=last_id, binding=binding, status=status)
    now, token = time.time(), rules.first_token()
    names = run.run_id, run.agent, run.config, run.session, run.binding
    number = db.execute(
        "INSERT INTO runs (run_id, agent, config, session, binding, status, seq, summarised_at, "
        "token, lease_until, created_at, updated_at) "
        "VALUES (?, ?, ?, ?, ?, 'running', ?, 0, ?, ?, ?, ?)",
        (*names, run.count, token, now + (run.lease_s or 0), run.at or now, run.at or now),
    ).lastrowid
    assert number is not None
    _add_segment(db, number, 1, run.count, run.data)
    return Lease(run.run_id, token, run.config)


def append(db: Connection, commit: Commit) -> int | None:
    """Return the new last `seq`, or None if the commit is stale."""
    number, seq, summarised_at, token = _row(db, "number, seq, summarised_at, token", commit.run_id)
    if not rules.is_current(commit, seq=seq, summarised_at=summarised_at, token=token):
        return None
    last: int = seq + commit.count
    now = commit.at or time.time()
    _add_segment(db, number, seq + 1, last, commit.data)
    if commit.token is None and _row(db, "sleep_token = token", commit.run_id)[0]:
        release(db, Lease(commit.run_id, token, ""))  # which wakes it
    if (summary := commit.summary) is None:
        db.execute("UPDATE runs SET seq = ?, updated_at = ? WHERE number = ?", (last, now, number))
        return last
    stored = summary.status, summary.pending or None, summary.transcript, summary.whole
    db.execute(
        "UPDATE runs SET status = ?, pending = ?, transcript = ?, whole = ?, blocked = ?, "
        "config = coalesce(?, config), seq = ?, summarised_at = ?, updated_at = ? WHERE number = ?",
        (*stored, rules.pack_text(summary.blocked), summary.config, last, last, now, number),
    )
    if summary.status != "running":
        release(db, Lease(commit.run_id, token, ""))
    return last


def claim(db: Connection, run_id: str, lease_s: float) -> Lease | None:
    now = time.time()
    row = _find(db, "status, lease_until, token + 1, config", run_id)
    if row is None or row[0] != "running" or row[1] > now:
        return None
    db.execute(f"{_REPLACE_LEASE} WHERE run_id = ?", (now + lease_s, run_id))
    return Lease(run_id, row[2], row[3])


def claim_next(
    db: Connection, agent: str, lease_s: float, limit: int, skip_configs: Collection[str]
) -> list[Lease]:
    rows = db.execute(CLAIMABLE, claimable_parameters(agent, limit, skip_configs))
    return [lease for (run_id,) in rows.fetchall() if (lease := claim(db, run_id, lease_s))]


def renew(db: Connection, lease: Lease, lease_s: float) -> None:
    query = "UPDATE runs SET lease_until = ? WHERE run_id = ? AND token = ?"
    if not db.execute(query, (time.time() + lease_s, lease.run_id, lease.token)).rowcount:
        raise rules.lease_lost(lease.run_id)


def release(db: Connection, lease: Lease) -> None:
    query = f"{_REPLACE_LEASE} WHERE run_id = ? AND token = ?"
    db.execute(query, (time.time(), lease.run_id, lease.token))


def put_to_sleep(db: Connection, lease: Lease, seq: int, until: float) -> bool:
    row = _find(db, "token, seq", lease.run_id)
    if row is None or row[0] != lease.token:
        raise rules.lease_lost(lease.run_id)
    if row[1] != seq:
        return False
    db.execute(
        "UPDATE runs SET token = token + 1, sleep_token = token + 1, lease_until = ?, wake_at = ? "
        "WHERE run_id = ?",
        (max(time.time(), until), until, lease.run_id),
    )
    return True


def delete(db: Connection, run_id: str) -> None:
    number, session, status, pending = _row(db, "number, session, status, pending", run_id)
    rules.check_deletable(run_id, status=status, pending=pending)
    start = number << 32
    db.execute("DELETE FROM segments WHERE place BETWEEN ? AND ?", (start, start + MAX_SEQ))
    db.execute("DELETE FROM runs WHERE number = ?", (number,))
    db.execute(
        "UPDATE runs SET follows_deleted = 1 "
        "WHERE session = ? AND number > ? AND NOT follows_deleted",
        (session, number),
    )


def mark_follows_deleted(db: Connection, run_id: str) -> None:
    db.execute("UPDATE runs SET follows_deleted = 1 WHERE number = ?", _row(db, "number", run_id))
