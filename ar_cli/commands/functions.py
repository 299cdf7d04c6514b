"""`ar deploy`, `ar exec` and `ar functions`, the commands for functions on openYuanrong."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ar_cli.commands.options import Json
from ar_cli.exits import command

if TYPE_CHECKING:
    from purra.faas import FaasClient

functions = typer.Typer(no_args_is_help=True, help="List, show and delete deployed functions.")


class _Variables(list[str]):
    """Typer names them in an error with `str`, which for a plain list would be Python's syntax."""

    def __str__(self) -> str:
        return "' or '".join(self)


_SERVER_HELP = "The server's address, or a full URL. The token comes from YR_JWT_TOKEN."
Server = Annotated[str, typer.Option(envvar="PURRA_SERVER", metavar="HOST:PORT", help=_SERVER_HELP)]
# A cluster registers functions at one address, and invokes them at another.
MetaServer = Annotated[
    str,
    typer.Option(
        envvar=_Variables(["PURRA_META_SERVER", "PURRA_SERVER"]),
        metavar="HOST:PORT",
        help=f"{_SERVER_HELP} PURRA_META_SERVER overrides PURRA_SERVER.",
    ),
]
_NAME_HELP = "The function: shop, 0@agents@shop, or its URN."
Name = Annotated[str, typer.Argument(help=_NAME_HELP)]
ConnectTimeout = Annotated[float, typer.Option(metavar="S", help="Seconds to wait to connect.")]
IdleTimeout = Annotated[float, typer.Option(metavar="S", help="Seconds to wait for more data.")]
MaxBytes = Annotated[
    int, typer.Option(min=1, max=2**30, metavar="N", help="Refuse input larger than this.")
]


class Style(StrEnum):
    RAW = "raw"
    TEXT = "text"


def _client(server: str, connect_timeout: float, idle_timeout: float) -> "FaasClient":
    from purra.faas import FaasClient

    return FaasClient(server, connect_timeout_s=connect_timeout, idle_timeout_s=idle_timeout)


def deploy(
    spec: Annotated[
        str,
        typer.Option(
            "-s",
            "--spec",
            metavar="SPEC",
            help="The function's spec: inline JSON, a file, or - for stdin.",
        ),
    ],
    server: MetaServer,
    update: Annotated[
        bool, typer.Option("--update", help="Replace the function if it exists.")
    ] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only the URN.")] = False,
    json: Json = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 60,
    max_spec_bytes: MaxBytes = 2**20,
) -> None:
    """Register a function with openYuanrong.

    Exit codes: 0 success, 1 server failure, 2 usage, 3 network.
    """
    with command() as console:
        from ar_cli.actions.deployments import deploy_spec

        deploy_spec(
            console,
            _client(server, connect_timeout, idle_timeout),
            spec,
            max_bytes=max_spec_bytes,
            update=update,
            quiet=quiet,
            as_json=json,
        )


def exec_(
    agent: Annotated[str, typer.Option(metavar="NAME", help=_NAME_HELP)],
    server: Server,
    session_ctx: Annotated[
        str | None,
        typer.Option(
            metavar="C", help="The conversation's id. A chat generates one if you give none."
        ),
    ] = None,
    session_id: Annotated[
        str | None,
        typer.Option(metavar="I", help="Calls with the same id go to the same instance."),
    ] = None,
    session_ttl: Annotated[
        int,
        typer.Option(
            metavar="S", help="Seconds to keep the --session-id's instance while it is idle."
        ),
    ] = 90,
    concurrency: Annotated[
        int, typer.Option(metavar="N", help="Concurrent calls allowed for the --session-id.")
    ] = 1,
    args: Annotated[
        str | None,
        typer.Option(
            metavar="JSON",
            help="The body of one call: inline JSON, @FILE, or - for stdin. Leave it out to chat.",
        ),
    ] = None,
    output: Annotated[
        Style | None,
        typer.Option(
            help="Print each payload on a line (raw), or a readable chat (text). "
            "[default: text on a terminal, or else raw]"
        ),
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print each payload as one line of JSON.")
    ] = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Fail if the request did nothing, or its Run is unfinished."),
    ] = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 900,
    max_args_bytes: MaxBytes = 6 * 2**20,
) -> None:
    """Call a function on openYuanrong once, or chat with it.

    \b
    Send a Purra agent a message, and approve the call that it then waits for:
      ar exec --agent shop --session-ctx c1 --args '{"message": "Refund A1001"}'
      ar exec --agent shop --session-ctx c1 --args '{"message": "/approve"}'

    In a chat, each line is a message. Type /approve or /reject to decide on a waiting call, /cancel
    to stop the Run, or /help to list the commands.

    Exit codes: 0 success, 1 server failure, 2 usage, 3 network. With --strict, also 1 if the
    request did nothing or its Run was canceled, and 4 if the Run is left waiting or asleep.
    """
    with command() as console:
        from ar_cli.actions.function_calls import FunctionCaller, read_body

        client = _client(server, connect_timeout, idle_timeout)
        body = None if args is None else read_body(console, args, max_args_bytes)
        as_text = output is Style.TEXT if output else console.is_terminal
        caller = FunctionCaller(
            client,
            agent,
            console,
            server=server,
            style="json" if json else "text" if as_text else "raw",
            strict=strict,
            session_ctx=session_ctx,
            session_id=session_id,
            session_ttl=session_ttl,
            concurrency=concurrency,
        )
        raise SystemExit(caller.chat() if body is None else caller.call_once(body))


@functions.command("list")
def list_(
    server: MetaServer,
    json: Json = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 60,
) -> None:
    """List the server's functions."""
    with command() as console:
        from ar_cli.actions.deployments import list_functions

        list_functions(console, _client(server, connect_timeout, idle_timeout), as_json=json)


@functions.command()
def show(
    name: Name,
    server: MetaServer,
    json: Json = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 60,
) -> None:
    """Show a function's settings. Its environment's values and other secrets are masked."""
    with command() as console:
        from ar_cli.actions.deployments import show_function

        show_function(console, _client(server, connect_timeout, idle_timeout), name, as_json=json)


@functions.command()
def delete(
    name: Name,
    server: MetaServer,
    json: Json = False,
    connect_timeout: ConnectTimeout = 10,
    idle_timeout: IdleTimeout = 60,
) -> None:
    """Remove a function, with all its versions. Its code and its Runs stay."""
    with command() as console:
        from ar_cli.actions.deployments import delete_function

        delete_function(console, _client(server, connect_timeout, idle_timeout), name, as_json=json)
