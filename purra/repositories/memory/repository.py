"""`MemoryRepository`: the shortest example of a store."""

import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from heapq import nsmallest
from itertools import count, islice
from typing import Self

from purra.core.journal.segments import Segment, Summary
from purra.core.values.labels import check_labels
from purra.core.values.pending import Pending
from purra.core.values.quotas import Quota, QuotaChange, QuotaUsage
from purra.core.values.snapshot import ENDED, RunInfo, Status
from purra.process import fork
from purra.repositories import copies, ledger, pruner, rules
from purra.repositories.listeners import Listeners
from purra.repositories.memory import deleting
from purra.repositories.memory.quotas import Quotas
from purra.repositories.memory.rows import Row, Session, end_lease, new_lease, run_info
from purra.repositories.protocol import Commit, Head, Lease, Listener, NewRun


class MemoryRepository:
    """Stores Runs in memory, so they are lost when the process ends. It is an Agent's default.

    Runs are kept until you delete them. Use it from one event loop at a time.
    """

    supports_timers = supports_labels = supports_priorities = supports_queues = supports_quotas = (
        True
    )
    supports_pruning = _keeps_marks = True

    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}
        self._running: dict[str, Row] = {}
        self._marked: dict[str, Row] = {}  # those that have no session
        self._due: dict[str, float] = {}
        self._sessions: dict[str | None, Session] = {}
        self._quotas = Quotas()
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
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
    ) -> list[RunInfo]:
        rules.check_listing(status, limit)
        wanted, earliest = check_labels(labels).items(), rules.earliest(since)
        below = float("inf") if after is None else self._row(after).number
        rows: Iterable[Row] = (
            reversed(self._rows.values())
            if session is None
            else reversed(self._session_named(session).rows)
        )
        matches = (
            row
            for row in rows
            if row.number < below
            and status in (None, row.summary.status)
            and agent in (None, row.run.agent)
            and row.run.run_id.startswith(prefix or "")
            and wanted <= row.run.labels.items()
            and (earliest is None or row.created_at >= earliest)
        )
        return [run_info(row) for row in islice(matches, min(limit, len(self._rows)))]

    async def pending(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: Pending | None = None,
    ) -> list[Pending]:
        wanted = rules.check_pending(labels, limit, after).items()

        async def find(start: int, most: int | None) -> list[tuple[int, str, bytes]]:
            return [
                (row.number, run_id, row.summary.pending)
                for run_id, row in self._rows.items()
                if row.summary.pending and row.number >= start and wanted <= row.run.labels.items()
            ][:most]

        last = self._rows.get(after.run_id) if after else None
        its_run = (last.number, last.created_at) if last else None
        return await rules.pending_page(find, limit, after, its_run)

    async def delete(self, run_id: str) -> None:
        async def attempt(followers: copies.Followers) -> bool:
            row = self._row(run_id)
            rules.check_deletable(run_id, status=row.summary.status, pending=row.summary.pending)
            later = self._session_named(row.run.session).after(row)
            self._remove(row)
            for it in {*later, *map(self._row, followers.run_ids)}:
                self._mark(it)
                deleting.erase_copies(it, self._rows)
            return True  # nothing has waited since they were found

        read = partial(MemoryRepository.read, self)  # a subclass's own may wait
        await copies.delete(deleting.Journals(self._rows, self._marked, read), run_id, attempt)

    async def prune(
        self,
        *,
        older_than_s: float,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Delete old Runs, and return their number. See `SupportsPruning`."""
        wanted = pruner.check_arguments(older_than_s, labels, dry_run, on_progress)
        cutoff = time.time() - older_than_s
        store = deleting.Pruning(self._rows, self._sessions, self._remove, cutoff, wanted)
        return await pruner.prune(store, dry_run=dry_run, on_progress=on_progress)

    async def aclose(self) -> None:
        """Do nothing, since there is nothing to release. The Runs stay readable."""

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
        row = Row(run, number, [first], at, at, lease_until, token, run.config)
        if run.session is not None and not self._add_to_session(row):
            return None
        self._rows[run.run_id] = self._running[run.run_id] = row
        if run.lease_s is None:
            self._listeners.notify(None)
        return Lease(run.run_id, row.token, run.config)

    async def append(self, commit: Commit) -> bool:
        row = self._row(commit.run_id)
        seq = row.seq
        if not rules.is_current(commit, seq=seq, summarised_at=row.summarised_at, token=row.token):
            return False
        if commit.key is not None and (session := self._sessions.get(row.run.session)):
            if commit.key in session.keys:
                return False
            session.add_key(commit.key, row)
        if commit.quota_changes:
            self._quotas.change(commit.quota_changes)
        last = seq + commit.count
        row.segments.append(Segment(seq + 1, last, commit.data))
        row.updated_at = commit.at or time.time()
        promoted = self._keep_summary(row, commit.summary) if commit.summary else None
        if row.wake_at is not None or row.parked:  # nobody holds its token, so this is a decision
            end_lease(row)
        if row.follows_deleted and commit.summary and commit.summary.status in ENDED:
            deleting.erase_copies(row, self._rows)
        self._listeners.notify_commit(commit, last)
        if promoted:
            self._listeners.notify_free(promoted.run.run_id)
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
        summary, left_s = row.summary, row.lease_until - time.time()
        return rules.head(row.seq, summary.status, left_s, row.wake_at, summary.due_at, row.parked)

    async def history(self, run_id: str) -> list[bytes]:
        row = self._row(run_id)
        transcripts = []
        for earlier in self._session_named(row.run.session).before(row.position):
            if earlier.summary.transcript is not None:
                withheld = earlier.summary.whole and earlier.follows_deleted
                transcripts.append(b"" if withheld else earlier.summary.transcript)
                if earlier.summary.whole:
                    break
        return transcripts[::-1]

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        row = self._running.get(run_id)
        return new_lease(row, lease_s) if row and row.lease_until <= time.time() else None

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
        first = nsmallest(limit, free, lambda row: (-row.run.priority, row.lease_until))
        return [new_lease(row, lease_s) for row in first]

    async def renew(self, lease: Lease, lease_s: float) -> None:
        self._leased_row(lease).lease_until = time.time() + lease_s

    async def release(self, lease: Lease) -> None:
        row = self._rows.get(lease.run_id)
        if row and row.token == lease.token:
            end_lease(row)
            self._listeners.notify_free(lease.run_id)

    async def put_to_sleep(self, lease: Lease, *, seq: int, until: float) -> bool:
        row = self._leased_row(lease)
        if row.seq != seq:
            return False
        end_lease(row)
        row.lease_until, row.wake_at = max(row.lease_until, until), until
        self._listeners.notify(lease.run_id)
        return True

    async def list_due(
        self, agent: str, *, until: float, limit: int, skip: Collection[str] = ()
    ) -> list[str]:
        due = (
            run_id
            for run_id, due_at in self._due.items()
            if due_at <= until and self._rows[run_id].run.agent == agent and run_id not in skip
        )
        return nsmallest(limit, due, self._due.__getitem__)

    async def join_session(self, lease: Lease, *, seq: int) -> bool:
        row = self._leased_row(lease)
        session = self._sessions.get(row.run.session)
        if session and not row.position and not row.queued:
            session.enter(row)
        if not row.queued:
            return True
        end_lease(row)
        if row.seq == seq:
            row.lease_until, row.parked = rules.LAST_DAY, True
            self._listeners.notify(lease.run_id)
        else:
            self._listeners.notify_free(lease.run_id)
        return False

    async def list_holders(
        self, session: str, *, limit: int = 100, after: str | None = None
    ) -> list[RunInfo]:
        rules.check_listing(None, limit)
        last = None if after is None else self._row(after)
        if last and last.run.session != session:
            return []
        rows = self._session_named(session).before(last.position if last else float("inf"))
        return [run_info(row) for row in islice(rows, min(limit, len(self._rows)))]

    async def list_queued(self, session: str) -> list[RunInfo]:
        return [run_info(row) for row in self._session_named(session).queue]

    async def find_message(self, session: str, key: str) -> str | None:
        return self._session_named(session).keys.get(key)

    async def quota_usage(self, quota: Quota, *, at: datetime | None = None) -> QuotaUsage:
        return self._quotas.usage(ledger.asked_period(quota, at))

    async def list_quotas(self) -> list[QuotaUsage]:
        return self._quotas.usages()

    async def change_quotas(self, changes: Sequence[QuotaChange]) -> None:
        self._quotas.change(changes)

    async def is_reserved(self, run_id: str, attempt: int) -> bool:
        return self._quotas.is_reserved(run_id, attempt)

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        return self._listeners.add(run_id, listener)

    def _after_fork(self) -> None:
        """Drop the listeners, which would wake tasks on the parent's loop."""
        fork.keep(self._listeners)
        self._listeners = Listeners()

    async def _follows_deleted(self, run_id: str) -> bool:
        return self._row(run_id).follows_deleted

    async def _mark_follows_deleted(self, run_id: str) -> None:
        self._mark(self._row(run_id))

    async def _scrub(self) -> None:
        """There is no file."""

    def _mark(self, row: Row) -> None:
        row.follows_deleted = True
        if row.run.session is None:
            self._marked[row.run.run_id] = row

    def _remove(self, row: Row) -> None:
        del self._rows[row.run.run_id]
        self._marked.pop(row.run.run_id, None)
        self._quotas.settle_run(row.run.run_id)
        if session := self._sessions.get(row.run.session):
            session.remove(row)
            if not session.rows:
                del self._sessions[row.run.session]

    def _row(self, run_id: str) -> Row:
        if row := self._rows.get(run_id):
            return row
        raise rules.unknown_run(run_id)

    def _leased_row(self, lease: Lease) -> Row:
        row = self._rows.get(lease.run_id)
        if row is None or row.token != lease.token:
            raise rules.lease_lost(lease.run_id)
        return row

    def _session_named(self, name: str | None) -> Session:
        return self._sessions.get(name) or Session()

    def _add_to_session(self, row: Row) -> bool:
        """False if the session has seen the new Run's key."""
        run, session = row.run, self._session_named(row.run.session)
        if session.rows:
            rules.check_binding(run, session.rows[-1].run.binding)
        if run.key in session.keys:
            return False
        if holder := session.holder:
            status, queued = holder.summary.status, len(session.queue)
            rules.check_entry(run, holder=holder.run.run_id, status=status, queued=queued)
        self._sessions[run.session] = session
        session.rows.append(row)
        if run.key is not None:
            session.add_key(run.key, row)
        if run.entry != "later":
            session.enter(row)
        return True

    def _keep_summary(self, row: Row, summary: Summary) -> Row | None:
        """Keep a Run's new summary. Return the Run that now holds its session in its place."""
        run_id = row.run.run_id
        row.summary, row.summarised_at = summary, row.seq
        row.usage = rules.pack_usage(summary.usage) or row.usage
        if summary.config is not None:
            row.config = summary.config
        if summary.status == "waiting" and summary.due_at is not None:
            self._due[run_id] = summary.due_at
        else:
            self._due.pop(run_id, None)
        if summary.status == "running":
            self._running[run_id] = row
            return None
        self._running.pop(run_id, None)
        end_lease(row)
        return self._session_named(row.run.session).leave(row) if summary.status in ENDED else None
