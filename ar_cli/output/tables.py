"""Formats stored Runs, pending items, events and timelines as text, for `ar runs`."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from ar_cli.output.pending import call_text
from ar_cli.output.sanitise import sanitise
from purra import Event, Pending, RunInfo, RunSnapshot, RunUsage, Usage
from purra.operations.timeline import Entry

_MAX_TEXT_CHARS = 200


def run_table(infos: Sequence[RunInfo]) -> Iterator[str]:
    rows = [
        (i.run_id, i.status, i.agent, _time(i.created_at), _time(i.updated_at), i.session or "")
        for i in infos
    ]
    return _table(("RUN", "STATUS", "AGENT", "STARTED", "UPDATED", "SESSION"), rows)


def pending_table(items: Sequence[Pending]) -> Iterator[str]:
    rows = [(i.run_id, i.call_id, i.kind, call_text(i.tool, i.arguments)) for i in items]
    return _table(("RUN", "CALL", "KIND", "TOOL"), rows)


def event_line(event: Event) -> str:
    payload = json.dumps(json.loads(event.to_json())["payload"], ensure_ascii=False)
    child = f"in {event.child_run_id}: " if event.child_run_id else ""
    return f"{event.seq:>4}  {_time(event.at)}  {event.kind:<18}  {child}{payload}"


def timeline(snapshot: RunSnapshot[Any], entries: Sequence[Entry]) -> Iterator[str]:
    start = entries[0].at
    yield f"Run {snapshot.run_id}: {snapshot.status}, started {_time(start)}"
    yield _totals(snapshot.usage)
    yield ""
    rows = [
        (
            f"+{_duration((entry.at - start).total_seconds())}",
            branch + entry.step,
            "" if entry.duration_s is None else _duration(entry.duration_s),
            _tokens(entry.usage) if entry.usage else "",
            # The outcome comes first, so that the model's text cannot end with a fake one.
            _truncate(entry.outcome or ""),
            (f"{entry.child_run_id}: " if entry.child_run_id else "") + _truncate(entry.text),
        )
        for branch, entry in _tree(entries, "")
    ]
    yield from _table(("AT", "STEP", "TOOK", "TOKENS", "OUTCOME", "DETAIL"), rows)


def _tree(entries: Sequence[Entry], branch: str) -> Iterator[tuple[str, Entry]]:
    for entry in entries:
        yield branch, entry
        yield from _tree(entry.timeline or (), f"{branch}| ")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[sanitise(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for *padded, last in cells:
        yield "  ".join([*map(str.ljust, padded, widths), last]).rstrip()


def _totals(usage: RunUsage) -> str:
    line = f"Model calls: {usage.model_calls}. Tool calls: {usage.tool_calls}. "
    line += f"Tokens: {_tokens(usage)}"
    if usage.estimated_input_tokens or usage.estimated_generation_tokens:
        estimate = f"{usage.estimated_input_tokens} in, {usage.estimated_generation_tokens} out"
        line += f", and about {estimate} for attempts that died"
    return f"{line}."


def _tokens(usage: Usage | RunUsage) -> str:
    if usage.input_tokens is None or usage.generation_tokens is None:
        return "not reported"
    return f"{usage.input_tokens} in, {usage.generation_tokens} out"


def _truncate(text: str) -> str:
    more = len(text) - _MAX_TEXT_CHARS
    return f"{text[:_MAX_TEXT_CHARS]}... [{more} more characters]" if more > 0 else text


def _time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"


def _duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds * 1000:.0f}ms"
