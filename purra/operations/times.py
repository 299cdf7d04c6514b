"""Reads a moment in the past, as a person writes it: `2h` ago, or an ISO time."""

import re
from datetime import UTC, datetime, timedelta

from purra.core.values.errors import invalid

_UNIT_S = {"s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_AMOUNT = re.compile(f"({_NUMBER})({'|'.join(_UNIT_S)})")
# `fromisoformat` takes any character after the date, and would read an offset there as the time.
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ].+)?")


def read_past_time(option: str, text: str) -> datetime:
    """A time with no offset is local. Raises `invalid_argument`, which names the `option`."""
    now = datetime.now(UTC)
    try:
        moment = _read(text.strip(), now)
    except (ValueError, OverflowError) as error:
        raise invalid(
            f"{option} cannot be {text!r:.80}: {error}. "
            "Give a duration in s, m, h, d or w, such as 2h, or a time, such as 2026-03-02T09:00Z."
        ) from None
    if moment > now:
        raise invalid(f"{option} {text!r:.80} is in the future. It is now {now:%Y-%m-%dT%H:%MZ}.")
    return moment


def _read(text: str, now: datetime) -> datetime:
    if re.fullmatch(_NUMBER, text):
        raise ValueError("that number has no unit")
    if text and not _AMOUNT.sub("", text):
        seconds = sum(float(count) * _UNIT_S[unit] for count, unit in _AMOUNT.findall(text))
        if seconds > now.timestamp():
            raise ValueError("that is too long ago")
        return now - timedelta(seconds=seconds)
    if not _ISO.fullmatch(text):
        raise ValueError("it is neither a duration nor an ISO time")
    moment = datetime.fromisoformat(text)
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise ValueError("the clocks changed at that local time, so it needs an offset")
    return moment.astimezone(UTC)
