"""`ar worker`."""

from typing import Annotated

import typer

from ar_cli.commands.options import AgentDb, Target
from ar_cli.exits import command


def worker(
    target: Target,
    db: AgentDb = None,
    concurrency: Annotated[int, typer.Option(min=1, help="The most Runs to drive at once.")] = 32,
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Take the Runs from Temporal.")
    ] = None,
    temporal_namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its namespace, if not 'default'.")
    ] = None,
    temporal_task_queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, named for agent and store.")
    ] = None,
) -> None:
    """Drive an agent's or a workflow's stored Runs whenever they can move.

    SIGTERM or Ctrl-C lets writes in flight end, hands the Runs back, and exits 0.
    """
    with command(tracebacks=True) as console:
        from ar_cli.actions.worker import choose_work_loop, run_worker

        work = choose_work_loop(temporal, temporal_namespace, temporal_task_queue)
        run_worker(console, target, work, db=db, concurrency=concurrency)
