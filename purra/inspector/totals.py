"""Counts the Runs that a filter matches, and adds up their cost.

That reads a line of the store's listing for each Run, which in a large store takes seconds. So it
is done a little at a time, by the requests of the page that shows it, and stops when that closes.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

from purra.core.values import money
from purra.core.values.budgets import RunUsage
from purra.core.values.snapshot import RunInfo, Status
from purra.inspector.listed_runs import ListedRuns
from purra.inspector.recent import remember
from purra.operations.listing import Listed
from purra.operations.selection import Selection, each_run
from purra.process import clock
from purra.repositories.protocol import RunRepository

# The listing lacks the cost of a Run that is running, or that release 0.1 stored. Beyond this many,
# their journals are not read, and their cost counts as unknown.
MOST_JOURNALS = 200
# The pause before counting again, as a multiple of the time that the last count took.
_REST = 10
_MOST_FILTERS = 16
_FRESH_S = 3
# How long one request may spend on a count.
_SLICE_S = 0.5


@dataclass
class Count:
    """`at` is when it began."""

    at: datetime = field(default_factory=lambda: datetime.fromtimestamp(clock.now(), UTC))
    statuses: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    cost_units: int = 0
    # The Runs that `cost` leaves out, since a call's price or usage is not known.
    unknown_costs: int = 0
    journals_read: int = 0
    took_s: float = 0.0

    @classmethod
    def of(cls, runs: Iterable[Listed]) -> "Count":
        count = cls()
        for it in runs:
            count.add(it.info.status, it.info.usage)
        return count

    @property
    def runs(self) -> int:
        return self.statuses.total()

    @property
    def cost(self) -> Decimal:
        return money.from_units(self.cost_units)

    @property
    def is_old(self) -> bool:
        return clock.now() - self.at.timestamp() > _FRESH_S

    def add(self, status: Status, usage: RunUsage | None) -> None:
        self.statuses[status] += 1
        if usage:
            self.tokens += (usage.input_tokens or 0) + (usage.generation_tokens or 0)
        if usage and usage.cost is not None:
            self.cost_units += money.to_units(usage.cost)
        elif usage is None or usage.model_calls:
            self.unknown_costs += 1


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
        self._by_filter: dict[Hashable, Tally] = {}

    def get(self, key: Hashable) -> Tally:
        return remember(self._by_filter, key, self._by_filter.get(key, Tally()), most=_MOST_FILTERS)

    async def advance(self, tally: Tally, selection: Selection) -> None:
        """Count for a while, if a count is due and no other request is making it."""
        if not tally.lock.locked() and time.monotonic() >= tally.due_at:
            async with tally.lock:
                await self._count(tally, selection)

    async def _count(self, tally: Tally, selection: Selection) -> None:
        count, rest = tally.partial, tally.rest
        if count is None or rest is None:
            count = Count()
            rest = each_run(self._repository, selection)
        began, tally.rest = time.monotonic(), None  # so that it starts over after an error
        async for info in rest:
            await self._add(count, info)
            if (took_s := time.monotonic() - began) > _SLICE_S:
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
        count.add(info.status, usage)
