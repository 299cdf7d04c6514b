"""A made-up fleet of any size, what an operator asks of it, and stores that hold it.

Each row is that of a real Run, with other names, labels and times. Journals are left out unless
they are asked for, since no store's listing reads them. What is rare has `RARE` Runs at every size,
so a page is as long in each.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import asyncpg
import msgspec

from benchmarks.scale import desk
from purra import Budgets, Pending
from purra.repositories import open_repository

PAGE, RARE = 100, 200
# A size must be a multiple of this.
SMALLEST = 10 * RARE
_BEGAN = 1.7e9
_MILESTONE_RUNS = 1024


class Member(NamedTuple):
    number: int
    run_id: str
    status: str
    agent: str
    session: str
    labels: dict[str, str]


def fleet(size: int) -> list[Member]:
    return [_member(number, size) for number in range(1, size + 1)]


def _member(number: int, size: int) -> Member:
    """One Run in ten waits. Common values are mixed evenly, and rare ones are spread thinly."""
    digest = blake2b(b"%d" % number, digest_size=12).digest()
    decade, digit = divmod(number - 1, 10)
    nth, rest = divmod(decade, size // SMALLEST)
    rare = digit if rest == 0 else None
    tenant = "small" if rare == 0 else "abcde"[(digest[0] if rare is None else nth) % 5]
    is_old = number <= size // 2

    status = "waiting" if digit == 0 else "failed" if digit == 9 else "completed"
    agent = "desk"
    if rare is None and digit and tenant != "a" and digest[1] < 128:
        agent = "legacy" if is_old and digest[1] < 64 else "triage"
    session = "long" if digit == 5 else f"chat-{decade}" if digit else f"open-{decade}"
    labels = {"region": "eu" if tenant in ("a", "b") else "us"}
    labels |= {"release": "1" if is_old else "2", "tenant": tenant}
    if digit == 7:
        labels["user"] = f"user-{decade}"
    return Member(
        number,
        f"{'old' if is_old else 'new'}-{digest.hex()}",
        "canceled" if rare == 1 else status,
        "audit" if rare == 2 else agent,
        session,
        labels,
    )


def _time(number: int) -> datetime:
    return datetime.fromtimestamp(_BEGAN + number, UTC)


class Question(NamedTuple):
    """A page of `list_runs` or `pending`. `after` is the Run at which the last page ended."""

    method: str
    filters: dict[str, Any]
    after: Member | None = None

    async def ask(self, repository: Any) -> list[Any]:
        after: Any = self.after and self.after.run_id
        if after and self.method == "pending":
            after = Pending(run_id=after, kind="approval", call_id="call", tool="", arguments={})
        return await getattr(repository, self.method)(**self.filters, limit=PAGE, after=after)

    def answer(self, members: list[Member]) -> list[str]:
        """The ids that the page must have, found with no store."""
        if self.method == "pending":
            rest = members[self.after.number if self.after else 0 :]
            candidates = (it for it in rest if it.status == "waiting")
        else:
            candidates = reversed(members[: self.after.number - 1 if self.after else None])
        return [it.run_id for it in islice(filter(self._matches, candidates), PAGE)]

    def _matches(self, member: Member) -> bool:
        asked = self.filters.get
        return (
            asked("status") in (None, member.status)
            and asked("agent") in (None, member.agent)
            and asked("session") in (None, member.session)
            and asked("labels", {}).items() <= member.labels.items()
            and member.run_id.startswith(asked("prefix", ""))
            and (not asked("since") or _time(member.number) >= asked("since"))
        )


def questions(members: list[Member]) -> dict[str, Question]:
    """Those that an index can answer. A deep page has 6,000 Runs beyond it."""
    size = len(members)
    beyond = min(6000, size - 10)
    deep, deep_waiting = members[beyond], members[size - beyond]
    lately, one_id = _time(size - 49), members[0].run_id[:12]
    common, rare, new = {"tenant": "a"}, {"tenant": "small"}, {"release": "2"}

    def runs(after: Member | None = None, **filters: Any) -> Question:
        return Question("list_runs", filters, after)

    def pending(after: Member | None = None, **labels: str) -> Question:
        return Question("pending", {"labels": labels}, after)

    return {
        "no filter": runs(),
        "deep": runs(deep),
        "common status": runs(status="completed"),
        "common status, deep": runs(deep, status="waiting"),
        "rare status": runs(status="canceled"),
        "status of no Run": runs(status="running"),
        "common agent": runs(agent="desk"),
        "rare agent": runs(agent="audit"),
        "retired agent": runs(agent="legacy"),
        "agent and status, never together": runs(agent="triage", status="waiting"),
        "session": runs(session="chat-7"),
        "session, agent and status": runs(session="chat-7", agent="desk", status="completed"),
        "long session": runs(session="long"),
        "long session, rare status": runs(session="long", status="canceled"),
        "long session, rare label": runs(session="long", labels=rare),
        "common label": runs(labels=common),
        "common label, deep": runs(deep, labels=common),
        "new label": runs(labels=new),
        "retired label": runs(labels={"release": "1"}),
        "rare label": runs(labels=rare),
        "label of no Run": runs(labels={"tenant": "nobody"}),
        "two common labels": runs(labels=common | {"region": "eu"}),
        "two common labels, deep": runs(deep, labels=common | {"release": "1"}),
        "common label and new label, past the last": runs(members[size // 2], labels=common | new),
        "common label and rare label": runs(labels=rare | {"region": "us"}),
        "common label, common status": runs(labels=common, status="failed"),
        "common label, rare status": runs(labels=common, status="canceled"),
        "new label, rare status": runs(labels=new, status="canceled"),
        "new label, common status": runs(labels=new, status="completed"),
        "common label, common agent": runs(labels=common, agent="desk"),
        "common label, rare agent": runs(labels=common, agent="audit"),
        "rare label, common agent": runs(labels=rare, agent="desk"),
        "new label, retired agent": runs(labels=new, agent="legacy"),
        "label, agent and status": runs(labels=common, agent="desk", status="waiting"),
        "since long ago": runs(since=_time(0)),
        "since lately": runs(since=lately),
        "since the future": runs(since=_time(size + 1)),
        "since lately, common label": runs(since=lately, labels={"release": "2"}),
        "since lately, two labels, never together": runs(
            since=lately, labels=common | {"region": "us"}
        ),
        "prefix of one id": runs(prefix=one_id),
        "prefix of one id, common label": runs(prefix=one_id, labels={"region": "us"}),
        "pending": pending(),
        "pending, deep": pending(deep_waiting),
        "pending, common label": pending(**common),
        "pending, common label, deep": pending(deep_waiting, region="us"),
        "pending, new label": pending(**new),
        "pending, rare label": pending(**rare),
        "pending, label of no Run": pending(tenant="nobody"),
        "pending, two common labels": pending(region="us", **new),
        "pending, common label and rare label": pending(region="us", **rare),
    }


# No index holds these answers, so each is a search of many Runs.
SEARCHES = {
    "two common labels, never together": Question(
        "list_runs", {"labels": {"tenant": "a", "region": "us"}}
    ),
    "common label and agent, never together": Question(
        "list_runs", {"labels": {"tenant": "a"}, "agent": "triage"}
    ),
    "pending, two common labels, never together": Question(
        "pending", {"labels": {"tenant": "a", "region": "us"}}
    ),
    "prefix of the older half": Question("list_runs", {"prefix": "old-"}),
}


async def _run_samples(location: str) -> None:
    """Store a real Run of each status, whose id is that status."""
    async with open_repository(location) as repository, desk(repository) as agent:
        options = {
            "completed": ("look", Budgets(None)),
            "failed": ("look", Budgets(None, max_model_calls=1)),
            "waiting": ("refund", Budgets(None)),
            "canceled": ("refund", Budgets(None)),
        }
        for status, (task, budgets) in options.items():
            run = await agent.submit(task, run_id=status, session=status, budgets=budgets)
            await run.wait()
            if status == "canceled":
                await run.cancel()
            assert (await run.wait()).status == status


class _Rows:
    """Turns members into the rows of each table, given the `runs` rows of the samples."""

    def __init__(self, samples: list[Any], size: int) -> None:
        self._samples, self._size = {it["run_id"]: dict(it) for it in samples}, size
        self._item = msgspec.json.decode(self._samples["waiting"]["pending"])[0]

    def tables(self, members: list[Member]) -> dict[str, Iterator[tuple[Any, ...]]]:
        """The last milestone is as far back as it can be, which is the worst case for `since`."""
        labels = (
            (it.number, *label, it.status, it.status == "waiting")
            for it in members
            for label in it.labels.items()
        )
        milestones = (
            (it.number, _BEGAN + it.number)
            for it in members
            if (self._size + 1 - it.number) % _MILESTONE_RUNS == 0
        )
        return {"runs": map(self._run, members), "labels": labels, "milestones": milestones}

    def _run(self, member: Member) -> tuple[Any, ...]:
        names = {"run_id": member.run_id, "agent": member.agent, "session": member.session}
        row = self._samples[member.status] | names
        row["number"] = row["position"] = member.number
        row["created_at"] = row["updated_at"] = _BEGAN + member.number
        row["labels"] = msgspec.json.encode(member.labels).decode()
        if row["pending"]:
            own = {"call_id": "call", "labels": member.labels, "since": _time(member.number)}
            row["pending"] = msgspec.json.encode([self._item | names | own])
        return tuple(row.values())


async def fill_sqlite(path: str, members: list[Member], *, journals: bool = False) -> None:
    await _run_samples(path)
    with closing(sqlite3.connect(path)) as db, db:
        db.row_factory = sqlite3.Row
        rows = _Rows(db.execute("SELECT * FROM runs").fetchall(), len(members))
        db.executescript("""
            PRAGMA cache_size = -1000000;
            CREATE TEMP TABLE samples AS SELECT status, place & 0xffffffff AS last, first, data
                FROM segments JOIN runs ON number = place >> 32;
            DELETE FROM runs; DELETE FROM segments
        """)
        for table, values in rows.tables(members).items():
            width = len(db.execute(f"SELECT * FROM {table}").description)
            db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * width)})", values)
        if journals:
            db.execute("""
                INSERT INTO segments SELECT number << 32 | last, first, data
                FROM runs CROSS JOIN samples USING (status)
            """)


async def fill_postgres(
    dsn: str, members: list[Member], *, analysed_at: int, journals: bool = False
) -> None:
    """The statistics are those of the first `analysed_at` Runs, and stay so until an ANALYZE."""
    await _run_samples(dsn)
    db = await asyncpg.connect(dsn)
    try:
        rows = _Rows(await db.fetch("SELECT * FROM purra.runs"), len(members))
        await db.execute("""
            CREATE TEMP TABLE samples AS SELECT run_id AS status, first, last, data
                FROM purra.segments;
            DELETE FROM purra.runs; DELETE FROM purra.segments;
            ALTER TABLE purra.runs SET (autovacuum_enabled = false);
            ALTER TABLE purra.labels SET (autovacuum_enabled = false);
            SET session_replication_role = replica  -- no triggers: we fill their tables
        """)
        for part, then in (members[:analysed_at], "ANALYZE"), (members[analysed_at:], "SELECT"):
            for table, values in rows.tables(part).items():
                await db.copy_records_to_table(table, schema_name="purra", records=values)
            await db.execute(then)
        if journals:
            await db.execute("""
                INSERT INTO purra.segments SELECT run_id, first, last, data
                FROM purra.runs JOIN samples USING (status);
                ANALYZE purra.segments
            """)
    finally:
        await db.close()
