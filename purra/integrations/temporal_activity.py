"""The activity that drives a Run, with the ordinary driver, until it ends or waits."""

import asyncio
import logging
import time

from purra.core.values.errors import PurraError, describe
from purra.engine.pool import Crew, Drive, Pool, hand_back
from purra.engine.worker import LOOK_S
from purra.integrations.temporal_workflow import ACTIVITY, Report, Ticket
from purra.process.extras import extra

with extra("temporal"):
    from temporalio import activity

_log = logging.getLogger("purra")


class Driving:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._crew = Crew()
        self._rescuing = False

    async def stop(self) -> None:
        """Hand back every Run. This needs no word from Temporal, which may be away."""
        await self._pool.wind_down(self._crew)

    async def rescue(self, run_id: str) -> bool:
        """Drive a Run with no activity. Only if idle: then no backlog explains why it waits."""
        if self._crew.drives or self._rescuing or self._crew.closed:
            return False
        self._rescuing = True
        try:
            return await self._pool.acquire(self._rescue(run_id))
        finally:
            self._rescuing = False

    async def _rescue(self, run_id: str) -> bool:
        if drive := await self._pool.adopt(run_id):
            self._crew.add(drive)
        return drive is not None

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
                # Not passed on: a lease may be on its way, or a write in flight.
                dropped.set()
        return task.result()

    async def _report(self, run_id: str, dropped: asyncio.Event) -> Report:
        pool = self._pool
        try:
            while True:
                asked = time.monotonic()
                head = await pool.repository.head(run_id)
                pool.outages.note_silence(asked)
                leaving = self._crew.closed or pool.closed or dropped.is_set()
                if head.status != "running" or head.lease_left_s or leaving:
                    return Report(head.status, head.lease_left_s)
                if pool.holds_back and not pool.find(run_id):
                    return Report(head.status, LOOK_S)
                if (drive := await pool.adopt(run_id)) and not await self._attend(drive, dropped):
                    return Report("stuck")
        except Exception as error:
            if isinstance(error, PurraError) and error.code == "unknown_run":
                return Report("deleted")
            _log.warning("Could not drive Run %s: %s", run_id, describe(error))
            return Report("stuck")

    async def _attend(self, drive: Drive, dropped: asyncio.Event) -> bool:
        """Wait for the driver, and say whether it did its job. If not, the pool has logged why."""
        self._crew.add(drive)
        drop = asyncio.create_task(dropped.wait())
        try:
            if not self._crew.closed:
                await asyncio.wait([drive.task, drop], return_when=asyncio.FIRST_COMPLETED)
            await hand_back([drive])
        finally:
            drop.cancel()
        return not drive.task.cancelled() and drive.task.exception() is None
