"""Wraps an Agent or a Workflow as a synchronous `handler(event, context)`, for many threads."""

import asyncio
import json
import os
import warnings
from collections.abc import Callable
from threading import Thread
from typing import Any

from purra.agent import Agent
from purra.core.journal.events import Event
from purra.core.values.checks import check_type
from purra.core.values.errors import PurraError
from purra.core.values.jsontext import utf8_size
from purra.core.values.limits import MIB
from purra.faas.contexts import context_of
from purra.faas.requests import read_request, with_json_as_text
from purra.faas.turn import Turn
from purra.operations.amounts import event_json
from purra.process import fork
from purra.repositories.memory import MemoryRepository
from purra.workflow import Workflow

_MAX_WRITE_BYTES = 4 * MIB
_MAX_ERROR_CHARS = 4000


def handler(
    agent: Agent[Any] | Workflow[Any, Any], *, scope: Any = None, caller_approvals: bool = True
) -> Callable[[Any, Any], dict[str, Any]]:
    """Wrap an Agent or a Workflow as an openYuanrong function, `handler(event, context)`.

    Each Run is given `scope`. With `caller_approvals=False`, the function's callers cannot approve,
    reject or resolve, and an operator does so with `ar runs`. For a Workflow, a message is the JSON
    of its input. This warns if Runs are kept only in memory. `docs/functions.md` describes the
    requests and replies.
    """
    check_type("agent", agent, Agent | Workflow, "an Agent or a Workflow")
    is_workflow = isinstance(agent, Workflow)
    if isinstance(agent.repository, MemoryRepository):
        warnings.warn(
            f"The {'workflow' if is_workflow else 'agent'} {agent.name!r} keeps its Runs in "
            "memory, so they end with this instance. Give it a durable repository, such as "
            "SqliteRepository(path).",
            stacklevel=2,
        )

    def handle(event: Any, context: Any) -> dict[str, Any]:
        session = os.environ.get("YR_SESSION_CTX_ID") or None
        turn = Turn(context_of(agent, session, scope), caller_approvals)
        try:
            _stream(turn, with_json_as_text(event) if is_workflow else event, context)
        except PurraError as error:
            # The platform passes on only an exception's text, inside a sentence of its own.
            report = {"code": error.code, "message": error.message[:_MAX_ERROR_CHARS]}
            context.get_stream().write(json.dumps({"status": "error", "error": report}))
            raise PurraError(error.code, f"{error.code}: {error.message}") from error
        reply = turn.reply()
        if len(json.dumps(reply)) > _MAX_WRITE_BYTES:
            kept = {key: reply[key] for key in ("run_id", "status", "ignored") if key in reply}
            return kept | {"too_large": True}
        return reply

    return handle


def _stream(turn: Turn, body: object, context: Any) -> None:
    events = turn.handle(read_request(body))
    try:
        while (event := _await(anext(events, None))) is not None:
            context.get_stream().write(_line(event, is_earlier=turn.is_earlier))
    finally:
        _await(events.aclose())  # the Run continues even if the caller has disconnected


def _line(event: Event, *, is_earlier: bool) -> str:
    """The event as JSON, without its payload if it is too large for the platform."""
    line = event_json(event)
    if is_earlier:
        line = line.removesuffix("}") + ',"earlier_turn":true}'
    if utf8_size(line) <= _MAX_WRITE_BYTES:
        return line
    return json.dumps(json.loads(line) | {"payload": {}, "too_large": True})


def _await(step: Any) -> Any:
    """Await `step` on the background loop, blocking the calling thread."""

    async def run() -> Any:
        return await step

    return asyncio.run_coroutine_threadsafe(run(), _background.loop()).result()


class _BackgroundLoop:
    """An event loop in a daemon thread, started on first use and again after a fork.

    All calls in a process use it, since they share a repository and a gateway's connections.
    It is not an anyio portal, which must be closed: a handler is not told of a shutdown.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        fork.register(self)

    def loop(self) -> asyncio.AbstractEventLoop:
        return self._loop or self._start()

    def _start(self) -> asyncio.AbstractEventLoop:
        with fork.postponed:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                Thread(target=loop.run_forever, name="purra handler", daemon=True).start()
                self._loop = loop
            return self._loop

    def _after_fork(self) -> None:
        fork.keep(self._loop)
        self._loop = None


_background = _BackgroundLoop()
