"""Performs a workflow's activities: activating its function, and the function of a `flow.step`."""

import asyncio
import logging

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal import workflow_events as events
from purra.core.journal.public_events import Payload
from purra.core.machine.workflow import rewinds, steps
from purra.core.machine.workflow.state import Outcome, Step, WorkflowRunState, WorkflowState
from purra.core.values import jsontext
from purra.core.values.errors import PurraError, ToolError, describe, message_of
from purra.core.values.tool_results import to_content
from purra.engine import replays
from purra.engine.activities import call_checks
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Job, Performer, internal_error, outcome_of
from purra.engine.executions.execution import Asked, Execution, StepRefused, in_words

_log = logging.getLogger("purra")

# The most characters to store of an exception's text.
_LONGEST_DETAIL = 2000


class FunctionPerformer(Performer):
    """Gives the function the results that it is owed. Under a new driver, it replays it first."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, state = assignment, assignment.run.program
        # These are read now, since the driver's state may soon be ahead of the journal.
        self._results = [
            (it.number, it.outcome) for it in rewinds.next_delivery(state) if it.outcome
        ]
        self._must_replay = not state.is_loaded
        self._must_activate = bool(state.redeliveries) or not state.activations

    async def perform(self, job: Job) -> list[Payload]:
        assignment, run = self._assignment, self._assignment.run
        if self._must_replay:
            execution = replays.new_execution(assignment.runtime, assignment.tree)
            assignment.executions[run.id] = execution
            await replays.replay(execution, assignment.tree, run.program)
        execution = assignment.executions[run.id]
        async with execution.lock:
            results = [it for it in self._results if execution.awaits(it[0])]
            # After a retry, the replay may itself have led to a new request, or to the end.
            has_news = execution.new or execution.ended or execution.fault
            is_due = (results or has_news or self._must_activate) and not execution.is_over
            recorded = await activate(assignment, results) if is_due else []
        return [*recorded, events.WorkflowPaused()]

    def failed(self, error: BaseException) -> list[Payload]:
        if isinstance(error, PurraError) and error.code == "workflow_changed":
            return [private.RunBlocked(error.code, error.message), private.RunInterrupted()]
        return [internal_error(error), private.RunInterrupted()]


class StepPerformer(Performer):
    def __init__(self, assignment: Assignment, step: Step) -> None:
        self._run: WorkflowRunState = assignment.run
        self._step, self._work = step, assignment.executions[self._run.id].work[step.number]

    async def perform(self, job: Job) -> list[Payload]:
        return steps.success_events(self._step.id, await self._work.perform())

    def failed(self, error: BaseException) -> list[Payload]:
        step, run = self._step, self._run
        if isinstance(error, ToolError | StepRefused):
            code, text = error.code, message_of(error) or describe(error)
        else:
            _log.warning("The step %s of Run %s raised", step.request.name, run.id, exc_info=error)
            code, text = "tool_crashed", describe(error)
        return steps.failure_events(step.id, code, to_content(text, run.agent))


class DeliveringPerformer(Performer):
    """Wraps the performer of a read, and gives the function its result before that is committed.

    The result and the next request then share one commit. If that is lost, the function's progress
    is lost with it, and the read is made again. A write's result never waits for the function.
    """

    def __init__(self, inner: Performer, assignment: Assignment, step: Step) -> None:
        self._inner, self._assignment, self._number = inner, assignment, step.number
        self.starts_despite_a_stop = inner.starts_despite_a_stop
        self._settled: list[Payload] | None = None

    async def perform(self, job: Job) -> list[Payload]:
        settled = self._settled = await outcome_of(self._inner, job)
        execution = self._assignment.executions[self._assignment.run.id]
        is_free = not (execution.is_over or execution.lock.locked() or job.halted)
        if not (is_free and execution.awaits(self._number) and (outcome := _outcome_in(settled))):
            return settled
        async with execution.lock:
            return settled + await activate(self._assignment, [(self._number, outcome)])

    def failed(self, error: BaseException) -> list[Payload]:
        return [*self.halted(), internal_error(error)]

    def halted(self) -> list[Payload]:
        return self._inner.halted() if self._settled is None else self._settled


def step_performer(assignment: Assignment) -> Performer | None:
    """The steps of a plan have none, and nor does a `flow.undo`."""
    step = _open_step(assignment, assignment.announcement.step_id)
    if step is None or step.request.method != "step":
        return None
    return DeliveringPerformer(StepPerformer(assignment, step), assignment, step)


def delivering(performer: Performer, assignment: Assignment) -> Performer:
    """The performer for a tool call, wrapped if that is a read which a workflow has asked for."""
    step = _open_step(assignment, assignment.announcement.call_id)
    if step is None or step.call is None or step.call.is_write:
        return performer
    return DeliveringPerformer(performer, assignment, step)


def _open_step(assignment: Assignment, step_id: str) -> Step | None:
    program = assignment.run.program
    return program.open.get(step_id) if isinstance(program, WorkflowState) else None


def _outcome_in(settled: list[Payload]) -> Outcome | None:
    """None if the step goes on, as when its tool has returned `Later`."""
    match settled:
        case [events.StepResult() as result, _]:
            return Outcome(result.content, result.code)
        case [private.ToolResult() as result, public.ToolCompleted() | public.ToolFailed() as end]:
            return Outcome(result.content, getattr(end, "code", None))
    return None


async def activate(assignment: Assignment, results: list[tuple[int, Outcome]]) -> list[Payload]:
    """Activate the function, and return the events that record what it did."""
    execution, delivered = assignment.executions[assignment.run.id], tuple(n for n, _ in results)
    await execution.activate(results)
    if ending := execution.fault or _ending(assignment, execution):
        execution.is_over = True  # so what it asked for on its way out will never be waited for
        return [events.WorkflowAdvanced(delivered), ending]
    asked = list(execution.new)
    for it in asked:
        execution.record(it)
    canceled = execution.take_canceled()
    requests = [await _as_stored(assignment, it) for it in asked]
    return [events.WorkflowAdvanced(delivered, tuple(requests), canceled)]


def _as_taken_back(state: WorkflowState, asked: Asked) -> events.StepRequest:
    """In a retry, a `flow.step` takes the digest of an earlier one that differs only in `deps`."""
    request = asked.request
    if asked.work is None or request.identity in state.reusable:
        return request
    earlier = (step.request for it in state.reusable.values() for step in it.values())
    for left_out in dict.fromkeys(it.from_deps for it in earlier if it.name == request.name):
        other = replace(request, digest=asked.work.digest_without(left_out), from_deps=left_out)
        if other.identity in state.reusable:
            return other
    return request


async def _as_stored(assignment: Assignment, asked: Asked) -> events.StepRequest:
    """A tool call gets its id and its `dedupe` key only now, so that no replay makes them."""
    if (request := asked.request).method not in ("call", "run"):
        return _as_taken_back(assignment.run.program, asked)
    request = replace(request, call_id=call_checks.new_id())
    if (tool := assignment.runtime.tools[request.name])._dedupe is None:
        return request
    is_filtered = assignment.tree.has_hook(assignment.run, "on_result")
    try:
        keywords = tool._bind(jsontext.decode(request.arguments))
        return replace(request, key=await call_checks.dedupe_key(tool, keywords, is_filtered))
    except PurraError as error:
        return replace(request, fault=(error.code, error.message))


def _ending(assignment: Assignment, execution: Execution) -> Payload | None:
    """The message becomes public, so only the detail has the exception's text."""
    if (main := execution.ended) is None:
        return None
    error = asyncio.CancelledError() if main.cancelled() else main.exception()
    if error is None:
        return events.WorkflowReturned(main.result())
    failures = execution.failures.steps_behind(error)
    activation = execution.failures.first_activation(error)
    if not (failures and all(failures.values())):
        _log.warning("The workflow of Run %s raised", assignment.run.id, exc_info=error)
    while isinstance(error, BaseExceptionGroup):  # whose own text says nothing
        error = error.exceptions[0]
    message, detail = f"The workflow raised {type(error).__name__}", message_of(error)
    if isinstance(error, StepRefused):
        message, detail = f"The workflow failed at its {error.step}", f"It {error.problem}"
    elif failures:
        message += f", after {in_words(next(iter(failures)).request)} failed"
    return events.WorkflowRaised(
        f"{message}.",
        detail[:_LONGEST_DETAIL],
        causes=tuple(it.number for it, is_cause in failures.items() if is_cause),
        handled=tuple(it.number for it, is_cause in failures.items() if not is_cause),
        activation=activation,
    )
