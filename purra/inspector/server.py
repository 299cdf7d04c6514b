"""Serves the pages on a loopback port, behind their guard."""

import asyncio
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from purra.core.values.errors import PurraError, invalid
from purra.inspector.access import Guard
from purra.inspector.acting import driving
from purra.inspector.app import create_app
from purra.inspector.site import Site
from purra.operations.loading import check_is_not_empty, without_creating
from purra.operations.lookup import location_of
from purra.repositories import RunRepository, open_repository
from purra.runner import Runner
from purra.serving.listening import Server, listen

_HOST, _USUAL_PORT = "127.0.0.1", 31190


async def serve(
    db: str | None,
    target: Runner[Any] | None,
    *,
    port: int | None,
    token: str | None,
    read_only: bool,
    by: str | None,
    on_ready: Callable[[str], object],
) -> None:
    """Serve until cancelled. `on_ready` is given the address, with the token in it.

    With no `db`, the store is the target's own. When cancelled, it hands back the Runs it drives.
    """
    if token is not None and not re.fullmatch(r"[A-Za-z0-9_-]{20,200}", token):
        raise invalid("PURRA_UI_TOKEN must be 20 to 200 random letters, digits, - or _.")
    token = token or secrets.token_urlsafe(24)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(port))
        port = listener.getsockname()[1]
        repository = await stack.enter_async_context(_open_store(db, target, read_only))
        runner = None
        if target and not read_only:
            runner = await stack.enter_async_context(target.replace(repository=repository))
            await driving.resume_own_runs(runner)
        name = location_of(repository) or type(repository).__name__
        site = Site(
            repository=repository, target=runner, read_only=read_only, by=by, store_name=name
        )
        server = Server(Guard(create_app(site), token=token, port=port, read_only=read_only))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            on_ready(f"http://{_HOST}:{port}/?token={token}")
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(PurraError):  # most likely, another `ar ui` has it
            return listen(_HOST, _USUAL_PORT)
    return listen(_HOST, port or 0)


@asynccontextmanager
async def _open_store(
    db: str | None, target: Runner[Any] | None, read_only: bool
) -> AsyncIterator[RunRepository]:
    """Open the store without migrating it. A missing one is created only if there is a target."""
    if db is not None:
        usual, existing = open_repository(db), open_repository(db, create=False)
    elif target is None:
        raise invalid("Name a store with --db or PURRA_DB, or give a TARGET.")
    else:
        usual, reopened = target.repository, without_creating(target.repository)
        # The host's own class is used as it is, unless that could change a store that must not.
        if reopened is None or (type(reopened) is not type(usual) and not read_only):
            yield usual
            return
        existing = reopened
    async with AsyncExitStack() as stack:
        try:
            check_is_not_empty(existing)
            repository = await stack.enter_async_context(existing)
        except PurraError as error:
            await existing.aclose()
            if error.code != "store_missing" or target is None or read_only:
                raise
            repository = await stack.enter_async_context(usual)
        yield repository
