"""The Runs and sessions of a `MemoryRepository`."""

import time
from bisect import bisect_left
from collections.abc import Iterable

from msgspec import Struct

from purra.core.journal.segments import Segment, Summary
from purra.core.values.snapshot import ENDED, RunInfo
from purra.repositories import rules
from purra.repositories.protocol import Lease, NewRun


class Row(Struct, eq=False):
    run: NewRun
    number: int
    segments: list[Segment]
    created_at: float
    updated_at: float
    lease_until: float
    token: int
    config: str
    wake_at: float | None = None
    summary: Summary = Summary("running")
    summarised_at: int = 0
    follows_deleted: bool = False
    usage: bytes | None = None
    # Its place among the Runs that have held its session, from 1 up. It is 0 until it holds it.
    position: int = 0
    queued: bool = False
    parked: bool = False
    keys: list[str] = []

    @property
    def seq(self) -> int:
        return self.segments[-1].last


class Session(Struct):
    rows: list[Row] = []
    holders: list[Row] = []
    queue: list[Row] = []
    keys: dict[str, str] = {}

    @property
    def holder(self) -> Row | None:
        is_held = self.holders and self.holders[-1].summary.status not in ENDED
        return self.holders[-1] if is_held else None

    def enter(self, row: Row) -> None:
        """Give a Run the session if that is free, and otherwise the last place in the queue."""
        row.queued = self.holder is not None
        if row.queued:
            self.queue.append(row)
        else:
            row.position = self.holders[-1].position + 1 if self.holders else 1
            self.holders.append(row)

    def leave(self, row: Row) -> Row | None:
        """Take out a Run that has ended. Return the one that holds the session in its place."""
        if row.queued:
            row.queued = False
            self.queue.remove(row)
        if self.holder or not self.queue:
            return None
        self.enter(first := self.queue.pop(0))
        if first.parked:
            end_lease(first)
        return first

    def add_key(self, key: str, row: Row) -> None:
        self.keys[key] = row.run.run_id
        row.keys.append(key)

    def remove(self, row: Row) -> None:
        del self.rows[bisect_left(self.rows, row.number, key=lambda it: it.number)]
        for key in row.keys:
            del self.keys[key]
        if row.position:
            del self.holders[self._place_of(row)]

    def after(self, row: Row) -> list[Row]:
        """The Runs that have held the session since this one did."""
        return self.holders[self._place_of(row) + 1 :] if row.position else []

    def before(self, position: float) -> Iterable[Row]:
        """The Runs that held the session before that position, the latest first."""
        return (row for row in reversed(self.holders) if row.position < position)

    def _place_of(self, holder: Row) -> int:
        return bisect_left(self.holders, holder.position, key=lambda it: it.position)


def new_lease(row: Row, lease_s: float) -> Lease:
    row.token += 1
    row.lease_until, row.wake_at = time.time() + lease_s, None
    return Lease(row.run.run_id, row.token, row.config)


def end_lease(row: Row) -> None:
    row.token += 1
    row.lease_until, row.wake_at, row.parked = time.time(), None, False


def run_info(row: Row) -> RunInfo:
    run, summary = row.run, row.summary
    return rules.run_info(
        run.run_id,
        run.agent,
        run.session,
        summary.status,
        row.created_at,
        row.updated_at,
        row.seq,
        row.wake_at,
        rules.pack_text(summary.blocked),
        rules.pack_text(summary.error_code),
        rules.pack_labels(run.labels),
        row.usage,
        row.queued,
        run.priority,
    )
