"""The in-memory store, which lasts as long as its process."""

import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from heapq import nsmallest
from itertools import count, islice
from typing import Self

from msgspec import Struct

from purra.core.journal.segments import Segment, Summary
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunInfo, Status
from purra.process import fork
from purra.repositories import rules
from purra.repositories.listeners import Listeners
from purra.repositories.protocol import Commit, Head, Lease, Listener, NewRun


class _Row(Struct):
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

    @property
    def seq(self) -> int:
        return self.segments[-1].last


class MemoryRepository:
    """Keeps Runs in memory until they are deleted. Use it from one event loop at a time."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._running: dict[str, _Row] = {}
        self._sessions: dict[str, list[_Row]] = {}
        self._numbers = count()
        self._listeners = Listeners()
        fork.register(self)

    async def list_runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        session: str | None = None,
        prefix: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunInfo]:
        rules.check_listing(status, limit)
        below = float("inf") if after is None else self._row(after).number
        rows: Iterable[_Row] = (
            reversed(self._rows.values())
            if session is None
            else reversed(self._sessions.get(session, []))
        )
        matches = (
            row
            for row in rows
            if row.number < below
            and status in (None, row.summary.status)
            and agent in (None, row.run.agent)
            and row.run.run_id.startswith(prefix or "")
        )
        return [_info(row) for row in islice(matches, min(limit, len(self._rows)))]

    async def pending(self) -> list[Pending]:
        rows = self._rows.items()
        return rules.decode_pending((id, r.summary.pending) for id, r in rows if r.summary.pending)

    async def delete(self, run_id: str) -> None:
        row = self._row(run_id)
        rules.check_deletable(run_id, status=row.summary.status, pending=row.summary.pending)
        del self._rows[run_id]
        if (session := row.run.session) is not None:
            rows = self._sessions[session]
            place = bisect_right(rows, row.number, key=lambda it: it.number)
            for later in rows[place:]:
                later.follows_deleted = True
            del rows[place - 1]
            if not rows:
                del self._sessions[session]

    async def aclose(self) -> None:
        """There is nothing to release, so the Runs stay readable."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def create(self, run: NewRun) -> Lease | None:
        if run.run_id in self._rows:
            return None
        now = time.time()
        first = Segment(1, run.count, run.data)
        at, lease_until = run.at or now, now + (run.lease_s or 0)
        number, token = next(self._numbers), rules.first_token()
        row = _Row(run, number, [first], at, at, lease_until, token, run.config)
        if run.session is not None:
            for last in self._sessions.get(run.session, [])[-1:]:
                rules.check_session(
                    run,
                    last_id=last.run.run_id,
                    binding=last.run.binding,
                    status=last.summary.status,
                )
            self._sessions.setdefault(run.session, []).append(row)
        self._rows[run.run_id] = self._running[run.run_id] = row
        if run.lease_s is None:
            self._listeners.notify(None)
        return Lease(run.run_id, row.token, run.config)

    async def append(self, commit: Commit) -> bool:
        row = self._row(commit.run_id)
        seq = row.seq
        if not rules.is_current(commit, seq=seq, summarised_at=row.summarised_at, token=row.token):
            return False
        last = seq + commit.count
        row.segments.append(Segment(seq + 1, last, commit.data))
        row.updated_at = commit.at or time.time()
        if commit.summary:
            row.summary, row.summarised_at = commit.summary, last
            if commit.summary.config is not None:
                row.config = commit.summary.config
            if commit.summary.status == "running":
                self._running[commit.run_id] = row
            else:
                self._running.pop(commit.run_id, None)
                _end_lease(row)
        if row.wake_at is not None:  # nobody holds its token, so this is a host's decision
            _end_lease(row)
        self._listeners.notify_commit(commit, last)
        return True

    async def read(self, run_id: str, after: int) -> list[Segment]:
        segments = self._rows[run_id].segments if run_id in self._rows else []
        start = stop = bisect_right(segments, after, key=lambda segment: segment.last)
        size = 0
        while stop < len(segments) and size < rules.PAGE_BYTES:
            size += len(segments[stop].data)
            stop += 1
        return segments[start:stop]

    async def head(self, run_id: str) -> Head:
        row = self._row(run_id)
        return rules.head(row.seq, row.summary.status, row.lease_until - time.time(), row.wake_at)

    async def history(self, run_id: str) -> list[bytes]:
        row = self._row(run_id)
        transcripts = []
        for earlier in reversed(self._sessions.get(row.run.session or "", [])):
            if earlier.number < row.number and earlier.summary.transcript is not None:
                withheld = earlier.summary.whole and earlier.follows_deleted
                transcripts.append(b"" if withheld else earlier.summary.transcript)
                if earlier.summary.whole:
                    break
        return transcripts[::-1]

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        row = self._running.get(run_id)
        return _lease(row, lease_s) if row and row.lease_until <= time.time() else None

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        now = time.time()
        free = (
            row
            for row in self._running.values()
            if row.lease_until <= now
            and row.run.agent == agent
            and row.config not in skip_configs
            and row.run.run_id not in skip_configs
        )
        return [_lease(row, lease_s) for row in nsmallest(limit, free, lambda r: r.lease_until)]

    async def renew(self, lease: Lease, lease_s: float) -> None:
        row = self._rows.get(lease.run_id)
        if row is None or row.token != lease.token:
            raise rules.lease_lost(lease.run_id)
        row.lease_until = time.time() + lease_s

    async def release(self, lease: Lease) -> None:
        row = self._rows.get(lease.run_id)
        if row and row.token == lease.token:
            _end_lease(row)
            self._listeners.notify(lease.run_id)
            self._listeners.notify(None)

    async def put_to_sleep(self, lease: Lease, *, seq: int, until: float) -> bool:
        row = self._rows.get(lease.run_id)
        if row is None or row.token != lease.token:
            raise rules.lease_lost(lease.run_id)
        if row.seq != seq:
            return False
        _end_lease(row)
        row.lease_until, row.wake_at = max(row.lease_until, until), until
        self._listeners.notify(lease.run_id)
        return True

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        return self._listeners.add(run_id, listener)

    def _after_fork(self) -> None:
        """Drop the listeners, which would wake tasks on the parent's loop."""
        fork.keep(self._listeners)
        self._listeners = Listeners()

    async def _follows_deleted(self, run_id: str) -> bool:
        return self._row(run_id).follows_deleted

    async def _mark_follows_deleted(self, run_id: str) -> None:
        self._row(run_id).follows_deleted = True

    def _row(self, run_id: str) -> _Row:
        if row := self._rows.get(run_id):
            return row
        raise rules.unknown_run(run_id)


def _lease(row: _Row, lease_s: float) -> Lease:
    row.token += 1
    row.lease_until, row.wake_at = time.time() + lease_s, None
    return Lease(row.run.run_id, row.token, row.config)


def _end_lease(row: _Row) -> None:
    row.token += 1
    row.lease_until, row.wake_at = time.time(), None


def _info(row: _Row) -> RunInfo:
    names = row.run.run_id, row.run.agent, row.run.session
    times = row.created_at, row.updated_at
    status, blocked = row.summary.status, rules.pack_text(row.summary.blocked)
    return rules.run_info(*names, status, *times, row.seq, row.wake_at, blocked)
