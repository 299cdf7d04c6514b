"""The queries with which `SqliteRepository` lists Runs and pending items.

SQLite has no statistics here, and might choose a less selective index, so each query names one.
"""

import json
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from purra.core.values.checks import is_name
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo
from purra.repositories import columns, rules, walks
from purra.repositories.sqlite.opening import MAX_SEQ
from purra.repositories.sqlite.reader import Reader, Rows
from purra.repositories.sqlite.reads import fetch_run, turn_index
from purra.repositories.walks import ID_RANGE, Index, Prefix, Span, Terms, equal_terms

_NUMBER = "SELECT number FROM runs WHERE run_id = ?"
_MILESTONE = "SELECT number FROM milestones WHERE at < ? ORDER BY at DESC, number DESC LIMIT 1"
# One label's Runs are close together in this index, and far apart in the table.
_HAS_LABEL = """EXISTS (
    SELECT 1 FROM labels INDEXED BY labels_by_value
    WHERE name = ? AND value = ? AND number = walked.number
)"""
_HAS_MORE_IDS = f"SELECT 1 FROM runs WHERE {ID_RANGE} LIMIT 1 OFFSET ?"
# The subquery sorts only the numbers, so that only the rows on the page are read.
_AMONG_IDS = f"number IN (SELECT number FROM runs WHERE {ID_RANGE})"


def _undecoded(*wanted: str) -> str:
    """Select text as bytes. sqlite3 fails a whole query over one value that is not UTF-8."""
    return ", ".join(
        f"CASE typeof({it}) WHEN 'text' THEN CAST({it} AS BLOB) ELSE {it} END" for it in wanted
    )


_LISTED = _undecoded(*columns.LISTED)
_LISTED_IN_FORMAT_1 = _undecoded(*columns.LISTED_IN_FORMAT_1)
_PENDING = f"number, {_undecoded('run_id', 'pending')}"


class _Walk(Struct, frozen=True):
    """A `walks.Walk`. The index of `table` answers `terms`, and `checks` are made Run by Run."""

    reader: Reader
    wanted: str
    table: str
    index: str
    terms: Terms
    checks: Terms

    async def edge(self, span: Span, count: int) -> int | None:
        rows = await self._select("number", "", self.terms, span, 1, skip=count - 1)
        return rows[0][0] if rows else None

    async def fetch(self, span: Span, limit: int) -> Rows:
        join = "CROSS JOIN runs NOT INDEXED USING (number)" if self.table == "labels" else ""
        return await self._select(self.wanted, join, self.terms | self.checks, span, limit)

    async def _select(
        self, wanted: str, join: str, terms: Terms, span: Span, limit: int, skip: int = 0
    ) -> Rows:
        bounds = {"number > ?": span.low, "number < ?": span.high}
        terms = terms | {term: (it,) for term, it in bounds.items() if it is not None}
        index = f"INDEXED BY {self.index}" if self.index else "NOT INDEXED"
        source = f"{self.table} AS walked {index} {join}"
        order = "number DESC" if span.newest_first else "number"
        return await _select(self.reader, wanted, source, terms, order, limit, skip)


class _PendingWalk(Struct, frozen=True):
    """A `walks.Walk` of a label's pending Runs, whose edges are those of its waiting Runs.

    Those are nearly the same, and far cheaper: `labels_pending` reads the table for each entry.
    """

    pending: _Walk
    waiting: _Walk

    async def edge(self, span: Span, count: int) -> int | None:
        return await self.waiting.edge(span, count)

    async def fetch(self, span: Span, limit: int) -> Rows:
        return await self.pending.fetch(span, limit)


async def list_runs(
    reader: Reader,
    equal: dict[str, str | None],
    prefix: str | None,
    limit: int,
    after: str | None,
    labels: dict[str, str],
    since: float | None,
) -> list[RunInfo]:
    """List the Runs whose columns have the values in `equal`, where None matches any."""
    given = {name: value for name, value in equal.items() if value is not None}
    if not all(is_name(value) for value in (*given.values(), prefix or "any")):
        return []
    high = None if after is None else (await fetch_run(reader, _NUMBER, after))[0][0]
    migrated = await reader.has_format_2()
    if labels and not migrated:
        return []
    milestones = await reader.fetch(_MILESTONE, since) if since is not None and migrated else []
    span = Span(low=milestones[0][0] if milestones else None, high=high)
    listed = _LISTED if migrated else _LISTED_IN_FORMAT_1
    checks: Terms = {} if since is None else {"created_at >= ?": (since,)}
    by_prefix = None
    if prefix:
        ids = prefix, prefix + "\U0010ffff"

        async def has_more_than(count: int) -> bool:
            return bool(await reader.fetch(_HAS_MORE_IDS, *ids, count))

        by_id = _walk(reader, listed, Index(), given, labels, checks | {_AMONG_IDS: ids})
        by_prefix, checks = Prefix(has_more_than, by_id), checks | {ID_RANGE: ids}
    ways = [_walk(reader, listed, it, given, labels, checks) for it in walks.indexes(given, labels)]
    return [rules.run_info(*row) for row in await walks.page(ways, span, limit, by_prefix)]


