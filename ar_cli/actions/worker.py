"""`ar worker`: drives the Runs of an Agent or a Workflow until SIGTERM or Ctrl-C."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, cast

from ar_cli.actions.stores import open_runner, require_store
from ar_cli.input.signals import run_loop, stop_signal
from ar_cli.output.console import Console
from purra.core.values.errors import invalid
from purra.operations.loading import load_runner
from purra.operations.lookup import location_of
from purra.runner import Runner

if TYPE_CHECKING:
    from purra import Agent, Workflow

# Takes the runner and the concurrency, and drives Runs until the runner is closed.
WorkLoop = Callable[[Runner[Any], int], Coroutine[Any, Any, None]]


def choose_work_loop(
    address: str | None, namespace: str | None, task_queue: str | None
) -> WorkLoop:
    """The Temporal worker if `address` is given, and otherwise `Agent.work`."""
    if address is None:
        if namespace is not None or task_queue is not None:
            raise invalid("A Temporal namespace or task queue needs --temporal HOST:PORT.")
        return lambda runner, concurrency: runner.work(concurrency=concurrency)
    from purra.integrations import temporal

    return lambda runner, concurrency: temporal.work(
        cast("Agent[Any] | Workflow[Any, Any]", runner),
        address,
        concurrency=concurrency,
        namespace=namespace,
        task_queue=task_queue,
    )


def run_worker(
    console: Console, target: str, work: WorkLoop, *, db: str | None, concurrency: int
) -> None:
    runner = load_runner(target)
    require_store(runner, db)
    run_loop(_work(console, runner, work, db, concurrency))
    console.note("Stopped.")


async def _work(
    console: Console, runner: Runner[Any], work: WorkLoop, db: str | None, concurrency: int
) -> None:
    stop = stop_signal()
    # A worker may start before the first Run is submitted, so it creates the store if needed.
    async with open_runner(runner, db, create=True) as runner:
        store = location_of(runner.repository) or type(runner.repository).__name__
        console.note(
            f"Working for {runner.name} on {store}, {concurrency} at a time (pid {os.getpid()})."
        )
        working = asyncio.create_task(work(runner, concurrency))
        either: list[asyncio.Future[Any]] = [working, stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            console.note("Handing the Runs back. A second signal quits at once.")
            # Cancelling the task instead could abandon a lease that is just being acquired.
            await runner.aclose()
        await working
