"""The writes of one transaction, applied in memory to rows that the writer has locked."""

from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from purra.repositories import rules
from purra.repositories.listeners import UNKNOWN_SEQ
from purra.repositories.protocol import Commit, Lease, NewRun


class ClaimQuery(NamedTuple):
    """Which Runs a worker wants to claim."""

    agent: str
    skip_configs: tuple[str, ...]
    limit: int


class Row(Struct, kw_only=True):
    """The columns of `purra.runs` that a batch reads and writes."""

    run_id: str
    agent: str
    config: str
    session: str | None
    binding: str | None
    status: str = "running"
    seq: int
    summarised_at: int = 0
    token: int
    lease_until: float
    created_at: float
    updated_at: float
    whole: bool = False
    pending: bytes | None = None
    transcript: bytes | None = None
    wake_at: float | None = None
    sleep_token: int | None = None
    blocked: bytes | None = None


class Batch:
    """The rows that a transaction has loaded, and the changes to save.

    A method that raises a `PurraError` does so before it has changed anything.
    """

    def __init__(self, now: float, client_now: float, sessions: set[str]) -> None:
        self.now = now  # by the database's clock
        self.client_now = client_now  # by ours, read just before
        self.sessions = sessions  # the sessions that are locked
        self.rows: dict[str, Row] = {}
        self.latest: dict[str | None, Row] = {}  # each session's latest Run
        self.claimable: dict[ClaimQuery, list[str]] = {}
        self.changed: dict[str, Row] = {}
        self.segments: list[tuple[str, int, int, bytes]] = []
        self.deleted: set[str] = set()
        self.marked: set[str] = set()
        self.notices: dict[str | None, int] = {}

    def create(self, run: NewRun) -> Lease | None:
        if run.run_id in self.rows:
            return None
        if run.session is not None and (last := self.latest.get(run.session)):
            rules.check_session(run, last_id=last.run_id, binding=last.binding, status=last.status)
        row = Row(
            run_id=run.run_id,
            agent=run.agent,
            config=run.config,
            session=run.session,
            binding=run.binding,
            seq=run.count,
            token=rules.first_token(),
            lease_until=self.now + (run.lease_s or 0),
            created_at=run.at or self.now,
            updated_at=run.at or self.now,
        )
        self.rows[run.run_id] = self.changed[run.run_id] = self.latest[run.session] = row
        self.segments.append((run.run_id, 1, run.count, run.data))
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
        self.segments.append((row.run_id, row.seq + 1, row.seq + commit.count, commit.data))
        row.seq += commit.count
        row.updated_at = commit.at or self.now
        if row.sleep_token == row.token:  # nobody holds that token, so this is a host's decision
            self._replace_lease(row, 0)
        if summary := commit.summary:
            row.status, row.pending = summary.status, summary.pending or None
            row.transcript, row.whole = summary.transcript, summary.whole
            row.summarised_at = row.seq
            row.blocked = rules.pack_text(summary.blocked)
            if summary.config is not None:
                row.config = summary.config
            if summary.status != "running":
                self._replace_lease(row, 0)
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

    def delete(self, run_id: str) -> None:
        """Delete a Run. It stays in `rows`, so its id cannot be reused until the next batch."""
        row = self._row(run_id)
        # The Run was created after the sessions were locked, so this call counts as coming first.
        if row.session is not None and row.session not in self.sessions:
            raise rules.unknown_run(run_id)
        rules.check_deletable(run_id, status=row.status, pending=row.pending)
        self.deleted.add(run_id)
        self.notices[run_id] = UNKNOWN_SEQ

    def mark_follows_deleted(self, run_id: str) -> None:
        self.marked.add(self._row(run_id).run_id)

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
