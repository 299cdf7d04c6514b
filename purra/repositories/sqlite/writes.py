"""The SQL with which `SqliteRepository` writes. The tables are described in `schema`.

Each function runs on the writer's thread, inside a transaction. `promoted` is described in
`sessions`.
"""

import json
import time
from collections.abc import Collection
from sqlite3 import Connection
from typing import Any

from purra.core.journal.segments import Summary
from purra.core.values.checks import is_name
from purra.core.values.snapshot import ENDED
from purra.repositories import agent_specs, columns, copies, rules
from purra.repositories.protocol import Commit, Lease, NewRun
from purra.repositories.sqlite import erasing, quotas, sessions
from purra.repositories.sqlite.opening import MAX_SEQ

_RUNNING = "runs INDEXED BY runs_to_claim WHERE status = 'running' AND agent = asked_agent"
_FREE = f"""
    {_RUNNING} AND lease_until <= now AND config NOT IN skipped AND run_id NOT IN skipped
"""
_ASKED = """
    asked (asked_agent, now) AS (VALUES (?, ?)), skipped AS (SELECT value FROM json_each(?))
"""
# It steps from each priority to the next, so it never scans the Runs that are leased or asleep.
# The loops give the order. An ORDER BY would read and sort the whole backlog.
CLAIMABLE = f"""
    WITH RECURSIVE {_ASKED}, levels (asked_agent, now, level) AS (
        SELECT asked_agent, now, (SELECT max(priority) FROM {_RUNNING}) FROM asked
        UNION ALL
        SELECT asked_agent, now, (SELECT max(priority) FROM {_RUNNING} AND priority < level)
        FROM levels WHERE level IS NOT NULL
    )
    SELECT run_id FROM levels CROSS JOIN {_FREE} AND priority = level LIMIT ?
"""
CLAIMABLE_IN_FORMAT_1 = f"WITH {_ASKED} SELECT run_id FROM asked CROSS JOIN {_FREE} LIMIT ?"
# A milestone is added for each this many Runs.
_MILESTONE_RUNS = 1024
_ADD_MILESTONE = """
    WITH last AS (SELECT * FROM milestones ORDER BY number DESC LIMIT 1)
    INSERT INTO milestones
    SELECT max(number), max(max(created_at), coalesce((SELECT at FROM last), 0))
    FROM runs WHERE number > coalesce((SELECT number FROM last), 0)
"""
_MARK = "UPDATE runs SET follows_deleted = 1 WHERE number = ? AND NOT follows_deleted"
_REPLACE_LEASE = (
    "UPDATE runs SET token = token + 1, lease_until = ?, wake_at = NULL, sleep_token = NULL"
)


def claimable_parameters(agent: str, limit: int, skip_configs: Collection[str]) -> list[object]:
    return [agent, time.time(), json.dumps(list(skip_configs)), limit]


def _find(db: Connection, wanted: str, run_id: str) -> Any:
    query = f"SELECT {wanted} FROM runs WHERE run_id = ?"
    return db.execute(query, (run_id,)).fetchone() if is_name(run_id) else None


def _row(db: Connection, wanted: str, run_id: str) -> Any:
    if row := _find(db, wanted, run_id):
        return row
    raise rules.unknown_run(run_id)


def _leased_row(db: Connection, wanted: str, lease: Lease) -> Any:
    row = _find(db, f"token, {wanted}", lease.run_id)
    if row is None or row[0] != lease.token:
        raise rules.lease_lost(lease.run_id)
    return row[1:]


def _add_segment(db: Connection, number: int, first: int, last: int, data: bytes) -> None:
    db.execute("INSERT INTO segments VALUES (?, ?, ?)", (number << 32 | last, first, data))


def create(db: Connection, run: NewRun, promoted: list[str]) -> Lease | None:
    if _find(db, "1", run.run_id) or not (admitted := sessions.admit(db, run, promoted)):
        return None
    binding, place = admitted
    now, token = time.time(), rules.first_token()
    names = run.run_id, run.agent, run.config, run.session, binding
    times = now + (run.lease_s or 0), run.at or now, run.at or now
    data, spec = agent_specs.split(run.data)
    if spec:
        db.execute("INSERT OR IGNORE INTO specs VALUES (?, ?)", spec)
    rest = run.priority, rules.pack_labels(run.labels), spec and spec.digest
    number = db.execute(
        "INSERT INTO runs (run_id, agent, config, session, binding, status, seq, summarised_at, "
        "token, lease_until, created_at, updated_at, position, ticket, priority, labels, spec) "
        "VALUES (?, ?, ?, ?, ?, 'running', ?, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (*names, run.count, token, *times, *place, *rest),
    ).lastrowid
    assert number is not None
    _add_segment(db, number, 1, run.count, data)
    sessions.add_key(db, run.session, run.key, run.run_id)
    for label in run.labels.items():
        db.execute("INSERT INTO labels VALUES (?, ?, ?, 'running', 0)", (number, *label))
    if number % _MILESTONE_RUNS == 0:
        db.execute(_ADD_MILESTONE)
    return Lease(run.run_id, token, run.config)


