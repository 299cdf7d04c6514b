"""The commands and their options. Each imports what it needs, so that `ar -h` stays quick."""

from typing import Annotated

import typer

from ar_cli import __version__
from ar_cli.exits import command
from ar_cli.views import Output

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ar {__version__}")
        raise typer.Exit


@app.callback()
def ar(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run Purra agents."""


@app.command()
def run(
    target: Annotated[str, typer.Argument(help="The Agent: module:agent or file.py:agent.")],
    message: Annotated[str | None, typer.Argument(help="Leave it out to chat.")] = None,
    db: Annotated[
        str | None,
        typer.Option(envvar="PURRA_DB", metavar="PATH", help="Keep the Runs in this SQLite file."),
    ] = None,
    output: Annotated[
        Output, typer.Option(help="The answer as text, or each public event as a line of JSON.")
    ] = Output.TEXT,
) -> None:
    """Send an agent one message, or chat with it.

    The answer streams to stdout. Tool activity and approval questions go to stderr.

    Exit codes: 0 completed, 1 failed, 2 usage, 4 left waiting, 130 interrupted.
    """
    with command() as console:
        from ar_cli.run import run_agent

        raise SystemExit(run_agent(console, target, message, db=db, output=output))
