"""The arguments and options that several commands take."""

from typing import Annotated

import typer

Target = Annotated[
    str, typer.Argument(help="The Agent or Workflow: module:agent or file.py:agent.")
]
RunId = Annotated[str, typer.Argument(help="The Run's id, or a unique prefix of it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Who is acting, for the Run's journal. [default: your login]"
    ),
]
AgentDb = Annotated[
    str | None,
    typer.Option(
        envvar="PURRA_DB",
        metavar="STORE",
        help="The SQLite file or postgresql:// URL to keep the Runs in, created if necessary. "
        "[default: the target's own store]",
    ),
]
ExistingAgentDb = Annotated[
    str | None,
    typer.Option(
        envvar="PURRA_DB",
        metavar="STORE",
        help="An existing SQLite file or postgresql:// URL. [default: the target's own store]",
    ),
]
Db = Annotated[
    str,
    typer.Option(
        envvar="PURRA_DB", metavar="STORE", help="An existing SQLite file or postgresql:// URL."
    ),
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def one_value(option: str, values: list[str] | None, *, only_reads: bool = False) -> str | None:
    """Differing values are refused, unless the command `only_reads`: then the last one counts."""
    from purra.core.values.errors import invalid

    if values and len(set(values)) > 1:
        if not only_reads:
            raise invalid(f"{option} takes one value, so nothing was changed. Give it once.")
        typer.echo(f"warning: {option} takes one value, so only the last counts.", err=True)
    return values[-1] if values else None
