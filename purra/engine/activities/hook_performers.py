"""Performs the activities that call a hook, other than `review` and `on_result`."""

import asyncio
from collections.abc import Callable
from copy import deepcopy

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine import submission
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import RunState
from purra.core.values.errors import PurraError, Refused
from purra.core.values.model import ModelCapabilities
from purra.engine import hook_calls
from purra.engine.activities.assignment import Assignment
from purra.engine.activities.jobs import Job, Performer
from purra.models.fallback import gateways_of
from purra.models.gateway import ModelGateway
from purra.models.prices import with_price
from purra.process import callbacks
from purra.repositories.abilities import has_quotas, missing
from purra.tools import typed_json

# A Run cannot wait or end during a notification, so one that hangs is given up on.
_NOTIFY_TIMEOUT_S = 30.0
_NO_PRICE = "The model has no known price."


class HookPerformer(Performer):
    """The base of those below. By default, a hook that raises fails its Run."""

    hook: str

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._hooks = assignment, assignment.hooks
        self._run: AgentRunState = assignment.run

    def failed(self, error: BaseException) -> list[Payload]:
        failure = hook_calls.failure(self._run.id, self.hook, error)
        return [private.RunStopping(failure.code, failure.message)]


class SetupPerformer(HookPerformer):
    hook = "setup"

    async def perform(self, job: Job) -> list[Payload]:
        run, setup = self._run, await self._hooks.call_setup(self._run)
        try:
            models = await self._describe(setup.model) if setup.model is not None else ()
            if setup.quotas and not has_quotas(self._assignment.repository):
                raise missing("quotas")
        except PurraError as error:  # which no further try would fix
            if error.code == "price_unknown":  # its message may name the gateway's host
                return [private.RunStopping(error.code, _NO_PRICE, detail=error.message)]
            return [private.RunStopping(error.code, error.message)]
        instructions = None if run.setup else setup.instructions
        event = private.SetupCompleted(models, instructions, tuple(setup.quotas))
        if not job.finished:  # or else the event is dropped, and it must be asked again
            self._assignment.setups[run.id] = setup
        return [event]

    async def _describe(self, model: ModelGateway) -> tuple[ModelCapabilities, ...]:
        submission.check_model_takes(model.capabilities, self._run.request.input)
        return tuple([await with_price(it.capabilities) for it in (model, *gateways_of(model)[1:])])

    def failed(self, error: BaseException) -> list[Payload]:
        stop = super().failed(error)
        return stop if self._assignment.tree.root.request.unstored else [private.SetupFailed()]


class InputPerformer(HookPerformer):
    hook = "on_input"

    async def perform(self, job: Job) -> list[Payload]:
        run, hook = self._run, self._assignment.runtime.hooks.on_input
        assert hook is not None
        try:
            given = run.request.input
            kept = await hook_calls.filter_input(hook, self._hooks.context(run), run.agent, given)
        except PurraError as error:
            return [private.RunStopping(error.code, error.message)]
        return [private.InputChecked(None if kept == given else kept)]


class OutputPerformer(HookPerformer):
    hook = "on_output"

    async def perform(self, job: Job) -> list[Payload]:
        run, runtime = self._run, self._assignment.runtime
        assert runtime.hooks.on_output is not None
        shape, answer = runtime.output, run.program.output
        given = shape.load(deepcopy(answer)) if shape else answer
        try:
            other = await callbacks.call(runtime.hooks.on_output, self._hooks.context(run), given)
        except Refused as refusal:
            return [private.OutputRefused(refusal.message[:2000] or "It is not allowed.")]
        if other is None:
            return [private.OutputChecked()]
        if shape:  # which a workflow always has
            is_same = type(other) is type(given) and other == shape.load(answer)
            return [private.OutputChecked(None if is_same else typed_json.dump(shape, other))]
        if not isinstance(other, str):
            raise hook_calls.BadReturn("on_output", "a string", other)
        return [private.OutputChecked(None if other == answer else str.__str__(other))]


class NotificationPerformer(HookPerformer):
    """Calls each `on_pending`. One that raises is tried again, as the Agent's `retries` say."""

    hook = "on_pending"
    starts_despite_a_stop = True

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._call_id: str = assignment.announcement.call_id
        # The item is gone if the commit that announced this has also settled its call.
        wait = assignment.tree.waits.get(self._call_id)
        self._item = wait.pending if wait else None

    async def perform(self, job: Job) -> list[Payload]:
        if self._item is None:
            return [private.PendingNotified(self._call_id)]
        async with asyncio.timeout(_NOTIFY_TIMEOUT_S):
            await self._hooks.run_missing_setups()  # a Run that is stopping has skipped that
            hooks = self._hooks.covering(self.hook)
            notified = await asyncio.gather(*(self._notify(*it) for it in hooks))
        if not notified:  # any Agent may end a Run
            raise LookupError("the Agent that is ending this Run does not have the hook")
        return [private.PendingNotified(self._call_id, failed=not all(notified))]

    async def _notify(self, hook: Callable[..., object], run: RunState) -> bool:
        retries = self._run.agent.retries
        for tries in range(retries.max_retries + 1):
            if tries:
                await asyncio.sleep(min(retries.backoff_s * 2 ** (tries - 1), retries.max_wait_s))
            try:
                await callbacks.call(hook, self._hooks.context(run), deepcopy(self._item))
                return True
            except Exception as error:
                hook_calls.log_failure(self._run.id, self.hook, error)
        return False

    def failed(self, error: BaseException) -> list[Payload]:
        hook_calls.log_failure(self._run.id, self.hook, error)
        return [private.PendingNotified(self._call_id, failed=True)]
