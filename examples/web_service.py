"""Purra inside a Starlette service. Start any number of replicas on one store: each serves any Run.

    pip install 'sse-starlette>=3.1.1'
    export OPENAI_API_KEY=... PURRA_DB=runs.db    # or postgresql://...
    uvicorn --factory examples.web_service:from_environment

    curl localhost:8000/runs -H 'Idempotency-Key: r1' --json '{"input": "Refund order A1001."}'
    curl -N localhost:8000/runs/r1/events
    curl localhost:8000/approvals
    curl localhost:8000/runs/r1/approvals/CALL_ID --json '{"approved": true}'

THERE IS NO AUTHENTICATION HERE: whoever reaches the port can read any Run and approve any refund.
Add yours as middleware in `create_app`, and then see to the four comments that begin "Auth:".
"""

import asyncio
import json
import logging
import os
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from examples import support_desk
from purra import Agent, PurraError, Retries, Run
from purra.repositories import open_repository

STATUSES = {
    "invalid_argument": 400,
    "unknown_run": 404,
    "unknown_call": 404,
    "run_conflict": 409,
    "session_busy": 409,
    "session_conflict": 409,
    "already_decided": 409,
    "not_pending": 409,
    "run_ended": 409,
    "limit_exceeded": 413,
    "storage_failed": 503,
    "closed": 503,
}


class Start(msgspec.Struct, forbid_unknown_fields=True):
    input: str
    session: str | None = None


class Decision(msgspec.Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str = ""


async def start(request: Request) -> Response:
    """A retry with the same Idempotency-Key, at any replica, gets the same Run."""
    body = msgspec.json.decode(await request.body(), type=Start)
    key = request.headers.get("idempotency-key")
    if key is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", key):  # it goes into URLs
        raise PurraError("invalid_argument", "Idempotency-Key takes letters, digits, _ and -.")
    # Auth: put the user's id before the key and the session, and pass it to the tools as `scope=`.
    # With start=False, the Run goes to whichever replica has room.
    run = await request.state.agent.submit(
        body.input, run_id=key, session=body.session, start=False
    )
    return reply({"run_id": run.id}, 202)


async def events(request: Request) -> Response:
    """An event's id is its `seq`, so a client that reconnects misses nothing."""
    run = await open_run(request)
    last_id = request.headers.get("last-event-id") or "0"
    if not re.fullmatch(r"[0-9]{1,18}", last_id):
        raise PurraError("invalid_argument", "Last-Event-ID must be the id of an event.")
    after = int(last_id)
    if (await run.snapshot()).ended and not [event async for event in run.events(after=after)]:
        return Response(status_code=204)  # or a browser's EventSource would reconnect for ever

    async def frames() -> AsyncIterator[dict[str, object]]:
        async with aclosing(run.events(after=after)) as stream:
            async for event in stream:
                yield {"id": str(event.seq), "event": event.kind, "data": event.to_json()}

    return EventSourceResponse(frames())


async def approvals(request: Request) -> Response:
    # Auth: this lists every user's, so keep it to staff.
    pending = await request.state.agent.repository.pending()
    return reply([item for item in pending if item.kind == "approval"])


async def decide(request: Request) -> Response:
    body = msgspec.json.decode(await request.body(), type=Decision)
    run, call_id = await open_run(request), request.path_params["call_id"]
    # Auth: check that this user may decide, and record who did with `by=`.
    await (run.approve(call_id) if body.approved else run.reject(call_id, body.reason))
    return Response(status_code=204)


async def open_run(request: Request) -> Run[Any]:
    # Auth: answer 404 unless `(await run.snapshot()).scope` is this user's.
    return await Run.open(request.state.agent.repository, request.path_params["run_id"])


def reply(value: object, status: int = 200) -> Response:
    # JSONResponse would fail on a lone surrogate, which a model can put in a tool's arguments.
    return Response(json.dumps(msgspec.to_builtins(value)), status, media_type="application/json")


async def refuse(request: Request, error: Exception) -> Response:
    code = error.code if isinstance(error, PurraError) else "invalid_argument"
    status = STATUSES.get(code, 500)
    if status >= 500:  # the message names the store, which is no business of the client's
        logging.getLogger(__name__).error("%s [%s]", error, code)
        return reply({"code": code, "message": "The service failed. Try again."}, status)
    return reply({"code": code, "message": str(error)}, status)


def create_app(agent: Agent[Any]) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, object]]:
        async with agent.repository, agent, asyncio.TaskGroup() as tasks:
            worker = tasks.create_task(agent.work())  # it also takes over a dead replica's Runs
            yield {"agent": agent}
            worker.cancel()  # writes in flight finish, and its Runs go to the other replicas

    return Starlette(
        routes=[
            Route("/runs", start, methods=["POST"]),
            Route("/runs/{run_id}/events", events),
            Route("/runs/{run_id}/approvals/{call_id}", decide, methods=["POST"]),
            Route("/approvals", approvals),
        ],
        exception_handlers=dict.fromkeys([PurraError, msgspec.DecodeError, UnicodeError], refuse),
        lifespan=lifespan,
        max_body_size=1 << 20,
    )


def from_environment(agent: Agent[Any] = support_desk.agent) -> Starlette:
    repository = open_repository(os.environ.get("PURRA_DB") or "runs.db")
    agent = agent.replace(
        repository=repository,
        # After a deploy, the new replicas go on with the Runs that the old ones began.
        on_change="adopt",
        # Sleep through a provider's outage of up to an hour. A wrong URL looks the same: the
        # client gets `run.sleeping`, and `ar runs list` says why.
        retries=Retries(patience_s=3600),
    )
    return create_app(agent)
