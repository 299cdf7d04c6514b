"""Deleting and pruning in a SQLite store. The rules are in `copies` and `pruner`."""

import asyncio
import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from purra.core.journal.segments import Segment
from purra.core.values.checks import is_name
from purra.repositories import copies, pruner
from purra.repositories.pruner import Group, Page, Size, Unit
from purra.repositories.sqlite import reads, writes
from purra.repositories.sqlite.erasing import OLDER
from purra.repositories.sqlite.opening import MAX_SEQ
from purra.repositories.sqlite.reader import Reader
from purra.repositories.sqlite.writer import Write, Writer

T = TypeVar("T")

# A transaction gives free pages back for this long.
_SHRINK_S = 0.02
_PAGES_TO_GIVE_BACK = """
    SELECT CASE WHEN auto_vacuum THEN freelist_count ELSE 0 END
    FROM pragma_auto_vacuum, pragma_freelist_count
"""

_MARKED = """
    SELECT run_id FROM runs WHERE follows_deleted AND session IS NULL AND agent = ? AND number > ?
"""
# The parameters ?1 and ?2 of each query are the cutoff and the labels.
_IS_OLD = f"{pruner.DELETABLE} AND updated_at <= ?1"
_HAS_LABELS = """NOT EXISTS (
    SELECT 1 FROM json_each(?2) AS asked WHERE NOT EXISTS (
        SELECT 1 FROM labels AS own
        WHERE own.number = runs.number AND own.name = asked.key AND own.value = asked.value
    )
)"""
_PAGE = f"""
    SELECT number, run_id, session, {{sought}} FROM runs WHERE number > ?3
    ORDER BY number LIMIT {pruner.PAGE_RUNS}
"""
_IS_FIRST = """NOT EXISTS (
    SELECT 1 FROM runs AS other INDEXED BY runs_by_session
    WHERE other.session = runs.session AND other.number < runs.number
)"""
_ITS_SEGMENTS = f"segments WHERE place BETWEEN number << 32 AND (number << 32) + {MAX_SEQ}"
_HAS_SIGN = " OR ".join(f"instr(data, CAST('{it}' AS BLOB))" for it in pruner.SIGNS_OF_SOURCES)
_IS_DERIVED = f"(SELECT {_HAS_SIGN} FROM {_ITS_SEGMENTS} ORDER BY place LIMIT 1)"
_BYTES = f"(SELECT total(length(data)) FROM {_ITS_SEGMENTS})"
# The Runs of the sessions ?3, and those of the Runs ?4 that have none.
_MEMBERS = """
    SELECT session, NULL AS own_id, {wanted} FROM json_each(?3) AS given
    CROSS JOIN runs INDEXED BY runs_by_session ON session = given.value
    UNION ALL
    SELECT NULL, run_id, {wanted} FROM json_each(?4) AS given
    CROSS JOIN runs ON run_id = given.value WHERE session IS NULL
"""


async def shrink(writer: Writer) -> None:
    """Give the file's free pages back, if it was made so that it can."""
    while await _take_turn(writer, _shrink):
        pass


def _shrink(db: Connection) -> bool:
    """Return whether there is more to do."""
    [(free_pages,)] = db.execute(_PAGES_TO_GIVE_BACK).fetchall()
    stop_at = time.monotonic() + _SHRINK_S
    for _ in range(free_pages):
        if time.monotonic() > stop_at:
            return True
        # Python's `sqlite3` may stop this statement after one page, whatever number it is given.
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return False


@contextmanager
def _without_zeroing_free_pages(db: Connection) -> Iterator[None]:
    """They are about to leave a file that can shrink, and zeroing many would hold writers up."""
    if db.execute("PRAGMA auto_vacuum").fetchall() != [(0,)]:
        db.execute("PRAGMA secure_delete = FAST")
    try:
        yield
    finally:
        db.execute("PRAGMA secure_delete = ON")


async def _take_turn(writer: Writer, write: Write[T]) -> T:
    """Write, and then rest for as long. SQLite has no queue for its lock: other processes poll."""
    began = time.monotonic()
    result = await writer.run(write)
    await asyncio.sleep(min(time.monotonic() - began, 0.25))
    return result


class Journals:
    """The store as `copies` reads it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def find(self, run_id: str) -> copies.Stored | None:
        query = f"SELECT {', '.join(copies.Stored._fields)} FROM runs WHERE run_id = ?"
        rows = await self._reader.fetch(query, run_id) if is_name(run_id) else []
        return copies.Stored(*rows[0]) if rows else None

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await reads.read(self._reader, run_id, after)

    async def marked_after(self, run: copies.Stored) -> list[str]:
        return [it for (it,) in await self._reader.fetch(_MARKED, run.agent, run.number)]


class Pruning:
    """The store as `pruner` sees it. Without labels, it can read one in format 1."""

    def __init__(
        self, reader: Reader, writer: Writer, cutoff: float, labels: dict[str, str]
    ) -> None:
        self._reader, self._writer = reader, writer
        self._given = cutoff, json.dumps(labels, ensure_ascii=False)
        self._expired = f"{_IS_OLD} AND {_HAS_LABELS}" if labels else _IS_OLD

    async def find_expired(self, after: int) -> Page:
        query = _PAGE.format(sought=f"CASE WHEN {self._expired} THEN {_IS_FIRST} END")
        return await self._reader.fetch(query, *self._given, after)

    async def find_derived(self, after: int) -> Page:
        return await self._reader.fetch(_PAGE.format(sought=_IS_DERIVED), *self._given, after)

    async def first_commit(self, run_id: str) -> Segment | None:
        return next(iter(await reads.read(self._reader, run_id, 0)), None)

    async def sessions(self, run_ids: Collection[str], before: int) -> dict[str, str | None]:
        return dict(await self._reader.fetch(OLDER, json.dumps([*run_ids]), before))

    async def sizes(self, groups: Collection[Group]) -> dict[Group, Size]:
        members = _MEMBERS.format(wanted=f"CASE WHEN {self._expired} THEN {_BYTES} END AS size")
        query = (
            f"SELECT session, own_id, count(*), total(size) FROM ({members}) "
            "GROUP BY session, own_id HAVING count(size) = count(*)"
        )
        rows = await self._reader.fetch(query, *self._parameters(groups))
        sizes = {Group(session, id): Size(runs, int(size)) for session, id, runs, size in rows}
        return {it: sizes[it] for it in groups if it in sizes}  # oldest first, as pages lie

    async def remove(self, units: Sequence[Unit]) -> int:
        count, has_free_pages = await _take_turn(self._writer, partial(self._remove, units=units))
        if has_free_pages:  # SQLite searches the whole list of them for each that it gives back
            await shrink(self._writer)
        return count

    def _remove(self, db: Connection, units: Sequence[Unit]) -> tuple[int, bool]:
        query, expired = _MEMBERS.format(wanted=f"number, run_id, {self._expired}"), []
        for unit in units:
            rows = db.execute(query, self._parameters(unit)).fetchall()
            if all(has_expired for *_, has_expired in rows):
                expired += rows
        with _without_zeroing_free_pages(db):
            for _, _, number, run_id, _ in expired:
                writes.remove(db, number, run_id)
        return len(expired), _shrink(db)

    def _parameters(self, groups: Collection[Group]) -> tuple[object, ...]:
        return *self._given, *(json.dumps(it, ensure_ascii=False) for it in pruner.split(groups))
