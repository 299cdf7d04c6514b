"""Takes what is new in a request into the store, and answers with a stream.

That is done before the stream begins, so a connection that drops cannot leave it half done.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response

from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.web import errors, streams
from purra.web.ag_ui import protocol
from purra.web.ag_ui.client_copy import ClientCopy
from purra.web.ag_ui.follower import Follower, error_event
from purra.web.ag_ui.interrupts import Decisions
from purra.web.ag_ui.protocol import Json, RunAgentInput, ThreadMessage
from purra.web.ag_ui.thread import Thread
from purra.web.ag_ui.turns import Turn
from purra.web.endpoints import RequestContext
from purra.web.errors import Problem
from purra.web.streams import Frame

# A message with one of these faults would be refused again with each later request.
_LASTING_FAULTS = {"invalid_argument", "limit_exceeded", "input_refused", "capability_missing"}


async def ag_ui(context: RequestContext, body: RunAgentInput) -> Response:
    """Speak AG-UI 1.0. A thread is a session, and a pending item is an interrupt.

    Once the body has been read, an error is the stream's `RUN_ERROR`.
    """
    thread = Thread(context.access, body.thread_id)
    try:
        events = await _take(thread, body)
    except PurraError as error:
        events = _only(error_event(errors.describe(error)[1]))

    async def frames() -> AsyncGenerator[Frame, None]:
        names = {"threadId": body.thread_id, "runId": body.run_id}
        yield _frame(protocol.event("RUN_STARTED", **names, protocolVersion=protocol.VERSION))
        async with aclosing(events):
            async for event in events:
                yield _frame(event)

    return streams.stream(frames(), context.keep_alive_s, lambda it: _frame(error_event(it)))


async def _take(thread: Thread, request: RunAgentInput) -> AsyncGenerator[Json, None]:
    latest = await thread.latest_runs(1)
    turn = await thread.read(latest[0]) if latest else None
    new: list[ThreadMessage] = []
    refusal = None
    if request.is_cancel:
        await _cancel(thread, turn, request.messages)
    else:
        new = await thread.find_new(request.messages)
        decisions = await Decisions.find(
            thread, turn.run_id if turn else None, request.resume or ()
        )
        if decisions and new:
            await decisions.check()
        # The messages go first, so that the model call which a decision leads to has them.
        refusal = await _add(thread, new)
        if decisions and not refusal:
            await decisions.commit()
    # A request that adds nothing is a reload, and always gets the whole thread.
    is_current = bool(new or request.resume) and _ends_with(request.messages, turn, new)
    copy = ClientCopy(request.messages, new, is_stale=not is_current)
    return Follower(thread, request, turn, copy).events(refusal)


async def _cancel(thread: Thread, turn: Turn | None, messages: list[ThreadMessage]) -> None:
    """A request that comes late, or twice, must not stop a Run that its sender has never seen."""
    if turn is None or turn.ending:
        return
    if not messages or {it.id for it in messages} & {it.id for it in turn.messages()}:
        await thread.access.cancel(await thread.access.open_own(turn.run_id))


async def _add(thread: Thread, new: list[ThreadMessage]) -> Problem | None:
    """Gives the reason, if a message is refused for good. The client must then drop it."""
    try:
        await thread.add(new)
    except PurraError as error:
        if len(new) > 1:  # those before it may have begun a Run, which has no driver yet
            for run_id in await thread.latest_runs(1):
                await thread.access.open_own(run_id)
        if error.code not in _LASTING_FAULTS:
            raise
        return errors.describe(error)[1]
    return None


def _ends_with(messages: list[ThreadMessage], turn: Turn | None, new: list[ThreadMessage]) -> bool:
    """Whether the client has the latest turn as it is, and then only its new messages."""
    if turn is None:
        return messages == new
    known = turn.messages()
    return bool(known) and messages[-len(known) - len(new) :] == known + new


async def _only(event: Json) -> AsyncGenerator[Json, None]:
    yield event


def _frame(event: Json) -> Frame:
    return {"data": jsontext.encode(event).decode()}
