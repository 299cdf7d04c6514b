"""The queries with which `PostgresRepository` lists Runs and pending items. Each is safe to repeat.

The planner's statistics may be stale, so it is left no choice of index. Each query orders by an
expression that the wanted index has, and writes its other filters so that no index can serve them.
"""

from collections.abc import Collection
from typing import Any

from asyncpg import Connection
from msgspec import Struct
from msgspec.structs import replace

from purra.core.values.checks import is_name
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo
from purra.repositories import columns, rules, walks
from purra.repositories.postgres.queries import MAX_COUNT
from purra.repositories.postgres.server import Server
from purra.repositories.rules import key_of
from purra.repositories.walks import ID_RANGE, Index, Prefix, Span, Terms, equal_terms

_NUMBER = "SELECT number FROM purra.runs WHERE run_id = $1"
_MILESTONE = (
    "SELECT number FROM purra.milestones WHERE at < $1 ORDER BY at DESC, number DESC LIMIT 1"
)
_RUNS = "purra.runs AS walked"
_LABELS = "purra.labels AS walked"
# OFFSET 0 keeps the planner from walking `runs`, and looking up each one's label.
_ITS_RUN = ", LATERAL (SELECT * FROM purra.runs WHERE -number = -walked.number OFFSET 0) AS runs"
_HAS_LABELS = """(
    SELECT count(*) FROM purra.labels WHERE number = walked.number AND ?::jsonb ->> name = value
) = ?"""
_HAS_MORE_IDS = "SELECT FROM purra.runs WHERE run_id >= $1 AND run_id < $2 LIMIT 1 OFFSET $3"
# The subquery sorts only the numbers, so that only the rows on the page are read.
_AMONG_IDS = f"-walked.number = ANY(ARRAY(SELECT -number FROM purra.runs WHERE {ID_RANGE}))"
_LISTED = ", ".join(columns.LISTED)
_LISTED_IN_FORMAT_1 = ", ".join(columns.LISTED_IN_FORMAT_1)
_PENDING = "walked.number, run_id, pending"


class _Walk(Struct, frozen=True):
    """A `walks.Walk`. The index of `table` answers `terms`, and `checks` are made Run by Run.

    `key` is the index's last column. It grows with a Run's number, unless it starts with a minus.
    """

    db: Connection
    wanted: str
    table: str
    key: str
    terms: Terms
    checks: Terms = {}

    async def edge(self, span: Span, count: int) -> int | None:
        rows = await self._select("number", self.table, self.terms, span, 1, skip=count - 1)
        return rows[0][0] if rows else None

    async def fetch(self, span: Span, limit: int) -> list[Any]:
        source = self.table + (_ITS_RUN if self.table == _LABELS else "")
        checks = {f"({check}) IS TRUE": values for check, values in self.checks.items()}
        return await self._select(self.wanted, source, self.terms | checks, span, limit)

    async def _select(
        self, wanted: str, source: str, terms: Terms, span: Span, limit: int, skip: int = 0
    ) -> list[Any]:
        falls = self.key.startswith("-")
        low, high, sign = (span.high, span.low, -1) if falls else (span.low, span.high, 1)
        bounds = {f"{self.key} > ?": low, f"{self.key} < ?": high}
        terms = terms | {term: (sign * it,) for term, it in bounds.items() if it is not None}
        values = [value for values in terms.values() for value in values]
        where = (
            (" AND ".join(terms) or "true").replace("?", "${}").format(*range(3, len(values) + 3))
        )
        order = self.key if falls == span.newest_first else f"{self.key} DESC"
        query = f"SELECT {wanted} FROM {source} WHERE {where} ORDER BY {order} LIMIT $1 OFFSET $2"
        rows: list[Any] = await self.db.fetch(query, min(limit, MAX_COUNT), skip, *values)
        return rows


