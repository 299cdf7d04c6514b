"""`ar serve`."""

from typing import Annotated

import typer

from ar_cli.commands.options import Json
from ar_cli.exits import command

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 31180


def serve(
    host: Annotated[
        str,
        typer.Option(
            help="The address to listen on. Unless it is loopback, set a token in YR_JWT_TOKEN."
        ),
    ] = DEFAULT_HOST,
    port: Annotated[int, typer.Option(help="The port, or 0 for any free one.")] = DEFAULT_PORT,
    folder: Annotated[
        str,
        typer.Option(
            "--dir",
            metavar="PATH",
            help="The folder for deployments, and for the code of a spec with no codePath.",
        ),
    ] = ".",
    max_instances: Annotated[int, typer.Option(help="Maximum number of handler processes.")] = 16,
    idle: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long an unused instance is kept.")
    ] = 300,
    reload: Annotated[
        bool, typer.Option("--reload", help="Load a function again when its Python files change.")
    ] = False,
    json: Json = False,
) -> None:
    """Run functions on this machine, for ar deploy and ar exec, with no cluster."""
    with command() as console:
        from ar_cli.actions.server import run_server

        run_server(
            console,
            folder,
            as_json=json,
            host=host,
            port=port,
            max_instances=max_instances,
            idle_s=idle,
            reload=reload,
        )
