"""Runs a fuzzer: a module whose `target()` gives a function that tries one random input."""

import asyncio
import signal
import traceback
from collections import Counter
from importlib import import_module
from random import Random

from purra import PurraError

NAMES = ("streams", "platform", "plans", "journals", "workflows")
CPU_LIMIT_S = 2


def _raise_timeout(*_):
    raise TimeoutError("The input used too much CPU time.")


async def fuzz(name, seeds):
    """How often each outcome came, and the first seed and traceback of each distinct fault."""
    outcomes, faults = Counter(), {}
    before = signal.signal(signal.SIGVTALRM, _raise_timeout)
    try:
        async with import_module(f"tests.fuzz.{name}").target() as attempt:
            for seed in seeds:
                # A loop that never awaits is out of the reach of asyncio's timeout.
                signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S, CPU_LIMIT_S)
                try:
                    async with asyncio.timeout(4 * CPU_LIMIT_S):
                        outcomes[await attempt(Random(seed)) or "result"] += 1
                except PurraError as error:
                    outcomes[error.code] += 1
                except Exception as error:
                    outcomes["FAULT"] += 1
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    trace = "".join(traceback.format_exception(error, limit=-4))
                    where = type(error), frame.filename, frame.lineno
                    faults.setdefault(where, f"seed {seed}: {trace[-1500:]}")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    return outcomes, list(faults.values())
