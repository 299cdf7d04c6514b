"""The SQL of `SqliteRepository`. Each function runs on the connection's thread, in a transaction.

A segment's `place` is its Run's number in the high 32 bits and its last `seq` in the low, so a
journal is one range of one table, and needs no index.
"""

import json
import time
from collections.abc import Collection
from sqlite3 import Connection
from typing import Any

from purra.core.journal.segments import Segment
from purra.core.values.checks import is_name
from purra.core.values.snapshot import RunInfo
from purra.repositories import rules
from purra.repositories.protocol import Commit, Head, Lease, NewRun

_LAST = (1 << 32) - 1
_LISTED = "run_id, agent, session, status, created_at, updated_at, seq"


def _find(db: Connection, columns: str, run_id: str) -> Any:
    query = f"SELECT {columns} FROM runs WHERE run_id = ?"
    return db.execute(query, (run_id,)).fetchone() if is_name(run_id) else None


def _row(db: Connection, columns: str, run_id: str) -> Any:
    if row := _find(db, columns, run_id):
        return row
    raise rules.unknown_run(run_id)


def _mark_column(db: Connection) -> str:
    """A reader may be on a store in format 1, which has no marks until a writer migrates it."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    return "follows_deleted" if version > 1 else "0"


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
    """The new last `seq`, or None if the commit is stale."""
    number, seq, summarised_at, token = _row(db, "number, seq, summarised_at, token", commit.run_id)
    if not rules.admits(commit, seq=seq, summarised_at=summarised_at, token=token):
        return None
    last: int = seq + commit.count
    now = commit.at or time.time()
    _add_segment(db, number, seq + 1, last, commit.data)
    if (summary := commit.summary) is None:
        db.execute("UPDATE runs SET seq = ?, updated_at = ? WHERE number = ?", (last, now, number))
        return last
    stored = summary.status, summary.pending or None, summary.transcript, summary.whole
    db.execute(
        "UPDATE runs SET status = ?, pending = ?, transcript = ?, whole = ?, seq = ?, "
        "summarised_at = ?, updated_at = ? WHERE number = ?",
        (*stored, last, last, now, number),
    )
    if summary.status != "running":
        release(db, Lease(commit.run_id, token, ""))
    return last


def read(db: Connection, run_id: str, after: int) -> list[Segment]:
    segments: list[Segment] = []
    if row := _find(db, "number", run_id):
        start, size = row[0] << 32, 0
        rows = db.execute(
            "SELECT first, place, data FROM segments WHERE place > ? AND place <= ? ORDER BY place",
            (start + min(after, _LAST), start + _LAST),
        )
        for first, place, data in rows:
            segments.append(Segment(first, place & _LAST, data))
            if (size := size + len(data)) >= rules.PAGE_BYTES:
                break
        rows.close()
    return segments


def head(db: Connection, run_id: str) -> Head:
    seq, status, lease_until = _row(db, "seq, status, lease_until", run_id)
    return Head(seq, status, max(0.0, lease_until - time.time()))


def history(db: Connection, run_id: str) -> list[bytes]:
    rows = db.execute(
        f"SELECT transcript, whole, {_mark_column(db)} FROM runs WHERE session = ? AND number < ? "
        "AND transcript IS NOT NULL ORDER BY number DESC",
        _row(db, "session, number", run_id),
    )
    transcripts = []
    for transcript, whole, marked in rows:
        transcripts.append(b"" if whole and marked else transcript)
        if whole:
            break
    rows.close()
    return transcripts[::-1]


def claim(db: Connection, run_id: str, lease_s: float) -> Lease | None:
    now = time.time()
    row = _find(db, "status, lease_until, token + 1, config", run_id)
    if row is None or row[0] != "running" or row[1] > now:
        return None
    query = "UPDATE runs SET token = token + 1, lease_until = ? WHERE run_id = ?"
    db.execute(query, (now + lease_s, run_id))
    return Lease(run_id, row[2], row[3])


def claimable(db: Connection, agent: str, limit: int, skip_configs: Collection[str]) -> list[str]:
    rows = db.execute(
        "SELECT run_id FROM runs INDEXED BY runs_to_claim WHERE status = 'running' AND agent = ? "
        "AND lease_until <= ? AND config NOT IN (SELECT value FROM json_each(?)) "
        "ORDER BY lease_until LIMIT ?",
        (agent, time.time(), json.dumps(list(skip_configs)), limit),
    )
    return [run_id for (run_id,) in rows]


def renew(db: Connection, lease: Lease, lease_s: float) -> None:
    query = "UPDATE runs SET lease_until = ? WHERE run_id = ? AND token = ?"
    if not db.execute(query, (time.time() + lease_s, lease.run_id, lease.token)).rowcount:
        raise rules.lease_lost(lease.run_id)


def release(db: Connection, lease: Lease) -> None:
    query = "UPDATE runs SET token = token + 1, lease_until = ? WHERE run_id = ? AND token = ?"
    db.execute(query, (time.time(), lease.run_id, lease.token))


def list_runs(
    db: Connection, equal: dict[str, str | None], prefix: str | None, limit: int, after: str | None
) -> list[RunInfo]:
    terms: dict[str, object] = {f"{name} = ?": v for name, v in equal.items() if v is not None}
    if not all(is_name(value) for value in (*terms.values(), prefix or "any")):
        return []
    if after is not None:
        terms["number < ?"] = _row(db, "number", after)[0]
    # With no statistics, SQLite would as soon take a broad index as a narrow one.
    index = (
        "INDEXED BY runs_by_session" if equal["session"]
        else "INDEXED BY runs_by_agent_status" if equal["agent"] and equal["status"]
        else "INDEXED BY runs_by_status" if equal["status"]
        else "INDEXED BY runs_by_agent" if equal["agent"]
        else "NOT INDEXED"
    )  # fmt: skip
    limit = min(limit, _LAST)
    if prefix:
        rows = _with_prefix(db, index, terms, prefix, limit)
    else:
        rows = _newest(db, _LISTED, index, terms, limit)
    return [rules.run_info(*row) for row in rows]


def _with_prefix(
    db: Connection, index: str, terms: dict[str, object], prefix: str, limit: int
) -> list[Any]:
    """The index of ids must sort all its matches, so try to fill the page from recent Runs."""
    matching = terms | {"run_id >= ?": prefix, "run_id < ?": prefix + "\U0010ffff"}
    edge = _newest(db, "number", index, terms, 1, skip=limit * rules.RECENT_PAGES)
    recent = {"number > ?": edge[0][0]} if edge else {}
    rows = _newest(db, _LISTED, index, matching | recent, limit)
    if len(rows) == limit or not edge:
        return rows
    # Sorting the numbers alone leaves the rows unread, but for those that the page needs.
    among = "number IN (SELECT number FROM runs WHERE run_id >= ? AND run_id < ?)"
    query = f"SELECT {_LISTED} FROM runs NOT INDEXED WHERE {' AND '.join([*terms, among])} "
    return db.execute(
        f"{query} ORDER BY number DESC LIMIT ?", (*matching.values(), limit)
    ).fetchall()


def _newest(
    db: Connection, columns: str, index: str, terms: dict[str, object], limit: int, skip: int = 0
) -> list[Any]:
    return db.execute(
        f"SELECT {columns} FROM runs {index} WHERE {' AND '.join(terms) or 1} "
        "ORDER BY number DESC LIMIT ? OFFSET ?",
        (*terms.values(), limit, skip),
    ).fetchall()


def pending(db: Connection) -> list[tuple[str, bytes]]:
    query = "SELECT run_id, pending FROM runs WHERE pending IS NOT NULL ORDER BY number"
    return db.execute(query).fetchall()


def delete(db: Connection, run_id: str) -> None:
    number, session, status, pending = _row(db, "number, session, status, pending", run_id)
    rules.check_deletable(run_id, status=status, pending=pending)
    start = number << 32
    db.execute("DELETE FROM segments WHERE place BETWEEN ? AND ?", (start, start + _LAST))
    db.execute("DELETE FROM runs WHERE number = ?", (number,))
    db.execute(
        "UPDATE runs SET follows_deleted = 1 "
        "WHERE session = ? AND number > ? AND NOT follows_deleted",
        (session, number),
    )


def follows_deleted(db: Connection, run_id: str) -> bool:
    return bool(_row(db, _mark_column(db), run_id)[0])


def mark_follows_deleted(db: Connection, run_id: str) -> None:
    db.execute("UPDATE runs SET follows_deleted = 1 WHERE number = ?", _row(db, "number", run_id))


def last_seqs(db: Connection, run_ids: list[str]) -> dict[str, int]:
    query = "SELECT run_id, seq FROM runs WHERE run_id IN (SELECT value FROM json_each(?))"
    return dict(db.execute(query, (json.dumps(run_ids),)))
