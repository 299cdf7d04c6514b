"""Counts the Runs that a filter matches, and adds up their cost.

That reads a line of the store's listing for each Run, which in a large store takes seconds. So it
is done a little at a time, by the requests of the page that shows it, and stops when that closes.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from purra.core.values.snapshot import RunInfo
from purra.inspector.listed_runs import ListedRuns
from purra.operations.selection import Selection, each_run
from purra.operations.usage import Totals
from purra.process import clock
from purra.repositories.protocol import RunRepository

# The listing lacks the cost of a Run that is running, or that release 0.1 stored. Beyond this many,
# their journals are not read, and their cost counts as unknown.
MOST_JOURNALS = 200
# A count is made again only after this many times the seconds that it took.
_REST = 10
_MOST_FILTERS = 16


@dataclass
class Count:
    """`at` is when it began."""

    at: datetime
    spent: Totals = field(default_factory=Totals)
    statuses: Counter[str] = field(default_factory=Counter)
    journals_read: int = 0
    took_s: float = 0.0


@dataclass
class Tally:
    """The last whole count for one filter, and the one that is being made."""

    whole: Count | None = None
    partial: Count | None = None
    rest: AsyncIterator[RunInfo] | None = None
    due_at: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tallies:
    def __init__(self, repository: RunRepository, listed_runs: ListedRuns) -> None:
        self._repository, self._listed_runs = repository, listed_runs
        self._by_filter: dict[Hashable, Tally] = {}  # the least recently used first

    async def advance(self, key: Hashable, selection: Selection, seconds: float) -> Tally:
        """Count for about that long, if a count is due and no other request is making it."""
        tally = self._by_filter[key] = self._by_filter.pop(key, Tally())
        if len(self._by_filter) > _MOST_FILTERS:
            del self._by_filter[next(iter(self._by_filter))]
        if not tally.lock.locked() and time.monotonic() >= tally.due_at:
            async with tally.lock:
                await self._count(tally, selection, seconds)
        return tally

    async def _count(self, tally: Tally, selection: Selection, seconds: float) -> None:
        count, rest = tally.partial, tally.rest
        if count is None or rest is None:
            count = Count(datetime.fromtimestamp(clock.now(), UTC))
            rest = each_run(self._repository, selection)
        began, tally.rest = time.monotonic(), None  # so that it starts over after an error
        async for info in rest:
            await self._add(count, info)
            if (took_s := time.monotonic() - began) > seconds:
                count.took_s += took_s
                tally.partial, tally.rest = count, rest
                return
        count.took_s += time.monotonic() - began
        tally.whole, tally.partial = count, None
        tally.due_at = time.monotonic() + _REST * count.took_s

    async def _add(self, count: Count, info: RunInfo) -> None:
        usage = None if info.status == "running" else info.usage
        if usage is None and count.journals_read < MOST_JOURNALS:
            count.journals_read += 1
            usage = (await self._listed_runs.complete(info)).info.usage
        count.statuses[info.status] += 1
        count.spent.add_listed(usage)
