"""Formats stored Runs, pending items, events, timelines and memories as text."""

import json
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ar_cli.output.pending import pending_call_text
from ar_cli.output.requests import plain_purpose
from ar_cli.output.sanitise import sanitise
from purra import Event, Pending, RunSnapshot, RunUsage, Stranded, Usage
from purra.core.values import money
from purra.operations.amounts import event_json
from purra.operations.listing import Listed
from purra.operations.run_summary import RunSummary
from purra.operations.time_texts import age_text, delay_text, due_text, duration, local_time
from purra.operations.timeline import Entry
from purra.operations.usage import Totals, UsageReport

if TYPE_CHECKING:
    from purra.memory import Memory

_MAX_TEXT_CHARS = 200
_INPUT_CHARS = 40


def run_table(runs: Sequence[Listed]) -> Iterator[str]:
    """It has the columns ESTIMATED, ERROR, INPUT and NOTE only if a Run has those."""
    infos = [it.info for it in runs]
    columns = {
        "RUN": [it.run_id for it in infos],
        "STATUS": [str(it.status) for it in infos],
        "AGENT": [it.agent for it in infos],
        "STARTED": [local_time(it.created_at) for it in infos],
        "UPDATED": [local_time(it.updated_at) for it in infos],
        "SESSION": [it.session or "" for it in infos],
        "COST": [_cost(it.usage) for it in infos],
        "ESTIMATED": [_estimated_cost(it.usage) for it in infos],
        "IN": [_count(it.usage.input_tokens if it.usage else None) for it in infos],
        "OUT": [_count(it.usage.generation_tokens if it.usage else None) for it in infos],
        "ERROR": [it.error_code or "" for it in infos],
        "INPUT": [_input_start(it.input) for it in runs],
        "NOTE": [_truncate(it.note) for it in runs],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells) or name == "SESSION"}
    return table(list(shown), list(zip(*shown.values(), strict=True)))


def _count(tokens: int | None) -> str:
    return "unknown" if tokens is None else str(tokens)


def _input_start(text: str | None) -> str:
    """It is quoted, so that a user's text cannot pass for the NOTE beside it."""
    if text is None:
        return ""
    line = " ".join(text.split())
    cut = "..." if len(line) > _INPUT_CHARS else ""
    return json.dumps(line[:_INPUT_CHARS], ensure_ascii=False) + cut


def usage_table(by: str, report: UsageReport) -> Iterator[str]:
    header = by.partition(":")[0].upper(), "RUNS", "CALLS", "IN", "OUT", "COST", "ESTIMATED"
    rows = [_usage_row(name or "(none)", totals) for name, totals in report.costliest_first]
    return table((*header, "UNKNOWN"), [*rows, _usage_row("(total)", report.total)])


def _usage_row(name: str, totals: Totals) -> list[str]:
    counts = totals.runs, totals.model_calls, totals.input_tokens, totals.generation_tokens
    cost = money.as_text(totals.cost)
    if totals.unknown_cost_runs:
        cost = f"{cost}+" if totals.cost else "unknown"
    estimate = money.as_text(totals.estimated_cost)
    return [name, *map(str, counts), cost, estimate, str(totals.unknown_cost_runs)]


def stranded_table(stranded: Sequence[Stranded]) -> Iterator[str]:
    return table(("RUN", "REASON"), [(it.run_id, it.reason) for it in stranded])


