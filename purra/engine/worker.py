"""A worker: claims the Runs that can move and have no live owner, and starts their drivers."""

import asyncio
import logging
import time
from functools import partial

import anyio

from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine.drivers import DriverGroup, Drivers
from purra.engine.wakeups import Signal
from purra.repositories.protocol import Lease

_log = logging.getLogger("purra")

# Nothing signals that a lease has lapsed, so an idle worker polls this often.
POLL_S = 1.0
# The store's errors that no retry can fix.
FATAL = frozenset({"closed", "not_a_store", "store_missing", "store_too_new"})
# How long a Run that is too new is skipped. Not for ever, since its id may be deleted and reused.
_SKIP_S = 300.0


class Worker:
    def __init__(self, drivers: Drivers, concurrency: int) -> None:
        self._drivers, self._concurrency = drivers, concurrency
        self._group = DriverGroup()
        self._wake = Signal()
        self._store_answered_at = time.monotonic()
        # What it has found that it cannot drive: other configurations, and Runs that are too new.
        self._skipped_configs: set[str] = set()
        self._skipped_until: dict[str, float] = {}

    async def run(self) -> None:
        """Work until the Agent is closed. When cancelled, hand back the Runs that it holds."""
        drivers = self._drivers
        unwatch = drivers.repository.watch(None, self._wake.set)
        try:
            while not drivers.closed:
                if await self._may_claim():
                    await drivers.shielded(self._fill())
                await self._wake.wait(min(POLL_S, drivers.lease_s / 3))
        finally:
            unwatch()
            with anyio.CancelScope(shield=True):
                await drivers.close_group(self._group)

    async def _may_claim(self) -> bool:
        """Not during an outage or just after one, nor while a Run is driven in isolation."""
        drivers = self._drivers
        # Probe the store with a read. If a claim were the first call to get through after an
        # outage, it would take the Runs of owners that are about to come back.
        if time.monotonic() - self._store_answered_at > drivers.lease_s / 6:
            try:
                async with asyncio.timeout(max(POLL_S, drivers.lease_s / 3)):
                    await drivers.repository.list_runs(limit=1)
            except (PurraError, OSError) as error:
                _log_or_raise(error)
                return False
            drivers.outages.note_silence(self._store_answered_at)
            self._store_answered_at = time.monotonic()
        return not (drivers.closed or drivers.holds_back)

    async def _fill(self) -> None:
        """Claim as many Runs as there is room for, and start their drivers."""
        drivers = self._drivers
        assert drivers.runtime is not None
        if not (room := self._concurrency - len(self._group.members)):
            return
        asked_at = time.monotonic()
        self._skipped_until = {id: at for id, at in self._skipped_until.items() if at > asked_at}
        # A store may skip single Runs too, if their ids are among the configs.
        skipped = self._skipped_configs | self._skipped_until.keys()
        try:
            leases = await drivers.repository.claim_next(
                drivers.runtime.spec.name, drivers.lease_s, limit=room, skip_configs=skipped
            )
        except (PurraError, OSError) as error:
            _log_or_raise(error)
            drivers.outages.note()
            return
        for lease in leases:
            if lease.run_id in skipped:
                # This store skips only configurations. Let the lease lapse, since we would claim
                # the Run again at once if we released it.
                self._wake.set()
                continue
            started = drivers.start(lease, asked_at)
            self._group.add(started)
            started.task.add_done_callback(partial(self._finished, lease))

    def _finished(self, lease: Lease, task: asyncio.Task[Tree | None]) -> None:
        error = None if task.cancelled() else task.exception()
        code = error.code if isinstance(error, PurraError) else None
        if code == "config_mismatch":
            self._skipped_configs.add(lease.config)
        elif code == "run_too_new":
            self._skipped_until[lease.run_id] = time.monotonic() + _SKIP_S
        self._wake.set()


def _log_or_raise(error: PurraError | OSError) -> None:
    """An OSError is our own timeout, or a network error from a repository that the host wrote."""
    if isinstance(error, PurraError) and error.code in FATAL:
        raise error
    _log.warning("The worker could not look for Runs: %s", str(error) or "no answer")
