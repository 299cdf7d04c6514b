"""What a handle on a root Run does: follow its journal, and drive it when nobody else does."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from typing import Any

from purra.core.journal import segments
from purra.core.journal.events import Event
from purra.core.journal.public_events import Payload
from purra.core.machine import commands, views, waits
from purra.core.machine.commands import Command
from purra.core.machine.lineage import must_link
from purra.core.machine.state import Tree
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import ENDED, RunResult, RunSnapshot
from purra.engine import adoption, commanding, journals, lineage
from purra.engine.drivers import Drivers, DriverTask
from purra.engine.reader import JournalReader
from purra.engine.recent_states import RecentStates
from purra.engine.runtime import AgentRuntime
from purra.engine.wakeups import Signal
from purra.process import clock
from purra.repositories.protocol import Head, Lease, RunRepository

# Another process may hand a Run back without a commit, so a handle that could drive it polls.
_POLL_S = 1.0
# A sleep ends by the store's clock, which may jump.
_ASLEEP_POLL_S = 30.0
# The lease for a driver that only brings a stopping Run to its end.
_ENDING_LEASE_S = 5.0


class RootHandle:
    """The working part of a `Run`. With `drivers`, it drives the Run whenever nobody else does."""

    def __init__(
        self,
        repository: RunRepository,
        run_id: str,
        runtime: AgentRuntime | None = None,
        drivers: Drivers | None = None,
    ) -> None:
        self.repository, self.id, self.runtime, self._drivers = repository, run_id, runtime, drivers
        self._states = drivers.states if drivers else RecentStates(repository)
        self._load_output = runtime.output.load if runtime and runtime.output else None
        self._latest_task: asyncio.Task[Tree | None] | None = None
        self._saw_owner_at: float | None = None

    def follow(self, running: DriverTask | None) -> None:
        """Take this as the Run's driver in this process."""
        self._latest_task = running.task if running else None

    async def link_and_start(self, drivers: Drivers, lease: Lease, asked_at: float) -> None:
        """Link a new retry, fork or undo now, so that its caller may then delete its origin."""
        try:
            if must_link(tree := await self.load()):
                await lineage.link(self.repository, tree)
        finally:
            self.follow(drivers.start(lease, asked_at))

    # Reading

    async def batches(
        self, after: int, private: bool, follow: bool
    ) -> AsyncGenerator[list[Event], None]:
        """The events after that `seq`, one commit at a time."""
        with JournalReader(self.repository, self.id, after, private) as reader:
            while True:
                reader.has_missed = False
                head = await self.repository.head(self.id)
                while reader.seq < head.seq:
                    if (events := await reader.take()) is None:
                        await reader.fetch()
                    elif events:
                        yield events
                if not follow:
                    return
                if reader.ended or head.status in ENDED:
                    await self._wait_for_driver()
                    return
                await self._drive_or_wait(head, reader.changed)
                # While our own driver runs, the reader gets its segments with no store call.
                while True:
                    while (events := await reader.take()) is not None:
                        if events:
                            yield events
                    if reader.ended:
                        await self._wait_for_driver()
                        return
                    if reader.has_missed or not (task := self._running_task):
                        break
                    await _wait_for_either(reader.changed, task)

    async def result(self) -> RunResult[Any]:
        return views.result((await self._wait_for_status(ENDED)).root, self._load_output)

    async def wait(self) -> RunSnapshot[Any]:
        return self._snapshot_of(await self._wait_for_status(ENDED | {"waiting"}))

    async def snapshot(self) -> RunSnapshot[Any]:
        return self._snapshot_of(await self._states.take(self.id))

    def _snapshot_of(self, tree: Tree) -> RunSnapshot[Any]:
        self._states.keep(tree)
        return views.snapshot(tree, tree.root, self._load_output)

    async def load(self) -> Tree:
        return await journals.load(self.repository, self.id)

    # Commands

    async def command(self, command: Command, *, key: str | None = None) -> DriverTask | None:
        """Commit a command. If the Run can then move, return its driver in this process, if any."""
        try:
            tree = await commanding.commit_command(
                self.repository, self.id, command, key=key, states=self._states
            )
        except PurraError as error:
            if error.code in ("approval_expired", "not_pending"):  # an expiry may have freed it
                await self._drive_if_it_can_move(await self.load())
            raise
        return await self._drive_if_it_can_move(tree)

    async def steer(
        self, command: Callable[[Tree], Awaitable[list[Payload]]], *, key: str | None = None
    ) -> None:
        """Commit a message, but not to a retry or a fork that may yet be refused its turn."""

        async def once_linked(tree: Tree) -> list[Payload]:
            if must_link(tree) and not tree.root.ending:  # linking makes this try stale
                await lineage.link(self.repository, tree)
            return await command(tree)

        await self.command(once_linked, key=key)

    async def wait_for_end(self) -> None:
        """Wait for a Run that has been stopped, and end it if nobody else will."""
        await self.command(commands.nothing)
        await self._wait_for_status(ENDED)

    async def _drive_if_it_can_move(self, tree: Tree) -> DriverTask | None:
        if tree.status != "running":
            return None
        if tree.root.stop and (self._drivers is None or self._drivers.closed):
            # With an open Agent's code, it can notify the host of a write that is left uncertain.
            runtime = None if self._drivers else self.runtime
            self._drivers = Drivers(self.repository, runtime, _ENDING_LEASE_S)
        if self._drivers is None or self._drivers.closed:
            return None
        return await self._find_or_start_driver(self._drivers)

    async def stop(self, command: Command) -> None:
        """Commit a stop, and wait for our driver, if we have one, to act on it."""
        while running := await self.command(command):
            await running.driver.stopped.wait()
            try:
                self._raise_driver_error()
            except PurraError as error:
                if error.code != "workflow_changed":
                    raise
                continue  # it left without seeing the stop, and the next one needs no replay
            if not running.driver.parked_in:  # or else it left without seeing the stop
                return

    # Driving

    def final_state(self) -> Tree | None:
        """The Run's last state, if our own driver ended it. If that failed, raise its error."""
        self._raise_driver_error()
        task = self._latest_task
        tree = task.result() if task and task.done() and not task.cancelled() else None
        # An uncertain write can still be reconciled after the end, so that state is not the last.
        return tree if tree and not tree.waits else None

    def _raise_driver_error(self) -> None:
        task = self._latest_task
        if task and task.done() and not task.cancelled() and (error := task.exception()):
            self._latest_task = None  # raise it only once, so that the next call tries again
            if getattr(error, "code", None) != "config_mismatch":
                raise error
            self._drivers = None  # another Agent has adopted the Run, so we only follow it

    @property
    def _running_task(self) -> asyncio.Task[Tree | None] | None:
        """Our driver's task, unless it has ended, or a fork has left it behind in the parent."""
        task = self._latest_task
        is_running = task and not task.done() and task.get_loop() is asyncio.get_running_loop()
        return task if is_running else None

    async def _find_or_start_driver(self, drivers: Drivers) -> DriverTask | None:
        if running := await drivers.find_or_start(self.id):  # or else keep the last one's error
            self.follow(running)
        return running

    async def _wait_for_driver(self) -> None:
        while task := self._running_task:
            await _wait_for_either(Signal(), task)

    async def _wait_for_status(self, statuses: Collection[str]) -> Tree:
        changed = Signal()
        while True:
            await self._wait_for_driver()
            if tree := self.final_state():
                return tree
            unwatch = self.repository.watch(self.id, changed.set)
            try:
                head = await self.repository.head(self.id)
                if head.status not in statuses:
                    await self._drive_or_wait(head, changed)
                elif _has_expired(tree := await self._states.take(self.id)) and self._drivers:
                    await self.command(commands.nothing)
                elif tree.status in statuses:
                    return tree
            finally:
                unwatch()

    async def _drive_or_wait(self, head: Head, changed: Signal) -> None:
        """Start a driver if the Run has no owner. If we cannot, wait for something to change."""
        if self._running_task:
            return
        self._raise_driver_error()
        drivers, saw_owner_at, self._saw_owner_at = self._drivers, self._saw_owner_at, None
        if drivers and (head.parked or head.due_at):
            drivers.wake_at(self.id, head.due_at or clock.now())
        if drivers is None or head.status != "running":
            await changed.wait()
            return
        if head.wake_in_s or head.parked:
            await drivers.wait(changed, min(head.wake_in_s or _ASLEEP_POLL_S, _ASLEEP_POLL_S))
            return
        if saw_owner_at is not None:
            drivers.outages.note_silence(saw_owner_at)
        pause_s = head.lease_left_s or drivers.outages.grace_left_s
        if pause_s and not drivers.find(self.id):
            self._saw_owner_at = time.monotonic()
            await changed.wait(min(pause_s, _POLL_S, drivers.lease_s / 3))
        elif not await self._find_or_start_driver(drivers):
            await asyncio.sleep(0)


async def resume(drivers: Drivers, tree: Tree) -> RootHandle:
    """A handle that drives this stored Run. Raises `config_mismatch` if the Agent cannot.

    The caller must have no more use for `tree`, which a new driver goes on with.
    """
    assert drivers.runtime is not None
    if not (tree.undoing and tree.root.ending):  # whose output is read with none of its code
        adoption.check_can_drive(drivers.runtime, tree)
    if _has_expired(tree):
        tree = await commanding.end_expired(drivers.repository, tree.id)
    if (due_at := waits.rests_until(tree)) is not None or not tree.is_admitted:
        drivers.wake_at(tree.id, due_at or clock.now())
    handle = RootHandle(drivers.repository, tree.id, drivers.runtime, drivers)
    drivers.states.keep(tree)
    handle.follow(await drivers.find_or_start(tree.id))
    return handle


def _has_expired(tree: Tree) -> bool:
    due_at = waits.rests_until(tree) if tree.status == "waiting" else None
    return due_at is not None and due_at <= segments.timestamp(clock.now())


async def _wait_for_either(signal: Signal, task: asyncio.Task[Any]) -> None:
    task.add_done_callback(signal.set)
    try:
        await signal.wait()
    finally:
        task.remove_done_callback(signal.set)
