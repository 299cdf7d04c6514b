"""The drivers that one Agent has going in this process."""

import asyncio
import logging
import time
from collections.abc import Collection, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import isolation
from purra.engine.driver import Driver, Shared
from purra.engine.kit import Kit
from purra.engine.outages import Outages
from purra.engine.reports import Reports
from purra.process import fork
from purra.repositories.protocol import Lease, RunRepository

T = TypeVar("T")

_log = logging.getLogger("purra")


class Drive(NamedTuple):
    driver: Driver
    task: asyncio.Task[Tree | None]


class Crew:
    """Live drivers that are handed back together."""

    def __init__(self) -> None:
        self.drives: dict[Drive, None] = {}  # a set that keeps its order
        self.closed = False

    def add(self, drive: Drive) -> None:
        if self.closed:  # while the lease was on its way
            drive.driver.close()
        self.drives[drive] = None
        drive.task.add_done_callback(lambda _: self.drives.pop(drive, None))

    def close(self) -> None:
        self.closed = True
        for drive in self.drives:
            drive.driver.close()


class Pool:
    """With no `kit`, it can only bring a Run that is stopping to its end."""

    def __init__(self, repository: RunRepository, kit: Kit | None, lease_s: float) -> None:
        self.repository, self.kit, self.lease_s = repository, kit, lease_s
        self._assemble()
        fork.register(self)

    def _after_fork(self) -> None:
        """The drivers stay with the parent, which holds their leases."""
        closed = self.closed
        fork.keep(self._all, self._acquiring, self._reports)
        self._assemble()
        self._all.closed = closed

    def _assemble(self) -> None:
        """Make the parts that belong to one process."""
        self.outages = Outages(self.lease_s)
        self._reports = Reports(self.repository, self.outages)
        self._shared = Shared(self.repository, self.kit, self.lease_s, self.outages, self._reports)
        self._latest: dict[str, Drive] = {}
        self._all = Crew()
        self._acquiring: set[asyncio.Task[Any]] = set()

    @property
    def closed(self) -> bool:
        return self._all.closed

    @property
    def holds_back(self) -> bool:
        """Whether to look for no more Runs: just after an outage, or while one is driven alone."""
        return bool(self.outages.grace_left_s) or isolation.current().in_use

    def check_open(self) -> None:
        if self.closed:
            raise PurraError("closed", "The Agent is closed. Resume its Runs with an open one.")

    def drive(self, lease: Lease, asked: float, tree: Tree | None = None) -> Drive:
        self.outages.note_silence(asked)
        driver = Driver(self._shared, lease, asked)
        drive = Drive(driver, asyncio.create_task(driver.run(tree), name="purra driver"))
        self._latest[lease.run_id] = drive
        self._all.add(drive)
        drive.task.add_done_callback(partial(self._forget, lease.run_id, drive))
        return drive

    def find(self, run_id: str) -> Drive | None:
        drive = self._latest.get(run_id)
        return drive if drive and drive.driver.active else None

    async def adopt(self, run_id: str) -> Drive | None:
        """The Run's driver here, started now if the Run can move and has no live owner."""
        if drive := self.find(run_id):
            return drive
        self.check_open()
        return await self.acquire(self._claim(run_id))

    async def _claim(self, run_id: str) -> Drive | None:
        asked = time.monotonic()
        lease = await self.repository.claim(run_id, self.lease_s)
        return self.drive(lease, asked) if lease else self.find(run_id)

    async def acquire(self, step: Coroutine[Any, Any, T]) -> T:
        """See through a step that takes a lease and starts its driver, even if the caller is
        cancelled. Otherwise the Run could be left leased, with nobody driving it."""
        task = asyncio.create_task(step, name="purra lease")
        self._acquiring.add(task)
        task.add_done_callback(self._acquired)
        await asyncio.wait([task])
        return task.result()

    def _acquired(self, task: asyncio.Task[Any]) -> None:
        self._acquiring.discard(task)
        if not task.cancelled():
            task.exception()  # it is the caller's, if the caller is still there

    async def wind_down(self, crew: Crew) -> None:
        """Close its drivers at once, and wait for them and for any that a late lease adds."""
        crew.close()
        if self._acquiring:
            await asyncio.wait(self._acquiring, timeout=self.lease_s)
        await hand_back(crew.drives)

    async def aclose(self) -> None:
        await self.wind_down(self._all)
        await self._reports.aclose()

    def _forget(self, run_id: str, drive: Drive, task: asyncio.Task[Tree | None]) -> None:
        drive.driver.stopped.set()
        if self._latest.get(run_id) is drive:
            del self._latest[run_id]
        if not task.cancelled() and (error := task.exception()):
            trace = None if isinstance(error, PurraError) else error
            _log.warning("Stopped driving Run %s: %s", run_id, error, exc_info=trace)


async def hand_back(drives: Collection[Drive]) -> None:
    """Close drivers and wait for them. If cancelled, stop even their writes without waiting."""
    while tasks := [drive.task for drive in drives if not drive.task.done()]:
        for drive in drives:
            drive.driver.close()
        try:
            patience_s = max(drive.driver.closes_within_s for drive in drives)
            await asyncio.wait(tasks, timeout=patience_s)
            for task in tasks:
                task.cancel()
        except asyncio.CancelledError:
            for task in tasks:
                task.cancel()
            raise
