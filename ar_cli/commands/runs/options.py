"""The options that several subcommands of `ar runs` take."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from purra.operations.pending_items import ItemSelection
    from purra.operations.selection import Selection

Db = Annotated[
    str, typer.Option(envvar="PURRA_DB", metavar="STORE", help="The store, which must exist.")
]
Statuses = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STATUS", help="running, waiting, completed, failed or canceled. Repeat it for any."
    ),
]
AgentName = Annotated[str | None, typer.Option(help="Only the Runs of this Agent or Workflow.")]
Session = Annotated[str | None, typer.Option(help="Only this session's Runs.")]
Labels = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="Only Runs with this label. Repeat it for all."),
]
Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only Runs that started since: 2h, or an ISO time."),
]
WaitingSince = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only what began to wait since: 2h, or an ISO time."),
]
ToolName = Annotated[str | None, typer.Option(help="Only calls of this tool.")]
After = Annotated[
    str | None, typer.Option(metavar="RUN_ID", help="The last Run of the page before.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Act on what the filter matches, without asking.")]


def check_ids_or_filter(ids: Sequence[str] | None, *filters: object) -> list[str]:
    """The ids, of which there are none if there is a filter."""
    if bool(ids) == any(it not in (None, []) for it in filters):
        raise typer.BadParameter("give either the ids of Runs, or a filter such as --label.")
    return list(ids or ())


def run_filter(
    status: list[str] | None,
    agent: str | None,
    session: str | None,
    label: list[str] | None,
    since: str | None,
) -> "Selection":
    from purra.operations.selection import read_selection

    return read_selection(
        statuses=status or (), agent=agent, session=session, labels=label or (), since=since
    )


def item_filter(
    tool: str | None,
    agent: str | None,
    session: str | None,
    label: list[str] | None,
    since: str | None,
    kind: list[str] | None = None,
) -> "ItemSelection":
    from purra.operations.pending_items import read_item_selection

    return read_item_selection(
        kinds=kind or (), tool=tool, agent=agent, session=session, labels=label or (), since=since
    )
