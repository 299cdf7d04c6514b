"""Formats times, durations and sleeps. Times are local."""

from datetime import UTC, datetime


def local_time(at: datetime) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}"


def duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds * 1000:.0f}ms"


def sleep_text(until: datetime, reason: str | None) -> str:
    left_s = (until - datetime.now(UTC)).total_seconds()
    left = f"in {duration(left_s)}" if left_s > 0 else "now due"
    return f"asleep until {local_time(until)} ({left})" + (f" after {reason}" if reason else "")
