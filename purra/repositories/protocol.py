"""The interface of a store. A store keeps bytes and numbers, and need not decode an event."""

from collections.abc import Callable, Collection
from typing import Literal, Protocol, Self

from msgspec import Struct

from purra.core.journal.segments import Segment, Summary
from purra.core.values.pending import Pending
from purra.core.values.quotas import QuotaChange
from purra.core.values.snapshot import RunInfo, Status


class NewRun(Struct, frozen=True, kw_only=True):
    """A Run with its first `count` events, leased to its creator unless `lease_s` is None.

    Runs with the same `config` need the same Agent. All Runs of a session have the same `binding`.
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
    """`count` events to append, decided when the journal's last `seq` was `after`.

    The Run's owner passes its lease's `token`, and a `summary` only when the status or the pending
    items may have changed. A host's decision, such as an approval, has no token and always has a
    summary.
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
    """A Run's last `seq` and its status. `lease_left_s` is 0 when it has no live owner.

    `wake_in_s` is 0 unless the store has timers, and the Run is asleep and not yet due. Such a
    store also gives the last summary's `due_at`. A Run is `parked` by `join_session`.
    """

    seq: int
    status: Status
    lease_left_s: float
    wake_in_s: float = 0.0
    due_at: float | None = None
    parked: bool = False


class Lease(Struct, frozen=True):
    """The right to drive a Run. No two leases on a `run_id` share a token, even after a delete."""

    run_id: str
    token: int
    config: str


# Called with the Run's last `seq`, and the new segment if available. It must not block or raise.
Listener = Callable[[int, Segment | None], None]


class RunRepository(Protocol):
    """Journals, leases and sessions. Each method is atomic, and durable when it returns.

    A method whose caller is cancelled may still take effect. A fault of the store itself raises
    `storage_failed`. `purra.testing.RepositoryConformance` tests all of this.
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
        """A page of Runs, newest first. For the next page, pass the last `run_id` as `after`."""
        ...

    async def pending(self) -> list[Pending]:
        """Every item that waits for a person, oldest Run first."""
        ...

    async def delete(self, run_id: str) -> None:
        """Remove a Run that has ended and has nothing pending."""
        ...

    async def aclose(self) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *exc_info: object) -> None: ...

    # The rest is for the engine.

    async def create(self, run: NewRun) -> Lease | None:
        """Store a Run; None if its id is taken. Raises `session_conflict` or `session_busy`."""
        ...

    async def append(self, commit: Commit) -> bool:
        """Append the events to the journal. Return False, and append nothing, if they are stale.

        An owner's commit is stale if anything follows `after`, and raises `lease_lost` unless its
        token is current. A decision is stale only if a commit with a summary follows `after`, so a
        stream of deltas cannot starve it. A summary that is not "running" ends the lease.
        """
        ...

    async def read(self, run_id: str, after: int) -> list[Segment]:
        """The next page of segments with events past `after`, or [] if there are none."""
        ...

    async def head(self, run_id: str) -> Head:
        """The Run's `Head`. Raises `unknown_run`, as `append`, `history` and `delete` do."""
        ...

    async def history(self, run_id: str) -> list[bytes]:
        """The transcripts of its session's earlier Runs, from the last `whole` one on.

        A `whole` transcript may contain text from a Run that has since been deleted. A store may
        then give `b""` in its place, and the engine rebuilds the history from the Runs that remain.
        """
        ...

    async def claim(self, run_id: str, lease_s: float) -> Lease | None:
        """Lease a Run, if it is "running" and has no live owner."""
        ...

    async def claim_next(
        self, agent: str, lease_s: float, *, limit: int, skip_configs: Collection[str]
    ) -> list[Lease]:
        """Lease up to `limit` of the agent's claimable Runs, longest without an owner first.

        `skip_configs` may also hold the ids of Runs that are too new for the worker. A store may
        ignore those. Ours skip them, which leaves them free for a newer worker.
        """
        ...

    async def renew(self, lease: Lease, lease_s: float) -> None:
        """Extend the lease. Raises `lease_lost` if it was ended, or the Run claimed again."""
        ...

    async def release(self, lease: Lease) -> None:
        """End the lease, if it is still current."""
        ...

    def watch(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        """Call `listener` soon after each commit, by any process. Return a function that stops it.

        Notices may be merged or repeated. If `run_id` is None, they mean that some Run may have
        become free to claim.
        """
        ...