def append(db: Connection, commit: Commit, promoted: list[str], erased: list[str]) -> int | None:
    """Return the new last `seq`, or None if it is stale. A Run that loses copies joins `erased`."""
    summary = commit.summary
    ends = summary is not None and summary.status in ENDED
    wanted = "number, seq, summarised_at, token, sleep_token = token, session, follows_deleted"
    number, seq, summarised_at, token, is_asleep, session, is_marked, has_queue = _row(
        db, f"{wanted}, {sessions.HAS_QUEUE if ends else 0}", commit.run_id
    )
    if not rules.is_current(commit, seq=seq, summarised_at=summarised_at, token=token):
        return None
    if commit.key is not None and sessions.has_key(db, session, commit.key):
        return None
    last: int = seq + commit.count
    now = commit.at or time.time()
    _add_segment(db, number, seq + 1, last, commit.data)
    sessions.add_key(db, session, commit.key, commit.run_id)
    if summary is None:
        db.execute("UPDATE runs SET seq = ?, updated_at = ? WHERE number = ?", (last, now, number))
    else:
        _summarise(db, number, summary, last, now)
    # Nobody holds the token of a Run that is asleep or parked, so a host's decision is waking it.
    if is_asleep or (summary and summary.status != "running"):
        release(db, Lease(commit.run_id, token, ""))
    if has_queue:
        sessions.advance(db, session, promoted)
    if commit.quota_changes:
        quotas.change(db, commit.quota_changes)
    if ends and is_marked and erasing.erase_copies(db, number):
        erased.append(commit.run_id)
    return last


def _summarise(db: Connection, number: int, summary: Summary, last: int, now: float) -> None:
    """A Run that never held its session keeps no transcript, which 0.1 would take for history."""
    stored = summary.status, summary.pending or None, summary.transcript, summary.whole
    texts = rules.pack_text(summary.blocked), rules.pack_text(summary.error_code)
    if_given = summary.config, rules.pack_usage(summary.usage)
    db.execute(
        "UPDATE runs SET status = ?, pending = ?, "
        "transcript = CASE WHEN position IS NOT 0 THEN ? END, whole = ?, due_at = ?, "
        "blocked = ?, error_code = ?, config = coalesce(?, config), usage = coalesce(?, usage), "
        "seq = ?, summarised_at = ?, updated_at = ? WHERE number = ?",
        (*stored, summary.due_at, *texts, *if_given, last, last, now, number),
    )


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
    if _leased_row(db, "seq", lease) != (seq,):
        return False
    _set_aside(db, lease, max(time.time(), until), until)
    return True


def join_session(db: Connection, lease: Lease, seq: int, promoted: list[str]) -> bool:
    last, session, position = _leased_row(db, "seq, session, position", lease)
    if position != 0 or sessions.join(db, session, lease.run_id, promoted):
        return True
    if last == seq:
        _set_aside(db, lease, rules.LAST_DAY, None)
    else:
        release(db, lease)
    return False


def _set_aside(db: Connection, lease: Lease, until: float, wake_at: float | None) -> None:
    db.execute(
        "UPDATE runs SET token = token + 1, sleep_token = token + 1, lease_until = ?, wake_at = ? "
        "WHERE run_id = ?",
        (until, wake_at, lease.run_id),
    )


def delete(db: Connection, run_id: str, followers: copies.Followers) -> bool:
    """Return False, and change nothing, if the `followers` are out of date."""
    wanted = f"number, session, {columns.TURN}, status, pending"
    number, session, turn, status, pending = _row(db, wanted, run_id)
    rules.check_deletable(run_id, status=status, pending=pending)
    for searched, read_to in followers.read_to.items():
        if not (now := _find(db, "status, seq", searched)) or copies.ended_seq(*now) != read_to:
            return False
    remove(db, number, run_id)
    marked = {_row(db, "number", it) for it in followers.run_ids}
    if turn:
        query = f"SELECT number FROM runs WHERE session = ? AND {columns.TURN} > ?"
        marked.update(db.execute(query, (session, turn)))
    db.executemany(_MARK, marked)
    for (later,) in sorted(marked):
        erasing.erase_copies(db, later)
    return True


def remove(db: Connection, number: int, run_id: str) -> None:
    start = number << 32
    db.execute("DELETE FROM segments WHERE place BETWEEN ? AND ?", (start, start + MAX_SEQ))
    db.execute("DELETE FROM runs WHERE number = ?", (number,))
    quotas.settle_run(db, run_id)


def mark_follows_deleted(db: Connection, run_id: str) -> None:
    db.execute(_MARK, _row(db, "number", run_id))
