"""Starting and stopping the server."""

import asyncio
import inspect
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.routing import Route, Router

from purra.core.values.errors import PurraError, invalid
from purra.faas.server.access import Guard
from purra.faas.server.invocation import Invocation
from purra.faas.server.registration import Registration
from purra.faas.server.registry import Registry, open_registry
from purra.faas.server.scheduler import Pool
from purra.models.http.endpoint import is_loopback

_ROOT = "/serverless/v1/functions"


async def serve(
    folder: str | os.PathLike[str] = ".",
    *,
    host: str = "127.0.0.1",
    port: int = 31180,
    token: str | None = None,
    max_instances: int = 16,
    idle_s: float = 300.0,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve until cancelled. `on_ready` is given HOST:PORT once connections are taken.

    `folder` keeps the deployments, and the code of those that have no `codePath`. With a `token`,
    every request needs it. Without one, `host` must be a loopback address.
    """
    home, token = Path(folder).absolute(), (token or "").strip()
    if not token and not is_loopback(host):
        raise invalid(
            f"Whoever reaches {host!r} could run code here, so that address needs a token. "
            "Set YR_JWT_TOKEN to a long random secret, for the server and for its clients."
        )
    if not os.path.isdir(home):
        raise invalid(f"There is no folder {home}.")
    if not (0 <= port <= 65535 and max_instances >= 1 and idle_s >= 0):
        raise invalid("The port must be 0 to 65535, instances 1 or more, idle seconds 0 or more.")
    with open_registry(home) as registry, _listen(host, port) as listener:
        pool = Pool(registry, home, max_instances, idle_s)
        routes = Router(list_routes(registry, pool, home))
        server = _Server(Guard(routes, loopback=is_loopback(host), token=token))
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        reaping = asyncio.create_task(pool.reap())
        try:
            if on_ready and inspect.isawaitable(told := on_ready(address)):
                await told
            await asyncio.shield(serving)
        finally:
            reaping.cancel()
            pool.close()  # first, so that calls in flight end with an error frame
            server.should_exit = True
            await serving


def list_routes(registry: Registry, pool: Pool, home: Path) -> list[Route]:
    invoke = Route(_ROOT + "/{urn}/invocations", Invocation(registry, pool), methods=["POST"])
    return [invoke, *Registration(registry, home).routes(_ROOT)]


class _Server(uvicorn.Server):
    def __init__(self, app: Guard) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http="h11",  # which caps the size of a request's headers
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that awaits `serve`."""
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the latter for a name that IDNA cannot encode
        message = f"Cannot listen on {host}:{port}: {error}. Choose another address or port."
        raise PurraError("address_unavailable", message) from None
    # Connections inherit it. asyncio would not set it on these, and small frames would lag.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
