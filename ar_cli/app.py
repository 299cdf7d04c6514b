"""The commands and their options. Each imports what it needs, so that `ar -h` stays quick."""

from typing import Annotated

import typer

from ar_cli import __version__
from ar_cli.commands.functions import deploy, exec_
from ar_cli.commands.init import init
from ar_cli.commands.options import AgentDb, Format, Planning, RunId, Target
from ar_cli.commands.runs import runs
from ar_cli.commands.serve import serve
from ar_cli.exits import command, log_requests
from ar_cli.output.run_views import Output

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(runs, name="runs")
app.command()(init)
app.command()(serve)
app.command()(deploy)
app.command("exec")(exec_)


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
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Log each request of deploy and exec.")
    ] = False,
) -> None:
    """Run Purra agents."""
    if verbose:
        log_requests()


@app.command()
def run(
    target: Target,
    message: Annotated[str | None, typer.Argument(help="Leave it out to chat.")] = None,
    db: AgentDb = None,
    output: Format = Output.TEXT,
    planning: Annotated[
        Planning, typer.Option(help="Plan when the model asks to, never, or first.")
    ] = Planning.AUTO,
) -> None:
    """Send an agent one message, or chat with it.

    The answer streams to stdout. The plan, tool activity and questions go to stderr.

    Exit codes: 0 completed, 1 failed, 2 usage, 4 left waiting, 130 interrupted.
    """
    with command() as console:
        from ar_cli.actions.conversation import run_agent

        code = run_agent(console, target, message, db=db, output=output, planning=planning.value)
        raise SystemExit(code)


@app.command()
def resume(target: Target, run_id: RunId, db: AgentDb = None, output: Format = Output.TEXT) -> None:
    """Go on with a stored Run.

    Output and exit codes are those of `ar run`, but Ctrl-C leaves the Run resumable.
    """
    with command() as console:
        from ar_cli.actions.conversation import resume_run

        raise SystemExit(resume_run(console, target, run_id, db=db, output=output))


@app.command()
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
    """Drive an agent's stored Runs whenever they can move.

    SIGTERM or Ctrl-C lets writes in flight end, hands the Runs back, and exits 0.
    """
    with command() as console:
        from ar_cli.actions.worker import choose_work, run_worker

        work = choose_work(temporal, temporal_namespace, temporal_task_queue)
        run_worker(console, target, work, db=db, concurrency=concurrency)
