"""The rows of a timeline, and how each is opened and closed."""

from collections.abc import Hashable
from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from purra.core.journal.events import AnyEvent
from purra.core.values.budgets import RunUsage
from purra.core.values.model import Usage


class Entry(Struct, kw_only=True):
    """A step that began at event `seq`. It has a `duration_s` once it has ended, if it took time.

    `text` holds what models and tools wrote, unescaped. A "child" step has its own `timeline`,
    and a `usage` and a `cost` that include its descendants'.
    """

    seq: int
    at: datetime
    step: str
    text: str
    call_id: str | None = None
    outcome: str | None = None
    duration_s: float | None = None
    usage: Usage | RunUsage | None = None
    child_run_id: str | None = None
    timeline: "list[Entry] | None" = None
    cost: Decimal | None = None
    estimated_cost: Decimal | None = None


class Rows:
    """The rows of one Run. `calls` describes each call of the whole tree, by its id."""

    def __init__(self, calls: dict[str, str]) -> None:
        self.entries: list[Entry] = []
        self._calls = calls
        self._open: dict[Hashable, Entry] = {}  # by call id, model attempt, or kind of step

    def _entry(self, event: AnyEvent, step: str, text: str, call_id: str | None = None) -> Entry:
        entry = Entry(seq=event.seq, at=event.at, step=step, text=text, call_id=call_id)
        self.entries.append(entry)
        return entry

    def _begin(self, event: AnyEvent, step: str, call_id: str) -> None:
        self._open[call_id] = self._entry(event, step, self._calls[call_id], call_id)

    def _end(
        self, event: AnyEvent, key: Hashable, outcome: str, usage: Usage | None = None
    ) -> Entry | None:
        if entry := self._open.pop(key, None):
            entry.outcome, entry.usage = outcome, usage or entry.usage
            entry.duration_s = max(0.0, (event.at - entry.at).total_seconds())
        return entry

    def _settle(self, event: AnyEvent, call_id: str, outcome: str) -> None:
        entry = self._open.get(call_id)
        if entry is None:  # it was refused, or settled without running
            self._entry(event, "tool", self._calls[call_id], call_id).outcome = outcome
        elif entry.step != "uncertain":  # which outlives its Run
            self._end(event, call_id, outcome)

    def _finish(self, event: AnyEvent, text: str) -> None:
        for key, entry in list(self._open.items()):
            if entry.step != "uncertain":
                self._end(event, key, "stopped")
        self._entry(event, "run", text)


def time_text(at: datetime) -> str:
    return at.isoformat(timespec="seconds")
