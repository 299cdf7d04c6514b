"""A clock that a test can move forward, so that long pauses and sleeps take no time."""

import math
import time
from datetime import UTC, datetime

import pytest

from purra.engine import gateway_health
from purra.process import clock as run_clock


class Clock:
    def __init__(self):
        self.ahead_s = 0.0

    def skip(self, seconds):
        self.ahead_s += max(0.0, seconds)

    async def follow(self, run):
        """Skip each pause and sleep of a Run as it begins. Returns all of its events."""
        events = []
        async for event in run.events(private=True):
            events.append(event)
            if (until := due_at(event)) is not None:
                self.skip(until - time.time())
        return events


def due_at(event):
    payload = event.payload.event if event.kind == "child.event" else event.payload
    until = getattr(payload, "until", None)
    return until.timestamp() if hasattr(until, "timestamp") else until


def lengths(events, kind):
    """The seconds that each pause or sleep was to last."""
    return [due_at(event) - event.at.timestamp() for event in events if event.kind == kind]


@pytest.fixture
def clock(monkeypatch):
    """The event loop's timers move with it. Give Agents a lease that outlasts their pauses."""
    clock = Clock()
    # These hold monotonic times, which would lie in the future for the tests that follow.
    monkeypatch.setattr(gateway_health, "_by_gateway", {})
    monkeypatch.setattr(gateway_health, "_swept_at", -math.inf)
    for name in "time", "monotonic":
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda real=real: real() + clock.ahead_s)
    return clock


@pytest.fixture
def new_month(monkeypatch):
    """Runs see a month that has just begun, so that no hour, day or month ends during a test."""
    year = time.gmtime().tm_year + 1
    start = datetime(year, 2, 1, tzinfo=UTC)
    monkeypatch.setattr(run_clock, "ahead_s", start.timestamp() - time.time())
    return start
