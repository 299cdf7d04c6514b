"""A worker: claims the Runs that can move and have no live owner, and starts their drivers."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from functools import partial

import anyio

from purra.core.machine.adoption import is_same_config
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine.driver import Driver
from purra.engine.drivers import DriverGroup, Drivers
from purra.engine.expiries import Expiries
from purra.engine.gateway_health import ClaimLimit
from purra.engine.wakeups import Signal
from purra.repositories.protocol import Lease

_log = logging.getLogger("purra")

# Nothing signals that a lease has lapsed or a sleep has ended, so an idle worker polls this often.
POLL_S = 0.75
# The store's errors that no retry can fix.
FATAL = frozenset({"closed", "not_a_store", "store_missing", "store_too_new"})
# How long a Run or a configuration is skipped. Not for ever: an id may be deleted and reused, and
# on some stores a Run keeps its first `config` when it is adopted.
_SKIP_S = 300.0


class Worker:
    def __init__(self, drivers: Drivers, concurrency: int) -> None:
        self._drivers, self._concurrency = drivers, concurrency
        self._group = DriverGroup()
        self._wake = Signal()
        self._store_answered_at = time.monotonic()
        assert drivers.runtime is not None
        self._name = drivers.runtime.spec.name
        self._expiries = Expiries(drivers.repository, self._name)
        self._limit = ClaimLimit(drivers.runtime.gateways, drivers.runtime.spec.retries)
        # The configurations and the ids of Runs that it has found that it cannot drive.
        self._skipped_until: dict[str, float] = {}

    async def run(self) -> None:
        """Work until the Agent is closed. When cancelled, hand back the Runs that it holds."""
        drivers = self._drivers
        assert drivers.runtime is not None
        await drivers.runtime.priced_agents()  # an unknown price is an error before any claim
        unwatch = drivers.repository.watch(None, self._wake.set)
        try:
            while not drivers.closed:
                if await self._may_claim():
                    await self._end_due()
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
                self._log_or_raise(error)
                return False
            drivers.outages.note_silence(self._store_answered_at)
            self._store_answered_at = time.monotonic()
        return not (drivers.closed or drivers.holds_back)

    async def _end_due(self) -> None:
        try:
            if await self._expiries.end_due():
                self._wake.set()
        except (PurraError, OSError) as error:
            self._log_or_raise(error)

    async def _fill(self) -> None:
        """Claim as many Runs as there is room for, and start their drivers."""
        drivers = self._drivers
        room = self._limit.room(self._concurrency - len(self._group.members))
        # `aclose` waits for a claim in flight, but could not wait for one that began after it.
        if drivers.closed or not room:
            return
        asked_at = time.monotonic()
        self._skipped_until = {id: at for id, at in self._skipped_until.items() if at > asked_at}
        # A store may skip single Runs too, if their ids are among the configs.
        skipped = set(self._skipped_until)
        try:
            leases = await drivers.repository.claim_next(
                self._name, drivers.lease_s, limit=room, skip_configs=skipped
            )
        except (PurraError, OSError) as error:
            self._log_or_raise(error)
            drivers.outages.note()
            return
        unwanted = []
        for lease in leases:
            if lease.run_id in skipped:
                unwanted.append(lease)  # this store skips only configurations
                continue
            started = drivers.start(lease, asked_at, for_worker=True)
            self._limit.note_claim()
            self._limit.watch(started.task)
            self._group.add(started)
            started.task.add_done_callback(partial(self._finished, lease, started.driver))
        if unwanted:
            await self._let_lapse(unwanted)

    async def _let_lapse(self, leases: list[Lease]) -> None:
        """Shorten the leases. If we released them, we would claim the same Runs again at once.

        The length is random, or our polls could keep in step with it, and always win. It grows with
        the number of such Runs, to bound the work of claiming them.
        """
        seconds = POLL_S * random.uniform(1, 2) * (1 + len(self._skipped_until) / 100)
        with suppress(PurraError, OSError):
            for lease in leases:
                await self._drivers.repository.renew(lease, min(seconds, self._drivers.lease_s))
        self._wake.set()

    def _finished(self, lease: Lease, driver: Driver, task: asyncio.Task[Tree | None]) -> None:
        error = None if task.cancelled() else task.exception()
        code = error.code if isinstance(error, PurraError) else None
        if code in ("run_too_new", "workflow_changed"):  # only this Run, not all with its `config`
            self._skip(lease.run_id)
        elif passed := driver.passed_over:
            self._skip(passed.config)
            # Some stores ignore a change of `config`, and so offer a blocked Run again. By then
            # they have offered all that were ahead of it, and those have been marked too.
            if passed.was_blocked:
                is_current = is_same_config(passed.config, lease.config)
                self._skip(lease.config if is_current else lease.run_id)
        self._wake.set()

    def _skip(self, config_or_id: str) -> None:
        self._skipped_until[config_or_id] = time.monotonic() + _SKIP_S

    def _log_or_raise(self, error: PurraError | OSError) -> None:
        """An OSError is our own timeout, or a network error from the host's own repository."""
        if self._drivers.closed:  # so the host may have closed the store during this call
            return
        if isinstance(error, PurraError) and error.code in FATAL:
            raise error
        _log.warning("The worker could not look for Runs: %s", str(error) or "no answer")
