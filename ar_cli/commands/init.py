"""`ar init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ar_cli.commands.options import Json
from ar_cli.commands.serve import DEFAULT_HOST, DEFAULT_PORT
from ar_cli.exits import command


def init(
    name: Annotated[str, typer.Argument(help="The folder to create. The function gets its name.")],
    json: Json = False,
) -> None:
    """Create a folder with a working agent, and the handler and spec to deploy it.

    No file is overwritten.
    """
    with command() as console:
        from purra.core.values.errors import invalid
        from purra.faas.scaffold import MODEL, write_project

        if not name:
            raise invalid("The name is empty. Give one, as in: ar init my-agent")
        folder = Path(name)
        urn = write_project(folder)
        if json:
            paths = {"agent": "agent.py", "handler": "handler.py", "spec": "spec.json"}
            written = {role: str(folder / file) for role, file in paths.items()}
            console.write_json(written | {"functionVersionUrn": urn})
            return
        agent, spec = (shlex.quote(str(folder / file)) for file in ("agent.py:agent", "spec.json"))
        server = f"--server {DEFAULT_HOST}:{DEFAULT_PORT}"
        console.write_lines(
            (
                f"Wrote agent.py, handler.py and spec.json in {folder}. Choose a model, and chat:",
                f"  export PURRA_MODEL={MODEL} OPENAI_API_KEY=...",
                f"  ar run {agent}",
                "Or run it as a function:",
                "  ar serve &",
                f"  ar deploy -s {spec} {server}",
                f"  ar exec --agent {urn} {server}",
            )
        )
