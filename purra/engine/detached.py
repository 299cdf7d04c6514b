"""Noticing that a cancelled async write may have left work running, such as a thread.

asyncio does not say what a cancelled wait leaves behind, so this goes by the names that the
interrupted functions use. A false alarm only leaves the write to a person.
"""

import asyncio
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType

from purra.core.errors import causes

# Cancelling a wait for any of these leaves its work running. The last is anyio's.
_DETACHING = {"to_thread", "run_in_executor", "wrap_future", "shield", "run_sync_in_worker_thread"}


def may_have_detached_work(error: BaseException) -> bool:
    """Whether a tool was cancelled, even by a timeout of its own, in code that detaches work."""
    errors = causes(error)
    frames: list[FrameType] = []
    seen: set[asyncio.Task[object]] = set()
    for raised in errors:  # which grows, as cancelled tasks are found
        for frame, _ in walk_tb(raised.__traceback__):
            frames.append(frame)
            # A TaskGroup, and `wait_for` on Python 3.11, do not pass on what their tasks raised.
            for task in set(_cancelled_tasks(frame)) - seen:
                seen.add(task)
                try:
                    task.result()
                except asyncio.CancelledError as cancellation:
                    errors.append(cancellation)
    was_cancelled = any(isinstance(it, asyncio.CancelledError) for it in errors)
    return was_cancelled and any(_DETACHING.intersection(it.f_code.co_names) for it in frames)


def _cancelled_tasks(frame: FrameType) -> Iterator[asyncio.Task[object]]:
    """Those in a function's variables, alone or in a list, tuple or set."""
    for value in frame.f_locals.values():
        for item in value if type(value) in (list, tuple, set) else [value]:
            # Not `isinstance`, which would wake a lazy proxy.
            if issubclass(type(item), asyncio.Task) and item.cancelled():
                yield item
