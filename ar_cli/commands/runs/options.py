"""The options that several subcommands of `ar runs` take."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import one_value

if TYPE_CHECKING:
    from purra.operations.pending_items import ItemSelection
    from purra.operations.selection import Selection

Statuses = Annotated[
    list[str] | None,
    typer.Option(
        metavar="STATUS",
        help="Only Runs with this status: running, waiting, completed, failed or canceled. "
        "Repeat it to match any of several.",
    ),
]
# An option that takes one value is a list too, so that `one_value` can see that it was repeated.
AgentName = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only the Runs of this Agent or Workflow.")
]
Session = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this session's Runs.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="Only Runs with this label. Repeat it to require several."
    ),
]
Since = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WHEN", help="Only Runs started since WHEN: an age like 2h, or an ISO time."
    ),
]
WaitingSince = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WHEN",
        help="Only calls that began to wait since WHEN: an age like 2h, or an ISO time.",
    ),
]
ToolName = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only calls of this tool.")
]
After = Annotated[
    str | None,
    typer.Option(metavar="RUN_ID", help="Start after this Run, the last of the previous page."),
]


def check_ids_or_filter(ids: Sequence[str] | None, *filters: object) -> list[str]:
    """Require either ids or a filter, but not both. Returns the ids."""
    if bool(ids) == any(it not in (None, []) for it in filters):
        raise typer.BadParameter("give either the ids of Runs, or a filter such as --label.")
    return list(ids or ())


def run_filter(
    status: list[str] | None,
    agent: list[str] | None,
    session: list[str] | None,
    label: list[str] | None,
    since: list[str] | None,
    *,
    only_reads: bool = False,
) -> "Selection":
    from purra.operations.selection import read_selection

    one = partial(one_value, only_reads=only_reads)
    return read_selection(
        statuses=status or (),
        agent=one("--agent", agent),
        session=one("--session", session),
        labels=label or (),
        since=one("--since", since),
    )


def item_filter(
    tool: list[str] | None,
    agent: list[str] | None,
    session: list[str] | None,
    label: list[str] | None,
    since: list[str] | None,
    kind: list[str] | None = None,
    *,
    only_reads: bool = False,
) -> "ItemSelection":
    from purra.operations.pending_items import read_item_selection

    one = partial(one_value, only_reads=only_reads)
    return read_item_selection(
        kinds=kind or (),
        tool=one("--tool", tool),
        agent=one("--agent", agent),
        session=one("--session", session),
        labels=label or (),
        since=one("--since", since),
    )
