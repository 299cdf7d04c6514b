"""`ar runs` and its subcommands."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import By, Json, RunId, Target
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.decisions import Decisions
    from ar_cli.actions.stored_runs import StoredRuns

runs = typer.Typer(no_args_is_help=True, help="Look at stored Runs and decide for them.")

Db = Annotated[
    str, typer.Option(envvar="PURRA_DB", metavar="STORE", help="The store, which must exist.")
]
Status = Annotated[
    str | None, typer.Option(help="running, waiting, completed, failed or canceled.")
]
AgentName = Annotated[str | None, typer.Option(help="Only the Runs of this Agent or Workflow.")]
Session = Annotated[str | None, typer.Option(help="Only this session's Runs.")]
CallId = Annotated[
    str | None,
    typer.Argument(help="The call's id or a prefix. Leave it out if only one is pending."),
]
Code = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="The Agent or Workflow, as for `ar run`, if its hooks or types must see this.",
    ),
]


def _run(db: str, as_json: bool, action: Callable[["StoredRuns"], Awaitable[None]]) -> None:
    with command() as console:
        from ar_cli.actions.stored_runs import run_on_store

        run_on_store(console, db, as_json, action)


def _decide(
    action: Callable[["Decisions"], Awaitable[None]],
    run_id: str,
    db: str,
    target: str | None,
    by: str | None,
    as_json: bool,
) -> None:
    with command() as console:
        from ar_cli.actions.decisions import decide_on_store

        decide_on_store(
            console, action, db=db, run_id=run_id, target=target, by=by, as_json=as_json
        )


@runs.command("list")
def list_runs(
    db: Db,
    status: Status = None,
    agent: AgentName = None,
    session: Session = None,
    limit: Annotated[int, typer.Option(min=1, help="The size of a page.")] = 100,
    after: Annotated[
        str | None, typer.Option(metavar="RUN_ID", help="The last Run of the page before.")
    ] = None,
    json: Json = False,
) -> None:
    """List Runs, newest first."""
    _run(db, json, lambda stored: stored.list_runs(status, agent, session, limit, after))


@runs.command()
def usage(
    db: Db,
    by: Annotated[
        str, typer.Option(metavar="GROUP", help="A row for each: agent, model or label:NAME.")
    ] = "agent",
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Only Runs that started since: 2h, or an ISO time."),
    ] = None,
    status: Status = None,
    agent: AgentName = None,
    session: Session = None,
    json: Json = False,
) -> None:
    """Add up the Runs' model calls, tokens and cost."""
    _run(db, json, lambda stored: stored.usage(by, since, status, agent, session))


@runs.command()
def pending(db: Db, json: Json = False) -> None:
    """List all that waits on a person, or on an outside result."""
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
    """Show a Run's timeline, with durations, tokens and cost."""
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
        typer.Option(
            envvar="PURRA_DB", metavar="STORE", help="The store, if not the target's own."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List the Runs that this code would strand, and exit 1 if there are any. It only reads."""
    with command() as console:
        from ar_cli.actions.deploy_check import check_runs

        raise SystemExit(check_runs(console, target, db=db, as_json=json))


@runs.command()
def approve(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Run it with these, in place of all its own.")
    ] = None,
    target: Code = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Let a tool call run."""
    _decide(lambda it: it.approve(call_id, arguments), run_id, db, target, by, json)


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
    _decide(lambda it: it.reject(call_id, reason), run_id, db, None, by, json)


@runs.command()
def answer(
    run_id: RunId,
    value: Annotated[str, typer.Option(help="The answer.")],
    db: Db,
    call_id: CallId = None,
    target: Code = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Answer a question from a model or a workflow."""
    _decide(lambda it: it.answer(call_id, value), run_id, db, target, by, json)


@runs.command()
def resolve(
    run_id: RunId,
    db: Db,
    call_id: CallId = None,
    result: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The result, which the model reads.")
    ] = None,
    error: Annotated[
        str | None, typer.Option(metavar="TEXT", help="It failed, and nothing happened.")
    ] = None,
    target: Code = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Give a call the outside result that it waits for."""
    if (result is None) == (error is None):
        raise typer.BadParameter("give either --result TEXT or --error TEXT.")
    _decide(lambda it: it.resolve(call_id, result, error), run_id, db, target, by, json)


@runs.command()
def steer(
    run_id: RunId,
    message: Annotated[str, typer.Argument(help="What the model reads at its next call.")],
    db: Db,
    key: Annotated[
        str | None, typer.Option(help="Makes it safe to repeat: a key is taken only once.")
    ] = None,
    target: Code = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Add a user's message to a Run that has not ended."""
    _decide(lambda it: it.steer(message, key), run_id, db, target, by, json)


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
    target: Code = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Say what became of an uncertain write."""
    if (happened is not None) == not_happened:
        raise typer.BadParameter("give either --happened RESULT or --not-happened.")
    _decide(lambda it: it.reconcile(call_id, happened), run_id, db, target, by, json)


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