async def list_holders(
    reader: Reader, session: str, limit: int, after: str | None
) -> list[RunInfo]:
    migrated = await reader.has_format_2()
    turn, index = turn_index(migrated)
    terms: Terms = {"session = ?": (session if is_name(session) else None,), f"{turn} > 0": ()}
    if after is not None:
        [(last, its_session)] = await fetch_run(
            reader, f"SELECT {turn}, session FROM runs WHERE run_id = ?", after
        )
        terms[f"{turn} < ?"] = (last if its_session == session else 0,)
    listed = _LISTED if migrated else _LISTED_IN_FORMAT_1
    rows = await _select(reader, listed, f"runs {index}", terms, f"{turn} DESC", limit)
    return [rules.run_info(*row) for row in rows]


async def list_queued(reader: Reader, session: str) -> list[RunInfo]:
    if not is_name(session) or not await reader.has_format_2():
        return []
    terms: Terms = {"session = ?": (session,), columns.QUEUED: ()}
    source = "runs INDEXED BY runs_queued"
    rows = await _select(reader, _LISTED, source, terms, "ticket", MAX_SEQ)
    return [rules.run_info(*row) for row in rows]


async def list_due(
    reader: Reader, agent: str, until: float, limit: int, skip: Collection[str]
) -> list[str]:
    if not is_name(agent) or not await reader.has_format_2():
        return []
    terms: Terms = {
        "status = 'waiting' AND agent = ? AND due_at <= ?": (agent, until),
        "run_id NOT IN (SELECT value FROM json_each(?))": (json.dumps(list(skip)),),
    }
    rows = await _select(reader, "run_id", "runs INDEXED BY runs_due", terms, "due_at", limit)
    return [run_id for (run_id,) in rows]


async def pending(
    reader: Reader, labels: dict[str, str], limit: int | None, after: Pending | None
) -> list[Pending]:
    if labels and not await reader.has_format_2():
        return []
    ways: list[walks.Walk] = [_pending_walk(reader, it, labels) for it in labels.items()]
    if not labels:
        ways = [_Walk(reader, _PENDING, "runs", "runs_pending", {"pending IS NOT NULL": ()}, {})]

    async def find(start: int, most: int | None) -> Rows:
        return await walks.page(ways, Span(low=start - 1, newest_first=False), most or MAX_SEQ)

    sql = "SELECT number, CAST(created_at AS REAL) FROM runs WHERE run_id = ?"
    rows = await reader.fetch(sql, after.run_id) if after and is_name(after.run_id) else []
    return await rules.pending_page(find, limit, after, rows[0] if rows else None)


def _walk(
    reader: Reader,
    listed: str,
    index: Index,
    given: dict[str, str],
    labels: dict[str, str],
    checks: Terms,
) -> _Walk:
    other_columns, other_labels = index.rest(given, labels)
    checks = checks | equal_terms(other_columns) | _having(other_labels)
    if index.label:
        terms = equal_terms(index.equal, "run_") | {"name = ? AND value = ?": index.label}
        name = "labels_by_status" if index.equal else "labels_by_value"
        return _Walk(reader, listed, "labels", name, terms, checks)
    name = f"runs_by_{'_'.join(index.equal)}" if index.equal else ""
    return _Walk(reader, listed, "runs", name, equal_terms(index.equal), checks)


def _pending_walk(reader: Reader, label: tuple[str, str], labels: dict[str, str]) -> _PendingWalk:
    waiting = _walk(reader, _PENDING, Index({"status": "waiting"}, label), {}, labels, {})
    terms: Terms = {"has_pending AND name = ? AND value = ?": label}
    return _PendingWalk(replace(waiting, index="labels_pending", terms=terms), waiting)


def _having(labels: dict[str, str]) -> Terms:
    values = tuple(text for label in labels.items() for text in label)
    return {" AND ".join([_HAS_LABEL] * len(labels)): values} if labels else {}


async def _select(
    reader: Reader, wanted: str, source: str, terms: Terms, order: str, limit: int, skip: int = 0
) -> Rows:
    sql = f"SELECT {wanted} FROM {source} WHERE {' AND '.join(terms) or 1}"
    values: list[Any] = [value for values in terms.values() for value in values]
    return await reader.fetch(
        f"{sql} ORDER BY {order} LIMIT ? OFFSET ?", *values, min(limit, MAX_SEQ), skip
    )
