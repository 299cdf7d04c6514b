"""The one loop: apply what has happened, decide, commit, and only then start the work."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from purra.core.journal import segments
from purra.core.journal.errors import damaged, reporting_faults
from purra.core.journal.private_events import ChildEvent, RunHeartbeat, RunInterrupted, RunRecovered
from purra.core.journal.public_events import Payload, ToolStarted
from purra.core.machine import commands, deadlines, quotas, views, waits
from purra.core.machine.adoption import stored_config
from purra.core.machine.apply import apply
from purra.core.machine.decide import decide
from purra.core.machine.state import Call, Tree
from purra.core.values.errors import PurraError
from purra.engine import adoption, isolation, takeover, tracing
from purra.engine.activities.jobs import Jobs, QueuedEvent
from purra.engine.activities.table import Performers
from purra.engine.late_reports import LateReport, LateReports, UnstartedClaim
from purra.engine.lease import HeldLease
from purra.engine.outages import Outages
from purra.engine.pacing import Pacer
from purra.engine.recent_states import RecentStates
from purra.engine.retrying_store import RetryingStore
from purra.engine.runtime import AgentRuntime
from purra.engine.timers import Timers
from purra.engine.wakeups import Alarm, Signal
from purra.process import clock
from purra.repositories.abilities import has_quotas
from purra.repositories.protocol import Commit, Lease, RunRepository

# The most events to decide in one commit, for each Run, call and step of the tree. Guards against
# a damaged journal that makes `decide` loop for ever.
_MOST_DECIDED = 64
# How often a driver that isolation holds back asks again. Nothing signals that a suspect's time
# alone has run out.
_ASK_AGAIN_S = 1.0
# The errors which mean that this process cannot drive the Run, though another may be able to.
FOR_ANOTHER_OWNER = adoption.MISMATCHES | {"run_too_new"}


class Shared(NamedTuple):
    """What the drivers of one Agent have in common. With no `runtime`, they can only end a Run."""

    repository: RunRepository
    runtime: AgentRuntime | None
    lease_s: float
    outages: Outages
    late_reports: LateReports
    timers: Timers
    pacer: Pacer
    states: RecentStates


class Driver:
    """Drives one tree under one lease, until it ends, waits, sleeps, or is handed back.

    Its state runs ahead of the journal by at most one commit, so that a reply and the tool calls
    that it asks for can share that commit. Nobody else sees this state. If a command lands first,
    the commit is refused as stale, and the state is thrown away and folded again.

    It treats all activities alike, except for writes. It reserves a write's thread before claiming
    it, and if it has to stop, it reports what became of the write.
    """

    def __init__(self, shared: Shared, lease: Lease, asked_at: float) -> None:
        """`asked_at` is the monotonic time just before the lease was asked for."""
        self._shared, runtime = shared, shared.runtime
        self._tree = Tree(lease.run_id)
        self._wake = Signal()
        self._alarm = Alarm(self._wake)
        self._lease = HeldLease(lease, shared.lease_s, asked_at, self._wake)
        self._jobs = Jobs(self._wake, shared.pacer)
        self._performers = runtime and Performers(
            runtime, shared.repository, self._jobs, self._lease, self._wake
        )
        self._set_up = self._performers.setups if self._performers else None
        self._store = RetryingStore(
            shared.repository, shared.states, self._lease, self._jobs, shared.outages
        )
        self._isolation = isolation.current()
        self._reporting_faults = reporting_faults(lease.run_id)
        self._trace = tracing.tracer.trace() if tracing.tracer else None
        self._stopped: asyncio.Event | None = None
        # The newest `seq` that the store has told us of. If it is past ours, another has committed.
        self._noticed_seq = 0
        # The monotonic time at which the tree's clock read zero, and that clock at the last commit.
        self._epoch = self._committed_s = 0.0
        self._may_work = self._needs_thread = self._closing = self._finished = False
        # The Unix time at which the Run is due, if this driver has left it asleep.
        self.wake_at: float | None = None
        # The Run's session, if this driver has left it parked in that queue.
        self.parked_in: str | None = None
        # Its state, once it has stopped with all of that committed.
        self.state_at_rest: Tree | None = None
        self.passed_over: takeover.PassedOver | None = None

    @property
    def active(self) -> bool:
        """Whether it is still driving, and so will pick up a new command."""
        return self._tree.status == "running" and not self._finished and self.wake_at is None

    @property
    def due_at(self) -> float | None:
        """When the Run must be looked at again, if this driver has left it asleep or waiting."""
        is_waiting = self._tree.status == "waiting"
        return waits.rests_until(self._tree) if is_waiting else self.wake_at

    @property
    def sleep_cause(self) -> str | None:
        """The code of the error that the Run is sleeping through, if any."""
        return next((wait.cause for wait in self._tree.waits.values() if wait.cause), None)

    @property
    def stopped(self) -> asyncio.Event:
        """Set by `Drivers` when it ends, or sooner if a stop is waiting only for a write."""
        self._stopped = self._stopped or asyncio.Event()
        return self._stopped

    def close(self) -> None:
        """Start nothing more, record what is in flight, and hand the Run back."""
        self._closing = True
        self._wake.set()

    @property
    def closes_within_s(self) -> float:
        """If `close` takes longer, the store must be unreachable, and the lease has lapsed."""
        grace_s = max((agent.limits.stop_grace_s for agent in self._tree.agents), default=0)
        return self._shared.lease_s + 2 * grace_s

    async def run(self, tree: Tree | None) -> Tree | None:
        """Drive the Run, and return its state if it ended. Pass `tree` if it was just created."""
        unwatch = self._shared.repository.watch(self._tree.id, self._notice)
        release, at_rest = True, False
        try:
            if tree is None:
                has_crashed = await self._take_over()
            else:
                has_crashed = False
                self._start_clock(tree)
            if not self.parked_in:
                await self._wait_for_isolation(has_crashed)
                await self._loop()
            at_rest = bool(self._tree.status != "running" or self.wake_at or self.parked_in)
            release = not at_rest  # whatever puts a Run to rest also deals with its lease
        except Exception as error:
            code = error.code if isinstance(error, PurraError) else None
            # After any other fault the lease is left to lapse, or workers would spin on the Run.
            release = code in FOR_ANOTHER_OWNER
            if code == "run_too_new":
                with suppress(PurraError, OSError):
                    await self._let_write_finish()
            if code != "lease_lost":
                raise
            return None
        finally:
            self._finished = True
            unwatch()
            await self._clean_up(release, at_rest)
        self.state_at_rest = self._tree if at_rest else None
        return self._tree if self._tree.root.ending else None

    # The loop

    async def _loop(self) -> None:
        while True:
            events = await self._commit(self._jobs.take_queued())
            tree = self._tree
            # The commit may have been slow, and no work must start on a lapsed lease.
            if tree.status == "running" and self._lease.renew_in_s <= 0:
                await self._store.renew()
            with self._reporting_faults:
                self._start_activities(events)
            if tree.status != "running":
                return
            if self._performers and self._performers.thread.is_reserved and not self._needs_thread:
                await self._performers.thread.cancel()
            if not tree.crashes:
                self._isolation.acquit(self._lease)
            self._halt_what_must_stop()
            if self._jobs.idle:
                if blocked := tree.blocked:  # an activity has found that we cannot drive it
                    self.passed_over = takeover.PassedOver(stored_config(tree), False)
                    raise PurraError(blocked.code, blocked.message)
                if await self._leave_asleep() or self._closing:
                    return
                if not (self._needs_thread or waits.has_timer(tree)):
                    raise damaged(
                        tree.id, "it is waiting for no action: it has no work and no timer"
                    )
            self._set_alarm()
            await self._wake.wait()

    async def _commit(self, queued: list[QueuedEvent]) -> list[Payload]:
        """Commit the events that the activities have queued, with all that follows from them."""
        store = self._store
        store.has_uncommitted = bool(queued)
        await self._keep_up()
        while True:
            tree = self._tree
            after, revision = tree.seq, tree.revision
            with self._reporting_faults:
                events, write = self._apply_and_decide(queued)
                if not events:
                    break
                data = segments.pack(tree.now, tree.driven_s, events)
                summary = None if tree.revision == revision else views.summary(tree)
            commit = Commit(tree.id, after, len(events), data, self._lease.lease.token, summary)
            if tree.uses_quotas and has_quotas(self._shared.repository):
                commit = replace(commit, quota_changes=quotas.changes(tree, events))
            store.unstarted_claim = (
                UnstartedClaim(commit, write.id, write.attempts) if write else None
            )
            if await store.append(commit):
                self._committed_s = tree.driven_s
                break
            # A command landed first. The queued events still stand, but our decisions may not.
            store.unstarted_claim = None
            await self._continue_from(await store.load(tree.history))
        store.has_uncommitted = False
        return events

    def _apply_and_decide(self, queued: list[QueuedEvent]) -> tuple[list[Payload], Call | None]:
        """Move the state on. Returns the events to commit, and any write that they claim."""
        tree, write = self._tree, None
        driven_s = int(self._driven_s * 10_000) / 10_000
        deadlines.pass_time(tree, segments.timestamp(clock.now()), driven_s)
        events = [tree.wrap(run_id, event) for run_id, event in queued if run_id in tree.active]
        for event in events:
            apply(tree, event)
        self._needs_thread = False
        while self._may_work and not self._closing:
            if not (decided := decide(tree, may_write=not self._needs_thread, set_up=self._set_up)):
                break
            size = len(tree.runs) + len(tree.calls) + tree.step_count
            if len(events) > len(queued) + _MOST_DECIDED * size:
                raise damaged(tree.id, "its events leave it going in circles")
            if claimed := _claimed_write(tree, decided):
                if self._performers and not self._performers.can_start_write(tree, claimed):
                    self._needs_thread = True
                    continue  # to decide again, without the write
                write = claimed
            for event in decided:
                apply(tree, event)
            events += decided
        if not events and tree.driven_s - self._committed_s >= deadlines.next_check(tree)[1]:
            apply(tree, heartbeat := RunHeartbeat())
            events.append(heartbeat)
        return events, write

    def _start_activities(self, committed: list[Payload]) -> None:
        tree, trace = self._tree, self._trace
        for stored in committed:
            run, event = tree.unwrap(stored)
            context = trace.observe(tree, run, event) if trace else None
            if self._performers and not run.ending:
                self._performers.on_commit(tree, run, event, context)
        self._store.unstarted_claim = None  # the write now has a performer, which can report on it

    def _halt_what_must_stop(self) -> None:
        for run in self._tree.active.values():
            if not ((run.stop and not run.has_wound_down) or run.must_halt or self._closing):
                self._jobs.forget_halt(run.id)
            elif run.busy:
                self._jobs.halt(run.id, run.agent.limits.stop_grace_s)
        if self._tree.root.stop and self._jobs.only_writing:
            self.stopped.set()

    async def _leave_asleep(self) -> bool:
        """Leave a tree that can only wait for its sleeps to end. Returns whether we did."""
        tree = self._tree
        if (wake_at := waits.rests_until(tree)) is None or decide(tree, set_up=self._set_up):
            return False
        # Set first, so that whoever commits a command from now on does not count on this driver.
        self.wake_at = wake_at
        if not await self._shared.timers.put_to_sleep(self._lease.lease, tree.seq, wake_at):
            self.wake_at = None
            self._notice(tree.seq + 1, None)
        return self.wake_at is not None

    # Commands from the host, the lease and the clock

    def _notice(self, seq: int, segment: object) -> None:
        if seq > self._tree.seq:
            self._noticed_seq = seq
            self._wake.set()

    async def _keep_up(self) -> None:
        """Read any commands that have been committed, and renew the lease if that is due."""
        if self._noticed_seq > self._tree.seq:
            self._noticed_seq = 0
            await self._store.catch_up(self._tree)
            await self._continue_from(self._tree)
        elif self._lease.renew_in_s <= 0:
            await self._store.renew()

    async def _continue_from(self, tree: Tree) -> None:
        """Go on from a state that holds events which we did not commit.

        They must be commands, and not a new owner's. The renewal raises `lease_lost` otherwise.
        """
        await self._store.renew()
        self._tree = tree

    def _start_clock(self, tree: Tree) -> None:
        """Drive this state, with its clock going on from where it stands."""
        self._tree, self._committed_s = tree, tree.driven_s
        self._epoch = time.monotonic() - self._store.outage_s - tree.driven_s

    @property
    def _driven_s(self) -> float:
        return time.monotonic() - self._epoch - self._store.outage_s

    def _set_alarm(self) -> None:
        """Wake for the next renewal, deadline, heartbeat or wait that is due."""
        tree, pause_s = self._tree, self._lease.renew_in_s
        if not self._closing:
            left_s, heartbeat_s = deadlines.next_check(tree)
            due_s = min(tree.driven_s + left_s, self._committed_s + heartbeat_s)
            pause_s = min(pause_s, due_s - self._driven_s)
            if tree.waits:
                pause_s = min(pause_s, waits.next_due_at(tree) - clock.now())
        self._alarm.ring_within(pause_s)

    # Before the loop

    async def _take_over(self) -> bool:
        """Fold a stored Run: after a wait, a sleep, a hand-back or a crash.

        Any activity that is still in flight has lost its owner. We record that, and return True.
        """
        shared = self._shared
        tree, changes, mismatch, is_parked = await takeover.prepare(
            shared.repository, self._store, shared.runtime, self._lease.lease
        )
        self._start_clock(tree)
        self.parked_in = tree.session if is_parked else None
        if mismatch:
            await self._pass_over(changes)
            raise mismatch
        # After an outage, the last owner of a write is most likely alive, and about to report it.
        give_up_at = time.monotonic() + shared.outages.grace_left_s
        while self._awaits_report and not self._closing and time.monotonic() < give_up_at:
            await self._stand_by(give_up_at - time.monotonic())
        self._start_clock(self._tree)
        if busy := [run for run in self._tree.active.values() if run.busy]:
            self._jobs.queue(self._tree.id, RunRecovered())
            for run in busy:
                self._jobs.queue(run.id, RunInterrupted())
        for change in changes:  # last, since what was in flight ran under the old configuration
            self._jobs.queue(self._tree.id, change)
        return bool(busy)

    async def _pass_over(self, changes: list[Payload]) -> None:
        was_blocked = self._tree.blocked is not None
        await self._commit([(self._tree.id, change) for change in changes])
        if self._tree.blocked:  # unless a cancel landed first
            self.passed_over = takeover.PassedOver(stored_config(self._tree), was_blocked)

    @property
    def _awaits_report(self) -> bool:
        write = self._tree.open_write
        return write is not None and write.phase == "running" and write.report is None

    async def _wait_for_isolation(self, has_crashed: bool) -> None:
        """Wait while this Run, or another, must be driven in isolation. A stop does not wait."""
        crashes = self._tree.crashes + has_crashed  # whose event is not applied yet
        suspect = crashes >= isolation.SUSPECT_AFTER and not self._shared.outages.recent
        if not self._isolation.admit(self._lease, suspect=suspect):
            # Record the interruption now, so that a crash during the wait does not count as ours.
            await self._commit(self._jobs.take_queued())
            while not (self._closing or self._tree.root.stop):
                if self._isolation.admit(self._lease, suspect=suspect):
                    break
                await self._stand_by(_ASK_AGAIN_S)
            self._start_clock(self._tree)
        self._may_work = True

    async def _stand_by(self, most_s: float) -> None:
        """Keep the lease and read commands, but do no work."""
        await self._wake.wait(min(most_s, self._lease.renew_in_s))
        await self._keep_up()

    # After the loop

    async def _let_write_finish(self) -> None:
        """Stop as `close` does, but commit nothing, since a newer Purra has written to the Run.

        A write that has begun gets its grace under our lease. Its late report then has its outcome.
        """
        self._closing = True
        while not self._jobs.idle:
            await self._store.renew()
            self._halt_what_must_stop()
            self._jobs.take_queued()
            if not self._jobs.idle:
                await self._wake.wait(self._lease.renew_in_s)

    async def _clean_up(self, release: bool, at_rest: bool) -> None:
        """A Run is `at_rest` if we ended it or left it waiting. Its journal then lacks nothing."""
        shared = self._shared
        self._alarm.cancel()
        if self._trace:
            self._trace.close()
        grace_s = shared.runtime.spec.limits.stop_grace_s if shared.runtime else 0
        try:
            await self._jobs.aclose(grace_s)
        finally:
            self._isolation.leave(self._lease)
            if self._performers:
                await self._performers.aclose()
        report = None if at_rest else self._late_report()
        if release:
            with suppress(Exception):  # the lease then lapses instead
                async with asyncio.timeout(shared.lease_s):
                    # Report first, or the next owner might settle a write that still runs here.
                    if report:
                        await shared.late_reports.deliver(report)
                    await shared.repository.release(self._lease.lease)
        elif report:
            shared.late_reports.send(report)

    def _late_report(self) -> LateReport | None:
        """What we know about our writes that the journal may lack."""
        write = self._performers.last_write if self._performers else None
        # Skip the write if the journal already has its outcome. Our state can tell us that, unless
        # it is ahead of the journal.
        if write and not (write.is_on_a_thread or self._store.has_uncommitted):
            event = write.report()
            if not (event and commands.report(self._tree, event)):
                write = None
        claim = self._store.unstarted_claim
        return LateReport(self._lease.lease, write, claim) if write or claim else None


def _claimed_write(tree: Tree, events: list[Payload]) -> Call | None:
    for stored in events:
        event = stored.event if type(stored) is ChildEvent else stored
        if type(event) is ToolStarted and (call := tree.calls[event.call_id]).is_write:
            return call
    return None
