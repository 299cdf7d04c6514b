"""The subcommands of `ar runs` that cancel, delete and prune."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import By, Db, Json, Yes, one_value
from ar_cli.commands.runs.options import (
    AgentName,
    Labels,
    Session,
    Since,
    Statuses,
    check_ids_or_filter,
    run_filter,
)
from ar_cli.exits import command

if TYPE_CHECKING:
    from ar_cli.actions.removals import Removals

RunIds = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RUN_ID", help="Run ids, or unique prefixes. Give no ids with a filter."
    ),
]


def _run(db: str, as_json: bool, action: Callable[["Removals"], Awaitable[None]]) -> None:
    with command() as console:
        from ar_cli.actions.removals import Removals
        from ar_cli.actions.stores import run_on_store

        run_on_store(db, lambda repository: action(Removals(repository, console, as_json)))


def cancel(
    db: Db,
    ids: RunIds = None,
    status: Statuses = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: Since = None,
    yes: Yes = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Cancel Runs, by id or by a filter, and wait for them to end."""
    filters = status, agent, session, label, since
    named = check_ids_or_filter(ids, *filters)
    _run(db, json, lambda it: it.cancel(named, run_filter(*filters), yes=yes, by=by))


def delete(
    db: Db,
    ids: RunIds = None,
    status: Statuses = None,
    agent: AgentName = None,
    session: Session = None,
    label: Labels = None,
    since: Since = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Erase Runs that have ended, by id or by a filter. --session alone erases a whole session."""
    filters = status, agent, session, label, since
    named = check_ids_or_filter(ids, *filters)
    _run(db, json, lambda it: it.delete(named, run_filter(*filters), yes=yes))


def prune(
    db: Db,
    older_than: Annotated[
        list[str],
        typer.Option(
            metavar="AGE", help="Erase Runs older than this: an age like 30d, or an ISO time."
        ),
    ],
    label: Labels = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count the Runs, and erase nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Erase old Runs that no other Run depends on, and free their space."""

    def act(removals: "Removals") -> Awaitable[None]:
        age = one_value("--older-than", older_than) or ""
        return removals.prune(age, label or (), dry_run=dry_run)

    _run(db, json, act)
