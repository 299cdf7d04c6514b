"""Calling the host's functions, each of which may be plain or async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from threading import Thread
from typing import Any, TypeAlias, TypeVar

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
    """On a daemon thread of its own. The pools of asyncio and anyio both wait for their threads at
    exit, so one tool that timed out and never returned would hang the process."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set_result, None)

    Thread(target=copy_context().run, args=[run], name="purra callback", daemon=True).start()
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        strays.get([]).append(ended)
        raise
    return outcome.result()
