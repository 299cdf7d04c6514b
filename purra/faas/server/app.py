"""Builds the ASGI app, and serves it with uvicorn."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from pathlib import Path

from starlette.routing import Route, Router

from purra.core.values.errors import invalid
from purra.core.values.hosts import is_loopback
from purra.faas.names import FUNCTIONS_PATH
from purra.faas.server.access import AccessControl
from purra.faas.server.invocation import InvocationRoute
from purra.faas.server.registration import RegistrationRoutes
from purra.faas.server.registry import Registry, open_registry
from purra.faas.server.scheduler import InstanceScheduler
from purra.serving.listening import Server, listen


async def serve(
    folder: str | os.PathLike[str] = ".",
    *,
    host: str = "127.0.0.1",
    port: int = 31180,
    token: str | None = None,
    max_instances: int = 16,
    idle_s: float = 300.0,
    on_ready: Callable[[str], object] | None = None,
    reload: bool = False,
) -> None:
    """Run the local function server, as `ar serve` does, until it is cancelled.

    When cancelled, it waits for the functions' pre-stop hooks, unless it is cancelled again. Raises
    `address_unavailable` or `folder_in_use` if it cannot start. See `docs/serve.md`.

    - `folder` holds the deployments, and the code of those that have no `codePath`.
    - `token` is required of every request. Without one, `host` must be a loopback address.
    - `max_instances` limits the function processes, and one that is idle for `idle_s` is stopped.
    - `on_ready` is called with HOST:PORT once the server is listening.
    - `reload=True` reloads a function when a Python file in its folder changes.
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
    with open_registry(home) as registry, listen(host, port) as listener:
        scheduler = InstanceScheduler(registry, home, max_instances, idle_s)
        routes = Router(list_routes(registry, scheduler, home))
        server = Server(AccessControl(routes, loopback=is_loopback(host), token=token))
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        sweeping = asyncio.create_task(scheduler.sweep_periodically())
        try:
            async with _reloading(registry, scheduler, home) if reload else nullcontext():
                if on_ready and inspect.isawaitable(result := on_ready(address)):
                    await result
                await asyncio.shield(serving)
        finally:
            sweeping.cancel()
            try:
                await scheduler.close()  # first, so that calls in flight end with an error frame
            finally:
                server.should_exit = True
                await serving


@asynccontextmanager
async def _reloading(
    registry: Registry, scheduler: InstanceScheduler, home: Path
) -> AsyncIterator[None]:
    from purra.faas.server.reloader import Reloader

    async with aclosing(Reloader(registry, scheduler, home)) as reloader:
        scheduler.on_load = reloader.watch
        for function in registry.functions.values():
            reloader.watch(function.spec)
        yield


def list_routes(registry: Registry, scheduler: InstanceScheduler, home: Path) -> list[Route]:
    invoke = Route(
        FUNCTIONS_PATH + "/{urn}/invocations",
        InvocationRoute(registry, scheduler),
        methods=["POST"],
    )
    return [invoke, *RegistrationRoutes(registry, scheduler, home).routes(FUNCTIONS_PATH)]
