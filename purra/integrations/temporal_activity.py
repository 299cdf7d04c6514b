"""The Temporal activity that drives a Run, with the ordinary driver, until it ends or waits."""

import asyncio
import logging
import time

from purra.core.values.errors import PurraError, describe
from purra.engine.drivers import DriverGroup, Drivers, DriverTask, hand_back
from purra.engine.worker import POLL_S
from purra.integrations.temporal_workflow import ACTIVITY, Report, Ticket
from purra.process.extras import extra

with extra("temporal"):
    from temporalio import activity

_log = logging.getLogger("purra")


class DriveActivity:
    def __init__(self, drivers: Drivers) -> None:
        self._drivers = drivers
        self._group = DriverGroup()
        self._rescuing = False

    async def stop(self) -> None:
        """Hand back every Run. This does not wait for Temporal, which may be unreachable."""
        await self._drivers.close_group(self._group)

    async def rescue(self, run_id: str) -> bool:
        """Drive a Run that Temporal has not placed, unless a backlog here may explain that."""
        if self._group.members or self._rescuing or self._group.closed:
            return False
        self._rescuing = True
        try:
            return await self._drivers.shielded(self._rescue(run_id))
        finally:
            self._rescuing = False

    async def _rescue(self, run_id: str) -> bool:
        if running := await self._drivers.find_or_start(run_id):
            self._group.add(running)
        return running is not None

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
        drivers = self._drivers
        try:
            while True:
                asked_at = time.monotonic()
                head = await drivers.repository.head(run_id)
                drivers.outages.note_silence(asked_at)
                leaving = self._group.closed or drivers.closed or dropped.is_set()
                if head.status != "running" or head.lease_left_s or leaving:
                    return Report(head.status, head.lease_left_s)
                if drivers.holds_back and not drivers.find(run_id):
                    return Report(head.status, POLL_S)
                if (
                    running := await drivers.find_or_start(run_id)
                ) and not await self._wait_for_driver(running, dropped):
                    return Report("stuck")
        except Exception as error:
            if isinstance(error, PurraError) and error.code == "unknown_run":
                return Report("deleted")
            _log.warning("Could not drive Run %s: %s", run_id, describe(error))
            return Report("stuck")

    async def _wait_for_driver(self, running: DriverTask, dropped: asyncio.Event) -> bool:
        """Wait for the driver, and say whether it did its job. If not, `Drivers` has logged why."""
        self._group.add(running)
        drop = asyncio.create_task(dropped.wait())
        try:
            if not self._group.closed:
                await asyncio.wait([running.task, drop], return_when=asyncio.FIRST_COMPLETED)
            await hand_back([running])
        finally:
            drop.cancel()
        return not running.task.cancelled() and running.task.exception() is None
