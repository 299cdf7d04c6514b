"""The transports to an MCP server, and error messages that leave out its secrets."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import httpx2
from mcp.client.stdio import StdioServerParameters, get_default_environment, stdio_client
from mcp.client.streamable_http import streamable_http_client

from purra.core.values.errors import PurraError, describe, invalid
from purra.core.values.hosts import is_loopback
from purra.core.values.secrets import redact, secrets_in

_EVENT_BYTES = 16 * 2**20

# `mcp` starts a process group, but kills it only if its leader does not exit. This shell is the
# leader, and kills the group when the server exits, even if Purra was killed. The command is passed
# as arguments, never as shell text.
_LEADER = '(exec "$@"); kill -s KILL -- -$$'


class Server(ABC):
    def __init__(self, name: str, settings: Sequence[tuple[str, str]]) -> None:
        self.name = name
        self._secrets = secrets_in(settings)

    @abstractmethod
    def transport(self) -> AbstractAsyncContextManager[Any]: ...

    @abstractmethod
    def _remedy(self) -> str: ...

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, PurraError):
            return error.message
        if isinstance(error, TimeoutError):
            return "no answer within timeout_s"
        # Only the first line: pydantic then quotes the input, truncated, which defeats redaction.
        return self.redact(describe(error)).partition("\n")[0][:2000]

    def unreachable(self, error: BaseException) -> PurraError:
        message = f"The MCP server {self.name} did not list its tools ({self.explain(error)})."
        return PurraError("mcp_failed", f"{message} {self._remedy()}")


class StdioServer(Server):
    def __init__(self, command: str, args: Sequence[str], env: Mapping[str, str]) -> None:
        if isinstance(args, str) or not isinstance(args, Sequence):
            raise invalid("args must be a list of strings, one for each argument.")
        if not all(isinstance(word, str | os.PathLike) for word in (command, *args)):
            raise invalid("command and each of args must be a string or a path.")
        self._command, *self._args = map(os.fspath, (command, *args))
        self._env = _strings("env", env)
        # Only the first word, in case a whole command line with a token in it was passed.
        super().__init__(repr(os.path.basename(self._command.split(" ")[0])), [*env.items()])

    def transport(self) -> AbstractAsyncContextManager[Any]:
        command, args = self._command, self._args
        if not shutil.which(command, path=(get_default_environment() | self._env).get("PATH")):
            raise FileNotFoundError("there is no such program")
        if os.name == "posix":
            command, args = "/bin/sh", ["-c", _LEADER, "purra-mcp", command, *args]
        return stdio_client(StdioServerParameters(command=command, args=args, env=self._env))

    def _remedy(self) -> str:
        return "Check command, args and env, and what it wrote to stderr."


class HttpServer(Server):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            self._url = httpx2.URL(url)
        except (httpx2.InvalidURL, TypeError, ValueError):
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host or self._url.userinfo:
            raise invalid("url must be an http or https URL. Credentials go in headers.")
        self._headers = {key: value.strip() for key, value in _strings("headers", headers).items()}
        text = "".join(key + value for key, value in self._headers.items())
        if not (text.isascii() and text.isprintable()):
            raise invalid("headers must be printable ASCII text.")
        self._status = 0
        # Some services put the key in the path, so the name leaves the path out.
        name = f"{self._url.scheme}://{self._url.netloc.decode()}"
        super().__init__(name, [*self._headers.items(), *self._url.params.multi_items()])

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        self._status = 0
        client = httpx2.AsyncClient(
            headers=self._headers,
            timeout=httpx2.Timeout(30, read=None, pool=None),  # timeout_s bounds the rest
            trust_env=not is_loopback(self._url.host),
            event_hooks={"response": [self._record_status]},
        )
        transport = streamable_http_client(
            str(self._url),
            http_client=client,
            max_sse_event_size=_EVENT_BYTES,
            keep_open_on_network_error=True,  # or one failed request would end all the others
        )
        async with client, transport as streams:
            yield streams

    async def _record_status(self, response: httpx2.Response) -> None:
        """Record the HTTP status for error messages, since `mcp` leaves it out of its own."""
        if response.request.method == "POST":
            self._status = response.status_code

    def _remedy(self) -> str:
        status = f"It answered HTTP {self._status}. " if self._status >= 300 else ""
        return f"{status}Check url and headers, and that it is running."


def _strings(option: str, pairs: Mapping[str, str]) -> dict[str, str]:
    # The message quotes nothing, as any value may be a secret.
    if isinstance(pairs, Mapping) and all(isinstance(s, str) for s in (*pairs, *pairs.values())):
        return dict(pairs)
    raise invalid(f"{option} must be a mapping of strings to strings.")
