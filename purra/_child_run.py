"""The handle on a child Run, which has no journal of its own."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from purra.core.journal.events import Event, make
from purra.core.journal.private_events import ChildEvent
from purra.core.journal.public_events import ChildStarted, Ending, Payload, RunStarted
from purra.core.machine import views
from purra.core.machine.state import Tree
from purra.core.values.checks import check_count
from purra.core.values.snapshot import RunResult, RunSnapshot
from purra.engine import store
from purra.engine.pool import Drive
from purra.run import Run


class ChildRun(Run[Any]):
    """A descendant's part of its root's journal, numbered from 1."""

    def __init__(self, root: Run[Any], run_id: str) -> None:
        super().__init__(root._repository, run_id, None)
        self._root = root

    async def events(
        self, *, after: int = 0, private: bool = False, follow: bool = True
    ) -> AsyncGenerator[Event, None]:
        check_count("after", after)
        family, seq = {self.id}, 0
        async with aclosing(self._root.events(private=True, follow=follow)) as events:
            async for event in events:
                payload = event.payload.event if event.kind == "child.event" else event.payload
                if event.kind == "child.started" and event.payload.child_run_id == self.id:
                    payload = RunStarted(event.payload.agent, None)
                elif event.child_run_id not in family:
                    continue
                else:
                    if isinstance(payload, ChildStarted):
                        family.add(payload.child_run_id)
                    if event.child_run_id != self.id:
                        payload = ChildEvent(event.child_run_id, payload)
                own = make(self.id, seq := seq + 1, event.at, payload)
                if seq > after and (private or own.visibility == "public"):
                    yield own
                if follow and isinstance(payload, Ending):
                    return

    async def result(self) -> RunResult[Any]:
        async for _ in self.events():
            pass
        return views.result((await store.load(self._repository, self._root.id)).runs[self.id], None)

    async def wait(self) -> RunSnapshot[Any]:
        async with aclosing(self._root.events()) as events:
            async for event in events:
                settles = event.kind in ("run.waiting", "child.completed")
                if settles and (snapshot := await self.snapshot()).status != "running":
                    return snapshot
        return await self.snapshot()

    async def snapshot(self) -> RunSnapshot[Any]:
        tree = await store.load(self._repository, self._root.id)
        last_seq = sum([1 async for _ in self.events(private=True, follow=False)])
        return replace(views.snapshot(tree, tree.runs[self.id], None), last_seq=last_seq)

    async def _decide(self, decision: Callable[[Tree], list[Payload]]) -> Drive | None:
        return await self._root._decide(decision)
