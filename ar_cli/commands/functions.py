"""`ar deploy` and `ar exec`, the commands for functions on openYuanrong."""

from enum import StrEnum
from typing import Annotated

import typer

from ar_cli.exits import Exit, command

Server = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="Or a full URL. The token comes from YR_JWT_TOKEN."),
]
ConnectTimeout = Annotated[float, typer.Option(metavar="S", help="Seconds to wait to connect.")]
IdleTimeout = Annotated[float, typer.Option(metavar="S", help="Seconds of silence to allow.")]


class Style(StrEnum):
    RAW = "raw"
    TEXT = "text"


def deploy(
    spec: Annotated[
        str, typer.Option("-s", "--spec", metavar="SPEC", help="Inline JSON, or a JSON file.")
    ],
    server: Server,
    update: Annotated[bool, typer.Option("--update", help="Redeploy it if it exists.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print the URN alone.")] = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 60,
    max_spec_bytes: Annotated[int, typer.Option(min=1, max=2**30, metavar="N")] = 2**20,
) -> None:
    """Register a function with openYuanrong.

    Exit codes: 0 success, 1 server failure, 2 usage, 3 network.
    """
    with command() as console:
        import asyncio

        from purra import PurraError
        from purra.faas import FaasClient, read_spec

        client = FaasClient(server, connect_timeout_s=connect_timeout, idle_timeout_s=idle_timeout)
        try:
            function = read_spec(spec, max_bytes=max_spec_bytes)
        except PurraError as error:  # even `limit_exceeded` is a usage error here
            console.error(error.code, error.message)
            raise SystemExit(Exit.USAGE) from None
        urn = asyncio.run(client.deploy(function, update=update))
        console.write_line(urn if quiet else f"Deployed. functionVersionUrn: {urn}")


def exec_(
    agent: Annotated[str, typer.Option(metavar="URN", help="The function, as deploy printed it.")],
    server: Server,
    session_ctx: Annotated[
        str | None, typer.Option(metavar="C", help="The conversation. A chat makes one up.")
    ] = None,
    session_id: Annotated[
        str | None, typer.Option(metavar="I", help="Keep the calls on one instance.")
    ] = None,
    session_ttl: Annotated[int, typer.Option(metavar="S", help="With --session-id.")] = 90,
    concurrency: Annotated[int, typer.Option(metavar="N", help="With --session-id.")] = 1,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="The body of one call. Leave it out to chat.")
    ] = None,
    output: Annotated[
        Style | None,
        typer.Option(help="Each payload on a line, or a chat. Default: text on a terminal."),
    ] = None,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 900,
) -> None:
    """Call a function on openYuanrong once, or chat with it.

    Exit codes: 0 success, 1 server failure, 2 usage, 3 network.
    """
    with command() as console:
        from ar_cli.actions.function_calls import FunctionCaller
        from purra.faas import FaasClient

        client = FaasClient(server, connect_timeout_s=connect_timeout, idle_timeout_s=idle_timeout)
        caller = FunctionCaller(
            client,
            agent,
            console,
            as_text=output is Style.TEXT if output else console.is_terminal,
            session_ctx=session_ctx,
            session_id=session_id,
            session_ttl=session_ttl,
            concurrency=concurrency,
        )
        raise SystemExit(caller.chat() if args is None else caller.call_once(args))
