"""Reads one journal's events in order, from the store's notices or else from the store itself."""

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
from purra.engine import journals
from purra.engine.wakeups import Signal
from purra.repositories.protocol import RunRepository

# The most to buffer for a slow reader. One that falls further behind reads from the store.
_MOST_BUFFERED_BYTES = 1024 * 1024


class JournalReader:
    """One reader's position in a journal. It gets notices while its `with` block lasts."""

    def __init__(self, repository: RunRepository, run_id: str, after: int, private: bool) -> None:
        self._repository, self._run_id, self._private = repository, run_id, private
        self._buffer: deque[Segment] = deque()
        self._buffered_bytes = 0
        self._tree: Tree | None = None
        # The last event that it has read, and whether the Run's ending was among those.
        self.seq = after
        self.ended = False
        self.changed = Signal()
        # Whether the store has events that are not in the buffer.
        self.has_missed = False

    def __enter__(self) -> Self:
        self._unwatch = self._repository.watch(self._run_id, self._notice)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._unwatch()

    def _notice(self, seq: int, segment: Segment | None) -> None:
        if segment is not None and self._buffered_bytes < _MOST_BUFFERED_BYTES:
            self._buffer.append(segment)
            self._buffered_bytes += len(segment.data)
        elif seq > self.seq:
            self.has_missed = True
        self.changed.set()

    async def take(self) -> list[Event] | None:
        """The events of the next segment, or None if that is not in the buffer."""
        while self._buffer:
            segment = self._buffer.popleft()
            self._buffered_bytes -= len(segment.data)
            if segment.first > self.seq + 1:
                self.has_missed = True
            elif segment.last > self.seq:
                batch = segments.unpack(self._run_id, segment)
                after, self.seq = self.seq, segment.last
                self.ended |= isinstance(batch.events[-1], Ending)
                events = segments.render(
                    self._run_id, segment.first, batch, after=after, private=self._private
                )
                if type(last := batch.events[-1]) is RunWaiting and not last.pending:
                    events[-1] = replace(events[-1], payload=await self._fill_in_pending(segment))
                return events
        return None

    async def fetch(self) -> None:
        """Fill the buffer with the next page from the store, which is known to hold one."""
        page = await journals.read(self._repository, self._run_id, self.seq)
        self._buffer.extendleft(reversed(page))
        self._buffered_bytes += sum(len(segment.data) for segment in page)

    async def _fill_in_pending(self, segment: Segment) -> RunWaiting:
        """Fold the list for a `run.waiting` that was stored without one, and ends this segment."""
        tree = self._tree = self._tree or Tree(self._run_id)
        while tree.seq < segment.first - 1:
            page = await journals.read(self._repository, tree.id, tree.seq)
            fold(tree, [it for it in page if it.last < segment.first])
        fold(tree, [segment])
        return RunWaiting(deepcopy(tree.pending))
