"""What each route of the JSON API does."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.responses import Response

from purra.core.values import jsontext
from purra.core.values.errors import invalid
from purra.core.values.snapshot import ENDED
from purra.web import requests, streams, views
from purra.web.endpoints import RequestContext
from purra.web.errors import Problem
from purra.web.streams import Frame


async def submit(context: RequestContext, body: requests.Submission) -> views.Accepted:
    """Send a message, which starts a Run or joins one."""
    run = await context.access.submit(
        body.message, session=body.session, if_busy=body.if_busy, key=_idempotency_key(context)
    )
    return views.Accepted(run.id)


async def list_runs(context: RequestContext, query: requests.RunsQuery) -> views.RunPage:
    """List the Runs that you may see."""
    page, has_more = await context.access.runs(
        status=query.status, session=query.session, limit=query.limit, after=query.after
    )
    runs = [views.listed(context.access, info) for info in page]
    return views.RunPage(runs, page[-1].run_id if has_more else None)


async def list_pending(context: RequestContext, query: requests.PageQuery) -> views.PendingPage:
    """List all that waits for a decision, an answer or a result."""
    page, has_more = await context.access.pending(limit=query.limit, after=query.after)
    items = [views.pending(context.access, item) for item in page]
    return views.PendingPage(items, page[-1].run_id if has_more else None)


async def get_run(context: RequestContext, _: None) -> views.Snapshot:
    """Read a Run as it is now."""
    return views.snapshot(context.access, await context.access.load(_run_id(context)))


async def get_messages(context: RequestContext, _: None) -> views.History:
    """Read one of your sessions. A new one has no messages."""
    messages = await context.access.messages(context.request.path_params["session"])
    return views.History([views.message(it) for it in messages])


async def follow_events(context: RequestContext, query: requests.EventsQuery) -> Response:
    """Stream a Run's public events, up to its end. With none left to come, the status is 204."""
    access, after = context.access, _last_event_id(context, query)
    run = await access.open(_run_id(context))
    if (await access.repository.head(run.id)).status in ENDED:
        async with aclosing(run.events(after=after, follow=False)) as rest:
            if await anext(rest, None) is None:  # or a browser would reconnect for ever
                return Response(status_code=204)

    async def frames() -> AsyncGenerator[Frame, None]:
        async with aclosing(run.events(after=after)) as events:
            async for event in events:
                data = views.event_json(access, event)
                yield {"id": str(event.seq), "event": event.kind, "data": data}

    return streams.stream(frames(), context.keep_alive_s, _error_frame)


async def decide(context: RequestContext, body: requests.Decision) -> None:
    """Decide a pending call. All but `answer` need the right to decide. A repeat does nothing."""
    run = await context.access.open(_run_id(context))
    call_id, by = context.request.path_params["call_id"], context.access.caller.name
    if not isinstance(body, requests.Answer):
        context.access.check_may_decide()
    match body:
        case requests.Approve():
            await run.approve(call_id, arguments=body.arguments, by=by)
        case requests.Reject():
            await run.reject(call_id, body.reason, by=by)
        case requests.Answer():
            await run.answer(call_id, body.value, by=by)
        case requests.Resolve():
            result = requests.given_result(body.result, body.error)
            await run.resolve(call_id, result, error=body.error, by=by)


async def steer(context: RequestContext, body: requests.Steering) -> None:
    """Add a message, which the model reads at its next call."""
    await context.access.steer(_run_id(context), body.message, key=_idempotency_key(context))


async def cancel(context: RequestContext, _: None) -> None:
    """Stop a Run. It does nothing to one that has ended. An undo needs the right to decide."""
    await context.access.cancel(await context.access.open(_run_id(context)))


def _run_id(context: RequestContext) -> str:
    run_id: str = context.request.path_params["run_id"]
    return run_id


def _idempotency_key(context: RequestContext) -> str | None:
    key = context.request.headers.get("idempotency-key")
    if key == "":  # as from an unset variable, which would make every request a repeat
        raise invalid("Idempotency-Key is empty. Give it a value, or leave it out.")
    return key


def _last_event_id(context: RequestContext, query: requests.EventsQuery) -> int:
    """A browser that reconnects sends the header, and the query that it began with too."""
    given = {"after": context.request.headers.get("last-event-id") or query.after}
    try:
        return msgspec.convert(given, requests.EventsQuery, strict=False).after
    except msgspec.ValidationError:
        raise invalid("Last-Event-ID must be the id of an event.") from None


def _error_frame(problem: Problem) -> Frame:
    return {"event": "error", "data": jsontext.encode(problem).decode()}
