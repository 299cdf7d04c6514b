"""The Temporal activity that drives a Run, with the ordinary driver, until it ends or rests."""

import asyncio
import logging
import math
import time
from typing import Literal

from purra.core.values.errors import PurraError, describe
from purra.engine import adoption, journals
from purra.engine.drivers import DriverGroup, Drivers, DriverTask, hand_back
from purra.engine.gateway_health import ClaimLimit
from purra.engine.worker import POLL_S
from purra.integrations.temporal_workflow import ACTIVITY, LONGEST_WAIT_S, Report, Ticket
from purra.process.extras import extra

with extra("temporal"):
    from temporalio import activity

_log = logging.getLogger("purra")

# How many of the Runs that it has passed over a worker remembers. To forget one costs one commit.
_MOST_REMEMBERED = 100_000


class DriveActivity:
    def __init__(self, drivers: Drivers, concurrency: int) -> None:
        assert drivers.runtime is not None
        self._drivers, self._runtime, self._concurrency = drivers, drivers.runtime, concurrency
        self._group = DriverGroup()
        self._limit = ClaimLimit(drivers.runtime.gateways, drivers.runtime.spec.retries)
        self._passed_over: dict[str, None] = {}  # a set that keeps its order
        # How many activities are running, and how many leases are being taken.
        self._placed = self._starting = 0
        # The Runs whose workflows are on a long timer, with the monotonic time at which it ends.
        # Such a workflow would not notice that its Run has ended, so the dispatcher tells it.
        self.long_timers: dict[str, float] = {}
        # The Runs that it has found parked. Their turn may come before any listing shows that.
        self.parked: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not (self._placed or self._starting or self._group.members)

    @property
    def has_room(self) -> bool:
        """Whether it may start another Run. While the gateway is failing, that is only a probe."""
        if self._group.closed or self._drivers.holds_back:
            return False
        free = self._concurrency - len(self._group.members) - self._starting
        return self._limit.room(free) > 0

    async def stop(self) -> None:
        """Hand back every Run. This does not wait for Temporal, which may be unreachable."""
        await self._drivers.close_group(self._group)

    async def take(self, run_id: str) -> DriverTask | None:
        """Start a Run's driver, if there is room and it has no other owner."""
        if not self.has_room:
            return None
        self._limit.note_claim()
        self._starting += 1
        return await self._drivers.shielded(self._start(run_id))

    async def _start(self, run_id: str) -> DriverTask | None:
        try:
            if running := await self._drivers.find_or_start(run_id, for_worker=True):
                self._group.add(running)
                self._limit.watch(running.task)
            return running
        finally:
            self._starting -= 1

    async def blocked_for(self, run_id: str) -> Literal["us", "others"] | None:
        """Who cannot drive the Run, if a worker has passed it over. This changes nothing."""
        try:
            tree = await journals.load(self._drivers.repository, run_id)
            if not tree.blocked or tree.root.stop:
                return None
            await adoption.check_would_drive(self._runtime, tree)
        except PurraError as error:  # its driver will report any other fault
            return "us" if error.code in adoption.MISMATCHES else None
        return "others"

    @activity.defn(name=ACTIVITY)
    async def drive(self, ticket: Ticket) -> Report:
        """Raises nothing, since Temporal would store the error, which may quote a message."""
        dropped = asyncio.Event()
        task = asyncio.create_task(self._report(ticket.run_id, dropped), name="purra activity")
        while not task.done():
            activity.heartbeat()
            try:
                await asyncio.wait([task], timeout=ticket.lease_s / 3)
            except asyncio.CancelledError:
                # Do not cancel the task, which may be taking a lease or making a write.
                dropped.set()
        return task.result()

    async def _report(self, run_id: str, dropped: asyncio.Event) -> Report:
        self._placed += 1
        try:
            return await self._drive(run_id, dropped)
        except Exception as error:
            if isinstance(error, PurraError) and error.code == "unknown_run":
                return Report("deleted")
            _log.warning("Could not drive Run %s: %s", run_id, describe(error))
            return Report("stuck")
        finally:
            self._placed -= 1

    async def _drive(self, run_id: str, dropped: asyncio.Event) -> Report:
        drivers = self._drivers
        give_up_at = time.monotonic() + drivers.lease_s
        while True:
            asked_at = time.monotonic()
            head = await drivers.repository.head(run_id)
            drivers.outages.note_silence(asked_at)
            if head.wake_in_s:
                return self._asleep(run_id, head.wake_in_s)
            if head.parked:  # the dispatcher says when its turn has come, as after a decision
                self.long_timers[run_id] = math.inf
                self.parked.add(run_id)
                return Report("waiting")
            leaving = self._group.closed or drivers.closed or dropped.is_set()
            if head.status != "running" or head.lease_left_s or leaving:
                return Report(head.status, head.lease_left_s)
            # Two workers that cannot drive it would otherwise overwrite each other's reason.
            if run_id in self._passed_over and await self.blocked_for(run_id) == "us":
                return Report("stuck")
            if running := drivers.find(run_id) or await self.take(run_id):
                if report := await self._wait_for_driver(run_id, running, dropped):
                    return report
            elif drivers.holds_back or asked_at > give_up_at:  # another worker may have room
                return Report(head.status, POLL_S)
            else:
                # Keep the slot. The backlog then rests in Temporal's queue, and does not go round.
                await asyncio.sleep(min(POLL_S, drivers.lease_s / 3))

    async def _wait_for_driver(
        self, run_id: str, running: DriverTask, dropped: asyncio.Event
    ) -> Report | None:
        """Returns a report if the driver knows more than the store. `Drivers` logs its faults."""
        self._group.add(running)
        drop = asyncio.create_task(dropped.wait())
        try:
            if not self._group.closed:
                await asyncio.wait([running.task, drop], return_when=asyncio.FIRST_COMPLETED)
            await hand_back([running])
        finally:
            drop.cancel()
        if running.driver.passed_over:
            self._passed_over[run_id] = None
            if len(self._passed_over) > _MOST_REMEMBERED:
                del self._passed_over[next(iter(self._passed_over))]
        if running.task.cancelled() or running.task.exception():
            return Report("stuck")
        # A store without timers would show only the lease that is held for the Run.
        wake_at = running.driver.wake_at
        return None if wake_at is None else self._asleep(run_id, wake_at - time.time())

    def _asleep(self, run_id: str, for_s: float) -> Report:
        self.long_timers[run_id] = time.monotonic() + for_s
        return Report("running", min(max(0.0, for_s), LONGEST_WAIT_S))
