"""Follows a Run for a caller that cannot wait for ever: until it ends, waits or sleeps."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from purra.core.journal.events import Event
from purra.core.journal.private_events import SetupFailed, own_event
from purra.core.journal.public_events import Payload, RunSleeping, RunWaiting
from purra.core.machine import admission, views, waits
from purra.core.machine.decide import decide
from purra.core.machine.state import Tree
from purra.core.values.snapshot import RunSnapshot
from purra.engine import journals
from purra.operations.lookup import run_ahead_of
from purra.process import clock
from purra.run import Run


class Follower:
    """Follows a root Run, through any sleep that ends within `linger_s` of the first sleep.

    It leaves a Run that is scheduled or queued at once, unless `linger_s` is infinite.
    """

    def __init__(self, run: Run[Any], *, linger_s: float = 0.0) -> None:
        self._run, self._linger_s = run, linger_s
        self._tree = Tree(run.id)
        self._leaves_at: float | None = None

    @property
    def snapshot(self) -> RunSnapshot[Any]:
        """The Run as it was when `events` ended."""
        return views.snapshot(self._tree, self._tree.root, None)

    async def latest(self) -> RunSnapshot[Any]:
        """The Run as it is now. Unlike `Run.snapshot`, this reads only what is new."""
        await self._catch_up()
        return self.snapshot

    async def events(self, after: int = 0, *, private: bool = False) -> AsyncGenerator[Event, None]:
        """The events after that `seq`."""
        if await self._rests_at(after):
            return
        tree = self._tree
        async with aclosing(self._run.events(after=after, private=True)) as events:
            async for event in events:
                if private or event.visibility == "public":
                    yield event
                # While one Run of a tree sleeps, any event may be the last that the others have.
                may_rest = _begins_a_wait(event) or bool(tree.waits) or not tree.is_admitted
                if may_rest and event.seq >= tree.seq and await self._rests_at(event.seq):
                    return
        await self._catch_up()

    async def _rests_at(self, seq: int) -> bool:
        await self._catch_up()
        tree = self._tree
        if tree.seq != seq:
            return False
        if not tree.is_admitted and not tree.root.stop:
            return self._linger_s < math.inf and await self._must_wait_its_turn()
        if (wake_at := waits.wake_at(tree)) is None:
            return tree.status == "waiting"
        if decide(tree, set_up=tree.runs):  # a command has given it work, and its driver is to come
            return False
        self._leaves_at = self._leaves_at or clock.now() + self._linger_s
        return wake_at > max(self._leaves_at, clock.now())

    async def _must_wait_its_turn(self) -> bool:
        if not admission.is_due(self._tree, clock.now()):
            return True
        return await run_ahead_of(self._run) is not None

    async def _catch_up(self) -> None:
        await journals.catch_up(self._run._root.repository, self._tree)


async def until_not_pending(run: Run[Any], call_id: str) -> None:
    """Wait until that call of a root Run is no longer pending. This does not drive the Run."""
    reader = await Run.open(run._root.repository, run.id)
    tree = await reader._root.load()

    def is_pending() -> bool:
        return any(it.call_id == call_id for it in tree.pending)

    async with aclosing(reader._root.batches(tree.seq, True, True)) as commits:
        while is_pending() and await anext(commits, None) is not None:
            await journals.catch_up(reader._root.repository, tree)


def own_payload(event: Event) -> Payload:
    """An event's payload, or the one that it wraps for a child."""
    return own_event(event.payload)


def _begins_a_wait(event: Event) -> bool:
    return isinstance(own_payload(event), RunWaiting | RunSleeping | SetupFailed)
