"""A driver's calls to the store, which are retried for as long as its lease lasts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from purra.core.machine.state import History, Tree
from purra.core.values.errors import PurraError
from purra.engine import journals
from purra.engine.activities.jobs import Jobs
from purra.engine.late_reports import UnstartedClaim
from purra.engine.lease import HeldLease
from purra.engine.outages import Outages, is_transient
from purra.engine.recent_states import RecentStates
from purra.repositories.protocol import Commit, RunRepository

T = TypeVar("T")

_log = logging.getLogger("purra")

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.25
# Any time that a call takes beyond this is counted as an outage.
_ORDINARY_CALL_S = 0.1


class RetryingStore:
    """Wraps a repository for one driver.

    It retries only if work would be lost. Otherwise the host is told of a fault at once.
    """

    def __init__(
        self,
        repository: RunRepository,
        states: RecentStates,
        lease: HeldLease,
        jobs: Jobs,
        outages: Outages,
    ) -> None:
        self._states = states
        self._repository, self._lease, self._jobs, self._outages = repository, lease, jobs, outages
        # The driver sets these two: it has events to commit, or has claimed a write not yet begun.
        self.has_uncommitted = False
        self.unstarted_claim: UnstartedClaim | None = None
        # The seconds lost to outages so far, which do not count toward a deadline.
        self.outage_s = 0.0

    async def append(self, commit: Commit) -> bool:
        """Whether the commit was made. If not, it was stale: a command landed first."""
        first, again = partial(self._repository.append, commit), partial(self._append_again, commit)
        return await self._call(first, again)

    async def _append_again(self, commit: Commit) -> bool:
        """The failed try may in fact have been committed, and this one is then refused."""
        try:
            made = await self._repository.append(commit)
        except PurraError as error:
            if error.code == "lease_lost" and await journals.was_committed(
                self._repository, commit
            ):
                return True
            raise
        return made or await journals.was_committed(self._repository, commit)

    async def renew(self) -> None:
        """Raises `lease_lost` if the Run has had another owner."""
        await self._call(self._renew)
        while self._lease.lapsed:  # the answer was so slow that the lease may have lapsed again
            await self._call(self._renew)

    async def load(self, history: History) -> Tree:
        return await self._call(partial(self._states.take, self._lease.lease.run_id, history))

    async def catch_up(self, tree: Tree) -> None:
        await self._call(partial(journals.catch_up, self._repository, tree))

    async def _renew(self) -> None:
        lease, asked_at = self._lease, time.monotonic()
        await self._repository.renew(lease.lease, lease.lease_s)
        lease.renewed(asked_at)

    async def _call(
        self, call: Callable[[], Awaitable[T]], again: Callable[[], Awaitable[T]] | None = None
    ) -> T:
        """`again`, if given, is called in place of `call` for each later try."""
        began, pause_s = time.monotonic(), _FIRST_PAUSE_S
        try:
            while True:
                try:
                    return await call()
                except Exception as error:
                    has_work = self.has_uncommitted or self.unstarted_claim or not self._jobs.idle
                    if not is_transient(error) or self._lease.lapsed or not has_work:
                        raise
                    if pause_s == _FIRST_PAUSE_S:
                        _log.warning("Run %s will try again: %s", self._lease.lease.run_id, error)
                await asyncio.sleep(min(pause_s, self._lease.lease_s / 20))
                call, pause_s = again or call, min(pause_s * 2, _LONGEST_PAUSE_S)
        finally:
            if (took_s := time.monotonic() - began) > _ORDINARY_CALL_S:
                self.outage_s += took_s - _ORDINARY_CALL_S
                self._outages.note_silence(began)
