"""The drivers that one Agent has running in this process."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

from purra.core.journal.public_events import RunFailed
from purra.core.machine import waits
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.engine import commanding, isolation, journals
from purra.engine.driver import FOR_ANOTHER_OWNER, Driver, Shared
from purra.engine.late_reports import LateReports
from purra.engine.outages import Outages
from purra.engine.pacing import Pacer
from purra.engine.queues import Queues
from purra.engine.recent_states import RecentStates
from purra.engine.runtime import AgentRuntime
from purra.engine.timers import Timers
from purra.engine.wakeups import Signal
from purra.process import clock, fork, workflow_code
from purra.repositories.protocol import Lease, RunRepository

T = TypeVar("T")

_log = logging.getLogger("purra")

# In an outage a worker puts thousands of Runs to sleep, and names only one this often.
_LOG_SLEEP_EVERY_S = 60.0


class DriverTask(NamedTuple):
    """A driver, and the asyncio task that runs it."""

    driver: Driver
    task: asyncio.Task[Tree | None]


class DriverGroup:
    """Running drivers that are closed together, such as those of one worker."""

    def __init__(self) -> None:
        self.members: dict[DriverTask, None] = {}  # a set that keeps its order
        self.closed = False

    def add(self, member: DriverTask) -> None:
        if self.closed:  # it was closed while the lease was being taken
            member.driver.close()
        self.members[member] = None
        member.task.add_done_callback(lambda _: self.members.pop(member, None))

    def close(self) -> None:
        self.closed = True
        for member in self.members:
            member.driver.close()


class Drivers:
    """Starts, finds and closes an Agent's drivers. With no `runtime`, they can only end a Run."""

    def __init__(
        self, repository: RunRepository, runtime: AgentRuntime | None, lease_s: float
    ) -> None:
        self.repository, self.runtime, self.lease_s = repository, runtime, lease_s
        self._reset()
        fork.register(self)

    def _after_fork(self) -> None:
        """The running drivers stay with the parent, which holds their leases."""
        closed = self.closed
        fork.keep(self._all, self._acquiring, self._late_reports, self._timers, self._queues)
        self._reset()
        self._all.closed = closed

    def _reset(self) -> None:
        """Create the state that belongs to one process."""
        self.outages = Outages(self.lease_s)
        self._late_reports = LateReports(self.repository, self.outages)
        self._timers = Timers(self.repository, self.lease_s, self._wake)
        self._queues = Queues(self.repository, partial(self._timers.wake_in, seconds=0))
        self.states = RecentStates(self.repository)
        self._shared = Shared(
            self.repository,
            self.runtime,
            self.lease_s,
            self.outages,
            self._late_reports,
            self._timers,
            Pacer(),
            self.states,
        )
        self._by_run: dict[str, DriverTask] = {}
        self._all = DriverGroup()
        self._acquiring: set[asyncio.Task[Any]] = set()
        self._log_sleep_at = -math.inf
        self._wake_on_close: dict[Signal, None] = {}

    @property
    def closed(self) -> bool:
        return self._all.closed

    @property
    def holds_back(self) -> bool:
        """Whether to claim no more Runs now: just after an outage, or while a Run is isolated."""
        return bool(self.outages.grace_left_s) or isolation.current().in_use

    def check_open(self) -> None:
        workflow_code.refuse("start or drive a Run", "flow.run, or a tool")
        if self.closed:
            message = "The Agent or Workflow is closed. Resume its Runs with an open one."
            raise PurraError("closed", message)

    def start(
        self,
        lease: Lease,
        asked_at: float,
        tree: Tree | None = None,
        *,
        for_worker: bool = False,
    ) -> DriverTask:
        """Start a driver under a lease that was asked for at this monotonic time.

        If the Run goes to sleep, we wake it, unless it is `for_worker`, which will claim it again.
        """
        self.outages.note_silence(asked_at)
        driver = Driver(self._shared, lease, asked_at)
        started = DriverTask(driver, asyncio.create_task(driver.run(tree), name="purra driver"))
        self._by_run[lease.run_id] = started
        self._all.add(started)
        started.task.add_done_callback(partial(self._forget, lease.run_id, started, for_worker))
        return started

    def find(self, run_id: str) -> DriverTask | None:
        found = self._by_run.get(run_id)
        return found if found and found.driver.active else None

    async def find_or_start(self, run_id: str, *, for_worker: bool = False) -> DriverTask | None:
        """The Run's driver in this process. None if the Run cannot move, or has another owner."""
        if found := self.find(run_id):
            return found
        self.check_open()
        return await self.shielded(self._take_lease(run_id, for_worker))

    async def _take_lease(self, run_id: str, for_worker: bool) -> DriverTask | None:
        await self._timers.release(run_id)
        asked_at = time.monotonic()
        lease = await self.repository.claim(run_id, self.lease_s)
        if lease is None:
            return self.find(run_id)
        return self.start(lease, asked_at, for_worker=for_worker)

    def wake_at(self, run_id: str, unix_time: float) -> None:
        """Drive a Run when it is due, or after that when it can move, though nobody awaits it."""
        self._timers.wake_in(run_id, unix_time - clock.now())

    def keep_trying(self, run_id: str, running: DriverTask) -> None:
        """Wake the Run again if a fault of the store stops this driver."""
        self._timers.wake_after_a_fault(run_id, running.task)

    async def _wake(self, run_id: str) -> None:
        """Drive the Run. If another owner has it, look again later, since that one may leave."""
        if running := await self.find_or_start(run_id):
            self.keep_trying(run_id, running)
            return
        repository = self.repository
        head = await repository.head(run_id)
        if head.parked:
            self._queues.add(run_id, (await journals.load_start(repository, run_id)).session or "")
        elif head.status == "running":
            self._timers.wake_in(run_id, head.wake_in_s or head.lease_left_s)
        elif head.status == "waiting":
            tree = await commanding.end_expired(repository, run_id)
            if tree.status == "running":
                self._timers.wake_in(run_id, 0)
            elif (due_at := waits.rests_until(tree)) is not None:
                self.wake_at(run_id, due_at)

    async def wait(self, signal: Signal, timeout_s: float) -> None:
        """Wait for a signal, but no longer than the Agent is open."""
        self.check_open()
        self._wake_on_close[signal] = None
        try:
            await signal.wait(timeout_s)
        finally:
            self._wake_on_close.pop(signal, None)

    async def shielded(self, acquire: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that takes a lease and starts its driver.

        It goes on even if the caller is cancelled, or the Run could be left leased with no driver.
        """
        task = asyncio.create_task(acquire, name="purra lease")
        self._acquiring.add(task)
        task.add_done_callback(self._acquired)
        await asyncio.wait([task])
        return task.result()

    def _acquired(self, task: asyncio.Task[Any]) -> None:
        self._acquiring.discard(task)
        if not task.cancelled():
            task.exception()  # so that asyncio does not log it, if the caller has gone

    async def close_group(self, group: DriverGroup) -> None:
        """Close a group and wait for its drivers, and for any whose lease is still being taken.

        If this is cancelled, even their writes are cancelled.
        """
        group.close()
        try:
            if self._acquiring:
                await asyncio.wait(self._acquiring, timeout=self.lease_s)
        except asyncio.CancelledError:
            for member in group.members:
                member.task.cancel()
            raise
        await hand_back(group.members)
        await self._timers.release()

    async def aclose(self) -> None:
        for signal in self._wake_on_close:
            signal.set()
        await self.close_group(self._all)
        await self._queues.aclose()
        await self._timers.aclose()
        await self._late_reports.aclose()
        self.states.clear()

    def _forget(
        self, run_id: str, ended: DriverTask, for_worker: bool, task: asyncio.Task[Tree | None]
    ) -> None:
        ended.driver.stopped.set()
        if self._by_run.get(run_id) is ended:
            del self._by_run[run_id]
        if task.cancelled():
            return
        if error := task.exception():
            _log_error(run_id, error)
        elif tree := task.result():
            self._timers.cancel(run_id)
            if for_worker and type(ending := tree.root.ending) is RunFailed:
                _log.warning("Run %s failed with %s: %s", run_id, ending.code, ending.message)
        elif (session := ended.driver.parked_in) and not for_worker:
            self._queues.add(run_id, session)
        elif (due_at := ended.driver.due_at) is not None and not for_worker:
            self.wake_at(run_id, due_at)
        elif (cause := ended.driver.sleep_cause) and time.monotonic() >= self._log_sleep_at:
            self._log_sleep_at = time.monotonic() + _LOG_SLEEP_EVERY_S
            _log.warning("Run %s is asleep until its model recovers from %s", run_id, cause)
        if tree := ended.driver.state_at_rest:  # last, since its next user will change it
            self.states.keep(tree, has_history=True)


def _log_error(run_id: str, error: BaseException) -> None:
    if not isinstance(error, PurraError):
        _log.warning("Stopped driving Run %s: %s", run_id, error, exc_info=error)
    elif error.code not in FOR_ANOTHER_OWNER:
        _log.warning("Stopped driving Run %s: %s", run_id, error)
    else:
        _log.warning("Passed over Run %s with %s: %s", run_id, error.code, error)


async def hand_back(running: Collection[DriverTask]) -> None:
    """Close drivers and wait for them. If this is cancelled, even their writes are cancelled."""
    while tasks := [it.task for it in running if not it.task.done()]:
        for it in running:
            it.driver.close()
        try:
            await asyncio.wait(tasks, timeout=max(it.driver.closes_within_s for it in running))
        finally:
            for task in tasks:
                task.cancel()
