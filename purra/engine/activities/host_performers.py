"""Performs the activities that run between model calls: gathering, compacting and planning."""

import logging
from copy import deepcopy

from purra.context import providers
from purra.context.compaction import Compaction
from purra.core.journal.private_events import ContextGathered, PlanRejected, RunStopping
from purra.core.journal.public_events import Payload, PlanningCompleted
from purra.core.machine import quotas
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.values import plans
from purra.core.values.errors import PurraError, describe, message_of
from purra.core.values.model import Purpose, ToolSpec
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Job, Performer
from purra.engine.activities.model_tasks import ModelTasks
from purra.planning.protocol import PlanRequest
from purra.process import callbacks

_log = logging.getLogger("purra")


class HostPerformer(Performer):
    """The base of the three performers below."""

    # An exception stops the Run with this code and message. Its own text stays private.
    failure_code: str
    failure_message: str

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._runtime = assignment, assignment.runtime
        self._run: AgentRunState = assignment.run
        self._tasks: ModelTasks | None = None

    def failed(self, error: BaseException) -> list[Payload]:
        return self._stop(self.failure_code, describe(error), error)

    def _stop(self, code: str, detail: str, error: BaseException) -> list[Payload]:
        _log.warning("Run %s failed with %s", self._run.id, code, exc_info=error)
        return [RunStopping(code, self.failure_message, detail=detail)]

    def _open_tasks(self, job: Job, purpose: Purpose) -> ModelTasks:
        tasks = ModelTasks(job, self._run, purpose)
        self._tasks = self._assignment.model_tasks[self._run.id] = tasks
        return tasks


class GatheringPerformer(HostPerformer):
    failure_code, failure_message = "context_failed", "A context provider failed."

    async def perform(self, job: Job) -> list[Payload]:
        run, context = self._run, self._runtime.context
        asked = run.program.window.pinned.get("request")
        request = providers.ContextRequest(
            input=asked.text if asked else "",
            run_id=run.id,
            session=self._assignment.tree.session,
            scope=run.request.scope,
            deps=self._runtime.deps,
            max_tokens=context.max_tokens,
        )
        return [ContextGathered(await providers.gather(context, request))]


class CompactionPerformer(HostPerformer):
    failure_code = "internal_error"
    failure_message = "The compaction failed. Please report this fault."

    async def perform(self, job: Job) -> list[Payload]:
        tasks, forced = self._open_tasks(job, "compaction"), self._assignment.announcement.forced
        is_bounded = quotas.is_bounded(self._assignment.tree, self._run)
        return [await Compaction(self._run, tasks, forced=forced, is_bounded=is_bounded).perform()]


class PlanningPerformer(HostPerformer):
    failure_code, failure_message = "planner_failed", "The planner failed."

    async def perform(self, job: Job) -> list[Payload]:
        request, factory = self._request(), self._runtime.planner_factory
        assert factory is not None
        loop, tasks = self._run.program, self._open_tasks(job, "planning")
        is_steered = loop.plan is not None and loop.plan.is_steered
        outcome: Payload
        try:
            planner = await callbacks.call(factory, tasks)
            steps = plans.in_order(
                await callbacks.call(planner.plan, request),
                tools=loop.granted_tools,
                done=request.done,
                most=request.max_steps,
                if_empty=plans.WRAP_UP if request.failed else plans.ANSWER if is_steered else None,
            )
            outcome = PlanningCompleted(steps)
        except PurraError as error:
            if error.code != "invalid_plan":
                raise
            outcome = PlanRejected(message_of(error)[:2000])
        await tasks.wait_until_idle()
        return [outcome]

    def failed(self, error: BaseException) -> list[Payload]:
        if not isinstance(error, PurraError):
            return super().failed(error)
        # If the planner let its model call's failure through, that is as public as any other's.
        if self._tasks and error is self._tasks.public_error:
            return [RunStopping(str(error.code), message_of(error))]
        return self._stop(str(error.code), message_of(error), error)

    def _request(self) -> PlanRequest:
        loop = self._run.program
        assert loop.plan is not None
        tools = loop.granted_tools.values()
        return PlanRequest(
            messages=(*loop.instructions, *loop.window.messages),
            tools=[ToolSpec(it.name, it.description, deepcopy(it.parameters)) for it in tools],
            max_steps=self._run.agent.limits.plan_steps,
            done=tuple(loop.plan.done),
            failed=loop.plan.failed,
            problem=loop.plan.problem,
        )
