"""Replacing everything in the standard library that would make two plays of a seed differ."""

import gc
import logging
import os
import random
import threading
import time
from contextlib import ExitStack, contextmanager

import anyio

from purra.engine import gateway_health
from purra.process import threads
from tests.simulation import busy
from tests.simulation.loop import UNIX_START_S
from tests.simulation.process import Thread

# This loads anyio's backend now, or its threads could inherit from the simulated class for good.
anyio.run(anyio.sleep, 0)


class LogHandler(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self.emit = world.logged


@contextmanager
def patched(world):
    loop, log = world.loop, logging.getLogger("purra")
    replacements = [
        (time, "monotonic", loop.time),
        (time, "time", lambda: UNIX_START_S + loop.now + loop.process.clock_error_s),
        (os, "urandom", random.Random(f"urandom {world.seed}").randbytes),
        (os, "getpid", lambda: loop.process.pid),
        (threading, "Thread", Thread),
        (threads, "MOST_THREADS", world.scenario.most_threads),
        (gateway_health, "_by_gateway", {}),
        (gateway_health, "_swept_at", 0.0),
        (log, "handlers", [LogHandler(world)]),
        (log, "propagate", False),
        *busy.replacements(world),
    ]
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(random.setstate, random.getstate())
        random.seed(world.seed)
        # The collector runs finalizers at moments that depend on earlier histories.
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield
