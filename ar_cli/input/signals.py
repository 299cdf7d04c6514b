"""Handling of Ctrl-C and SIGTERM in a command's event loop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but every signal wakes the event loop.

    A plain loop misses a Ctrl-C that is delivered to another thread, or just before the loop polls.
    Adding any signal handler to the loop makes it set a wakeup fd, which then serves all signals.
    """
    with asyncio.Runner() as runner:
        runner.get_loop().add_signal_handler(signal.SIGWINCH, lambda: None)
        return runner.run(main)


@contextmanager
def cancel_on_interrupt(announce: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Within this block, one Ctrl-C cancels the current task and a second ends the process.

    `asyncio.run` does this only for the first Ctrl-C, and a chat continues after each one.
    `announce` is called first, for a task that takes a while to stop.
    """
    task = asyncio.current_task()
    assert task is not None

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        task.get_loop().call_soon_threadsafe(announce)
        task.get_loop().call_soon_threadsafe(task.cancel)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        task.uncancel()


def stop_signal() -> asyncio.Future[int]:
    """A future for the number of the first SIGTERM or SIGINT. A second signal ends the process."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[int] = loop.create_future()

    def on_signal(received: int, _: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set_result, received)

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    return stop
