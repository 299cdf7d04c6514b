"""A workflow's function while it is in memory: what it has asked for, and how it has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from purra.core.journal.workflow_events import StepRequest, WorkflowRaised
from purra.core.machine.workflow.state import Outcome
from purra.core.values.errors import PurraError, ToolError, invalid
from purra.core.values.messages import Content, Message
from purra.core.values.tool_results import unquoted
from purra.engine.executions.failures import Failures
from purra.engine.executions.tasks import SOMETHING_ELSE, Tasks


class Work(NamedTuple):
    """The function of a `flow.step`, with its arguments."""

    # Calls it, and returns its result as it is to be stored.
    perform: Callable[[], Awaitable[Content]]
    # Gives the digest of the arguments, less those with these names or positions.
    digest_without: Callable[[tuple[str | int, ...]], str]


class StepRefused(PurraError):
    """Raised in a function that has misused `flow`. `step` names the step, and quotes no value."""

    def __init__(self, code: str, step: str, problem: str) -> None:
        super().__init__(code, f"The workflow's {step} {problem}")
        self.step, self.problem = step, problem


class Asked:
    """A request that the function is waiting on. It has a `number` once it is in the history."""

    __slots__ = ("future", "number", "request", "work")

    def __init__(self, request: StepRequest, work: Work | None) -> None:
        self.request, self.work, self.number = request, work, -1
        self.future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    def differs_only_in_deps(self, recorded: StepRequest) -> bool:
        """Whether it equals that request, once the same arguments are left out of its digest.

        A constant can be the same object as a part of `deps` in one process, and not in another.
        """
        if self.work is None or (recorded.method, recorded.name) != ("step", self.request.name):
            return False
        return self.work.digest_without(recorded.from_deps) == recorded.digest


class Execution:
    """`Flow` calls `enter` and `ask`, from the function's own tasks. The engine calls the rest."""

    def __init__(
        self,
        function: Callable[["Execution"], Coroutine[Any, Any, Any]],
        tasks: Tasks,
        most_steps: int,
    ) -> None:
        self._function, self._most_steps = function, most_steps
        self._tasks = tasks
        # Whoever activates it holds this until they have queued the events that say so.
        self.lock = asyncio.Lock()
        # The requests that are not yet in the history, as a set that keeps its order.
        self.new: dict[Asked, None] = {}
        self._awaited: dict[int, Asked] = {}
        self._canceled: list[int] = []
        # By number, for each step whose result the function has not been given.
        self.work: dict[int, Work] = {}
        self.failures: Failures[Asked] = Failures()
        self._activation = -1
        self._entered = self._numbered = self._calls_after_close = 0
        self._is_closed = False
        # Set once it must never be activated again.
        self.is_over = False
        # Finding a request's `site` is slow. A replay can skip it, if it will store no request.
        self.needs_sites = True

    # For the function

    async def enter(self) -> int:
        """Begin a call to `flow`. Returns how many there have been, with this one."""
        if self._is_closed:
            await self._refuse_after_close()
        if not self._tasks.is_inside:
            raise invalid(
                "flow can be used only by the workflow's own function, and not inside a step or a "
                "tool. Return the value, and go on from the function."
            )
        self._entered += 1
        if self._entered > self._most_steps:
            await _wait_for_ever()  # an exception could be caught, by a loop that then never ends
        return self._entered

    async def _refuse_after_close(self) -> None:
        """A loop with a bare `except` catches even a cancellation, and must not keep the thread."""
        self._calls_after_close += 1
        if self._calls_after_close > self._most_steps:
            # Outside its task, it is being closed by the garbage collector, which any pause ends.
            await (_wait_for_ever() if self._tasks.is_inside else asyncio.sleep(0))
        raise asyncio.CancelledError

    async def ask(self, request: StepRequest, work: Work | None = None) -> Content:
        """The step's stored result. Raises ToolError if it has failed."""
        branch, site, handling = self._tasks.current_origin(with_site=self.needs_sites)
        request = replace(request, branch=branch, site=site)
        if handling is not None:
            self.failures.note(handling, self._activation)
            failed = {it.number for it in self.failures.all_steps_behind(handling)}
            request = replace(request, is_cleanup=True, cleans_up_after=tuple(sorted(failed)))
        asked = Asked(request, work)
        self.new[asked], self._tasks.latest_step = None, asked.future
        try:
            content, code = await asked.future
        except asyncio.CancelledError:
            self.new.pop(asked, None)
            if self._awaited.pop(asked.number, None):
                self._canceled.append(asked.number)
            raise
        if code is None:
            return content
        error = ToolError(unquoted(Message("tool", content).text))
        error.code = code
        self.failures.add(error, asked)
        error.add_note(f"It is from {in_words(request)}.")
        raise error

    # For the engine

    async def activate(self, results: Iterable[tuple[int, Outcome]]) -> None:
        """Give it these results, and let it run until it can only wait for more."""
        self._activation += 1
        for number, outcome in results:
            self.work.pop(number, None)
            if not (future := self._awaited.pop(number).future).done():
                future.set_result(outcome)
        if self._tasks.main is None:
            self._tasks.start(self._function(self))
        try:
            await self._tasks.run_until_waiting()
        except asyncio.CancelledError:
            self.is_over = True
            raise
        for error in self._tasks.take_raised():
            self.failures.note(error, self._activation)

    def record(self, asked: Asked | None) -> None:
        """Give the next number to one of the `new` requests. With None, that number is not used."""
        if asked is not None:
            del self.new[asked]
            asked.number, self._awaited[self._numbered] = self._numbered, asked
            if asked.work:
                self.work[asked.number] = asked.work
        self._numbered += 1

    def take_canceled(self) -> tuple[int, ...]:
        canceled, self._canceled = self._canceled, []
        return tuple(sorted(canceled))

    def awaits(self, number: int) -> bool:
        return number in self._awaited

    @property
    def first_awaited(self) -> int | None:
        return next(iter(self._awaited), None)

    @property
    def ended(self) -> asyncio.Task[Any] | None:
        """The function's task, once that is done."""
        return self._tasks.main if self._tasks.has_ended else None

    @property
    def fault(self) -> WorkflowRaised | None:
        """The ending for a function that has broken one of the rules of a workflow."""
        if self._entered > self._most_steps:
            message = (
                f"The workflow is past the limit workflow_steps ({self._most_steps}). End its "
                "loop, go on in a new Run, or raise Limits(workflow_steps=...)."
            )
            return WorkflowRaised(message, code="limit_exceeded")
        is_stuck = self._tasks.main and not (self.ended or self._awaited or self.new)
        if wait := self._tasks.foreign_wait or (SOMETHING_ELSE if is_stuck else None):
            message = (
                f"The workflow awaited {wait}, which cannot be replayed. Wait with flow.sleep, "
                "and do other work in flow.step or flow.call."
            )
            return WorkflowRaised(message)
        return None

    async def aclose(self) -> None:
        """Put the function out of memory. Its calls to `flow` do nothing from now on."""
        self._is_closed = self.is_over = True
        if (main := self.ended) and not main.cancelled():
            main.exception()  # so that asyncio does not log it
        await self._tasks.aclose()


def in_words(request: StepRequest) -> str:
    """A request as the function wrote it, less its arguments, which may be private."""
    subject = f"{request.seconds:g}" if request.method == "sleep" else request.name
    return f"flow.{request.method}({subject})"


async def _wait_for_ever() -> None:
    await asyncio.get_running_loop().create_future()
