"""Run: a handle on one Run, for reading it and deciding for it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Collection
from functools import partial
from typing import Any, Generic

from purra.core.journal.events import Event
from purra.core.journal.private_events import RunStopping
from purra.core.journal.public_events import Payload
from purra.core.machine import commands, views
from purra.core.machine.state import Tree
from purra.core.values.checks import check_count
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import ENDED, Happened, NotHappened, RunResult, RunSnapshot
from purra.core.values.typevars import Output
from purra.engine import store
from purra.engine.feed import Feed
from purra.engine.pool import Drive, Pool
from purra.engine.signal import Signal
from purra.repositories.protocol import Head, RunRepository
from purra.tools.shapes import Shape

# Another process may hand a Run back without a commit, so a follower looks this often.
_LOOK_S = 1.0
_ENDING_LEASE_S = 5.0


class Run(Generic[Output]):
    """Get one from `Agent.submit`, `Agent.resume` or `Run.open`. The constructor is private.

    A handle from `submit` or `resume` also drives its Run whenever that can move and has no live
    owner, as long as the handle is awaited, followed or decided through. Cancelling a task that
    awaits any method leaves the Run going.
    """

    def __init__(
        self,
        _repository: RunRepository,
        _run_id: str,
        _pool: Pool | None,
        _drive: Drive | None = None,
        _output: Shape | None = None,
        /,
    ) -> None:
        self.id = _run_id
        self._repository = _repository
        self._pool = _pool
        self._load = _output.load if _output else None
        self._driving = _drive.task if _drive else None
        self._saw_owner_at: float | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @staticmethod
    async def open(repository: RunRepository, run_id: str) -> "Run[Any]":
        """A handle that needs no agent code. It reads and decides, and calls no model or tool."""
        try:
            await repository.head(run_id)
        except PurraError as error:
            root_id = str(run_id).rpartition(".")[0]
            if error.code == "unknown_run" and await repository.read(root_id, 0):
                tree = await store.load(repository, root_id)
                if run_id in tree.runs:
                    from purra._child_run import ChildRun  # it subclasses Run

                    return ChildRun(Run(repository, root_id, None), run_id)
            raise
        return Run(repository, run_id, None)

    async def events(
        self, *, after: int = 0, private: bool = False, follow: bool = True
    ) -> AsyncGenerator[Event, None]:
        """The committed events with a `seq` above `after`; with `follow`, up to the Run's end."""
        check_count("after", after)
        with Feed(self._repository, self.id, after, private) as feed:
            while True:
                feed.unseen = False
                head = await self._repository.head(self.id)
                while feed.cursor < head.seq:
                    if (events := await feed.take()) is None:
                        await feed.fetch()
                    for event in events or ():
                        yield event
                if not follow:
                    return
                if feed.ended or head.status in ENDED:
                    await self._join()
                    return
                await self._attend(head, feed.changed)
                # While the driver is here, its segments come straight to the feed.
                while True:
                    while (events := await feed.take()) is not None:
                        for event in events:
                            yield event
                    if feed.ended:
                        await self._join()
                        return
                    if feed.unseen or self._task is None or self._task.done():
                        break
                    await self._until_done(feed.changed)

    async def result(self) -> RunResult[Output]:
        """Wait for the end, through any wait for the host. Raises `RunFailed` or `RunCanceled`."""
        return views.result((await self._until(ENDED)).root, self._load)

    async def wait(self) -> RunSnapshot[Output]:
        """Wait until the Run has ended, or can only wait for the host."""
        tree = await self._until(ENDED | {"waiting"})
        return views.snapshot(tree, tree.root, self._load)

    async def snapshot(self) -> RunSnapshot[Output]:
        tree = await store.load(self._repository, self.id)
        return views.snapshot(tree, tree.root, self._load)

    async def cancel(self, *, by: str | None = None) -> None:
        """Stop the Run; it does nothing to one that has ended. It is durable on return.

        If the Run is driven by this handle's Agent or by nobody, it has also ended by then, unless
        a write is in flight: that is given `Limits.stop_grace_s` to finish. `wait` sees it out.
        """
        await self._stop(RunStopping("canceled", by=_text("by", by)))

    async def approve(self, call_id: str, *, by: str | None = None) -> None:
        """Let one call run, with the arguments that `approval.requested` showed."""
        by = _text("by", by)
        await self._decide(partial(commands.resolve, call_id=call_id, approved=True, by=by))

    async def reject(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse one call. The model is told, with the `reason`, and the Run goes on."""
        reason, by = _text("reason", reason) or "", _text("by", by)
        await self._decide(
            partial(commands.resolve, call_id=call_id, approved=False, reason=reason, by=by)
        )

    async def answer(self, call_id: str, value: object, *, by: str | None = None) -> None:
        """Answer a question from `ask_user`. The model reads `value` as a tool's result."""
        by = _text("by", by)
        await self._decide(partial(commands.answer, call_id=call_id, value=value, by=by))

    async def reconcile(
        self, call_id: str, outcome: Happened | NotHappened, *, by: str | None = None
    ) -> None:
        """Say what became of an uncertain write. After `NotHappened()` it runs again."""
        if not isinstance(outcome, Happened | NotHappened):
            raise invalid(f"outcome must be Happened(result) or NotHappened(), not {outcome!r}.")
        by, attempt = _text("by", by), 0

        def decision(tree: Tree) -> list[Payload]:
            nonlocal attempt  # if our commit is stale, the verdict is still about the first seen
            attempt = attempt or commands.latest_attempt(tree, call_id)
            return commands.reconcile(tree, call_id, outcome, attempt=attempt, by=by)

        await self._decide(decision)

    @property
    def _task(self) -> asyncio.Task[Tree | None] | None:
        """Our latest driver's task, unless a fork has left it running in the parent."""
        task = self._driving
        is_ours = task and (task.done() or task.get_loop() is asyncio.get_running_loop())
        return task if is_ours else None

    async def _decide(self, decision: Callable[[Tree], list[Payload]]) -> Drive | None:
        tree = await store.record(self._repository, self.id, decision)
        if tree.status != "running":
            return None
        if tree.root.stop and (self._pool is None or self._pool.closed):
            self._pool = Pool(self._repository, None, _ENDING_LEASE_S)
        return await self._adopt() if self._pool and not self._pool.closed else None

    async def _stop(self, event: RunStopping) -> None:
        if drive := await self._decide(partial(commands.stop, run_id=self.id, event=event)):
            await drive.driver.stopped.wait()
            self._ended_here()

    async def _adopt(self) -> Drive | None:
        assert self._pool is not None
        drive = await self._pool.adopt(self.id)
        self._driving = drive.task if drive else None
        return drive

    def _ended_here(self) -> Tree | None:
        """The final state, if our driver reached it. If that driver failed, raise its error."""
        task = self._task
        if task is None or not task.done() or task.cancelled():
            return None
        if task.exception():
            self._driving = None  # reported once, so that the next call tries again
        tree = task.result()
        # An uncertain write can still be reconciled after the end.
        return tree if tree and not tree.awaiting else None

    async def _until(self, statuses: Collection[str]) -> Tree:
        changed = Signal()
        while True:
            await self._join()
            if tree := self._ended_here():
                return tree
            unwatch = self._repository.watch(self.id, changed.set)
            try:
                head = await self._repository.head(self.id)
                if head.status not in statuses:
                    await self._attend(head, changed)
                elif (tree := await store.load(self._repository, self.id)).status in statuses:
                    return tree
            finally:
                unwatch()

    async def _join(self) -> None:
        changed = Signal()
        while self._task and not self._task.done():
            await self._until_done(changed)

    async def _until_done(self, changed: Signal) -> None:
        """Wait for the signal, which our driver's end also sets."""
        task = self._task
        assert task is not None
        task.add_done_callback(changed.set)
        try:
            await changed.wait()
        finally:
            task.remove_done_callback(changed.set)

    async def _attend(self, head: Head, changed: Signal) -> None:
        """Drive the Run if that falls to us. If nobody here does, wait for something to change."""
        if self._task and not self._task.done():
            return
        self._ended_here()
        pool, saw_owner_at, self._saw_owner_at = self._pool, self._saw_owner_at, None
        if pool is None or head.status != "running":
            await changed.wait()
            return
        if saw_owner_at is not None:
            pool.outages.note_silence(saw_owner_at)
        pause_s = head.lease_left_s or pool.outages.grace_left_s
        if pause_s and not pool.find(self.id):
            self._saw_owner_at = time.monotonic()
            await changed.wait(min(pause_s, _LOOK_S, pool.lease_s / 3))
        elif not await self._adopt():
            await asyncio.sleep(0)


def _text(name: str, value: str | None) -> str | None:
    if value is None or type(value) is str:
        return value
    raise invalid(f"{name} must be a string, not {value!r}.")
