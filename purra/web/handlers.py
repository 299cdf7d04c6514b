"""What each route of the JSON API does."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.responses import Response

from purra.core.values import jsontext
from purra.core.values.errors import invalid
from purra.core.values.snapshot import ENDED
from purra.web import requests, streams, views
from purra.web.endpoints import Call
from purra.web.errors import Problem
from purra.web.streams import Frame


async def submit(call: Call, body: requests.Submission) -> views.Accepted:
    """Send a message, which starts a Run or joins one."""
    run = await call.access.submit(
        body.message, session=body.session, if_busy=body.if_busy, key=_idempotency_key(call)
    )
    return views.Accepted(run.id)


async def list_runs(call: Call, query: requests.RunsQuery) -> views.RunPage:
    """List the Runs that you may see."""
    page, has_more = await call.access.runs(
        status=query.status, session=query.session, limit=query.limit, after=query.after
    )
    runs = [views.listed(call.access, info) for info in page]
    return views.RunPage(runs, page[-1].run_id if has_more else None)


async def list_pending(call: Call, query: requests.PageQuery) -> views.PendingPage:
    """List all that waits for a decision, an answer or a result."""
    page, has_more = await call.access.pending(limit=query.limit, after=query.after)
    items = [views.pending(call.access, item) for item in page]
    return views.PendingPage(items, page[-1].run_id if has_more else None)


async def get_run(call: Call, _: None) -> views.Snapshot:
    """Read a Run as it is now."""
    return views.snapshot(call.access, await call.access.load(_run_id(call)))


async def get_messages(call: Call, _: None) -> views.History:
    """Read one of your sessions. A new one has no messages."""
    messages = await call.access.messages(call.request.path_params["session"])
    return views.History([views.message(it) for it in messages])


async def follow_events(call: Call, query: requests.EventsQuery) -> Response:
    """Stream a Run's public events, up to its end. With none left to come, the status is 204."""
    access, after = call.access, _last_event_id(call, query)
    run = await access.open(_run_id(call))
    if (await access.repository.head(run.id)).status in ENDED:
        async with aclosing(run.events(after=after, follow=False)) as rest:
            if await anext(rest, None) is None:  # or a browser would reconnect for ever
                return Response(status_code=204)

    async def frames() -> AsyncGenerator[Frame, None]:
        async with aclosing(run.events(after=after)) as events:
            async for event in events:
                data = views.event_json(access, event)
                yield {"id": str(event.seq), "event": event.kind, "data": data}

    return streams.stream(frames(), call.keep_alive_s, _error_frame)


async def decide(call: Call, body: requests.Decision) -> None:
    """Decide a pending call. All but `answer` need the right to decide. A repeat does nothing."""
    run = await call.access.open(_run_id(call))
    call_id, by = call.request.path_params["call_id"], call.access.caller.name
    if not isinstance(body, requests.Answer):
        call.access.check_may_decide()
    match body:
        case requests.Approve():
            await run.approve(call_id, arguments=body.arguments, by=by)
        case requests.Reject():
            await run.reject(call_id, body.reason, by=by)
        case requests.Answer():
            await run.answer(call_id, body.value, by=by)
        case requests.Resolve():
            await run.resolve(call_id, body.result, error=body.error, by=by)


async def steer(call: Call, body: requests.Steering) -> None:
    """Add a message, which the model reads at its next call."""
    key = call.access.stored_key(_idempotency_key(call))
    run = await call.access.open(_run_id(call))
    await run.steer(body.message, key=key, by=call.access.caller.name)


async def cancel(call: Call, _: None) -> None:
    """Stop a Run. It does nothing to one that has ended."""
    run = await call.access.open(_run_id(call))
    await run.cancel(by=call.access.caller.name)


def _run_id(call: Call) -> str:
    run_id: str = call.request.path_params["run_id"]
    return run_id


def _idempotency_key(call: Call) -> str | None:
    key = call.request.headers.get("idempotency-key")
    if key == "":  # as from an unset variable, which would make every request a repeat
        raise invalid("Idempotency-Key is empty. Give it a value, or leave it out.")
    return key


def _last_event_id(call: Call, query: requests.EventsQuery) -> int:
    """A browser that reconnects sends the header, and the query that it began with too."""
    given = {"after": call.request.headers.get("last-event-id") or query.after}
    try:
        return msgspec.convert(given, requests.EventsQuery, strict=False).after
    except msgspec.ValidationError:
        raise invalid("Last-Event-ID must be the id of an event.") from None


def _error_frame(problem: Problem) -> Frame:
    return {"event": "error", "data": jsontext.encode(problem).decode()}
