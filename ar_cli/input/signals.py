"""The event loop of a command."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on a loop that every signal wakes.

    A plain loop sleeps through a Ctrl-C that lands on another thread, or just before it polls.
    Any one handler of its own gives it a wake-up pipe, which then serves all signals.
    """
    with asyncio.Runner() as runner:
        runner.get_loop().add_signal_handler(signal.SIGWINCH, lambda: None)
        return runner.run(main)
