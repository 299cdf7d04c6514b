"""`ar worker`: drives an Agent's Runs until it is told to stop."""

import asyncio
import os
import signal
from typing import Any

from ar_cli.console import Console
from ar_cli.loop import run_loop
from ar_cli.stores import check_stored, opened
from purra import Agent
from purra.loading import load_agent
from purra.lookup import location_of

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def run_worker(console: Console, target: str, *, db: str | None, concurrency: int) -> None:
    agent = load_agent(target)
    check_stored(agent, db)
    run_loop(_work(console, agent, db, concurrency))
    console.note("Stopped.")


async def _work(console: Console, agent: Agent[Any], db: str | None, concurrency: int) -> None:
    stop = _stop_on_signal()
    # A worker may well start before the first Run is submitted, so it may make the store.
    async with opened(agent, db, create=True) as agent:
        store = location_of(agent.repository) or type(agent.repository).__name__
        console.note(
            f"Working for {agent.name} on {store}, {concurrency} at a time (pid {os.getpid()})."
        )
        working = asyncio.create_task(agent.work(concurrency))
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
