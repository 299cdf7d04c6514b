"""Follows a Run for a caller that cannot wait for ever: until it ends, waits or sleeps."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from purra.core.journal.events import Event
from purra.core.machine import views, waits
from purra.core.machine.state import Tree
from purra.core.values.snapshot import RunSnapshot
from purra.engine import journals
from purra.run import Run


class Follower:
    """Follows a root Run. It stays for the sleeps that end within `linger_s` of the first."""

    def __init__(self, run: Run[Any], *, linger_s: float = 0.0) -> None:
        self._run, self._linger_s = run, linger_s
        self._tree = Tree(run.id)
        self._leaves_at: float | None = None

    @property
    def snapshot(self) -> RunSnapshot[Any]:
        """The Run as it was when `events` ended."""
        return views.snapshot(self._tree, self._tree.root, None)

    async def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """The public events after that `seq`."""
        if await self._rests_at(after):
            return
        tree = self._tree
        async with aclosing(self._run.events(after=after, private=True)) as events:
            async for event in events:
                if event.visibility == "public":
                    yield event
                # While one Run of a tree sleeps, any event may be the last that the others have.
                may_rest = event.kind in ("run.waiting", "run.sleeping") or bool(tree.waits)
                if may_rest and event.seq >= tree.seq and await self._rests_at(event.seq):
                    return
        await self._catch_up()

    async def _rests_at(self, seq: int) -> bool:
        await self._catch_up()
        if self._tree.seq != seq:
            return False
        if (wake_at := waits.wake_at(self._tree)) is None:
            return self._tree.status == "waiting"
        self._leaves_at = self._leaves_at or time.time() + self._linger_s
        return wake_at > max(self._leaves_at, time.time())

    async def _catch_up(self) -> None:
        await journals.catch_up(self._run._root.repository, self._tree)
