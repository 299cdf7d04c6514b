"""`ar worker`."""

from typing import Annotated

import typer

from ar_cli.commands.options import AgentDb, Target
from ar_cli.exits import command


def worker(
    target: Target,
    db: AgentDb = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Maximum number of Runs to execute at once.")
    ] = 32,
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Get work from this Temporal server.")
    ] = None,
    temporal_namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Temporal namespace, if not 'default'.")
    ] = None,
    temporal_task_queue: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The task queue. [default: named after the agent and the store]"
        ),
    ] = None,
) -> None:
    """Execute an agent's or a workflow's stored Runs as they become ready.

    SIGTERM or Ctrl-C lets writes in flight finish, releases the Runs to other workers, and exits 0.
    """
    with command(tracebacks=True) as console:
        from ar_cli.actions.worker import choose_work_loop, run_worker

        work = choose_work_loop(temporal, temporal_namespace, temporal_task_queue)
        run_worker(console, target, work, db=db, concurrency=concurrency)
