"""The subcommands of `ar runs` that only read their store."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import Db, ExistingAgentDb, Json, RunId, Target
from ar_cli.commands.runs.options import (
    After,
    AgentName,
    Labels,
    Session,
    Since,
    Statuses,
    ToolName,
    WaitingSince,
    item_filter,
    run_filter,
)
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.stored_runs import StoredRuns


def _run(db: str, as_json: bool, action: Callable[["StoredRuns"], Awaitable[None]]) -> None:
    with command() as console:
        from ar_cli.actions.stored_runs import StoredRuns
        from ar_cli.actions.stores import run_on_store

        run_on_store(db, lambda repository: action(StoredRuns(repository, console, as_json)))


def list_runs(
    db: Db,
    status: Statuses = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, help="Maximum number of Runs.")] = 100,
    after: After = None,
    json: Json = False,
) -> None:
    """List Runs, newest first."""
    filters = status, agent, session, label, since
    _run(db, json, lambda it: it.list_runs(run_filter(*filters, only_reads=True), limit, after))


def usage(
    db: Db,
    by: Annotated[
        str, typer.Option(metavar="GROUP", help="Group by agent, model or label:NAME.")
    ] = "agent",
    status: Statuses = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: Since = None,
    json: Json = False,
) -> None:
    """Add up the Runs' model calls, tokens and cost."""
    filters = status, agent, session, label, since
    _run(db, json, lambda it: it.usage(by, run_filter(*filters, only_reads=True)))


def pending(
    db: Db,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="Only this kind: approval, input, external or uncertain. Repeat it to match "
            "any of several.",
        ),
    ] = None,
    tool: ToolName = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: WaitingSince = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, help="Maximum number of Runs. [default: 100 on a terminal, or else all]"
        ),
    ] = None,
    after: After = None,
    json: Json = False,
) -> None:
    """List the calls that wait for a person, or for an outside result."""
    filters = tool, agent, session, label, since, kind
    _run(db, json, lambda it: it.pending(item_filter(*filters, only_reads=True), limit, after))


def show(
    run_id: RunId,
    db: Db,
    private: Annotated[
        bool, typer.Option("--private", help="Include tool results and private answers.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a Run's timeline, with durations, tokens and cost."""
    _run(db, json, lambda it: it.show(run_id, private))


def events(
    run_id: RunId,
    db: Db,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print new events until the Run ends.")
    ] = False,
    after: Annotated[int, typer.Option(min=0, metavar="SEQ", help="Start after this event.")] = 0,
    private: Annotated[bool, typer.Option("--private", help="Include the private events.")] = False,
    json: Json = False,
) -> None:
    """Print a Run's events, one to a line."""
    _run(db, json, lambda it: it.events(run_id, after, private, follow))


def requests(
    run_id: RunId,
    db: Db,
    number: Annotated[
        int | None,
        typer.Option(
            "--number", "-n", min=1, metavar="N", help="Print only this request, in full."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Print what the model was sent, private text included."""
    _run(db, json, lambda it: it.requests(run_id, number))


def export(
    run_id: RunId,
    db: Db,
    to: Annotated[
        str | None,
        typer.Option(
            "--to", "-o", metavar="FILE", help="The file to write. [default: RUN_ID.export.json]"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Export a Run to a file for purra.testing.replay. The file holds private text."""
    _run(db, json, lambda it: it.export(run_id, to))


def check(
    target: Target,
    db: ExistingAgentDb = None,
    json: Json = False,
) -> None:
    """List the unfinished Runs that this code could not continue.

    It exits 1 if there are any, and changes nothing.
    """
    with command() as console:
        from ar_cli.actions.deploy_check import check_runs

        raise SystemExit(check_runs(console, target, db=db, as_json=json))


def copy(
    db: Db,
    to: Annotated[str, typer.Option(metavar="STORE", help="The store to copy the Runs into.")],
    json: Json = False,
) -> None:
    """Copy every Run to another store.

    Stop every process that uses the old store first, and do not use that store again.
    """
    _run(db, json, lambda it: it.copy(db, to))
