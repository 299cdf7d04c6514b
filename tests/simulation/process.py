"""Simulated processes, and threads that take turns with the loop."""

import asyncio
import math
import threading
from contextvars import Context

from tests.simulation.loop import PROCESS

RealThread = threading.Thread

_THREAD_START_S = 0.0005


class Process:
    """While it is paused or dead, the loop sets its callbacks aside in `held`."""

    def __init__(self, loop, name, pid):
        self.loop, self.name, self.pid = loop, name, pid
        self.context = Context()
        self.context.run(PROCESS.set, self)
        self.began_at, self.release = loop.now, None
        self.frozen = False
        self.held = []
        self.clock_error_s = 0.0
        self.closed_at = self.died_at = math.inf
        # When its worker was cancelled a second time, which ends the grace of its writes.
        self.hurried_at = math.inf
        # Holding the tasks keeps the collector from running a dead process's `finally` blocks.
        self.tasks = {}
        self.threads = []

    @property
    def alive(self):
        return self.died_at == math.inf

    @property
    def open(self):
        """Whether it is alive, and has not been told to stop."""
        return self.alive and self.closed_at == math.inf

    def call_later(self, delay_s, function, *args):
        return self.loop.call_later(delay_s, function, *args, context=self.context.copy())

    def spawn(self, function, *args):
        """Run an async function in this process, as soon as the process can run anything."""
        self.call_later(0, lambda: self.loop.create_task(function(*args)))

    def adopt(self, task):
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)

    def pause(self):
        self.frozen = True

    def resume(self):
        if self.alive:
            self.thaw()

    def kill(self):
        self.frozen = True
        self.died_at = min(self.died_at, self.loop.now)

    def thaw(self):
        self.frozen = False
        self.loop.ready.extend(self.held)
        self.held.clear()


class Thread:
    """Stands for `threading.Thread`. The loop waits while it runs, so the two never race.

    Each turn is a callback of its process, so it stops when that is paused or killed.
    """

    _local = threading.local()

    def __init__(self, *, target, args=(), name=None, daemon=None):
        self._loop = asyncio.get_running_loop()
        self._process = self._loop.process
        self._real = RealThread(target=self._run, args=(target, args), name=name, daemon=True)
        self._its_turn, self._loops_turn = threading.Semaphore(0), threading.Semaphore(0)
        self.started_at = None

    @classmethod
    def current(cls):
        return cls._local.thread

    def start(self):
        self.started_at = self._loop.now
        self._process.threads.append(self)
        self._real.start()
        self._process.call_later(_THREAD_START_S, self._take_turn)

    def sleep(self, seconds):
        self._process.call_later(seconds, self._take_turn)
        self._loops_turn.release()
        self._its_turn.acquire()

    def _take_turn(self):
        self._its_turn.release()
        self._loops_turn.acquire()

    def _run(self, target, args):
        self._local.thread = self
        self._its_turn.acquire()
        try:
            target(*args)
        except BaseException as error:
            self._loop.call_exception_handler({"message": "A thread raised", "exception": error})
        finally:
            self._process.threads.remove(self)
            self._loops_turn.release()
