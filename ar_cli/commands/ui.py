"""`ar ui`."""

from typing import Annotated

import typer

from ar_cli.commands.options import By, Json
from ar_cli.exits import command


def ui(
    target: Annotated[
        str | None,
        typer.Argument(help="An Agent or Workflow to chat with, retry and undo: module:agent."),
    ] = None,
    db: Annotated[
        str | None,
        typer.Option(
            envvar="PURRA_DB",
            metavar="STORE",
            help="The SQLite file or postgresql:// URL. [default: the target's own store]",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help="The port, or 0 for any free one. [default: 31190, if it is free]",
        ),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Only show Runs, and allow no changes.")
    ] = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Inspect Runs and approve their tool calls in a browser.

    It prints a link with a token in it. Set PURRA_UI_TOKEN to keep the token across restarts.
    """
    with command(tracebacks=True) as console:
        from ar_cli.actions.ui import run_ui

        run_ui(console, target, db=db, port=port, read_only=read_only, by=by, as_json=json)
