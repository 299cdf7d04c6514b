"""What users do in a conversation, through a host: send, steer, fork and reload the page."""

import asyncio
import math
from dataclasses import dataclass
from datetime import UTC, datetime

from purra import PurraError, Session, Workflow
from tests.simulation.hooks import FORBIDDEN, SECRET
from tests.simulation.loop import START_S, UNIX_START_S

_NO_STEER = ("run_ended", "config_mismatch", "input_refused", "hook_failed", "storage_failed")
_NO_FORK = ("outcome_uncertain", "session_busy", "run_active", "session_moved_on", "already_forked")
_NO_FORK += ("config_mismatch", "invalid_argument", "usage_unavailable", "hook_failed")
_NO_FORK += ("storage_failed", "closed", "already_undone", "already_retried")


@dataclass
class Sent:
    """One try at sending a message. `run_id` is the Run that took it, and `code` a refusal's."""

    text: str
    how: str
    asked_at: float
    answered_at: float = math.inf
    run_id: str | None = None
    code: str | None = None


@dataclass
class Forked:
    """One request for a fork. It has an `input` if it is an edit, and a `session` if a branch."""

    origin: str
    input: str | None
    session: str | None
    asked_at: float
    answered_at: float = math.inf
    run_id: str | None = None
    code: str | None = None


async def _record(world, request, answer):
    """Await the Run that answers a request, and note which it was, or why there was none."""
    try:
        run = await answer
        request.run_id = run.id
        return run
    except PurraError as error:
        request.code = error.code
        raise
    finally:
        request.answered_at = world.now
        world.log(f"is answered: {request}")


def _as_typed(world, text, is_forbidden=False):
    """Half of all messages have a secret, since only the others can be compared when repeated."""
    has_secret = world.scenario.has("on_input") and int(text[1:]) % 2 == 0
    return text + SECRET * has_secret + FORBIDDEN * is_forbidden


async def submit(host, job):
    world, start_at = host.world, None
    if job.start_s is not None:
        start_at = datetime.fromtimestamp(UNIX_START_S + START_S + job.start_s, UTC)
    planning_mode = "planned" if job.planned else "reactive"
    of_an_agent = {"session": job.session, "planning_mode": planning_mode, "if_busy": job.if_busy}
    answer = host.agent.submit(
        _as_typed(world, job.name, job.is_forbidden),
        run_id=job.name,
        budgets=job.budgets,
        scope=job.tenant and {"tenant": job.tenant},
        start=job.drive,
        start_at=start_at,
        priority=job.priority,
        labels=job.labels,
        **({} if isinstance(host.agent, Workflow) else of_an_agent),
    )
    world.sent.append(sent := Sent(job.name, job.if_busy, world.now))
    return await _record(world, sent, answer)


async def steer(host, run_id, text, key):
    """Only a message with a key is sent again if the store does not answer."""
    world = host.world

    async def once():
        run = await host.handle(run_id, 0.85 if world.scenario.has("on_input") else 0.4)

        async def answer():
            await run.steer(_as_typed(world, text), key=key)
            return run

        world.sent.append(sent := Sent(text, "run.steer", world.now))
        await _record(world, sent, answer())

    try:
        await (host.until_answered(once) if key else once())
    except PurraError as error:
        is_undo = world.scenario.is_undo(world.store.names[run_id])
        if error.code not in (*_NO_STEER, "closed", *["invalid_argument"] * is_undo):
            raise


async def fork(host, origin):
    """Regenerate, edit or branch. A fork has no key, so it is never asked for twice."""
    world, number = host.world, len(host.world.forked)
    input = f"r{200 + number}" if world.chance(0.4) else None
    is_branch = world.chance(0.25) and not world.scenario.has("deletions")
    session = f"branch {number}" if is_branch else None
    world.forked.append(forked := Forked(origin, input, session, world.now))
    world.log(f"asks to fork {world.store.label(origin)}")
    answer = host.agent.fork(origin, input=input and _as_typed(world, input), session=session)
    try:
        await _record(world, forked, answer)
    except PurraError as error:
        if error.code not in _NO_FORK:
            raise
        if error.code in ("outcome_uncertain", "session_busy") and number < 6:
            host.do_later(world.random.uniform(1, 4), fork, host, origin)


async def reload_page(host, session):
    """Read a session's messages while it moves, as a chat page does."""
    world = host.world
    for _ in range(2):
        await asyncio.sleep(world.random.uniform(0, 2 * world.scenario.lease_s))
        asked_at = world.now
        messages = await host.until_answered(Session(host.link, session).messages)
        world.pages.append((asked_at, messages))
