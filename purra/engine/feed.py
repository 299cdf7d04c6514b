"""One reader's place in a journal."""

from collections import deque
from copy import deepcopy
from types import TracebackType
from typing import Self

from msgspec.structs import replace

from purra.core.journal import segments
from purra.core.journal.events import Event
from purra.core.journal.public_events import Ending, RunWaiting
from purra.core.journal.segments import Segment
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.engine import store
from purra.engine.signal import Signal
from purra.repositories.protocol import RunRepository

# A reader that keeps up is handed each segment. One that falls this far behind reads the store.
_MOST_BYTES = 1024 * 1024


class Feed:
    def __init__(self, repository: RunRepository, run_id: str, after: int, private: bool) -> None:
        self._repository, self._run_id, self._private = repository, run_id, private
        self._inbox: deque[Segment] = deque()
        self._bytes = 0
        self._tree: Tree | None = None
        self.cursor = after
        self.ended = False
        self.changed = Signal()
        self.unseen = False

    def __enter__(self) -> Self:
        self._unwatch = self._repository.watch(self._run_id, self._hear)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._unwatch()

    def _hear(self, seq: int, segment: Segment | None) -> None:
        if segment is not None and self._bytes < _MOST_BYTES:
            self._keep(segment)
        elif seq > self.cursor:
            self.unseen = True
        self.changed.set()

    def _keep(self, segment: Segment) -> None:
        self._inbox.append(segment)
        self._bytes += len(segment.data)

    async def take(self) -> list[Event] | None:
        """The events of the next segment, if it is at hand."""
        while self._inbox:
            segment = self._inbox.popleft()
            self._bytes -= len(segment.data)
            if segment.first > self.cursor + 1:
                self.unseen = True
            elif segment.last > self.cursor:
                batch = segments.unpack(self._run_id, segment)
                after, self.cursor = self.cursor, segment.last
                self.ended |= isinstance(batch.events[-1], Ending)
                events = segments.render(
                    self._run_id, segment.first, batch, after=after, private=self._private
                )
                if type(last := batch.events[-1]) is RunWaiting and not last.pending:
                    events[-1] = replace(events[-1], payload=await self._wait_at(segment))
                return events
        return None

    async def _wait_at(self, segment: Segment) -> RunWaiting:
        """A wait that was stored without its list, which is folded from the events before it."""
        tree = self._tree = self._tree or Tree(self._run_id)
        while tree.seq < segment.first - 1:
            page = await store.read(self._repository, tree.id, tree.seq)
            fold(tree, [it for it in page if it.last < segment.first])
        fold(tree, [segment])
        return RunWaiting(deepcopy(tree.pending))

    async def fetch(self) -> None:
        """Read the next page from the store, which is known to hold one."""
        page = await store.read(self._repository, self._run_id, self.cursor)
        self._inbox.extendleft(reversed(page))
        self._bytes += sum(len(segment.data) for segment in page)
