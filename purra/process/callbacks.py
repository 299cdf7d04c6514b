"""Calls the host's functions, each of which may be plain or async."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from purra.process import threads

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]


async def call(function: Callable[..., MaybeAsync[T]], /, *args: Any, **kwargs: Any) -> T:
    """Await an async function, or run a plain one in a thread so that it cannot block the loop."""
    if inspect.iscoroutinefunction(function):
        result: T = await function(*args, **kwargs)
        return result
    with await threads.Slot().acquire():
        thread = await threads.start(partial(function, *args, **kwargs))
        value = await thread.result()
    return await value if inspect.isawaitable(value) else value