async def list_runs(
    db: Connection,
    server: Server,
    equal: dict[str, str | None],
    prefix: str | None,
    limit: int,
    after: str | None,
    labels: dict[str, str],
    since: float | None,
) -> list[RunInfo] | None:
    """List the Runs whose columns have the values in `equal`. None if `after` names no Run."""
    given = {name: value for name, value in equal.items() if value is not None}
    if not all(is_name(value) for value in (*given.values(), prefix or "any")):
        return []
    high = None if after is None else await db.fetchval(_NUMBER, key_of(after))
    if after is not None and high is None:
        return None
    migrated = await server.has_format_2(db)
    if labels and not migrated:
        return []
    low = await db.fetchval(_MILESTONE, since) if since is not None and migrated else None
    listed = _LISTED if migrated else _LISTED_IN_FORMAT_1
    checks: Terms = {} if since is None else {"created_at >= ?": (since,)}
    by_prefix = None
    if prefix:
        ids = prefix, prefix + "\U0010ffff"

        async def has_more_than(count: int) -> bool:
            return bool(await db.fetch(_HAS_MORE_IDS, *ids, count))

        by_id = replace(_walk(db, listed, Index(), given, labels, checks), terms={_AMONG_IDS: ids})
        by_prefix, checks = Prefix(has_more_than, by_id), checks | {ID_RANGE: ids}
    ways = [_walk(db, listed, it, given, labels, checks) for it in walks.indexes(given, labels)]
    rows = await walks.page(ways, Span(low=low, high=high), limit, by_prefix)
    return [rules.run_info(*row) for row in rows]


async def list_holders(
    db: Connection, server: Server, session: str, limit: int, after: str | None
) -> list[RunInfo] | None:
    """None if `after` names no Run."""
    migrated = await server.has_format_2(db)
    turn, high = columns.TURN if migrated else "number", None
    if after is not None:
        query = f"SELECT {turn}, session FROM purra.runs WHERE run_id = $1"
        if not (last := await db.fetchrow(query, key_of(after))):
            return None
        high = last[0] if last["session"] == session else 0
    listed = _LISTED if migrated else _LISTED_IN_FORMAT_1
    walk = _Walk(db, listed, _RUNS, turn, {"session = ?": (key_of(session),)})
    return [rules.run_info(*row) for row in await walk.fetch(Span(low=0, high=high), limit)]


async def list_queued(db: Connection, server: Server, session: str) -> list[RunInfo]:
    if not await server.has_format_2(db):
        return []
    query = f"""
        SELECT {_LISTED} FROM purra.runs WHERE session = $1 AND {columns.QUEUED}
        ORDER BY ticket
    """
    return [rules.run_info(*row) for row in await db.fetch(query, key_of(session))]


async def list_due(
    db: Connection, server: Server, agent: str, until: float, limit: int, skip: Collection[str]
) -> list[str]:
    if not await server.has_format_2(db):
        return []
    query = """
        SELECT run_id FROM purra.runs WHERE status = 'waiting' AND agent = $1 AND due_at <= $2
        AND run_id <> ALL($3) ORDER BY due_at LIMIT $4
    """
    rows = await db.fetch(query, key_of(agent), until, list(skip), min(limit, MAX_COUNT))
    return [run_id for (run_id,) in rows]


async def pending(
    db: Connection, server: Server, labels: dict[str, str], limit: int | None, after: Pending | None
) -> list[Pending]:
    if labels and not await server.has_format_2(db):
        return []
    ways = [
        _Walk(
            db,
            _PENDING,
            _LABELS,
            "walked.number + 0",
            {"has_pending AND name = ? AND value = ?": label},
            _having(Index(label=label).rest({}, labels)[1]),
        )
        for label in labels.items()
    ] or [_Walk(db, _PENDING, _RUNS, "walked.number", {"pending IS NOT NULL": ()})]

    async def find(start: int, most: int | None) -> list[Any]:
        return await walks.page(ways, Span(low=start - 1, newest_first=False), most or MAX_COUNT)

    query = "SELECT number, created_at FROM purra.runs WHERE run_id = $1"
    its_run = await db.fetchrow(query, key_of(after.run_id)) if after else None
    return await rules.pending_page(find, limit, after, its_run)


def _walk(
    db: Connection,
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
        key = "walked.number * 1" if index.equal else "-walked.number"
        return _Walk(db, listed, _LABELS, key, terms, checks)
    key = ["-walked.number", "walked.number", "walked.number * 1"][len(index.equal)]
    return _Walk(db, listed, _RUNS, key, equal_terms(index.equal), checks)


def _having(labels: dict[str, str]) -> Terms:
    return {_HAS_LABELS: (rules.pack_labels(labels), len(labels))} if labels else {}
