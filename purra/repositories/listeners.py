"""Telling this process's readers and owners about commits."""

import logging
from collections.abc import Callable

from purra.core.journal.segments import Segment
from purra.repositories.protocol import Commit, Listener

# As a `seq`, it is past any cursor: the listener must go and look.
ANYTHING = 1 << 62

_log = logging.getLogger("purra")


class Listeners:
    def __init__(self) -> None:
        self._by_run: dict[str | None, dict[object, Listener]] = {}
        self._told: dict[str | None, int] = {}

    def __len__(self) -> int:
        return len(self._by_run)

    def run_ids(self) -> list[str]:
        return [run_id for run_id in self._by_run if run_id is not None]

    def add(self, run_id: str | None, listener: Listener) -> Callable[[], None]:
        listeners, key = self._by_run.setdefault(run_id, {}), object()
        listeners[key] = listener

        def remove() -> None:
            if listeners.pop(key, None) is not None and not listeners:
                del self._by_run[run_id]
                self._told.pop(run_id, None)

        return remove

    def tell(self, run_id: str | None, seq: int = ANYTHING, segment: Segment | None = None) -> bool:
        """Pass a notice on, and say whether it was news to anyone."""
        listeners = self._by_run.get(run_id)
        if not listeners:
            return False
        if seq != ANYTHING:
            if segment is None and seq <= self._told.get(run_id, 0):
                return False
            self._told[run_id] = max(seq, self._told.get(run_id, 0))
        for listener in tuple(listeners.values()):
            try:
                listener(seq, segment)
            except Exception:  # the commit stands, and whoever made it must hear so
                _log.exception("A listener to Run %s failed", run_id)
        return True

    def tell_all(self) -> None:
        for run_id in tuple(self._by_run):
            self.tell(run_id)

    def committed(self, commit: Commit, last: int) -> None:
        self.tell(commit.run_id, last, Segment(last - commit.count + 1, last, commit.data))
        if commit.token is None:
            self.tell(None)
