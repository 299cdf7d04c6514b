"""Erasing and pruning in a `MemoryRepository`. The rules are in `copies` and `pruner`."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from purra.core.journal.segments import Segment
from purra.core.machine import erasure
from purra.core.values.snapshot import ENDED
from purra.repositories import copies, pruner
from purra.repositories.memory.rows import Row, Session
from purra.repositories.pruner import Group, Page, Size, Unit


def erase_copies(row: Row, rows: dict[str, Row]) -> None:
    run_id, summary = row.run.run_id, row.summary
    sources = copies.sources(run_id, row.segments)
    gone = sources - _older(rows, sources, row.number).keys()
    erased = copies.erase(run_id, row.segments, gone, summary.transcript, summary.whole)
    changed = {it.last: it for it in erased.segments}
    row.segments = [changed.get(it.last, it) for it in row.segments]
    row.run = replace(row.run, data=row.segments[0].data)
    if erased.transcript is not None:
        row.summary = replace(summary, transcript=erased.transcript)


def _older(rows: dict[str, Row], run_ids: Collection[str], number: int) -> dict[str, Row]:
    return {it: rows[it] for it in run_ids if it in rows and rows[it].number < number}


class Journals(Struct):
    """The store as `copies` reads it."""

    rows: dict[str, Row]
    marked: dict[str, Row]
    read_page: Callable[[str, int], Awaitable[list[Segment]]]

    async def find(self, run_id: str) -> copies.Stored | None:
        if (it := self.rows.get(run_id)) is None:
            return None
        return copies.Stored(it.number, it.run.agent, it.run.session, it.summary.status, it.seq)

    async def read(self, run_id: str, after: int) -> list[Segment]:
        return await self.read_page(run_id, after)

    async def marked_after(self, run: copies.Stored) -> list[str]:
        return [run_id for run_id, row in self.marked.items() if row.number > run.number]


class Pruning(Struct):
    """The store as `pruner` sees it."""

    rows: dict[str, Row]
    sessions_by_name: dict[str | None, Session]
    remove_row: Callable[[Row], None]
    cutoff: float
    labels: dict[str, str]
    # The number and id of each Run, in order. A dict cannot be read from the middle.
    _order: list[tuple[int, str]] = []

    async def find_expired(self, after: int) -> Page:
        def is_sought(row: Row) -> bool:
            first = self._members(Group.of(row.run.run_id, row.run.session))[0]
            return first is row and self._has_expired(row)

        return await self._page(after, is_sought)

    async def find_derived(self, after: int) -> Page:
        signs = erasure.SIGNS_OF_SOURCES
        return await self._page(after, lambda row: any(it in row.segments[0].data for it in signs))

    async def first_commit(self, run_id: str) -> Segment | None:
        return self.rows[run_id].segments[0] if run_id in self.rows else None

    async def sessions(self, run_ids: Collection[str], before: int) -> dict[str, str | None]:
        return {id: row.run.session for id, row in _older(self.rows, run_ids, before).items()}

    async def sizes(self, groups: Collection[Group]) -> dict[Group, Size]:
        expired = (it for it in groups if self._is_expired_group(it))
        return {it: Size(len(self._members(it)), 0) for it in expired}

    async def remove(self, units: Sequence[Unit]) -> int:
        groups = [it for unit in units if all(map(self._is_expired_group, unit)) for it in unit]
        rows = [row for group in groups for row in reversed(self._members(group))]
        for row in rows:
            self.remove_row(row)
        return len(rows)

    async def _page(self, after: int, is_sought: Callable[[Row], bool]) -> Page:
        await asyncio.sleep(0)  # nothing else here lets a worker run
        last = self._order[-1][0] if self._order else -1
        newer = takewhile(lambda row: row.number > last, reversed(self.rows.values()))
        self._order += reversed([(row.number, row.run.run_id) for row in newer])
        start, page = bisect_right(self._order, after, key=lambda it: it[0]), []
        for number, run_id in self._order[start : start + pruner.PAGE_RUNS]:
            if (row := self.rows.get(run_id)) and row.number == number:
                page.append((number, run_id, row.run.session, is_sought(row)))
            else:
                page.append((number, run_id, None, False))
        return page

    def _members(self, group: Group) -> list[Row]:
        if group.run_id is None:
            return self.sessions_by_name.get(group.session, Session()).rows
        row = self.rows.get(group.run_id)
        return [row] if row and row.run.session is None else []

    def _is_expired_group(self, group: Group) -> bool:
        rows = self._members(group)
        return bool(rows) and all(map(self._has_expired, rows))

    def _has_expired(self, row: Row) -> bool:
        return (
            row.summary.status in ENDED
            and not row.summary.pending
            and row.updated_at <= self.cutoff
            and self.labels.items() <= row.run.labels.items()
        )
