"""The actions in flight for one tree, and the facts that they report."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from threading import get_ident
from typing import Any

from purra.core.errors import describe
from purra.core.payloads import Payload
from purra.core.records import RunInterrupted, RunStopping
from purra.engine.signal import Signal

# A source that never awaits must still let its events be committed and seen.
_MOST_UNCOMMITTED = 1024

Fact = tuple[str, Payload]


class Job:
    """One action. It reports through `post`, and gives its last facts as its result."""

    __slots__ = ("_jobs", "abandoned", "halted", "run_id", "task", "writes")
    task: asyncio.Task[None]

    def __init__(self, jobs: "Jobs", run_id: str, writes: bool) -> None:
        self._jobs, self.run_id, self.writes = jobs, run_id, writes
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


Action = Callable[[Job], Awaitable[list[Payload]]]
OnError = Callable[[BaseException], list[Payload]]


class Jobs:
    def __init__(self, wake: Signal) -> None:
        self._wake = wake
        self.thread = get_ident()
        self._facts: list[Fact] = []
        self._jobs: set[Job] = set()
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
        context: Context | None,
        *,
        writes: bool = False,
    ) -> None:
        job = Job(self, run_id, writes)
        job.task = asyncio.create_task(
            self._run(job, action, on_error), name="purra job", context=context
        )
        self._jobs.add(job)

    async def _run(self, job: Job, action: Action, on_error: OnError) -> None:
        try:
            events = await action(job)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Any other CancelledError is the action's own, and a failure like any other.
            events = [] if job.halted else _explain(on_error, error)
        for event in events:
            job.post(event)
        job.abandoned = True
        self._jobs.discard(job)
        self._wake.set()

    def halt(self, run_id: str, grace_s: float) -> None:
        """Stop a Run's jobs, then report `run.interrupted`. A write first gets time to end."""
        if run_id not in self._halting:
            jobs = [job for job in self._jobs if job.run_id == run_id]
            self._halting[run_id] = asyncio.create_task(self._halt(run_id, jobs, grace_s))

    async def _halt(self, run_id: str, jobs: list[Job], grace_s: float) -> None:
        for job in jobs:
            if not job.writes:
                job.halt()
        await _settle([job.task for job in jobs], grace_s)
        await self._abandon([job for job in jobs if job in self._jobs], grace_s)
        self.post(run_id, RunInterrupted())

    async def _abandon(self, jobs: list[Job], grace_s: float) -> None:
        """Cancel jobs, and give up on any that will not stop."""
        for job in jobs:
            job.halt()
        await _settle([job.task for job in jobs], max(grace_s, 0.1))
        for job in jobs:
            job.abandoned = True
            self._jobs.discard(job)

    @property
    def only_writing(self) -> bool:
        return bool(self._jobs) and all(job.writes for job in self._jobs)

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
        return [RunStopping("internal_error", f"Please report this fault: {describe(fault)}")]


async def _settle(tasks: Iterable[asyncio.Task[Any]], timeout_s: float | None) -> None:
    if running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running, timeout=timeout_s)
