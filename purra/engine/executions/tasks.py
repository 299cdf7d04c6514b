"""Watches the asyncio tasks of one workflow's function, to tell when it can only wait.

They are ordinary tasks on the ordinary event loop, so `gather` and `TaskGroup` work as they are.
The loop runs callbacks in the order in which they were scheduled. So if the tasks are given their
results only when all of them are waiting, they do the same things in the same order each time.

The loop's task factory is ours only while one of these tasks is running, which is how we learn of
the tasks that it makes. They are never eager, whatever factory the host has set.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator
from typing import Any
from zlib import crc32

from purra.engine.executions.origins import Origin

# A result climbs through one directly nested `gather` or `shield` at each turn of the event loop,
# with no task running. The tasks are taken to be waiting after this many such turns.
_QUIET_TURNS = 12
# Guards against a function that polls with `asyncio.sleep(0)`.
_MOST_TURNS = 100_000

# What a task may not wait in, and the parameter that must be given for that to hold.
_REFUSED = {
    asyncio.sleep.__code__: None,
    asyncio.to_thread.__code__: None,
    asyncio.wait.__code__: "timeout",
    asyncio.wait_for.__code__: "timeout",
}
SOMETHING_ELSE = "something other than flow"


class Tasks:
    def __init__(self, run_id: str) -> None:
        self._loop = asyncio.get_running_loop()
        # Hashes must differ between Runs, since asyncio keeps all of a process's tasks in one set.
        self._run_hash = crc32(run_id.encode())
        self.main: asyncio.Task[Any] | None = None
        self._live: dict[_Watched, asyncio.Task[Any]] = {}
        self._running: _Watched | None = None
        self._failed: list[asyncio.Task[Any]] = []
        self._raised: list[BaseException] = []
        # A host that starts its event loop in an `except` block is handling this all the time.
        self._host_exception: BaseException | None = None
        # What one of them has awaited, if it should not have.
        self.foreign_wait: str | None = None
        # The future of the latest step. A function that waits on it alone is known to be waiting.
        self.latest_step: asyncio.Future[Any] | None = None
        self._may_run = self._is_alone = False
        self._last_awaited: object = None
        self._times_run = 0

    @property
    def is_inside(self) -> bool:
        """Whether the code that is running now belongs to one of these tasks."""
        return self._running is not None

    def current_origin(self, *, with_site: bool) -> Origin:
        assert self._running is not None
        origin = self._running.origin
        if (handling := sys.exception()) is not None and handling is not self._host_exception:
            origin = origin._replace(handling=handling)
        return origin.extended(Tasks._run.__code__) if with_site else origin

    def take_raised(self) -> list[BaseException]:
        """The exceptions that have ended tasks since the last call."""
        raised, self._raised = self._raised, []
        return raised

    @property
    def has_ended(self) -> bool:
        return self.main is not None and self.main.done()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Make the `main` task. Call `run_until_waiting` before the next `await`."""
        self.main = self._create(self._loop, coroutine)

    async def run_until_waiting(self) -> None:
        """Let the tasks run until they can only wait, or `main` has ended."""
        self._may_run, self._is_alone, quiet = True, len(self._live) == 1, 0
        try:
            for _ in range(_MOST_TURNS):
                times_run = self._times_run
                await asyncio.sleep(0)
                quiet = quiet + 1 if self._times_run == times_run else 0
                if self.has_ended or self._waits_alone or quiet == _QUIET_TURNS:
                    return
            self.foreign_wait = self.foreign_wait or "asyncio.sleep"
        finally:
            self._may_run = False

    async def aclose(self) -> None:
        """Cancel them, and again if their cleanup waits for anything. Some may refuse to end."""
        if not self.has_ended:  # so it may yet await these, after a replay
            for task in self._failed:
                _ignore_outcome(task)
        for _ in range(_QUIET_TURNS):
            if not self._live:
                return
            for task in self._live.values():
                task.cancel()
                task.add_done_callback(_ignore_outcome)
            await asyncio.sleep(0)

    @property
    def _waits_alone(self) -> bool:
        step = self.latest_step
        return (
            self._is_alone and step is not None and step is self._last_awaited and not step.done()
        )

    def _create(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
    ) -> asyncio.Task[Any]:
        origin = Origin()
        if maker := self._running:
            # Only the maker's own tasks count, so that a retry seldom changes the branch.
            maker.tasks_made += 1
            origin = self.current_origin(with_site=True).of_task(maker.tasks_made)
        watched = _Watched(coroutine, origin, self._run)
        options.pop("eager_start", None)
        task = self._live[watched] = _OrderedTask(
            watched, crc32(repr(origin.branch).encode(), self._run_hash), loop, options
        )
        self._is_alone = False
        return task

    def _run(self, watched: "_Watched", resume: Callable[[Any], Any], given: object) -> Any:
        """Run one task as far as its next `await`."""
        self._times_run += 1
        is_too_late = self.has_ended
        if not (self._may_run or is_too_late):  # so a timer, a socket or a thread has woken it
            self.foreign_wait = self.foreign_wait or SOMETHING_ELSE
        loop, factory = self._loop, self._loop.get_task_factory()
        loop.set_task_factory(self._create)
        self._running, self._host_exception = watched, sys.exception()
        try:
            awaited = self._last_awaited = resume(given)
        except BaseException as error:
            if (task := self._live.pop(watched, None)) and not isinstance(error, StopIteration):
                self._failed.append(task)
                self._raised.append(error)
            if isinstance(error, SystemExit):  # which would stop the event loop
                raise RuntimeError("it called sys.exit") from error
            raise
        finally:
            self._running = None
            loop.set_task_factory(factory)
        if awaited is not None and not is_too_late:  # `asyncio.sleep(0)` gives None, and is safe
            self.foreign_wait = self.foreign_wait or _refused_wait(watched.coroutine)
        return awaited


