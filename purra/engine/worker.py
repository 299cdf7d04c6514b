"""Picking up Runs that can move and have no live owner."""

import asyncio
import logging
import time
from functools import partial

import anyio

from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine.pool import Crew, Pool
from purra.engine.signal import Signal
from purra.repositories.protocol import Lease

_log = logging.getLogger("purra")

# Nobody announces that a lease has lapsed, so an idle worker looks this often.
LOOK_S = 1.0
# No retry mends these.
FATAL = frozenset({"closed", "not_a_store", "store_missing", "store_too_new"})


class Worker:
    def __init__(self, pool: Pool, concurrency: int) -> None:
        self._pool, self._concurrency = pool, concurrency
        self._crew = Crew()
        self._foreign: set[str] = set()
        self._wake = Signal()
        self._answered_at = time.monotonic()

    async def run(self) -> None:
        """Work until the pool closes. When cancelled, hand back the Runs that it holds."""
        pool = self._pool
        unwatch = pool.repository.watch(None, self._wake.set)
        try:
            while not pool.closed:
                if await self._may_claim():
                    await pool.acquire(self._claim())
                await self._wake.wait(min(LOOK_S, pool.lease_s / 3))
        finally:
            unwatch()
            with anyio.CancelScope(shield=True):
                await pool.wind_down(self._crew)

    async def _may_claim(self) -> bool:
        """Not during an outage or just after one, nor while a Run must be driven alone."""
        pool = self._pool
        # A claim cannot be the test of the store, since the first to get through would take Runs.
        if time.monotonic() - self._answered_at > pool.lease_s / 6:
            try:
                async with asyncio.timeout(max(LOOK_S, pool.lease_s / 3)):
                    await pool.repository.list_runs(limit=1)
            except (PurraError, OSError) as error:
                _note_failure(error)
                return False
            pool.outages.note_silence(self._answered_at)
            self._answered_at = time.monotonic()
        return not (pool.closed or pool.holds_back)

    async def _claim(self) -> None:
        pool = self._pool
        assert pool.kit is not None
        if not (room := self._concurrency - len(self._crew.drives)):
            return
        asked = time.monotonic()
        try:
            leases = await pool.repository.claim_next(
                pool.kit.outline.name, pool.lease_s, limit=room, skip_configs=self._foreign
            )
        except (PurraError, OSError) as error:
            _note_failure(error)
            pool.outages.note()
            return
        for lease in leases:
            drive = pool.drive(lease, asked)
            self._crew.add(drive)
            drive.task.add_done_callback(partial(self._finished, lease))

    def _finished(self, lease: Lease, task: asyncio.Task[Tree | None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, PurraError) and error.code == "config_mismatch":
            self._foreign.add(lease.config)
        self._wake.set()


def _note_failure(error: PurraError | OSError) -> None:
    """An OSError is our own timeout, or a network error from a store of the host's own."""
    if isinstance(error, PurraError) and error.code in FATAL:
        raise error
    _log.warning("The worker could not look for Runs: %s", str(error) or "no answer")
