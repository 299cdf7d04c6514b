"""The arguments and options that several commands take."""

from enum import StrEnum
from typing import Annotated

import typer

from ar_cli.output.run_views import Output


class Planning(StrEnum):
    AUTO = "auto"
    REACTIVE = "reactive"
    PLANNED = "planned"


Target = Annotated[str, typer.Argument(help="The Agent: module:agent or file.py:agent.")]
RunId = Annotated[str, typer.Argument(help="The Run's id, or a unique prefix of it.")]
AgentDb = Annotated[
    str | None,
    typer.Option(
        envvar="PURRA_DB", metavar="STORE", help="Keep the Runs in this file or postgresql:// URL."
    ),
]
Format = Annotated[
    Output, typer.Option(help="The answer as text, or each public event as a line of JSON.")
]
