"""The actions in flight for one tree, and the facts that they report."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from threading import get_ident
from typing import Any

from purra.core.journal.private_events import RunInterrupted, RunStopping
from purra.core.journal.public_events import Payload
from purra.core.values.errors import describe
from purra.engine.signal import Signal

# A source that never awaits must still let its events be committed and seen.
_MOST_UNCOMMITTED = 1024

Fact = tuple[str, Payload]
Action = Callable[["Job"], Awaitable[list[Payload]]]
OnError = Callable[[BaseException], list[Payload]]
OnHalt = Callable[[], list[Payload]]


class Job:
    """One action. It reports through `post`, and gives its last facts as its result.

    If it is halted instead, its last facts come from `on_halt`. `is_writing` says whether it is
    a write that has begun.
    """

    __slots__ = ("_jobs", "abandoned", "halted", "is_writing", "on_halt", "run_id", "task")
    task: asyncio.Task[None]

    def __init__(
        self, jobs: "Jobs", run_id: str, on_halt: OnHalt, is_writing: Callable[[], bool]
    ) -> None:
        self._jobs, self.run_id = jobs, run_id
        self.on_halt, self.is_writing = on_halt, is_writing
        self.halted = self.abandoned = False

    def post(self, event: Payload) -> bool:
        """Queue an event for the next commit. If True, await `drained` before the next."""
        return not self.abandoned and self._jobs.post(self.run_id, event)

    def post_from_anywhere(self, event: Payload) -> bool:
        """As `post`, for host code, which may be on another thread."""
        if get_ident() == self._jobs.thread:
            return self.post(event)
        self.task.get_loop().call_soon_threadsafe(self.post, event)
        return False

    async def drained(self) -> None:
        if event := self._jobs.drained:
            await event.wait()

    def halt(self) -> None:
        self.halted = True
        self.task.cancel()


class Jobs:
    def __init__(self, wake: Signal) -> None:
        self._wake = wake
        self.thread = get_ident()
        self._facts: list[Fact] = []
        self._jobs: dict[Job, None] = {}  # a set that keeps its order
        self._halting: dict[str, asyncio.Task[None]] = {}
        self.drained: asyncio.Event | None = None

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._facts) and all(t.done() for t in self._halting.values())

    def post(self, run_id: str, event: Payload) -> bool:
        self._facts.append((run_id, event))
        self._wake.set()
        if len(self._facts) < _MOST_UNCOMMITTED:
            return False
        self.drained = self.drained or asyncio.Event()
        return True

    def take(self) -> list[Fact]:
        facts, self._facts = self._facts, []
        if self.drained:
            self.drained.set()
            self.drained = None
        return facts

    def start(
        self,
        run_id: str,
        action: Action,
        on_error: OnError,
        *,
        context: Context | None,
        on_halt: OnHalt = list,
        is_writing: Callable[[], bool] = lambda: False,
    ) -> None:
        job = Job(self, run_id, on_halt, is_writing)
        self._jobs[job] = None  # first, since an eager task may end before `create_task` returns
        job.task = asyncio.create_task(
            self._run(job, action, on_error), name="purra job", context=context
        )

    async def _run(self, job: Job, action: Action, on_error: OnError) -> None:
        job.task = asyncio.current_task()  # type: ignore[assignment]
        try:
            events = await action(job)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            # Any other CancelledError is the action's own, and a failure like any other.
            events = job.on_halt() if job.halted else _explain(on_error, error)
        self._finish(job, events)

    def _finish(self, job: Job, events: list[Payload]) -> None:
        for event in events:
            job.post(event)
        job.abandoned = True
        self._jobs.pop(job, None)
        self._wake.set()

    def halt(self, run_id: str, grace_s: float) -> None:
        """Stop a Run's jobs, then report `run.interrupted`. A begun write gets time to end."""
        if run_id not in self._halting:
            jobs = [job for job in self._jobs if job.run_id == run_id]
            for job in jobs:
                if not job.is_writing():
                    job.halt()
            self._halting[run_id] = asyncio.create_task(self._halt(run_id, jobs, grace_s))

    async def _halt(self, run_id: str, jobs: list[Job], grace_s: float) -> None:
        await _settle([job.task for job in jobs], grace_s)
        await self._abandon([job for job in jobs if job in self._jobs], grace_s)
        self.post(run_id, RunInterrupted())

    async def _abandon(self, jobs: list[Job], grace_s: float) -> None:
        """Cancel jobs, and give up on any that will not stop, or never started."""
        for job in jobs:
            job.halt()
        await _settle([job.task for job in jobs], max(grace_s, 0.1))
        for job in jobs:
            if job in self._jobs:
                self._finish(job, job.on_halt())

    @property
    def only_writing(self) -> bool:
        return bool(self._jobs) and all(job.is_writing() for job in self._jobs)

    async def aclose(self, grace_s: float) -> None:
        """Leave no task behind."""
        if self._jobs or self._halting:
            for task in self._halting.values():
                task.cancel()
            await self._abandon(list(self._jobs), grace_s)
            await _settle(self._halting.values(), None)


def _explain(on_error: OnError, error: BaseException) -> list[Payload]:
    try:
        return on_error(error)
    except Exception as fault:  # a job that reported nothing would hang its Run
        return [RunStopping("internal_error", "Please report this fault.", detail=describe(fault))]


async def _settle(tasks: Iterable[asyncio.Task[Any]], timeout_s: float | None) -> None:
    if running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running, timeout=timeout_s)
