"""Noticing that a cancelled async write may have left work running, such as a thread.

asyncio does not say what a cancelled wait leaves behind, so this goes by the names that the
interrupted functions use. A false alarm only leaves the write to a person.
"""

import asyncio
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

from purra.core.errors import causes

# Cancelling a wait for any of these leaves its work running. The last is anyio's.
_DETACHING = {"to_thread", "run_in_executor", "wrap_future", "shield", "run_sync_in_worker_thread"}


def may_have_detached_work(error: BaseException) -> bool:
    """Whether a tool, or a task of its own, was cancelled in code that detaches work."""
    try:
        return _search(error)
    except Exception:  # the variables are the host's, and may be anything
        return True


def _search(error: BaseException) -> bool:
    """Judge each task's exception by itself, so that an unrelated cancellation raises no alarm."""
    errors = [error]
    seen_tasks: set[asyncio.Task[object]] = set()
    seen_errors: dict[int, BaseException] = {}
    while errors:
        # Fetching a task's cancellation chains it to the tool's own error, which has been judged.
        chain = [it for it in causes(errors.pop()) if id(it) not in seen_errors]
        seen_errors |= {id(it): it for it in chain}
        frames = [frame for raised in chain for frame, _ in walk_tb(raised.__traceback__)]
        was_cancelled = any(isinstance(it, asyncio.CancelledError) for it in chain)
        if was_cancelled and any(_DETACHING.intersection(it.f_code.co_names) for it in frames):
            return True
        for raised in chain:
            if isinstance(raised, BaseExceptionGroup):
                errors += raised.exceptions
        # A TaskGroup, and `wait_for` on Python 3.11, do not pass on how their tasks were cancelled.
        for task in {task for frame in frames for task in _ended_tasks(frame)} - seen_tasks:
            seen_tasks.add(task)
            if (failure := _failure(task)) is not None:
                errors.append(failure)
    return False


def _ended_tasks(frame: FrameType) -> Iterator[asyncio.Task[object]]:
    """Those in a function's variables, alone or in a built-in collection."""
    for value in tuple(frame.f_locals.values()):
        for item in _items(value):
            # Not `isinstance`, which would wake a lazy proxy.
            if issubclass(type(item), asyncio.Task) and item.done():
                yield item


def _items(value: Any) -> tuple[Any, ...]:
    """A copy, since another thread may be changing the collection."""
    if type(value) is dict:
        return (*value, *value.values())
    return tuple(value) if type(value) in (list, tuple, set) else (value,)


def _failure(task: asyncio.Task[object]) -> BaseException | None:
    try:
        return task.exception()
    except asyncio.CancelledError as cancellation:
        return cancellation
