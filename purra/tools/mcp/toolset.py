"""`McpTools`: those tools of an MCP server that the host has granted."""

import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, Self, get_args

from mcp import SessionNotFoundError

from purra.core.values.checks import check_choice, check_seconds, check_type
from purra.core.values.config import Policy
from purra.core.values.errors import PurraError, ToolError, invalid
from purra.tools.base import LEGAL_NAME, Tool, invalid_schema
from purra.tools.context import ToolContext
from purra.tools.mcp.connection import Connections, Listing
from purra.tools.mcp.listing import ListedTool
from purra.tools.mcp.results import as_text, parts_of
from purra.tools.mcp.schemas import parameters_of
from purra.tools.mcp.servers import HttpServer, Server, StdioServer

_PARTIAL_WRITE_NOTE = (
    "(The server reported this failure. Check what took effect before you try again.)"
)


class McpTools:
    """The tools of a Model Context Protocol (MCP) server. It needs the extra `mcp`.

    Make one with `stdio` or `http`, open it with `async with`, and use it as a list of tools.
    Opening raises `mcp_failed` if the server cannot be reached, and `unknown_tool` if it lacks a
    tool that you named. See `docs/mcp.md`.

    - `policies` maps the name of each tool that the model may use to its `Policy`.
    - `prefix` is put before each name that the model sees.
    - `timeout_s` limits each wait for the server.
    """

    def __init__(
        self, _server: Server, _policies: Mapping[str, Policy], _prefix: str, _timeout_s: float, /
    ) -> None:
        check_type("policies", _policies, Mapping, "a mapping of tool names to policies")
        for name, policy in _policies.items():
            check_type("A name in policies", name, str, "a string")
            check_choice(f"The policy of the tool {name!r}", policy, get_args(Policy))
        if not isinstance(_prefix, str) or not LEGAL_NAME.fullmatch(f"{_prefix}_"):
            raise invalid(f"prefix must be ASCII letters, digits, _ or -, not {_prefix!r:.80}.")
        check_seconds("timeout_s", _timeout_s)
        self._server = _server
        self._policies = dict(_policies)
        self._prefix = _prefix
        self._connections = Connections(_server, _timeout_s)
        self._tools: list[Tool] | None = None

    @classmethod
    def stdio(
        cls,
        command: str,
        args: Sequence[str] = (),
        *,
        policies: Mapping[str, Policy],
        env: Mapping[str, str] | None = None,
        prefix: str = "",
        timeout_s: float = 120.0,
    ) -> Self:
        """Use a server that runs as a subprocess, started with `command` and `args`.

        Its environment has only `env`, and a few basics such as PATH and HOME.
        """
        server = StdioServer(command, args, {} if env is None else env)
        return cls(server, policies, prefix, timeout_s)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        policies: Mapping[str, Policy],
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        timeout_s: float = 120.0,
    ) -> Self:
        """Use a server at `url`, over streamable HTTP. `headers` are sent with each request."""
        server = HttpServer(url, {} if headers is None else headers)
        return cls(server, policies, prefix, timeout_s)

    async def __aenter__(self) -> Self:
        self._connections.open()
        try:
            async with self._connections.checked() as (_, listing):
                self._tools = [self._grant(name, listing) for name in self._policies]
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Disconnect, and stop the subprocess if there is one. Any task may call it, repeatedly."""
        await self._connections.aclose()

    def __iter__(self) -> Iterator[Tool]:
        if self._tools is None:
            raise invalid("McpTools must be opened first: write `async with ... as tools`.")
        return iter(self._tools)

    def __repr__(self) -> str:
        return f"<McpTools of {self._server.name}>"

    def _grant(self, name: str, listing: Listing) -> Tool:
        if name not in listing:
            message = f"The MCP server {self._server.name} has no tool {name!r}. "
            offered = self._server.redact(repr(sorted(listing)))
            raise PurraError("unknown_tool", f"{message}Grant only what it has: {offered:.2000}")
        listed, *duplicates = listing[name]
        if any(other.schema != listed.schema for other in duplicates):
            message = f"The MCP server {self._server.name} has different tools named {name!r}."
            raise PurraError("invalid_schema", f"{message} Take that name out of policies.")

        # The odd name avoids a clash with an argument of the server's tool.
        async def call(_purra_context: ToolContext[Any], /, **arguments: Any) -> object:
            return await self._call(listed, _purra_context, arguments)

        return Tool(
            call,
            name=_legal_name(self._prefix + name),
            description=listed.description,
            parameters=self._parameters(listed),
            policy=self._policies[name],
        )

    def _parameters(self, listed: ListedTool) -> dict[str, Any]:
        if listed.is_dropped:
            raise invalid_schema(listed.name, "MCP forbids its use of x-mcp-header")
        try:
            return parameters_of(listed.schema)
        except ValueError as error:
            raise invalid_schema(listed.name, self._server.redact(str(error))[:2000]) from None

    async def _call(
        self, granted: ListedTool, context: ToolContext[Any], arguments: dict[str, Any]
    ) -> object:
        name, writes, sent = granted.name, self._policies[granted.name] != "read", False
        try:
            async with self._connections.checked() as (connection, listing):
                schemas = [listed.schema for listed in listing.get(name, [])]
                if not schemas or any(schema != granted.schema for schema in schemas):
                    raise ToolError("The MCP server has changed or removed this tool.")
                sent = True
                result = await connection.call(name, arguments, context)
        except Exception as error:
            # Not chained: the original may quote a secret, and the engine logs tracebacks.
            cause = self._server.explain(error)
            if not sent or isinstance(error, SessionNotFoundError):
                raise ToolError(f"The call was not made. {cause}") from None
            message = f"The MCP server {self._server.name} gave no result: {cause}"
            raise (PurraError("mcp_failed", message) if writes else ToolError(message)) from None
        parts = parts_of(result)
        if result.is_error:
            lines = map(as_text, parts)
            text = self._server.redact("\n".join(lines)) or "The tool failed."
            raise ToolError(f"{text}\n{_PARTIAL_WRITE_NOTE}" if writes else text)
        texts = [part for part in parts if isinstance(part, str)]
        return "\n".join(texts) if len(texts) == len(parts) else parts


def _legal_name(name: str) -> str:
    """Make a name that providers accept. It does not depend on other tools, so it is stable."""
    if LEGAL_NAME.fullmatch(name):
        return name
    digest = sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name):.55}_{digest}"
