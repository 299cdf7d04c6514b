"""Stores a new Run, with the events that say what it is and when it may begin."""

from datetime import datetime
from typing import NamedTuple

from purra.core.journal import segments
from purra.core.journal.private_events import (
    RunConfigured,
    RunGuarded,
    RunQueued,
    RunRequest,
    RunRewound,
    RunUndoing,
)
from purra.core.journal.public_events import Payload, RunScheduled, RunStarted
from purra.core.machine import admission
from purra.core.machine.apply import apply
from purra.core.machine.state import Tree
from purra.core.values import config
from purra.core.values.config import AgentSpec
from purra.engine import tracing
from purra.engine.runtime import AgentRuntime
from purra.process import clock
from purra.repositories.protocol import Lease, NewRun, RunRepository


class Created(NamedTuple):
    """A new Run. It has no `tree` if its driver must first load a history, or link the Run."""

    lease: Lease
    tree: Tree | None


class Place(NamedTuple):
    """Where a new Run goes. If it `has_key`, its id is also a message's key in its session."""

    run_id: str
    session: str | None
    start_at: datetime | None
    uses_queue: bool
    has_key: bool


async def create(
    repository: RunRepository,
    runtime: AgentRuntime,
    request: RunRequest,
    place: Place,
    *,
    lease_s: float | None,
    opening: RunRewound | RunUndoing | None,
) -> Created | None:
    """Store a new Run. Returns None if its id or its key is taken.

    A fork or an undo has an `opening`, which is what it needs of other Runs.
    """
    spec, now = runtime.spec, segments.timestamp(clock.now())
    events = _first_events(runtime, await runtime.priced_agents(), request, place, opening)
    new = NewRun(
        run_id=place.run_id,
        agent=spec.name,
        config=runtime.stored_config,
        session=place.session,
        binding=place.session and config.binding(spec, request.scope),
        count=len(events),
        data=segments.pack(now, 0, events),
        lease_s=lease_s,
        labels=request.labels,
        priority=request.priority,
        entry=admission.entry(place.uses_queue, place.start_at is not None),
        max_queued=spec.limits.queued_runs if place.uses_queue else None,
        key=place.run_id if place.has_key else None,
    )
    if (lease := await repository.create(new)) is None:
        return None
    if place.session is not None or opening is not None:
        return Created(lease, None)
    tree = Tree(place.run_id, now=now)
    for event in events:
        apply(tree, event)
    return Created(lease, tree)


def _first_events(
    runtime: AgentRuntime,
    agents: tuple[AgentSpec, ...],
    request: RunRequest,
    place: Place,
    opening: RunRewound | RunUndoing | None,
) -> list[Payload]:
    name = runtime.spec.name
    trace = tracing.tracer.submitted(name) if tracing.tracer else None
    events = (
        RunStarted(name, place.session),
        opening,
        RunConfigured(agents, request, trace),
        RunGuarded() if runtime.is_guarded or request.budgets.max_cost is not None else None,
        RunScheduled(place.start_at) if place.start_at else None,
        RunQueued() if place.uses_queue else None,
    )
    return [event for event in events if event is not None]
