"""`ar worker`: drives an Agent's Runs until it is told to stop."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from ar_cli.actions.stores import check_stored, opened
from ar_cli.input.signals import run_loop
from ar_cli.output.console import Console
from purra import Agent
from purra.core.values.errors import invalid
from purra.operations.loading import load_agent
from purra.operations.lookup import location_of

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

Work = Callable[[Agent[Any], int], Coroutine[Any, Any, None]]


def choose_work(address: str | None, namespace: str | None, task_queue: str | None) -> Work:
    if address is None:
        if namespace is not None or task_queue is not None:
            raise invalid("A Temporal namespace or task queue needs --temporal HOST:PORT.")
        return lambda agent, concurrency: agent.work(concurrency=concurrency)
    from purra.integrations import temporal

    return lambda agent, concurrency: temporal.work(
        agent, address, concurrency=concurrency, namespace=namespace, task_queue=task_queue
    )


def run_worker(
    console: Console, target: str, work: Work, *, db: str | None, concurrency: int
) -> None:
    agent = load_agent(target)
    check_stored(agent, db)
    run_loop(_work(console, agent, work, db, concurrency))
    console.note("Stopped.")


async def _work(
    console: Console, agent: Agent[Any], work: Work, db: str | None, concurrency: int
) -> None:
    stop = _stop_on_signal()
    # A worker may well start before the first Run is submitted, so it may make the store.
    async with opened(agent, db, create=True) as agent:
        store = location_of(agent.repository) or type(agent.repository).__name__
        console.note(
            f"Working for {agent.name} on {store}, {concurrency} at a time (pid {os.getpid()})."
        )
        working = asyncio.create_task(work(agent, concurrency))
        await asyncio.wait([working, stop], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            console.note("Handing the Runs back. A second signal quits at once.")
            # Not a cancel, which could drop a lease that is on its way.
            await agent.aclose()
        await working


def _stop_on_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()

    def heard(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set_result, None)

    for number in _STOP_SIGNALS:
        signal.signal(number, heard)
    return stop
