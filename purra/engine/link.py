"""A driver's calls to the store, which are tried again for as long as its lease lasts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from purra.core.machine.state import History, Tree
from purra.core.values.errors import PurraError
from purra.engine import store
from purra.engine.jobs import Jobs
from purra.engine.lease import HeldLease
from purra.engine.outages import Outages, may_pass
from purra.engine.reports import UnstartedClaim
from purra.repositories.protocol import Commit, RunRepository

T = TypeVar("T")

_log = logging.getLogger("purra")

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.25
# A call that takes longer has met an outage, which no deadline counts.
_ORDINARY_CALL_S = 0.1


class StoreLink:
    """It tries again only if there is work to lose. Otherwise the host hears of a fault at once."""

    def __init__(
        self, repository: RunRepository, lease: HeldLease, jobs: Jobs, outages: Outages
    ) -> None:
        self._repository, self._held, self._jobs, self._outages = repository, lease, jobs, outages
        # The driver sets these: it holds facts that are not yet committed, or an unstarted claim.
        self.has_facts = False
        self.claim: UnstartedClaim | None = None
        self.outage_s = 0.0

    async def append(self, commit: Commit) -> bool:
        """Whether the commit was made. If not, it is stale."""
        tries = 0

        async def append() -> bool:
            nonlocal tries
            if (tries := tries + 1) == 1:
                return await self._repository.append(commit)
            # A try that failed may have been made, and it then stands in the way of this one.
            try:
                made = await self._repository.append(commit)
            except PurraError as error:
                if error.code != "lease_lost" or not await store.holds(self._repository, commit):
                    raise
                return True
            return made or await store.holds(self._repository, commit)

        return await self._call(append)

    async def renew(self) -> None:
        """Raises `lease_lost` if the Run has had another owner."""
        await self._call(self._renew)
        while self._held.lapsed:  # the answer was so slow that it says nothing of the present
            await self._call(self._renew)

    async def load(self, history: History) -> Tree:
        return await self._call(
            partial(store.load, self._repository, self._held.lease.run_id, history)
        )

    async def catch_up(self, tree: Tree) -> None:
        await self._call(partial(store.catch_up, self._repository, tree))

    async def _renew(self) -> None:
        held, asked = self._held, time.monotonic()
        await self._repository.renew(held.lease, held.lease_s)
        held.renewed(asked)

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        began, pause_s = time.monotonic(), _FIRST_PAUSE_S
        try:
            while True:
                try:
                    return await call()
                except Exception as error:
                    has_work = self.has_facts or self.claim or not self._jobs.idle
                    if not may_pass(error) or self._held.lapsed or not has_work:
                        raise
                    if pause_s == _FIRST_PAUSE_S:
                        _log.warning("Run %s will try again: %s", self._held.lease.run_id, error)
                await asyncio.sleep(min(pause_s, self._held.lease_s / 20))
                pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        finally:
            if (took_s := time.monotonic() - began) > _ORDINARY_CALL_S:
                self.outage_s += took_s - _ORDINARY_CALL_S
                self._outages.note_silence(began)
