"""The optional interface of a store whose sessions have a queue."""

from typing import Protocol

from purra.core.values.snapshot import RunInfo
from purra.repositories.protocol import Lease


class SupportsQueues(Protocol):
    """The optional interface of a repository in which Runs can queue for a busy session.

    One Run at a time *holds* a session. When it ends, the first Run in the queue becomes the
    holder, in the same commit. The order of holders is the order of `history`, and decides which
    Runs are "later" when one is deleted. `NewRun.entry` says how a Run joins:

    - "now": it holds the session, or else `create` raises `session_busy`.
    - "queue": it holds the session if that is free, and otherwise goes to the back of the queue. If
      `max_queued` Runs are there already, `create` raises `limit_exceeded`.
    - "later": it stays outside until `join_session`, and keeps no other Run waiting.

    Each is created with its lease, like any Run. A Run that ends leaves the queue, and adds nothing
    to `history` if it never held the session.

    A session remembers each `NewRun.key` and `Commit.key` until that Run is deleted. For a repeated
    key, `create` returns None and `append` returns False. `create` checks the binding, then the
    key, and then the entry. A Run with no session has no keys.

    `purra.testing.QueueConformance` tests an implementation.
    """

    @property
    def supports_queues(self) -> bool:
        """Always True. Purra checks it to detect this interface."""
        ...

    async def join_session(self, lease: Lease, *, seq: int) -> bool:
        """Add the Run to its session, even if the queue is full. Return whether it is the holder.

        If it is not, its lease ends and it is *parked*: nobody can claim it until it holds the
        session, or a decision is appended. Its `Head` says so, and has no `lease_left_s`. If the
        journal's last event is no longer `seq`, the lease ends but the Run is not parked. Raises
        `lease_lost` unless the lease is current.
        """
        ...

    async def list_holders(
        self, session: str, *, limit: int = 100, after: str | None = None
    ) -> list[RunInfo]:
        """Return a page of the Runs that have held the session, the latest holder first."""
        ...

    async def list_queued(self, session: str) -> list[RunInfo]:
        """Return the Runs in the session's queue, in the order in which they will start."""
        ...

    async def find_message(self, session: str, key: str) -> str | None:
        """Return the id of the Run that received the message with this key, or None."""
        ...
