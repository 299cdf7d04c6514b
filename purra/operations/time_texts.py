"""Formats times, durations and sleeps. Times are local."""

from datetime import datetime
from typing import Any

from purra.core.values.snapshot import RunInfo, RunSnapshot
from purra.operations import sleeps
from purra.process import clock


def local_time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"


def duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds * 1000:.0f}ms"


def seconds_until(at: datetime) -> float:
    return at.timestamp() - clock.now()


def age_text(since: datetime) -> str:
    return duration(max(0.0, -seconds_until(since)))


def due_text(at: datetime) -> str:
    left_s = seconds_until(at)
    return f"{local_time(at)} ({f'in {duration(left_s)}' if left_s > 0 else 'now due'})"


def sleep_text(until: datetime, reason: str | None) -> str:
    """`reason` is one that `sleep_reason` gives, or an error's code."""
    if reason == sleeps.SCHEDULED:
        return f"scheduled for {due_text(until)}"
    if reason == sleeps.WORKFLOW:
        return f"asleep until {due_text(until)} in flow.sleep"
    if reason and reason.startswith(sleeps.TOOL):
        return f"asleep until {due_text(until)} in the tool {reason.removeprefix(sleeps.TOOL)}"
    return f"asleep until {due_text(until)}" + (f" after {reason}" if reason else "")


def delay_text(run: RunInfo | RunSnapshot[Any], sleep_reason: str | None) -> str:
    """Why a `running` Run does nothing for now, or "" if it has no such reason."""
    if run.blocked:  # it is then not just waiting for its sleep to end
        return f"blocked by {run.blocked}"
    return sleep_text(run.wake_at, sleep_reason) if run.wake_at else ""


def read_time(text: object) -> datetime | None:
    """The time in an event's JSON. None if there is none, since a function may send anything."""
    try:
        return datetime.fromisoformat(text).astimezone() if isinstance(text, str) else None
    except (ValueError, OverflowError):
        return None