def pending_table(items: Sequence[Pending]) -> Iterator[str]:
    """It has the columns SESSION, LABELS, EXPIRES and NOTE only if an item has those."""
    columns = {
        "RUN": [it.run_id for it in items],
        "CALL": [it.call_id for it in items],
        "KIND": [str(it.kind) for it in items],
        "AGE": [age_text(it.since) if it.since else "" for it in items],
        "AGENT": [it.agent or "" for it in items],
        "SESSION": [it.session or "" for it in items],
        "LABELS": [_labels(it.labels) for it in items],
        "EXPIRES": [due_text(it.expires_at) if it.expires_at else "" for it in items],
        "NOTE": [_truncate(it.note) for it in items],
        "TOOL": [pending_call_text(it.call_id, it.tool, it.arguments) for it in items],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return table(list(shown), list(zip(*shown.values(), strict=True)))


def memory_table(memories: Sequence["Memory"]) -> Iterator[str]:
    rows = [(it.id, _memory_time(it.at), it.source or "", _truncate(it.text)) for it in memories]
    return table(("ID", "AT", "SOURCE", "TEXT"), rows)


def _memory_time(at: datetime) -> str:
    try:
        return local_time(at)
    except (OverflowError, ValueError):  # a time such as `datetime.max` may have no local form
        return at.isoformat(" ", "seconds")


def event_line(event: Event) -> str:
    payload = json.dumps(json.loads(event_json(event))["payload"], ensure_ascii=False)
    child = f"in {event.child_run_id}: " if event.child_run_id else ""
    return f"{event.seq:>4}  {local_time(event.at)}  {event.kind:<18}  {child}{payload}"


def timeline(
    snapshot: RunSnapshot[Any], summary: RunSummary, entries: Sequence[Entry], *, is_workflow: bool
) -> Iterator[str]:
    if not entries:
        where = "Its steps are in the original Run, of which its root is a retry."
        yield f"Run {snapshot.run_id}: {snapshot.status}. {where}"
        return
    yield f"Run {snapshot.run_id}: {snapshot.status}, started {local_time(entries[0].at)}"
    # A workflow has no model, so any model calls are its agents'.
    has_tokens = not is_workflow or any(it.step == "model" for _, it in _tree(entries, ""))
    if has_tokens or snapshot.usage.model_calls:
        yield _totals(snapshot.usage)
        yield _total_cost(snapshot.usage)
    else:
        yield f"Tool calls: {snapshot.usage.tool_calls}."
    # The timeline has only the public part of an error.
    if (error := snapshot.error) and (is_workflow or error.code == "shared_quota_spent"):
        yield f"Error [{error.code}]: {error.message}"
    if snapshot.labels:
        yield f"Labels: {_labels(snapshot.labels)}"
    if queued_behind := summary["queued_behind"]:
        yield f"It is queued: Run {queued_behind} has its session."
    elif delay := delay_text(snapshot, summary["sleep_reason"]):
        yield f"It is {delay}"
    if undo_of := summary["undo_of"]:
        yield f"It is an undo of Run {undo_of}."
    if snapshot.origin and snapshot.origin != undo_of:
        yield f"It is a {'fork' if summary['is_fork'] else 'retry'} of Run {snapshot.origin}."
    if retry := summary["retry"]:
        yield f"It was retried as Run {retry}."
    if undo := summary["undo"]:
        yield f"Its latest undo is Run {undo}."
    yield ""
    yield from _steps(entries, has_tokens)


def _steps(entries: Sequence[Entry], has_tokens: bool) -> Iterator[str]:
    """It has a COST column only if a step has cost anything."""
    start, steps = entries[0].at, list(_tree(entries, ""))
    is_priced = any(entry.cost or entry.estimated_cost for _, entry in steps)
    rows = [
        (
            f"+{duration((entry.at - start).total_seconds())}",
            branch + ("reconcile" if entry.step == "check" else entry.step),
            "" if entry.duration_s is None else duration(entry.duration_s),
            *([_tokens(entry.usage) if entry.usage else ""] if has_tokens else []),
            *([_step_cost(entry)] if is_priced else []),
            # The outcome comes first, so that the model's text cannot end with a fake one.
            _truncate(entry.outcome or ""),
            (f"{entry.child_run_id}: " if entry.child_run_id else "") + _truncate(_detail(entry)),
        )
        for branch, entry in steps
    ]
    tokens, cost = ["TOKENS"] if has_tokens else [], ["COST"] if is_priced else []
    return table(("AT", "STEP", "TOOK", *tokens, *cost, "OUTCOME", "DETAIL"), rows)


def _detail(entry: Entry) -> str:
    """A model call's text begins with its purpose, which JSON keeps as it is stored."""
    return plain_purpose(entry.text) if entry.step == "model" else entry.text


def _labels(labels: dict[str, str]) -> str:
    return shlex.join(f"{name}={text}" for name, text in labels.items())


def _tree(entries: Sequence[Entry], branch: str) -> Iterator[tuple[str, Entry]]:
    for entry in entries:
        yield branch, entry
        yield from _tree(entry.timeline or (), f"{branch}| ")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Aligned columns, with untrusted text escaped."""
    cells = [[sanitise(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for *padded, last in cells:
        yield "  ".join([*map(_pad, padded, widths), last]).rstrip()


def _pad(cell: str, width: int) -> str:
    return cell + " " * (width - _width(cell))


def _width(text: str) -> int:
    """The columns that it takes on a terminal, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in spacing)


def _totals(usage: RunUsage) -> str:
    line = f"Model calls: {usage.model_calls}. Tool calls: {usage.tool_calls}. "
    line += f"Tokens: {_tokens(usage)}"
    if usage.estimated_input_tokens or usage.estimated_generation_tokens:
        estimate = f"{usage.estimated_input_tokens} in, {usage.estimated_generation_tokens} out"
        line += f", and about {estimate} for attempts that died"
    return f"{line}."


def _total_cost(usage: RunUsage) -> str:
    if estimate := _estimated_cost(usage):
        return f"Cost: {_cost(usage)}, and an estimated {estimate} for attempts that died."
    return f"Cost: {_cost(usage)}."


def _step_cost(entry: Entry) -> str:
    parts = []
    if entry.cost is not None:
        parts.append(money.as_text(entry.cost))
    elif entry.usage or (entry.step, entry.outcome) == ("model", "done"):
        parts.append("unknown")
    if entry.estimated_cost:
        parts.append(f"{money.as_text(entry.estimated_cost)} estimated")
    return " + ".join(parts)


def _cost(usage: RunUsage | None) -> str:
    return "unknown" if usage is None or usage.cost is None else money.as_text(usage.cost)


def _estimated_cost(usage: RunUsage | None) -> str:
    return money.as_text(usage.estimated_cost) if usage and usage.estimated_cost else ""


def _tokens(usage: Usage | RunUsage) -> str:
    if usage.input_tokens is None or usage.generation_tokens is None:
        return "not reported"
    return f"{usage.input_tokens} in, {usage.generation_tokens} out"


def _truncate(text: str) -> str:
    more = len(text) - _MAX_TEXT_CHARS
    return f"{text[:_MAX_TEXT_CHARS]}... [{more} more characters]" if more > 0 else text
