"""`ar retry`."""

from typing import Annotated

import typer

from ar_cli.commands.options import ExistingAgentDb, Json, Target
from ar_cli.exits import command


def retry(
    target: Target,
    run_ids: Annotated[
        list[str] | None,
        typer.Argument(help="The ids of failed or canceled Runs, or unique prefixes."),
    ] = None,
    failed: Annotated[
        bool,
        typer.Option(
            "--failed", help="Retry every failed Run of this target that has no retry yet."
        ),
    ] = False,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help="With --failed, only failures since WHEN: an age like 2h, or an ISO time.",
        ),
    ] = None,
    fresh_budgets: Annotated[
        bool, typer.Option("--fresh-budgets", help="Start with the target's full budgets again.")
    ] = False,
    max_cost: Annotated[
        str | None,
        typer.Option(metavar="AMOUNT", help="Give each retry new budgets, with this cost limit."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Maximum number of Runs to execute at once.")
    ] = 8,
    db: ExistingAgentDb = None,
    json: Json = False,
) -> None:
    """Retry failed or canceled Runs from where they stopped.

    Each retry is a new Run, which executes here until it ends, waits or sleeps.

    Exit codes: 0 all completed, 1 one failed or was refused, 2 usage, 4 one is left waiting or
    asleep, 130 interrupted.
    """
    if bool(run_ids) == failed:
        raise typer.BadParameter("give either the ids of Runs or --failed.")
    if since is not None and not failed:
        raise typer.BadParameter("--since goes with --failed.")
    with command() as console:
        from ar_cli.actions.retries import retry_runs

        raise SystemExit(
            retry_runs(
                console,
                target,
                run_ids,
                since=since,
                db=db,
                as_json=json,
                fresh_budgets=fresh_budgets,
                max_cost=max_cost,
                concurrency=concurrency,
            )
        )
