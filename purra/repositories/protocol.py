"""The interface of a store. A store keeps bytes and numbers, and need not decode an event."""

from collections.abc import Callable, Collection
from typing import Literal, Protocol, Self

from msgspec import Struct

from purra.core.journal.segments import Segment, Summary
from purra.core.values.pending import Pending
from purra.core.values.quotas import QuotaChange
from purra.core.values.snapshot import RunInfo, Status


class NewRun(Struct, frozen=True, kw_only=True):
    """The argument of `RunRepository.create`: a Run, with its first `count` events in `data`.

    The Run is leased to its creator, unless `lease_s` is None. Runs with the same `config` need the
    same Agent. All Runs of a session must have the same `binding`. `at` is the Unix time to record
    as `created_at`, and None means now.

    The fields from `labels` on keep their defaults unless the repository implements
    `SupportsLabels`, `SupportsPriorities` or `SupportsQueues`.
    """

    run_id: str
    agent: str
    config: str
    session: str | None
    binding: str | None
    count: int
    data: bytes
    lease_s: float | None
    # The Unix time to record as `created_at`, when copying a Run. None means now.
    at: float | None = None

    # The rest keep their defaults, unless the store has the protocol that each belongs to.

    # `SupportsLabels` and `SupportsPriorities`.
    labels: dict[str, str] = {}
    priority: int = 0
    # `SupportsQueues`.
    entry: Literal["now", "queue", "later"] = "now"
    max_queued: int | None = None
    key: str | None = None


class Commit(Struct, frozen=True, gc=False):
    """The argument of `RunRepository.append`: `count` events, encoded in `data`.

    `after` is the last `seq` that the writer had seen. The Run's owner passes its lease's `token`,
    and a `summary` only when the status or the pending items may have changed. A decision, such as
    an approval, has no token and always has a summary.

    `at` is the Unix time to record as `updated_at`, and None means now. `key` is for
    `SupportsQueues`, and `quota_changes` for `SupportsQuotas`.
    """

    run_id: str
    after: int
    count: int
    data: bytes
    token: int | None
    summary: Summary | None
    # The Unix time to record as `updated_at`, when copying a Run. None means now.
    at: float | None = None
    # The key of a message that it adds to a session, only for a store that `SupportsQueues`.
    key: str | None = None
    # Only for a store that `SupportsQuotas`.
    quota_changes: tuple[QuotaChange, ...] = ()


class Head(Struct, frozen=True, gc=False):
    """What `RunRepository.head` returns: the `seq` of a Run's last event, and its status.

    `lease_left_s` is 0 if nobody holds its lease. With `SupportsTimers`, `wake_in_s` is the time
    until a sleeping Run is due, and `due_at` is that of its last `Summary`. `parked` is set by
    `SupportsQueues.join_session`.
    """

    seq: int
    status: Status
    lease_left_s: float
    wake_in_s: float = 0.0
    due_at: float | None = None
    parked: bool = False


class Lease(Struct, frozen=True):
    """One process's exclusive right to execute a Run, which expires unless it is renewed.

    `token` is a fencing token: no two leases on a `run_id` share one, even after a delete. `config`
    is the Run's, as in `NewRun`.
    """

    run_id: str
    token: int
    config: str


# Called with the Run's last `seq`, and the new segment if available. It must not block or raise.
Listener = Callable[[int, Segment | None], None]


class RunRepository(Protocol):
    """The interface of a store for Runs. Implement it to use a database of your own.

    Applications call `list_runs`, `pending`, `delete` and `aclose`. The other methods are for Purra
    itself. See `docs/repositories.md`.

    Each method is atomic, and durable when it returns. A method whose caller is cancelled may still
    take effect. A fault of the store raises `storage_failed`. `purra.testing.RepositoryConformance`
    tests an implementation.
    """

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
        """Return a page of the Runs that match all of the filters, newest first.

        `prefix` matches the start of the id. For the next page, pass the last `run_id` as `after`.
        """
        ...

    async def pending(self) -> list[Pending]:
        """Return the items that all Runs are waiting for, such as approvals, oldest Run first."""
        ...

    async def delete(self, run_id: str) -> None:
        """Delete a Run that has ended.

        Raises `unknown_run`, `run_active` if the Run has not ended, or `outcome_uncertain` if it
        has an uncertain write.
        """
        ...

    async def aclose(self) -> None:
        """Release the repository's connections and files. Close the Agents that use it first."""
        ...

    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *exc_info: object) -> None: ...

    # The rest is for the engine.

    async def create(self, run: NewRun) -> Lease | None:
        """Store a new Run, and return its lease. Return None if its id is taken.

        Raises `session_conflict` if its session has another `binding`, and `session_busy` if the
        session has an active Run.
        """
        ...

    async def append(self, commit: Commit) -> bool:
        """Append events to a Run's journal. Return False, and append nothing, if they are stale.

        An owner's commit is stale if any event follows `commit.after`, and raises `lease_lost`
        unless its token is current. A decision is stale only if a commit with a summary follows, so
        that streaming cannot starve it. A summary whose status is not "running" ends the lease.
        """
        ...

    async def read(self, run_id: str, after: int) -> list[Segment]:
        """Return the next page of segments with events past the `seq` `after`, or [] if none."""
        ...

    async def head(self, run_id: str) -> Head:
        """Return the Run's `Head`. Raises `unknown_run`, as `append`, `history` and `delete` do."""
        ...

    async def history(self, run_id: str) -> list[bytes]:
        """Return the transcripts of the earlier Runs in its session, from the last `whole` one on.

        A `whole` transcript may contain text from a Run that has since been deleted. A store may
        then return `b""` in its place, and Purra rebuilds the history from the remaining Runs.
        """
        ...

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        """Lease a Run for `lease_s`. Return None if it is not "running", or is already leased."""
        ...

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        """Lease up to `limit` of the agent's claimable Runs, those that have waited longest first.

        Leave out the Runs whose `config` is in `skip_configs`. It may also hold the ids of Runs
        that are too new for this worker. Skipping those is optional, and leaves them to a newer
        worker.
        """
        ...

    async def renew(self, lease: Lease, lease_s: float) -> None:
        """Extend the lease. Raises `lease_lost` if it was ended, or the Run was claimed again."""
        ...

    async def release(self, lease: Lease) -> None:
        """End the lease, if it is still current."""
        ...

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        """Call `listener` soon after each commit by any process. Return a function to unsubscribe.

        The listener gets the Run's last `seq`, and the new segment if it is available. Calls may be
        merged or repeated. If `run_id` is None, a call means that some Run may be free to claim.
        """
        ...
