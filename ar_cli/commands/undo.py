"""`ar undo`."""

from typing import Annotated

import typer

from ar_cli.commands.options import By, ExistingAgentDb, Json, RunId, Target
from ar_cli.exits import command


def undo(
    target: Target,
    run_id: RunId,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    by: By = None,
    db: ExistingAgentDb = None,
    json: Json = False,
) -> None:
    """Undo the writes of a Run that has ended, latest first.

    It shows what it will undo and what it cannot, and asks for confirmation. If the Run already
    has an undo, it shows the status of that undo.

    Exit codes: 0 completed or nothing to undo, 1 failed, refused or declined, 2 usage, 4 left
    waiting or asleep, 130 interrupted.
    """
    with command() as console:
        from ar_cli.actions.undos import undo_run

        raise SystemExit(undo_run(console, target, run_id, db=db, yes=yes, by=by, as_json=json))
