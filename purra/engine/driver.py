"""The one loop: fold what happened, decide, commit, and only then act."""

import asyncio
import time
from contextlib import AbstractContextManager, nullcontext, suppress

from purra.core import journal
from purra.core.apply import apply
from purra.core.decide import decide, seconds_left
from purra.core.errors import PurraError
from purra.core.payloads import Payload
from purra.core.records import RunInterrupted
from purra.core.state import Tree
from purra.engine import store, tracing
from purra.engine.actions import Actions
from purra.engine.jobs import Fact, Jobs
from purra.engine.kit import Kit
from purra.engine.signal import Signal
from purra.repositories.protocol import Commit, Lease, RunRepository

# For each Run and call, in one commit. A sound journal leads to a handful, a damaged one to no end.
_MOST_DECIDED = 64


class Driver:
    """Drives one tree under one lease, until it ends, waits, or is handed back.

    The state runs ahead of the journal by at most one commit, so that a reply and the calls that
    it asks for share it. Nobody else sees that state; if the commit is stale, it is thrown away.
    A Run that is stopping needs no `kit`.
    """

    def __init__(
        self, repository: RunRepository, kit: Kit | None, lease: Lease, lease_s: float, asked: float
    ) -> None:
        """`asked` is the monotonic time just before the lease was asked for."""
        self._repository, self._kit, self._lease, self._lease_s = repository, kit, lease, lease_s
        self._renew_at = asked + lease_s / 3
        self._wake = Signal()
        self._jobs = Jobs(self._wake)
        self._actions = Actions(self._jobs, kit) if kit else None
        self._tree = Tree(lease.run_id)
        self._doubt: AbstractContextManager[None] = nullcontext()  # of a state that was loaded
        self._epoch = 0.0
        self._heard = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._closing = False
        self._over = False
        self._trace = tracing.tracer.trace() if tracing.tracer else None
        self._stopped: asyncio.Event | None = None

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
        agents = self._tree.agents
        return self._lease_s + 2 * max((agent.limits.stop_grace_s for agent in agents), default=0)

    async def run(self, tree: Tree | None) -> Tree | None:
        """The last state if the Run ended, or else None. Pass the state of a new Run."""
        unwatch = self._repository.watch(self._lease.run_id, self._hear)
        release = True
        try:
            if tree is None:
                tree = await store.load(self._repository, self._lease.run_id, history=True)
                self._doubt = journal.Doubt(tree.id)
                self._recover(tree)
            self._tree = tree
            self._epoch = time.monotonic() - self._tree.driven_s
            await self._loop()
            release = self._tree.status == "running"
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
            await self._clean_up(release)
        return self._tree if self._tree.root.ending else None

    def _recover(self, tree: Tree) -> None:
        if self._kit and not tree.root.stop:
            self._kit.check_can_drive(tree)
        for run in tree.active.values():
            if run.busy:
                self._jobs.post(run.id, RunInterrupted())

    async def _loop(self) -> None:
        while True:
            events = await self._commit(self._jobs.take())
            tree = self._tree
            # After the commit, which may have been slow: no write starts on a lapsed lease.
            if tree.status == "running" and time.monotonic() >= self._renew_at:
                await self._renew()
            with self._doubt:
                self._act(events)
            if tree.status != "running":
                return
            self._halt_what_must_stop()
            if self._jobs.idle:
                if self._closing:
                    return
                raise journal.damaged(tree.id, "its events leave it waiting for no action")
            self._set_timer()
            await self._wake.wait()

    def _act(self, events: list[Payload]) -> None:
        tree, trace = self._tree, self._trace
        for stored in events:
            run, event = tree.unwrap(stored)
            context = trace.observe(tree, run, event) if trace else None
            if self._actions and not run.ending:
                self._actions.follow(tree, run, event, context)

    async def _commit(self, facts: list[Fact]) -> list[Payload]:
        """Commit the facts with all that follows from them."""
        if self._heard > self._tree.seq:
            self._heard = 0
            await self._catch_up(self._tree)
        while True:
            tree = self._tree
            after, revision = tree.seq, tree.revision
            with self._doubt:
                events = self._stage(facts)
            if not events:
                return events
            data = journal.pack(time.time(), tree.driven_s, events)
            summary = None if tree.revision == revision else journal.summarise(tree)
            commit = Commit(tree.id, after, len(events), data, self._lease.token, summary)
            if await self._repository.append(commit):
                return events
            # The host decided first. Our facts still stand, but what follows from them may not.
            await self._catch_up(Tree(tree.id, tree.history))

    async def _catch_up(self, tree: Tree) -> None:
        await store.catch_up(self._repository, tree)
        # Our facts fit after a host's decisions, but not after the events of a new owner.
        await self._repository.renew(self._lease, self._lease_s)
        self._tree = tree

    def _stage(self, facts: list[Fact]) -> list[Payload]:
        tree = self._tree
        tree.driven_s = int((time.monotonic() - self._epoch) * 10_000) / 10_000
        events = [tree.wrap(run_id, event) for run_id, event in facts if run_id in tree.active]
        for event in events:
            apply(tree, event)
        while not self._closing and (decided := decide(tree)):
            if len(events) > len(facts) + _MOST_DECIDED * (len(tree.runs) + len(tree.calls)):
                raise journal.damaged(tree.id, "its events leave it going in circles")
            for event in decided:
                apply(tree, event)
            events += decided
        return events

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

    async def _renew(self) -> None:
        while (asked := time.monotonic()) >= self._renew_at:
            await self._repository.renew(self._lease, self._lease_s)
            self._renew_at = asked + self._lease_s / 3
            if time.monotonic() < asked + self._lease_s:
                return

    def _set_timer(self) -> None:
        tree, due = self._tree, self._renew_at
        for run in tree.active.values():
            if not (run.stop or self._closing):
                due = min(due, self._epoch + tree.driven_s + seconds_left(tree, run) + 0.001)
        if self._timer is None or due < self._timer_at - 0.001:
            if self._timer:
                self._timer.cancel()
            self._timer_at = due
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._wake.set()

    async def _clean_up(self, release: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if self._trace:
            self._trace.close()
        await self._jobs.aclose(self._kit.outline.limits.stop_grace_s if self._kit else 0)
        if release:
            with suppress(Exception):  # then it lapses
                async with asyncio.timeout(self._lease_s):
                    await self._repository.release(self._lease)
