"""An Agent as a platform function: a plain `handler(event, context)`, entered by many threads."""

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
from purra.core.values.jsontext import utf8_size
from purra.core.values.limits import MIB
from purra.faas.requests import read_request
from purra.faas.turn import Turn
from purra.process import fork
from purra.repositories.memory import MemoryRepository

_LARGEST_WRITE = 4 * MIB


def handler(
    agent: Agent[Any], *, scope: Any = None, caller_approvals: bool = True
) -> Callable[[Any, Any], dict[str, Any]]:
    """A function for the platform to call. `docs/functions.md` says what it takes and gives.

    Each Run gets `scope`. With `caller_approvals=False`, only an operator can approve or reject.
    """
    check_type("agent", agent, Agent, "an Agent")
    if isinstance(agent.repository, MemoryRepository):
        warnings.warn(
            f"The agent {agent.name!r} keeps its Runs in memory, so they end with this instance. "
            "Give it a durable repository, such as SqliteRepository(path).",
            stacklevel=2,
        )

    def handle(event: Any, context: Any) -> dict[str, Any]:
        session = os.environ.get("YR_SESSION_CTX_ID") or None
        turn = Turn(agent, session, scope, caller_approvals)
        events = turn.take(read_request(event))
        try:
            while (item := _await(anext(events, None))) is not None:
                context.get_stream().write(_line(item))
        finally:
            _await(events.aclose())  # if the caller has gone, the Run goes on without it
        reply = turn.reply()
        if len(json.dumps(reply)) > _LARGEST_WRITE:
            return {"run_id": reply["run_id"], "status": reply["status"], "too_large": True}
        return reply

    return handle


def _line(event: Event) -> str:
    line = event.to_json()
    if utf8_size(line) <= _LARGEST_WRITE:
        return line
    return json.dumps(json.loads(line) | {"payload": {}, "too_large": True})


def _await(step: Any) -> Any:
    async def run() -> Any:
        return await step

    return asyncio.run_coroutine_threadsafe(run(), _background.loop()).result()


class _Background:
    """One loop for each process, since calls share a repository and a gateway's connections."""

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


_background = _Background()
