"""What a handle on a child Run does. A child has no journal of its own, so it reads its root's."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from purra.core.journal.events import Event, make
from purra.core.journal.private_events import ChildEvent, own_event
from purra.core.journal.public_events import ChildStarted, Ending, Payload, RunStarted
from purra.core.machine import views
from purra.core.values.snapshot import RunResult, RunSnapshot
from purra.run.root import RootHandle


class ChildHandle:
    def __init__(self, root: RootHandle, run_id: str) -> None:
        self._root, self.id = root, run_id

    async def batches(
        self, after: int, private: bool, follow: bool
    ) -> AsyncGenerator[list[Event], None]:
        """The child's part of the journal, numbered from 1, as if it were a root."""
        subtree, seq = {self.id}, 0
        async with aclosing(self._root.batches(0, True, follow)) as batches:
            async for batch in batches:
                for event in batch:
                    if (payload := self._own_payload(event, subtree)) is None:
                        continue
                    own = make(self.id, seq := seq + 1, event.at, payload)
                    if seq > after and (private or own.visibility == "public"):
                        yield [own]
                    if follow and isinstance(payload, Ending):
                        return

    def _own_payload(self, event: Event, subtree: set[str]) -> Payload | None:
        """A root's event as this child sees it, or None. New descendants are added to `subtree`."""
        if event.kind == "child.started" and event.payload.child_run_id == self.id:
            return RunStarted(event.payload.agent, None)
        if event.child_run_id not in subtree:
            return None
        payload = own_event(event.payload)
        if isinstance(payload, ChildStarted):
            subtree.add(payload.child_run_id)
        return payload if event.child_run_id == self.id else ChildEvent(event.child_run_id, payload)

    async def result(self) -> RunResult[Any]:
        async for _ in self.batches(0, False, True):
            pass
        return views.result((await self._root.load()).runs[self.id], None)

    async def wait(self) -> RunSnapshot[Any]:
        async with aclosing(self._root.batches(0, False, True)) as batches:
            async for batch in batches:
                for event in batch:
                    may_rest = event.kind in ("run.waiting", "child.completed")
                    if may_rest and (snapshot := await self.snapshot()).status != "running":
                        return snapshot
        return await self.snapshot()

    async def snapshot(self) -> RunSnapshot[Any]:
        tree = await self._root.load()
        last_seq = sum([len(batch) async for batch in self.batches(0, True, False)])
        return replace(views.snapshot(tree, tree.runs[self.id], None), last_seq=last_seq)
