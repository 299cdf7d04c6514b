"""The arguments and options that several commands take."""

from typing import Annotated

import typer

Target = Annotated[
    str, typer.Argument(help="The Agent or Workflow: module:agent or file.py:agent.")
]
RunId = Annotated[str, typer.Argument(help="The Run's id, or a unique prefix of it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides. [default: your login]")]
AgentDb = Annotated[
    str | None,
    typer.Option(
        envvar="PURRA_DB", metavar="STORE", help="Keep the Runs in this file or postgresql:// URL."
    ),
]
