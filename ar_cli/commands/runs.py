"""`ar runs` and its subcommands."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import Json, RunId, Target
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.stored_runs import StoredRuns

runs = typer.Typer(no_args_is_help=True, help="Look at stored Runs and decide for them.")

Db = Annotated[
    str, typer.Option(envvar="PURRA_DB", metavar="STORE", help="The store, which must exist.")
]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. [default: your login]")]
CallId = Annotated[
    str | None,
    typer.Argument(help="The call's id or a prefix. Leave it out if only one is pending."),
]


def _run(db: str, as_json: bool, action: Callable[["StoredRuns"], Awaitable[None]]) -> None:
    with command() as console:
        from ar_cli.actions.stored_runs import run_on_store

        run_on_store(console, db, as_json, action)


@runs.command("list")
def list_runs(
    db: Db,
    status: Annotated[
        str | None, typer.Option(help="running, waiting, completed, failed or canceled.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Only this Agent's Runs.")] = None,
    session: Annotated[str | None, typer.Option(help="Only this session's Runs.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The size of a page.")] = 100,
    after: Annotated[
        str | None, typer.Option(metavar="RUN_ID", help="The last Run of the page before.")
    ] = None,
    json: Json = False,
) -> None:
    """List Runs, newest first."""
    _run(db, json, lambda stored: stored.list_runs(status, agent, session, limit, after))


@runs.command()
def pending(db: Db, json: Json = False) -> None:
    """List all that waits on a person."""
    _run(db, json, lambda stored: stored.pending())


@runs.command()
def show(
    run_id: RunId,
    db: Db,
    private: Annotated[
        bool, typer.Option("--private", help="Add tool results and a private answer.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a Run's timeline, with durations and tokens."""
    _run(db, json, lambda stored: stored.show(run_id, private))


@runs.command()
def events(
    run_id: RunId,
    db: Db,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on to the Run's end.")] = False,
    after: Annotated[int, typer.Option(min=0, metavar="SEQ", help="Start after this event.")] = 0,
    private: Annotated[bool, typer.Option("--private", help="Add the private events.")] = False,
    json: Json = False,
) -> None:
    """Print a Run's events, one to a line."""
    _run(db, json, lambda stored: stored.events(run_id, after, private, follow))


@runs.command()
def check(
    target: Target,
    db: Annotated[
        str | None,
        typer.Option(envvar="PURRA_DB", metavar="STORE", help="The store, if not the Agent's own."),
    ] = None,
    json: Json = False,
) -> None:
    """List the Runs that this code would strand, and exit 1 if there are any. It only reads."""
    with command() as console:
        from ar_cli.actions.deploy_check import check_runs

        raise SystemExit(check_runs(console, target, db=db, as_json=json))


@runs.command()
def approve(
    run_id: RunId, db: Db, call_id: CallId = None, by: By = None, json: Json = False
) -> None:
    """Let a tool call run."""
    _run(db, json, lambda stored: stored.approve(run_id, call_id, by))


@runs.command()
def reject(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    reason: Annotated[str, typer.Option(help="What the model is told.")] = "",
    by: By = None,
    json: Json = False,
) -> None:
    """Refuse a tool call. The Run goes on."""
    _run(db, json, lambda stored: stored.reject(run_id, call_id, reason, by))


@runs.command()
def answer(
    run_id: RunId,
    value: Annotated[str, typer.Option(help="The answer.")],
    db: Db,
    call_id: CallId = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Answer the model's question."""
    _run(db, json, lambda stored: stored.answer(run_id, call_id, value, by))


@runs.command()
def reconcile(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    happened: Annotated[
        str | None, typer.Option(metavar="RESULT", help="It took effect, with this result.")
    ] = None,
    not_happened: Annotated[
        bool, typer.Option("--not-happened", help="It did not and never will: run it again.")
    ] = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Say what became of an uncertain write."""
    if (happened is not None) == not_happened:
        raise typer.BadParameter("give either --happened RESULT or --not-happened.")
    _run(db, json, lambda stored: stored.reconcile(run_id, call_id, happened, by))


@runs.command()
def cancel(run_id: RunId, db: Db, by: By = None, json: Json = False) -> None:
    """Cancel a Run, and wait for it to end."""
    _run(db, json, lambda stored: stored.cancel(run_id, by))


@runs.command()
def delete(run_id: RunId, db: Db, json: Json = False) -> None:
    """Remove a Run that has ended, for good."""
    _run(db, json, lambda stored: stored.delete(run_id))


@runs.command()
def copy(
    db: Db,
    to: Annotated[str, typer.Option(metavar="STORE", help="The store to copy them into.")],
    json: Json = False,
) -> None:
    """Copy every Run to another store. Stop all that uses the old one first, and for good."""
    _run(db, json, lambda stored: stored.copy(to))
