"""Detects that a cancelled async write may have left work running, such as a thread.

This is a heuristic. asyncio does not say what a cancelled wait leaves behind, so it looks for names
such as `to_thread` in the functions that were interrupted, and in their cancelled tasks. It prefers
false alarms: those only leave a write to a person, while a miss could repeat the write.
"""

import asyncio
from collections.abc import Iterator
from itertools import islice
from traceback import walk_tb
from types import FrameType
from typing import Any

# Cancelling a wait for any of these leaves its work running. The last is anyio's.
_DETACHING = {"to_thread", "run_in_executor", "wrap_future", "shield", "run_sync_in_worker_thread"}
# The most items to look at in one collection, so that a large one does not stall the event loop.
_MOST_ITEMS = 1000


def may_have_detached_work(error: BaseException) -> bool:
    """Whether a tool, or a task of its own, was cancelled in code that detaches work."""
    try:
        return _search(error)
    except Exception:  # the variables are the host's, and may be anything
        return True


def _search(error: BaseException) -> bool:
    names: set[str] = set()
    tasks: set[asyncio.Task[object]] = set()
    seen: dict[int, BaseException] = {}
    errors: list[BaseException | None] = [error]
    while errors:
        if (raised := errors.pop()) is None or id(raised) in seen:
            continue
        seen[id(raised)] = raised
        errors += raised.__cause__, raised.__context__
        if isinstance(raised, BaseExceptionGroup):
            errors += raised.exceptions
        for frame, _ in walk_tb(raised.__traceback__):
            names.update(frame.f_code.co_names)
            # A TaskGroup, and `wait_for` on Python 3.11, do not pass on what their tasks raised.
            for task in set(_stopped_tasks(frame)) - tasks:
                tasks.add(task)
                names.update(_names_in(task))
                errors.append(_raised_by(task))
    was_cancelled = any(isinstance(it, asyncio.CancelledError) for it in seen.values())
    return was_cancelled and not _DETACHING.isdisjoint(names)


def _stopped_tasks(frame: FrameType) -> Iterator[asyncio.Task[object]]:
    """Those in a function's variables that have ended after a cancellation."""
    for value in tuple(frame.f_locals.values()):
        for item in _items(value):
            # Not `isinstance`, which would make a lazy proxy load its object.
            is_task = issubclass(type(item), asyncio.Task)
            if is_task and item.done() and (item.cancelled() or item.cancelling()):
                yield item


def _items(value: Any) -> tuple[Any, ...]:
    """A copy, since another thread may be changing the collection."""
    if type(value) is dict:
        return (*islice(value, _MOST_ITEMS), *islice(value.values(), _MOST_ITEMS))
    return tuple(islice(value, _MOST_ITEMS)) if type(value) in (list, tuple, set) else (value,)


def _names_in(task: asyncio.Task[object]) -> tuple[str, ...]:
    """A cancelled task that has been awaited has lost its traceback, but not its code."""
    code = getattr(task.get_coro(), "cr_code", None)
    return code.co_names if code else ()


def _raised_by(task: asyncio.Task[object]) -> BaseException | None:
    try:
        return task.exception()
    except asyncio.CancelledError as cancellation:
        return cancellation
