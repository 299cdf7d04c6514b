"""The writes of one transaction, applied in memory to rows that the writer has locked."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from purra.core.journal.segments import Summary
from purra.core.values.quotas import QuotaChange, Settlement
from purra.core.values.snapshot import ENDED
from purra.repositories import agent_specs, columns, copies, ledger, rules
from purra.repositories.listeners import UNKNOWN_SEQ
from purra.repositories.postgres.rows import Row, Session
from purra.repositories.protocol import Commit, Lease, NewRun


class ClaimQuery(NamedTuple):
    """Which Runs a worker wants to claim."""

    agent: str
    skip_configs: tuple[str, ...]
    limit: int


class Batch:
    """The rows that a transaction has loaded, and the changes to save.

    A method that raises a `PurraError` does so before it has made the change that it refuses.
    """

    def __init__(self, now: float, client_now: float) -> None:
        self.now = now  # by the database's clock
        self.client_now = client_now  # by ours, read just before
        self.rows: dict[str, Row] = {}
        self.sessions: dict[str | None, Session] = {}  # those that are locked, and have a Run
        self.seen_keys: set[tuple[str | None, str | None]] = set()
        self.claimable: dict[ClaimQuery, list[str]] = {}
        self.changed: dict[str, Row] = {}
        self.segments: list[tuple[str, int, int, bytes]] = []
        self.specs: dict[bytes, bytes] = {}
        self.keys: list[tuple[str, str, str]] = []
        self.quota_changes: list[QuotaChange] = []
        self.deleted: set[str] = set()
        self.followers: set[str] = set()  # those of the deleted Runs
        self.to_erase: set[str] = set()
        self.promoted: list[str] = []
        self.notices: dict[str | None, int] = {}

    def create(self, run: NewRun) -> Lease | None:
        if run.run_id in self.rows:
            return None
        session = self.sessions.get(run.session) or Session(run.binding)
        self._advance(session)
        binding = columns.next_binding(run, session.binding)
        if (run.session, run.key) in self.seen_keys:
            return None
        if holder := session.holder(self.rows):
            queued = len(session.queue)
            rules.check_entry(run, holder=holder.run_id, status=holder.status, queued=queued)
        row = self._add_row(run, binding)
        if run.session is not None:
            self.sessions[run.session], session.binding = session, binding
            self._add_key(row, run.key)
            if run.entry != "later":
                self._enter(session, row)
        data, spec = agent_specs.split(run.data)
        if spec:
            row.spec, self.specs[spec.digest] = spec
        self.segments.append((run.run_id, 1, run.count, data))
        if run.lease_s is None:
            self.notices[None] = UNKNOWN_SEQ
        return Lease(run.run_id, row.token, run.config)

    def append(self, commit: Commit) -> int | None:
        """Return the new last `seq`, or None if the commit is stale."""
        row = self._row(commit.run_id)
        if not rules.is_current(
            commit, seq=row.seq, summarised_at=row.summarised_at, token=row.token
        ):
            return None
        if commit.key is not None and (row.session, commit.key) in self.seen_keys:
            return None
        self._add_key(row, commit.key)
        self.quota_changes += commit.quota_changes
        self.segments.append((row.run_id, row.seq + 1, row.seq + commit.count, commit.data))
        row.seq += commit.count
        row.updated_at = commit.at or self.now
        if row.sleep_token == row.token:  # nobody holds that token, so this is a host's decision
            self._replace_lease(row, 0)
        if commit.summary:
            self._summarise(row, commit.summary)
        self.changed[row.run_id] = row
        self.notices[row.run_id] = max(row.seq, self.notices.get(row.run_id, 0))
        if commit.token is None:
            self.notices[None] = UNKNOWN_SEQ
        return row.seq

    def claim(self, run_id: str, lease_s: float) -> Lease | None:
        row = self.rows.get(run_id)
        if row is None or row.status != "running" or row.lease_until > self.now:
            return None
        self._replace_lease(row, lease_s)
        return Lease(run_id, row.token, row.config)

    def claim_next(self, claim_query: ClaimQuery, lease_s: float) -> list[Lease]:
        leases = (self.claim(run_id, lease_s) for run_id in self.claimable[claim_query])
        return list(islice(filter(None, leases), claim_query.limit))

    def renew(self, lease: Lease, lease_s: float) -> None:
        row = self._leased_row(lease)
        row.lease_until = self.now + lease_s
        self.changed[row.run_id] = row

    def release(self, lease: Lease) -> None:
        if (row := self.rows.get(lease.run_id)) and row.token == lease.token:
            self._replace_lease(row, 0)
            self.notices[row.run_id] = self.notices[None] = UNKNOWN_SEQ

    def put_to_sleep(self, lease: Lease, seq: int, until: float) -> bool:
        row = self._leased_row(lease)
        if row.seq != seq:
            return False
        self._replace_lease(row, max(0.0, until - self.client_now))
        row.wake_at, row.sleep_token = until, row.token
        self.notices[row.run_id] = UNKNOWN_SEQ
        return True

    def join_session(self, lease: Lease, seq: int) -> bool:
        row = self._leased_row(lease)
        if row.position == 0:
            self._advance(session := self.sessions[row.session])
            if row.ticket is None:
                self._enter(session, row)
        if row.position != 0:
            return True
        if row.seq != seq:
            self.release(lease)
            return False
        self._replace_lease(row, 0)
        row.lease_until, row.sleep_token = rules.LAST_DAY, row.token
        self.notices[row.run_id] = UNKNOWN_SEQ
        return False

    def delete(self, run_id: str, followers: copies.Followers) -> bool:
        """Delete a Run, unless its `followers` are out of date.

        It stays in `rows`, so its id cannot be reused until the next batch.
        """
        row = self._row(run_id)
        rules.check_deletable(run_id, status=row.status, pending=row.pending)
        for searched, read_to in followers.read_to.items():
            if (
                not (it := self.rows.get(searched))
                or copies.ended_seq(it.status, it.seq) != read_to
            ):
                return False
        self.deleted.add(run_id)
        self.followers.update(followers.run_ids)
        self.notices[run_id] = UNKNOWN_SEQ
        return True

    def settle_deleted(self, stored: Iterable[ledger.Call]) -> None:
        """Settle the deleted Runs' reservations: those that are `stored`, and any of this batch."""
        self.quota_changes += [
            Settlement(run_id=run_id, attempt=attempt, charge=None)
            for run_id, attempt in ledger.calls_in(self.quota_changes).union(stored)
            if run_id in self.deleted
        ]

    def mark_follows_deleted(self, run_id: str) -> None:
        row = self.changed[run_id] = self._row(run_id)
        row.follows_deleted = True

    def _add_row(self, run: NewRun, binding: str | None) -> Row:
        row = self.rows[run.run_id] = self.changed[run.run_id] = Row(
            run_id=run.run_id,
            agent=run.agent,
            config=run.config,
            session=run.session,
            binding=binding,
            seq=run.count,
            token=rules.first_token(),
            lease_until=self.now + (run.lease_s or 0),
            created_at=run.at or self.now,
            updated_at=run.at or self.now,
            priority=run.priority,
            position=None if run.session is None else 0,
            labels=rules.pack_labels(run.labels),
        )
        return row

    def _add_key(self, row: Row, key: str | None) -> None:
        if row.session is not None and key is not None:
            self.seen_keys.add((row.session, key))
            self.keys.append((row.session, key, row.run_id))

    def _summarise(self, row: Row, summary: Summary) -> None:
        was_queued = row.is_queued
        row.status, row.pending = summary.status, summary.pending or None
        if row.position != 0:  # or else 0.1 would take it for history
            row.transcript, row.whole = summary.transcript, summary.whole
        row.summarised_at, row.due_at = row.seq, summary.due_at
        row.blocked = rules.pack_text(summary.blocked)
        row.error_code = rules.pack_text(summary.error_code)
        row.usage = rules.pack_usage(summary.usage) or row.usage
        if summary.config is not None:
            row.config = summary.config
        if summary.status != "running":
            self._replace_lease(row, 0)
        if summary.status in ENDED and row.follows_deleted:
            self.to_erase.add(row.run_id)
        if summary.status in ENDED and (session := self.sessions.get(row.session)):
            if was_queued:
                session.queue.remove(row.run_id)
            self._advance(session)

    def _enter(self, session: Session, row: Row) -> None:
        """Give a Run the session if that is free, and otherwise the last place in the queue."""
        self.changed[row.run_id] = row
        if not (holder := session.holder(self.rows)):
            session.give_to(row)
            return
        session.enqueue(row)
        if not holder.has_queue:
            holder.has_queue = True
            self.changed[holder.run_id] = holder

    def _advance(self, session: Session) -> None:
        """Give a free session to the first in its queue."""
        if session.queue and not session.holder(self.rows):
            session.give_to(row := self.rows[session.queue.pop(0)])
            if row.is_parked:
                self._replace_lease(row, 0)
            self.changed[row.run_id] = row
            self.promoted.append(row.run_id)
            self.notices[row.run_id] = self.notices[None] = UNKNOWN_SEQ

    def _row(self, run_id: str) -> Row:
        if run_id not in self.rows or run_id in self.deleted:
            raise rules.unknown_run(run_id)
        return self.rows[run_id]

    def _leased_row(self, lease: Lease) -> Row:
        row = self.rows.get(lease.run_id)
        if row is None or row.token != lease.token:
            raise rules.lease_lost(lease.run_id)
        return row

    def _replace_lease(self, row: Row, lease_s: float) -> None:
        row.token += 1
        row.wake_at = row.sleep_token = None
        row.lease_until = self.now + lease_s
        self.changed[row.run_id] = row
