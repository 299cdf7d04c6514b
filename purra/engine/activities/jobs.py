"""Runs each performer in an asyncio task, and queues its events for the driver's next commit."""

import asyncio
from collections.abc import Iterable
from contextvars import Context
from threading import get_ident
from typing import Any

from purra.core.journal.private_events import RunInterrupted, RunStopping
from purra.core.journal.public_events import Payload
from purra.core.values.errors import describe
from purra.engine.pacing import Pacer
from purra.engine.wakeups import Signal

# A performer that never awaits must pause at this many, so that its events get committed.
_MOST_QUEUED = 1024

# A Run's id, and an event of that Run which is not yet committed.
QueuedEvent = tuple[str, Payload]


class Performer:
    """Does the work of one activity. Exactly one of its three methods gives its last events."""

    # Whether it starts even if the commit that announced it also stops the Run.
    starts_despite_a_stop = False

    @property
    def is_writing(self) -> bool:
        """Whether it is a write that has begun. A stop gives that time to finish."""
        return False

    async def perform(self, job: "Job") -> list[Payload]:
        """Do the work, and return the events that settle the activity."""
        raise NotImplementedError

    def failed(self, error: BaseException) -> list[Payload]:
        """The events for an exception from `perform`."""
        raise NotImplementedError

    def halted(self) -> list[Payload]:
        """The events for a cancellation by the driver. `run.interrupted` will follow them."""
        return []


class Job:
    """A running performer. Through `queue`, it reports events such as deltas along the way."""

    __slots__ = ("_has_streamed", "_jobs", "finished", "halted", "performer", "run_id", "task")
    task: asyncio.Task[None]

    def __init__(self, jobs: "Jobs", run_id: str, performer: Performer) -> None:
        self._jobs, self.run_id, self.performer = jobs, run_id, performer
        self.halted = self.finished = self._has_streamed = False

    def queue(self, event: Payload) -> bool:
        """Queue an event for the next commit. If the queue is full, return True: await `drained`.

        Once the job has finished, or has been given up on, its events are dropped.
        """
        return not self.finished and self._jobs.queue(self.run_id, event)

    def queue_delta(self, event: Payload) -> bool:
        """As `queue`, for streamed text. All but the job's first may wait to share a commit."""
        may_wait, self._has_streamed = self._has_streamed, True
        return not self.finished and self._jobs.queue(self.run_id, event, may_wait)

    def queue_threadsafe(self, event: Payload) -> bool:
        """As `queue`, for the host's code, which may be on another thread."""
        if get_ident() == self._jobs.thread_id:
            return self.queue(event)
        self.task.get_loop().call_soon_threadsafe(self.queue, event)
        return False

    async def drained(self) -> None:
        if event := self._jobs.drained:
            await event.wait()

    def halt(self) -> None:
        self.halted = True
        self.task.cancel()


class Jobs:
    """The jobs of one driver."""

    def __init__(self, wake: Signal, pacer: Pacer) -> None:
        self._wake, self._pacer = wake, pacer
        self.thread_id = get_ident()
        self._queued: list[QueuedEvent] = []
        self._running: dict[Job, None] = {}  # a set that keeps its order
        self._halting: dict[str, asyncio.Task[None]] = {}
        self.drained: asyncio.Event | None = None

    @property
    def idle(self) -> bool:
        """Whether no event is queued, and none is still to come."""
        if self._running or self._queued:
            return False
        return all(task.done() for task in self._halting.values())

    @property
    def only_writing(self) -> bool:
        return bool(self._running) and all(job.performer.is_writing for job in self._running)

    def queue(self, run_id: str, event: Payload, may_wait: bool = False) -> bool:
        """Queue an event and wake the driver, now or soon. Returns whether the queue is full."""
        if not may_wait:
            self._wake.set()
        elif not self._queued:  # or else the driver is already due to wake
            self._pacer.wake_in_turn(self._wake)
        self._queued.append((run_id, event))
        if len(self._queued) < _MOST_QUEUED:
            return False
        self._wake.set()
        self.drained = self.drained or asyncio.Event()
        return True

    def take_queued(self) -> list[QueuedEvent]:
        queued, self._queued = self._queued, []
        if self.drained:
            self.drained.set()
            self.drained = None
        return queued

    def start(self, run_id: str, performer: Performer, context: Context | None) -> None:
        job = Job(self, run_id, performer)
        self._running[job] = None  # first, since an eager task may end before `create_task` returns
        job.task = asyncio.create_task(self._run(job), name="purra job", context=context)

    async def _run(self, job: Job) -> None:
        job.task = asyncio.current_task()  # type: ignore[assignment]
        self._finish(job, await outcome_of(job.performer, job))

    def _finish(self, job: Job, events: list[Payload]) -> None:
        for event in events:
            job.queue(event)
        job.finished = True
        self._running.pop(job, None)
        self._wake.set()

    def halt(self, run_id: str, grace_s: float) -> None:
        """Cancel a Run's jobs, then queue `run.interrupted`. A write gets `grace_s` to finish."""
        if run_id not in self._halting:
            jobs = [job for job in self._running if job.run_id == run_id]
            for job in jobs:
                if not job.performer.is_writing:
                    job.halt()
            self._halting[run_id] = asyncio.create_task(self._halt(run_id, jobs, grace_s))

    def forget_halt(self, run_id: str) -> None:
        """The Run goes on, so a late `run.interrupted` would hit its new work."""
        if task := self._halting.pop(run_id, None):
            task.cancel()
            self._queued = [it for it in self._queued if it != (run_id, RunInterrupted())]

    async def _halt(self, run_id: str, jobs: list[Job], grace_s: float) -> None:
        await _wait_for([job.task for job in jobs], grace_s)
        await self._abandon([job for job in jobs if job in self._running], grace_s)
        self.queue(run_id, RunInterrupted())

    async def _abandon(self, jobs: list[Job], grace_s: float) -> None:
        """Cancel jobs, and give up on any that will not stop, or never started."""
        for job in jobs:
            job.halt()
        await _wait_for([job.task for job in jobs], max(grace_s, 0.1))
        for job in jobs:
            if job in self._running:
                self._finish(job, job.performer.halted())

    async def aclose(self, grace_s: float) -> None:
        """Cancel every job, writes included."""
        if self._running or self._halting:
            for task in self._halting.values():
                task.cancel()
            await self._abandon(list(self._running), grace_s)
            await _wait_for(self._halting.values(), None)


async def outcome_of(performer: Performer, job: Job) -> list[Payload]:
    """Its last events, whichever way it ends."""
    try:
        return await performer.perform(job)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        # A CancelledError that we did not cause is a failure like any other.
        return performer.halted() if job.halted else _failure(performer, error)


def _failure(performer: Performer, error: BaseException) -> list[Payload]:
    try:
        return performer.failed(error)
    except Exception as fault:  # a job that ended with no event would hang its Run
        return [internal_error(fault)]


def internal_error(fault: BaseException) -> RunStopping:
    return RunStopping("internal_error", "Please report this fault.", detail=describe(fault))


async def _wait_for(tasks: Iterable[asyncio.Task[Any]], timeout_s: float | None) -> None:
    if running := [task for task in tasks if not task.done()]:
        await asyncio.wait(running, timeout=timeout_s)
