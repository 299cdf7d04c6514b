"""Holds a model call back unless its quotas have reserved room for it."""

import asyncio
import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from purra.core.journal.private_events import ModelFailed, ModelStarted
from purra.core.journal.public_events import Payload
from purra.core.machine.agent_loop import quota_refusals
from purra.core.values.errors import PurraError
from purra.core.values.quotas import Quota, period_at
from purra.engine.activities.assignment import Assignment
from purra.engine.outages import is_transient
from purra.process import clock
from purra.repositories.abilities import has_quotas, missing

_PAUSE_S = 0.1


async def check(assignment: Assignment, quotas: Sequence[Quota], at: float) -> Payload | None:
    """The event that settles the call, unless it may be sent. It was announced at that Unix time.

    A stored Run waits out a fault of the store for as long as it has a driver. The driver of an
    unstored one would never give up, so that Run fails after a lease's length.
    """
    patience_s = assignment.lease.lease_s if assignment.tree.root.request.unstored else math.inf
    give_up_at = time.monotonic() + patience_s
    while True:
        try:
            return await _check(assignment, quotas, at)
        except Exception as error:
            if is_transient(error) and time.monotonic() < give_up_at:
                await asyncio.sleep(_PAUSE_S)
                continue
            code = error.code if isinstance(error, PurraError) else "storage_failed"
            message = "The model was not called, since the repository could not reserve its quotas."
            return ModelFailed(assignment.announcement.attempt, code, message, unsent=True)


async def _check(assignment: Assignment, quotas: Sequence[Quota], at: float) -> Payload | None:
    repository = assignment.repository
    started: ModelStarted = assignment.announcement
    assert started.bound is not None
    if not has_quotas(repository):
        raise missing("quotas")
    if await repository.is_reserved(assignment.tree.id, started.attempt):
        # Room in a period that is now over is no room in the one in which it would be sent.
        if all(clock.now() < period_at(quota.per, at)[1] for quota in quotas):
            return None
        return quota_refusals.explain(started.attempt, started.bound, [])
    # Periods go by our clock. By a store's own, the sleep might be for one that has already ended.
    now = datetime.fromtimestamp(clock.now(), UTC)
    counts = [(quota, await repository.quota_usage(quota, at=now)) for quota in quotas]
    return quota_refusals.explain(started.attempt, started.bound, counts)
