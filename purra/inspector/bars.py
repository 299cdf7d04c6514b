"""Lays a Run's timeline out as bars.

One approval can take a thousand times as long as all of the work. So a stretch in which the Run
only waits is drawn no longer than a share of the time that it worked.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from purra.core.journal import private_events as private
from purra.operations.following import own_payload
from purra.operations.timeline import Entry, read_timeline
from purra.run import Run

_LONGEST_WAIT_SHARE = 0.2
_SMALLEST_GAP = 0.2
# The colour of each kind of step. The others take no time, and are drawn as marks.
_LANES = {
    **dict.fromkeys(["model"], "model"),
    **dict.fromkeys(["tool", "check", "context", "compaction", "setup"], "tool"),
    **dict.fromkeys(["child", "plan", "step", "undo"], "group"),
    **dict.fromkeys(["approval", "question", "uncertain", "external", "blocked"], "wait"),
    **dict.fromkeys(["sleep", "pause", "deferred", "scheduled", "queued"], "wait"),
}
_WORK = "model", "tool"
_FAULTS = "failed", "interrupted", "outcome unknown", "invalid", "expired", "rejected", "refused"


@dataclass(frozen=True)
class Row:
    """An entry of the Run `run_id`, `depth` Runs below the one whose timeline this is."""

    entry: Entry
    run_id: str
    depth: int
    # For a model call that was sent, its number in the tree, and among its own Run's requests.
    attempt: int | None
    number: int
    model: str | None
    is_crash: bool

    @property
    def lane(self) -> str:
        return _LANES.get(self.entry.step, "mark")

    @property
    def is_open(self) -> bool:
        return self.lane != "mark" and self.entry.outcome is None

    @property
    def is_fault(self) -> bool:
        said = self.entry.text if self.entry.step == "run" else self.entry.outcome or ""
        return said.startswith(_FAULTS)

    def span(self, now: float) -> tuple[float, float]:
        start = self.entry.at.timestamp()
        return start, max(start, now) if self.is_open else start + (self.entry.duration_s or 0)


@dataclass(frozen=True)
class Bar:
    """`left` and `width` are percentages. The times are in seconds, from the Run's start."""

    row: Row
    left: float
    width: float
    start_s: float
    took_s: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    total_s: float
    has_shortened_waits: bool

    def stretches(self, lane: str) -> list[tuple[float, float]]:
        """The `left` and `width` of a lane's bars, with those that nearly touch joined."""
        joined: list[list[float]] = []
        for bar in sorted((it for it in self.bars if it.row.lane == lane), key=lambda it: it.left):
            if joined and bar.left - joined[-1][1] < _SMALLEST_GAP:
                joined[-1][1] = max(joined[-1][1], bar.left + bar.width)
            else:
                joined.append([bar.left, bar.left + bar.width])
        return [(left, right - left) for left, right in joined]


async def read_rows(run: Run[Any], last_seq: int) -> list[Row]:
    entries = await read_timeline(run, last_seq=last_seq, private=True)
    calls: dict[int, private.ModelStarted] = {}
    crashes, is_recovery = set[int](), False
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            payload = own_payload(event)
            if isinstance(payload, private.ModelStarted):
                calls[event.seq] = payload
            if not isinstance(payload, private.RunInterrupted):
                is_recovery = isinstance(payload, private.RunRecovered)
            elif is_recovery:
                crashes.add(event.seq)

    def rows(entries: Iterable[Entry], run_id: str, depth: int) -> Iterator[Row]:
        number = 0
        for it in entries:
            if it.step != "result":  # the conversation has those
                call = calls.get(it.seq) if it.step == "model" else None
                is_sent = not (it.outcome or "").startswith("not sent")
                attempt = call.attempt if call and is_sent else None
                number, model = number + (attempt is not None), call.model if call else None
                yield Row(it, run_id, depth, attempt, number, model, it.seq in crashes)
            yield from rows(it.timeline or (), it.child_run_id or "", depth + 1)

    return list(rows(entries, run.id, 0))


def lay_out(rows: Sequence[Row], now: float) -> Chart:
    """The bars of steps that have not ended reach to `now`, a Unix time."""
    if not rows:
        return Chart([], 0.0, False)
    spans = [row.span(now) for row in rows]
    places, is_shortened = _places(spans, [row.lane in _WORK for row in rows])
    first, last = min(places), max(places)
    scale = 100 / (places[last] or 1)
    bars = [
        Bar(
            row,
            places[start] * scale,
            (places[end] - places[start]) * scale,
            start - first,
            end - start,
        )
        for row, (start, end) in zip(rows, spans, strict=True)
    ]
    return Chart(bars, last - first, is_shortened)


def _places(
    spans: Sequence[tuple[float, float]], is_work: Sequence[bool]
) -> tuple[dict[float, float], bool]:
    """The position at which each start and end is drawn, and whether any wait was shortened."""
    changes = Counter[float]()  # at each time, in the number of steps at work
    for (start, end), counts in zip(spans, is_work, strict=True):
        changes[start] += counts
        changes[end] -= counts
    times, working, stretches = sorted(changes), 0, []
    for start, end in pairwise(times):
        working += changes[start]
        stretches.append((end - start, working > 0))
    worked_s = sum(length for length, is_busy in stretches if is_busy)
    longest_wait = worked_s * _LONGEST_WAIT_SHARE or float("inf")
    places = {times[0]: 0.0}
    for (start, end), (length, is_busy) in zip(pairwise(times), stretches, strict=True):
        places[end] = places[start] + (length if is_busy else min(length, longest_wait))
    return places, any(length > longest_wait for length, is_busy in stretches if not is_busy)
