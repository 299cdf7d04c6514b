"""Calling the host's functions, each of which may be plain or async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import anyio

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]

# A thread cannot be cancelled. Whoever sets this list is given a future for each thread that
# outlives its caller, which resolves when that thread ends.
strays: ContextVar[list[asyncio.Future[None]]] = ContextVar("strays")


async def call(function: Callable[..., MaybeAsync[T]], /, *args: Any, **kwargs: Any) -> T:
    """Await an async function, or run a plain one in a thread, so that it blocks nothing."""
    if inspect.iscoroutinefunction(function):
        result: T = await function(*args, **kwargs)
        return result
    value = await _in_thread(lambda: function(*args, **kwargs))
    return await value if inspect.isawaitable(value) else value


async def _in_thread(function: Callable[[], T]) -> T:
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    tickets = [None]  # taken by the thread as it starts, or by the caller as it gives up

    def run() -> T:
        tickets.pop()
        try:
            return function()
        finally:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set_result, None)

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
    except asyncio.CancelledError:
        try:
            tickets.pop()
        except IndexError:
            strays.get([]).append(ended)
        raise
