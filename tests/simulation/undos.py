"""How hosts undo ended Runs, retry those undos, and delete Runs. `races.py` says when."""

import math
from dataclasses import dataclass

from purra import PurraError
from tests.simulation.process import Process

_FOR_NOW = ("run_active", "outcome_uncertain", "session_busy", "storage_failed")
_MOST_REQUESTS = 14


@dataclass
class UndoRequest:
    """One call of `undo`, or of `retry` if `origin` is an undo. `code` is that of a refusal."""

    origin: str
    host: Process
    asked_at: float
    answered_at: float = math.inf
    run_id: str | None = None
    code: str | None = None
    # What the handle gave, if the host waited for it and the undo completed.
    output: object = None


async def undo(host, origin):
    """Undo a Run, or retry an undo. A refusal that may pass is often followed by another try."""
    world, agent = host.world, host.agent
    if len(world.undo_requests) >= _MOST_REQUESTS:
        return
    is_retry = world.scenario.is_undo(world.store.names[origin])
    world.undo_requests.append(request := UndoRequest(origin, host.process, world.now))
    world.log(f"asks to {'retry' if is_retry else 'undo'} {world.store.label(origin)}")
    try:
        run = await (agent.retry(origin) if is_retry else agent.undo(origin, by=host.process.name))
        request.run_id = run.id
    except PurraError as error:
        request.code = error.code
        if error.code in _FOR_NOW and world.chance(0.8):
            host.do_later(world.random.uniform(0.3, 4), undo, host, origin)
        return
    finally:
        request.answered_at = world.now
        world.log(f"is answered about {world.store.label(origin)}: {request.code or 'accepted'}")
    host.start(*world.random.choice([(host.watch, run), (_take_output, host, run, request)]))


async def _take_output(host, run, request):
    if (await host.until_ended(run)).status == "completed":
        request.output = (await host.until_answered(run.result)).output


async def delete(host, run_id):
    try:
        await host.until_answered(host.link.delete, run_id)
    except PurraError as error:
        if error.code not in ("run_active", "outcome_uncertain"):
            raise
