"""An event loop whose clock jumps to the next timer, and whose callbacks belong to processes."""

import asyncio
from collections import deque
from contextvars import ContextVar, copy_context
from heapq import heappop, heappush
from itertools import count

PROCESS = ContextVar("process")

START_S = 1000.0
# The Unix time at which the loop's clock would read zero.
UNIX_START_S = 1_800_000_000
# Each callback takes a little time, since code may rely on a real clock never standing still.
STEP_S = 1e-6


class Stalled(Exception):
    """The loop ran out of steps, or of things to do."""


class Callback:
    """Stands for both `asyncio.Handle` and `asyncio.TimerHandle`."""

    __slots__ = ("args", "context", "due", "function", "process")

    def __init__(self, function, args, context, process, due):
        self.function, self.args, self.context = function, args, context
        self.process, self.due = process, due

    def cancel(self):
        self.function = self.args = None

    def cancelled(self):
        return self.function is None

    def when(self):
        return self.due


class Loop(asyncio.AbstractEventLoop):
    """`process` is the one whose callback is running. A callback belongs to its context's."""

    def __init__(self, on_error, eager=False):
        self.now = START_S
        self.process = None
        self.ready = deque()
        self._timers = []
        self._order = count()
        self._on_error = on_error
        self._factory = asyncio.eager_task_factory if eager else None

    def run(self, until, most_steps):
        """Run callbacks until the function `until` returns true."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while not until():
                self._queue_due_timers()
                most_steps -= len(self.ready)
                if most_steps < 0:
                    raise Stalled("it goes on without end")
                for _ in range(len(self.ready)):
                    self._call(self.ready.popleft())
        finally:
            asyncio._set_running_loop(outer)

    def _queue_due_timers(self):
        timers = self._timers
        if not self.ready:
            if not timers:
                raise Stalled("every task waits, and nothing will wake one")
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            self.ready.append(heappop(timers)[2])

    def _call(self, callback):
        if callback.function is None:
            return
        process = callback.process
        if process.frozen:
            process.held.append(callback)
            return
        self.process = process
        self.now += STEP_S
        try:
            callback.context.run(callback.function, *callback.args)
        except (Exception, asyncio.CancelledError) as error:
            self.call_exception_handler({"message": "A callback raised", "exception": error})

    def _callback(self, function, args, context, due):
        if context is None:
            context = copy_context()
        return Callback(function, args, context, context.get(PROCESS, self.process), due)

    # The rest is asyncio's interface.

    def time(self):
        return self.now

    def call_soon(self, function, *args, context=None):
        callback = self._callback(function, args, context, self.now)
        self.ready.append(callback)
        return callback

    # Threads take turns with the loop, so there is nothing to lock.
    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self.now + delay, function, *args, context=context)

    def call_at(self, when, function, *args, context=None):
        callback = self._callback(function, args, context, when)
        heappush(self._timers, (when, next(self._order), callback))
        return callback

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        if self._factory:
            task = self._factory(self, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=self, **options)
        self.process.adopt(task)
        return task

    def get_task_factory(self):
        return self._factory

    def set_task_factory(self, factory):
        self._factory = factory

    def call_exception_handler(self, context):
        self._on_error(context["message"], context.get("exception"))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
