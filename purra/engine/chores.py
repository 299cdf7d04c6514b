"""The actions that run between model calls: gathering context, compacting and planning."""

import logging
from copy import deepcopy

from purra.context import providers
from purra.context.compaction import Compaction
from purra.core.journal.private_events import ContextGathered, PlanRejected, RunStopping
from purra.core.journal.public_events import Payload, PlanningCompleted
from purra.core.machine.state import RunState, Tree
from purra.core.values import plans
from purra.core.values.errors import PurraError, describe, message_of
from purra.core.values.model import ToolSpec
from purra.engine.errands import RunTasks
from purra.engine.jobs import Job
from purra.engine.kit import Kit
from purra.planning.protocol import PlanRequest
from purra.tools import callbacks

_log = logging.getLogger("purra")

# What the public is told. The exception's own text may hold anything, so it stays private.
_FAILURES = {
    "context_failed": "A context provider failed.",
    "planner_failed": "The planner failed.",
    "internal_error": "The compaction failed. Please report this fault.",
}


class Chore:
    def __init__(self, kit: Kit, tree: Tree, run: RunState) -> None:
        self._kit, self._session, self._run = kit, tree.session, run
        self.tasks: RunTasks | None = None

    async def gather(self, job: Job) -> list[Payload]:
        run, context = self._run, self._kit.context
        asked = run.window.pinned.get("request")
        request = providers.ContextRequest(
            input=asked.text if asked else "",
            run_id=run.id,
            session=self._session,
            scope=run.order.scope,
            deps=self._kit.deps,
            max_tokens=context.max_tokens,
        )
        return [ContextGathered(await providers.gather(context, request))]

    async def compact(self, job: Job, *, forced: bool) -> list[Payload]:
        self.tasks = RunTasks(job, self._run, "compaction")
        return [await Compaction(self._run, self.tasks, forced=forced).perform()]

    async def plan(self, job: Job) -> list[Payload]:
        run, factory = self._run, self._kit.planner_factory
        assert run.plan is not None and factory is not None
        tools = run.granted.values()
        request = PlanRequest(
            messages=(*run.instructions, *run.window.messages),
            tools=[ToolSpec(it.name, it.description, deepcopy(it.parameters)) for it in tools],
            max_steps=run.agent.limits.plan_steps,
            done=tuple(run.plan.done),
            failed=run.plan.failed,
            problem=run.plan.problem,
        )
        tasks = self.tasks = RunTasks(job, run, "planning")
        verdict: Payload
        try:
            planner = await callbacks.call(factory, tasks)
            steps = plans.in_order(
                await callbacks.call(planner.plan, request),
                tools=run.granted,
                done=request.done,
                most=request.max_steps,
                replan=request.failed is not None,
            )
            verdict = PlanningCompleted(steps)
        except PurraError as error:
            if error.code != "invalid_plan":
                raise
            verdict = PlanRejected(message_of(error)[:2000])
        await tasks.idle()
        return [verdict]

    def failed(self, code: str, error: BaseException) -> list[Payload]:
        message = _FAILURES[code]
        if code == "planner_failed" and isinstance(error, PurraError):
            code, detail = str(error.code), message_of(error)
            # The failure of its model call, passed on as it came, is as public as any other's.
            if self.tasks and error is self.tasks.public_error:
                return [RunStopping(code, detail)]
        else:
            detail = describe(error)
        _log.warning("Run %s failed with %s", self._run.id, code, exc_info=error)
        return [RunStopping(code, message, detail=detail)]