class _OrderedTask(asyncio.Task[Any]):
    """It has the same hash in each replay, and so the same place in a set.

    `asyncio.wait` returns sets of tasks, and a `TaskGroup` cancels its tasks in the order of one.
    """

    def __init__(
        self, watched: "_Watched", hash: int, loop: asyncio.AbstractEventLoop, options: Any
    ) -> None:
        self._fixed_hash = hash
        super().__init__(watched, loop=loop, **options)

    def __hash__(self) -> int:
        return self._fixed_hash


class _Watched(Coroutine[Any, Any, Any]):
    """A task's coroutine, which is resumed through `run`."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], origin: Origin, run: Callable[..., Any]
    ) -> None:
        self.coroutine, self.origin, self._run = coroutine, origin, run
        self.tasks_made = 0

    def send(self, value: object, /) -> Any:
        return self._run(self, self.coroutine.send, value)

    def throw(self, error: Any, /, *_: Any) -> Any:
        return self._run(self, self.coroutine.throw, error)

    def close(self) -> None:
        self.coroutine.close()

    def __getattr__(self, name: str) -> Any:
        """Debuggers and anyio read the state of a task's coroutine."""
        return getattr(self.coroutine, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("Await the task, and not its coroutine.")


def _refused_wait(coroutine: object) -> str | None:
    """The name of the function of asyncio that it waits in, if that needs a clock or a thread."""
    while (code := getattr(coroutine, "cr_code", None)) is not None:
        if code in _REFUSED:
            parameter = _REFUSED[code]
            if parameter is None:
                return f"asyncio.{code.co_name}"
            if coroutine.cr_frame.f_locals.get(parameter) is not None:  # type: ignore[attr-defined]
                return f"asyncio.{code.co_name} with a timeout"
        coroutine = coroutine.cr_await  # type: ignore[attr-defined]
    return None


def _ignore_outcome(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()  # so that asyncio does not log it
