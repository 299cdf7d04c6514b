"""What the Runs of a process share about a gateway that is failing, or has told them to wait.

A gateway is *closed* from a `retry_after` until that has passed. Calls then take turns, at a rate
that soon grows to no limit. It is *failing* once several Runs have failed with no success between,
and then gets only a *probe* now and then from the Runs that can afford to wait.

A Run's own request may be what fails. So calls that have failed before have their own, rarer
probes, and leave the others to calls that would show that the gateway is well.

Only a gateway that has failed lately has a `Health`, so a healthy one costs one look-up a call.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any

from purra.core.journal.private_events import ModelFailed
from purra.core.values.limits import Retries
from purra.models.gateway import ModelGateway
from purra.process import clock

# More than one, since a single Run's request may be what fails.
_RUNS_TO_BE_FAILING = 3
# The pauses between probes: the first, the longest, and the longest for calls that failed before.
_FIRST_PROBE_S, _LONGEST_PROBE_S, _LONGEST_REPEAT_S = 0.25, 5.0, 15.0
# After a gateway reopens, the number of calls that have had their turn doubles this often.
_DOUBLING_S = 0.2
# One absurd `retry_after` must not close a gateway for the life of the process.
_LONGEST_CLOSED_S = 3600.0
_FORGOTTEN_AFTER_S = 60.0


class Probes:
    """Lets one thing through at a time, with pauses that double."""

    def __init__(self, longest_s: float = _LONGEST_PROBE_S) -> None:
        self._next_at, self._pause_s, self._longest_s = -math.inf, _FIRST_PROBE_S, longest_s

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_at

    def note(self) -> None:
        self._next_at = time.monotonic() + self._pause_s
        self._pause_s = min(self._pause_s * 2, self._longest_s)

    def skip(self, seconds: float) -> None:
        self._next_at -= seconds


class Health:
    """It holds only numbers, so that Runs on any event loop can share it."""

    def __init__(self, gateway: ModelGateway, failure: ModelFailed) -> None:
        self._gateway = gateway  # so that its id is not reused
        self.last_failure = failure
        self.probes, self.repeats = Probes(), Probes(_LONGEST_REPEAT_S)
        # This one is a Unix time, to be compared with a journal's. The others are monotonic.
        self.succeeded_at = -math.inf
        self.opens_at = self._failed_at = -math.inf
        self._failed_runs: set[str] = set()
        self._turns = 0

    @property
    def closed_for_s(self) -> float:
        return max(0.0, self.opens_at - time.monotonic())

    @property
    def is_failing(self) -> bool:
        return len(self._failed_runs) >= _RUNS_TO_BE_FAILING

    @property
    def is_stale(self) -> bool:
        return time.monotonic() > max(self._failed_at, self.opens_at) + _FORGOTTEN_AFTER_S

    @property
    def next_turn_in_s(self) -> float:
        return self.opens_at + _DOUBLING_S * math.log2(self._turns + 1) - time.monotonic()

    def take_turn(self) -> float:
        """The seconds until the caller may call. The turn is void if `opens_at` changes first."""
        pause_s = self.next_turn_in_s
        self._turns += 1
        return max(0.0, pause_s)

    def skip(self, seconds: float) -> None:
        self.opens_at -= seconds
        self._failed_at -= seconds
        self.probes.skip(seconds)
        self.repeats.skip(seconds)

    def note_probe(self, probes: Probes) -> None:
        probes.note()
        self._failed_at = time.monotonic()  # it may hang, and so report nothing for minutes

    def note_success(self) -> None:
        self.succeeded_at = clock.now()
        self._turns = max(0, self._turns - 1)  # so a Run that is alone never waits for a turn
        if self._failed_runs:
            self._failed_runs = set()
            self.probes, self.repeats = Probes(), Probes(_LONGEST_REPEAT_S)

    def note_failure(self, run_id: str, failure: ModelFailed, *, is_evidence: bool) -> None:
        now = time.monotonic()
        self.last_failure, self._failed_at = failure, now
        # A burst that is over a rate limit fails together, and says no more than its first call.
        if is_evidence and not (self.is_failing or self.closed_for_s):
            self._failed_runs.add(run_id)
        if failure.retryable and failure.retry_after:
            self.opens_at = max(self.opens_at, now + min(failure.retry_after, _LONGEST_CLOSED_S))
            self._turns = 0


# By the id of the gateway, which need be neither hashable nor open to weak references.
_by_gateway: dict[int, Health] = {}
_swept_at = -math.inf


def of(gateway: ModelGateway) -> Health | None:
    """What is known of a gateway, if it has failed lately."""
    if not _by_gateway:
        return None
    _forget_stale()
    health = _by_gateway.get(id(gateway))
    return None if health is None or health.is_stale else health


def note_failure(
    gateway: ModelGateway, run_id: str, failure: ModelFailed, *, is_evidence: bool
) -> None:
    """It is no evidence of an outage if others have been served since this call first failed."""
    if (health := of(gateway)) is None:
        health = _by_gateway[id(gateway)] = Health(gateway, failure)
    health.note_failure(run_id, failure, is_evidence=is_evidence)


def skip(seconds: float) -> None:
    """Act as if that much time had passed, for the test clock."""
    for health in _by_gateway.copy().values():
        health.skip(seconds)


def _forget_stale() -> None:
    global _swept_at
    if time.monotonic() > _swept_at + _FORGOTTEN_AFTER_S:
        _swept_at = time.monotonic()
        for key, health in _by_gateway.copy().items():
            if health.is_stale:
                _by_gateway.pop(key, None)


class ClaimLimit:
    """Keeps a worker to one new Run at a time, while none of its Agent's gateways is available."""

    def __init__(self, gateways: Sequence[ModelGateway], retries: Retries) -> None:
        self._gateways = gateways
        self._longest_wait_s = max(retries.max_wait_s, retries.patience_s or 0)
        self._probes: Probes | None = None
        self._last_driver: asyncio.Task[Any] | None = None

    def room(self, wanted: int) -> int:
        """How many of the `wanted` Runs may be claimed now. Call `note_claim` for each that is."""
        known = filter(None, map(of, self._gateways))
        troubled = [it for it in known if it.is_failing or it.closed_for_s]
        if not troubled or len(troubled) < len(self._gateways):
            self._probes = self._last_driver = None
            return wanted
        if all(it.closed_for_s > self._longest_wait_s for it in troubled):
            return 0  # each Run would fail without a call
        self._probes = self._probes or Probes()
        # A Run that has come and gone without probing, such as one that was canceled, is no loss.
        is_free = self._last_driver is not None and self._last_driver.done()
        wants_probe = any(it.probes.is_due and not it.closed_for_s for it in troubled)
        return min(wanted, 1) if self._probes.is_due or (is_free and wants_probe) else 0

    def note_claim(self) -> None:
        if self._probes:
            self._probes.note()
            self._last_driver = None

    def watch(self, driver: asyncio.Task[Any]) -> None:
        """The task that drives the Run which was just claimed."""
        if self._probes:
            self._last_driver = driver
