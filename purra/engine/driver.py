"""The one loop: fold what happened, decide, commit, and only then act."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from purra.core.journal import segments
from purra.core.journal.private_events import ChildEvent, RunHeartbeat, RunInterrupted, RunRecovered
from purra.core.journal.public_events import Payload, ToolStarted
from purra.core.machine import commands, deadlines
from purra.core.machine.apply import apply
from purra.core.machine.decide import decide
from purra.core.machine.fold import summarise
from purra.core.machine.state import Call, Tree
from purra.core.values.errors import PurraError
from purra.engine import history, isolation, tracing
from purra.engine.actions import Actions
from purra.engine.jobs import Fact, Jobs
from purra.engine.kit import Kit
from purra.engine.lease import HeldLease
from purra.engine.link import StoreLink
from purra.engine.outages import Outages
from purra.engine.reports import Report, Reports, UnstartedClaim
from purra.engine.signal import Signal
from purra.repositories.protocol import Commit, Lease, RunRepository

# Events for each Run and call in one commit. Guards against a damaged journal that would make
# `decide` loop for ever.
_MOST_DECIDED = 64
# How often a driver that waits for its turn asks again, since a turn can also just run out.
_ASK_S = 1.0


class Shared(NamedTuple):
    """What the drivers of one Agent have in common. A Run that is stopping needs no `kit`."""

    repository: RunRepository
    kit: Kit | None
    lease_s: float
    outages: Outages
    reports: Reports


class Driver:
    """Drives one tree under one lease, until it ends, waits, or is handed back.

    The state runs ahead of the journal by at most one commit, so that a reply and the calls that
    it asks for share it. Nobody else sees that state; if the commit is stale, it is thrown away.
    """

    def __init__(self, shared: Shared, lease: Lease, asked: float) -> None:
        """`asked` is the monotonic time just before the lease was asked for."""
        self._shared, kit = shared, shared.kit
        self._wake = Signal()
        self._held = HeldLease(lease, shared.lease_s, asked, self._wake)
        self._isolation = isolation.current()
        self._jobs = Jobs(self._wake)
        self._link = StoreLink(shared.repository, self._held, self._jobs, shared.outages)
        self._actions = Actions(self._jobs, kit, self._held, self._wake) if kit else None
        self._tree = Tree(lease.run_id)
        self._reporting_faults = segments.reporting_faults(lease.run_id)
        self._trace = tracing.tracer.trace() if tracing.tracer else None
        self._stopped: asyncio.Event | None = None
        self._heard = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        # The monotonic time at which the tree's clock read zero, and that clock at the last commit.
        self._epoch = self._committed_s = 0.0
        self._deciding = self._wants_thread = self._closing = self._over = False

    @property
    def active(self) -> bool:
        """Whether it will see a decision that has been committed by now."""
        return self._tree.status == "running" and not self._over

    @property
    def stopped(self) -> asyncio.Event:
        """Set once it has nothing in flight, or just a write that a stop is waiting for."""
        self._stopped = self._stopped or asyncio.Event()
        return self._stopped

    def close(self) -> None:
        """Start nothing more, record what is in flight, and hand the Run back."""
        self._closing = True
        self._wake.set()

    @property
    def closes_within_s(self) -> float:
        """Past this, its store must be away, and its lease has lapsed in any case."""
        grace_s = max((agent.limits.stop_grace_s for agent in self._tree.agents), default=0)
        return self._shared.lease_s + 2 * grace_s

    async def run(self, tree: Tree | None) -> Tree | None:
        """The last state if the Run ended, or else None. Pass the state of a new Run."""
        unwatch = self._shared.repository.watch(self._tree.id, self._hear)
        release, at_rest = True, False
        try:
            if tree is None:
                await self._take_over()
            else:
                self._use(tree)
            await self._wait_for_turn()
            await self._loop()
            at_rest = self._tree.status != "running"
            release = not at_rest
        except Exception as error:
            code = error.code if isinstance(error, PurraError) else None
            # After a fault the lease is left to lapse, or workers would spin on the Run.
            release = code == "config_mismatch"
            if code != "lease_lost":
                raise
            return None
        finally:
            self._over = True
            unwatch()
            await self._clean_up(release, at_rest)
        return self._tree if self._tree.root.ending else None

    # Starting

    async def _take_over(self) -> None:
        shared = self._shared
        self._use(await self._link.load(await history.load(shared.repository, self._tree.id)))
        if shared.kit and not self._tree.root.stop:
            shared.kit.check_can_drive(self._tree)
        # After an outage, the last owner of a write is most likely alive, and about to report it.
        give_up = time.monotonic() + shared.outages.grace_left_s
        while self._awaits_report and not self._closing and time.monotonic() < give_up:
            await self._stand_by(give_up - time.monotonic())
        self._use(self._tree)
        if busy := [run for run in self._tree.active.values() if run.busy]:
            self._jobs.post(self._tree.id, RunRecovered())
            for run in busy:
                self._jobs.post(run.id, RunInterrupted())

    @property
    def _awaits_report(self) -> bool:
        write = self._tree.writer
        return write is not None and write.phase == "running" and write.report is None

    async def _wait_for_turn(self) -> None:
        """Wait while this Run, or another, must be driven alone. A stop does not wait."""
        crashes = self._tree.crashes + (not self._jobs.idle)
        suspect = crashes >= isolation.SUSPECT_AFTER and not self._shared.outages.recent
        if not self._isolation.admit(self._held, suspect=suspect):
            # With nothing left in flight, a crash during the wait does not count against it.
            await self._commit(self._jobs.take())
            while not (self._closing or self._tree.root.stop):
                if self._isolation.admit(self._held, suspect=suspect):
                    break
                await self._stand_by(_ASK_S)
            self._use(self._tree)
        self._deciding = True

    async def _stand_by(self, most_s: float) -> None:
        """Keep the lease, and hear the host, but do no work."""
        await self._wake.wait(min(most_s, self._held.renew_in_s))
        await self._keep_up()

    def _use(self, tree: Tree) -> None:
        """Drive this state, with its clock going on from where it stands."""
        self._tree, self._committed_s = tree, tree.driven_s
        self._epoch = time.monotonic() - self._link.outage_s - tree.driven_s

    # Driving

    async def _loop(self) -> None:
        while True:
            events = await self._commit(self._jobs.take())
            tree = self._tree
            # After the commit, which may have been slow: no work starts on a lapsed lease.
            if tree.status == "running" and self._held.renew_in_s <= 0:
                await self._link.renew()
            with self._reporting_faults:
                self._act(events)
            if tree.status != "running":
                return
            if self._actions and not self._wants_thread:
                await self._actions.unreserve()
            if not tree.crashes:
                self._isolation.clear(self._held)
            self._halt_what_must_stop()
            if self._jobs.idle:
                if self._closing:
                    return
                if not self._wants_thread:
                    raise segments.damaged(tree.id, "its events leave it waiting for no action")
            self._set_timer()
            await self._wake.wait()

    def _act(self, events: list[Payload]) -> None:
        tree, trace = self._tree, self._trace
        for stored in events:
            run, event = tree.unwrap(stored)
            context = trace.observe(tree, run, event) if trace else None
            if self._actions and not run.ending:
                self._actions.follow(tree, run, event, context)
        self._link.claim = None

    async def _commit(self, facts: list[Fact]) -> list[Payload]:
        """Commit the facts with all that follows from them."""
        link = self._link
        link.has_facts = bool(facts)
        await self._keep_up()
        while True:
            tree = self._tree
            after, revision = tree.seq, tree.revision
            with self._reporting_faults:
                events, write = self._stage(facts)
                if not events:
                    break
                data = segments.pack(time.time(), tree.driven_s, events)
                summary = None if tree.revision == revision else summarise(tree)
            commit = Commit(tree.id, after, len(events), data, self._held.lease.token, summary)
            link.claim = (
                UnstartedClaim(commit, write.request.call_id, write.attempts) if write else None
            )
            if await link.append(commit):
                self._committed_s = tree.driven_s
                break
            # The host decided first. Our facts still stand, but what follows from them may not.
            link.claim = None
            await self._confirm(await link.load(tree.history))
        link.has_facts = False
        return events

    async def _keep_up(self) -> None:
        """Read what the host has decided, and renew the lease if that is due."""
        if self._heard > self._tree.seq:
            self._heard = 0
            await self._link.catch_up(self._tree)
            await self._confirm(self._tree)
        elif self._held.renew_in_s <= 0:
            await self._link.renew()

    async def _confirm(self, tree: Tree) -> None:
        """Our facts fit after a host's decisions, but not after the events of a new owner."""
        await self._link.renew()
        self._tree = tree

    def _stage(self, facts: list[Fact]) -> tuple[list[Payload], Call | None]:
        """Apply the facts and what follows. Gives the events, and the write that they claim."""
        tree, write = self._tree, None
        deadlines.pass_time(tree, int(self._clock_s * 10_000) / 10_000)
        events = [tree.wrap(run_id, event) for run_id, event in facts if run_id in tree.active]
        for event in events:
            apply(tree, event)
        self._wants_thread = False
        while self._deciding and not self._closing:
            if not (decided := decide(tree, may_write=not self._wants_thread)):
                break
            if len(events) > len(facts) + _MOST_DECIDED * (len(tree.runs) + len(tree.calls)):
                raise segments.damaged(tree.id, "its events leave it going in circles")
            if claimed := _claimed_write(tree, decided):
                if self._actions and not self._actions.reserve(tree, claimed):
                    self._wants_thread = True
                    continue
                write = claimed
            for event in decided:
                apply(tree, event)
            events += decided
        if not events and tree.driven_s - self._committed_s >= deadlines.next_check(tree)[1]:
            apply(tree, heartbeat := RunHeartbeat())
            events.append(heartbeat)
        return events, write

    @property
    def _clock_s(self) -> float:
        """The seconds for which the tree has been driven."""
        return time.monotonic() - self._epoch - self._link.outage_s

    def _halt_what_must_stop(self) -> None:
        for run in self._tree.active.values():
            if (run.stop or self._closing) and run.busy:
                self._jobs.halt(run.id, run.agent.limits.stop_grace_s)
        if self._tree.root.stop and self._jobs.only_writing:
            self.stopped.set()

    def _hear(self, seq: int, segment: object) -> None:
        if seq > self._tree.seq:
            self._heard = seq
            self._wake.set()

    def _set_timer(self) -> None:
        """Wake for the next renewal, deadline or heartbeat."""
        pause_s = self._held.renew_in_s
        if not self._closing:
            left_s, heartbeat_s = deadlines.next_check(self._tree)
            due_s = min(self._tree.driven_s + left_s, self._committed_s + heartbeat_s)
            pause_s = min(pause_s, due_s - self._clock_s)
        due = time.monotonic() + pause_s
        if self._timer is None or due < self._timer_at - 0.001:
            if self._timer:
                self._timer.cancel()
            self._timer_at = due
            self._timer = asyncio.get_running_loop().call_later(pause_s + 0.001, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._wake.set()

    # Stopping

    async def _clean_up(self, release: bool, at_rest: bool) -> None:
        """A Run is `at_rest` if we ended it or left it waiting, so that its journal is complete."""
        shared = self._shared
        if self._timer:
            self._timer.cancel()
        if self._trace:
            self._trace.close()
        try:
            await self._jobs.aclose(shared.kit.outline.limits.stop_grace_s if shared.kit else 0)
        finally:
            self._isolation.leave(self._held)
            if self._actions:
                await self._actions.unreserve()
        report = None if at_rest else self._report()
        if release:
            with suppress(Exception):  # then it lapses
                async with asyncio.timeout(shared.lease_s):
                    # First, or the next owner might settle a write that is still going on here.
                    if report:
                        await shared.reports.deliver(report)
                    await shared.repository.release(self._held.lease)
        elif report:
            shared.reports.send(report)

    def _report(self) -> Report | None:
        """What we know of our writes that the journal may not."""
        write, claim = self._actions.last_write if self._actions else None, self._link.claim
        # With no facts in hand, our state is no newer than the journal, and can say what it lacks.
        if write and not (write.is_on_a_thread or self._link.has_facts):
            event = write.report()
            if not (event and commands.report(self._tree, event)):
                write = None
        return Report(self._held.lease, write, claim) if write or claim else None


def _claimed_write(tree: Tree, events: list[Payload]) -> Call | None:
    for stored in events:
        event = stored.event if type(stored) is ChildEvent else stored
        if type(event) is ToolStarted and (call := tree.calls[event.call_id]).writes:
            return call
    return None
