"""`ar runs` and its subcommands."""

import typer

from ar_cli.commands.runs import deciding, reading, removing

runs = typer.Typer(
    no_args_is_help=True, help="Inspect stored Runs, and approve, cancel or delete them."
)
runs.command("list")(reading.list_runs)
for _command in (
    reading.usage,
    reading.pending,
    reading.show,
    reading.events,
    reading.requests,
    reading.export,
    reading.check,
    deciding.approve,
    deciding.reject,
    deciding.answer,
    deciding.resolve,
    deciding.steer,
    deciding.reconcile,
    removing.cancel,
    removing.delete,
    removing.prune,
    reading.copy,
):
    runs.command()(_command)
