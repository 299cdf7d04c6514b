"""Moves the rerun through the recording, commit by commit.

Each recorded event is one of three things:

- An *input*, which came from outside: a tool's outcome, a model's failure, a command, a crash. The
  rerun is given it as it is.
- The end of an activity that ran the Agent's own logic, such as a review or the check of a reply.
  The rerun then performs its own. If it has one that the recorded Run had not, it does so at once.
- A decision of the engine's. The rerun makes its own, after the commit's inputs, as a driver does.

With the same code, the two journals are therefore the same.
"""

import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal import workflow_events as workflow
from purra.core.journal.errors import damaged
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import unpack
from purra.core.machine.agent_loop import retries
from purra.core.machine.agent_loop.model_calls import MODEL_CALL, ModelCallActivity
from purra.core.machine.apply import apply
from purra.core.machine.deadlines import pass_time
from purra.core.machine.decide import decide
from purra.core.machine.fold import fold
from purra.core.machine.recording import Recording
from purra.core.machine.state import Call, RunState, Tree
from purra.core.machine.workflow.state import WorkflowState
from purra.core.values.messages import ToolCall
from purra.core.values.model import Finish, ModelRequest, ReplyPart, TextDelta
from purra.engine.activities import workflow_performers
from purra.testing.playback import opening, outcomes
from purra.testing.playback.actions import actions_in
from purra.testing.playback.comparison import Comparison
from purra.testing.playback.rerun import Announced, Key, Rerun

# The inputs that need no check on the state that they are given to.
_INPUTS = frozenset(
    {private.RunInterrupted, private.RunRecovered, private.RunAdmitted}
    | {private.RunBlocked, private.RunUnblocked}
)
# The inputs about a model call in flight. Deltas count toward the charge for one that is cut off.
_OF_A_MODEL_CALL = frozenset(
    {public.OutputDelta, public.PlanningDelta, private.Reasoning, private.ModelProgress}
    | {private.ModelFailed, private.ModelDeferred, private.ModelAdmitted, private.QuotaRefused}
)
# The first events of the commands about a tool call.
_COMMANDS = frozenset(
    {public.ApprovalAmended, public.ApprovalResolved, public.ApprovalExpired, public.InputProvided}
    | {private.ToolDelivered, private.ToolReconciled, private.ToolReported}
)
# What becomes of a tool call. These are inputs if they come from its tool, or with a command.
_OUTCOMES = frozenset(
    {private.ToolResult, public.ToolCompleted, public.ToolFailed, public.ToolResolved}
    | {public.ToolDeferred, private.ToolSleeping, public.ToolUncertain}
    | {private.ToolDoubted, private.ToolDetached, private.ToolCleared}
)
# The inputs that an outcome of the same call belongs with, if one comes next.
_LEADS_TO_AN_OUTCOME = frozenset(
    {public.InputProvided, private.ToolDelivered, public.ToolResolved, private.ToolReconciled}
    | {private.ToolReported, private.ToolResult}
)
# For each event that shows an activity to have moved, the one that announces it.
_ANNOUNCED_BY: dict[type[Payload], type[Payload]] = {
    private.SetupCompleted: private.SetupStarted,
    private.InputChecked: private.InputChecking,
    private.OutputChecked: private.OutputChecking,
    private.OutputRefused: private.OutputChecking,
    private.ToolReviewed: private.ToolReviewing,
    public.ChildCompleted: private.ToolFiltering,
    private.PendingNotified: private.PendingNotifying,
    private.ContextCompacted: private.ContextCompacting,
    private.ContextKept: private.ContextCompacting,
    public.PlanningCompleted: public.PlanningStarted,
    private.PlanRejected: public.PlanningStarted,
    workflow.WorkflowPaused: workflow.WorkflowResumed,
}
# The same, for the inputs that settle one in place of today's code.
_PLAYED_FOR: dict[type[Payload], type[Payload]] = {
    private.ContextGathered: private.ContextGathering,
    private.SetupFailed: private.SetupStarted,
}
# An exception in one of these stops its Run.
_MAY_FAIL = (
    private.SetupStarted,
    private.InputChecking,
    private.OutputChecking,
    private.ContextCompacting,
    public.PlanningStarted,
)


class LockstepPlayer:
    def __init__(self, recording: Recording, rerun: Rerun, comparison: Comparison) -> None:
        self._segments, self._rerun, self._comparison = recording.segments, rerun, comparison
        self._recorded = Tree(recording.run_id, rerun.tree.history)
        self._announced = Announced(self._recorded)
        # The last event of this commit, if that was an input about a tool call or a step.
        self._last_input: Payload | None = None

    async def play(self) -> None:
        recorded, (first, *others) = self._recorded, self._segments
        fold(recorded, [first])
        await opening.begin(self._rerun, recorded, unpack(recorded.id, first))
        for segment in others:
            batch, self._last_input = unpack(recorded.id, segment), None
            for tree in recorded, self._rerun.tree:
                pass_time(tree, batch.at, batch.driven_s)
            for event in batch.events:
                await self._take(event)
            await self._decide()
            self._comparison.check_has_caught_up()
        is_working = any(it.busy for it in recorded.active.values())
        if not (is_working or decide(recorded, set_up=recorded.runs)):
            self._comparison.check_is_not_ahead()

    async def _take(self, stored: Payload) -> None:
        recorded = self._recorded
        if not isinstance(stored, private.ChildEvent) or stored.child_run_id in recorded.runs:
            await self._follow(*recorded.unwrap(stored))
        apply(recorded, stored)
        run, event = recorded.unwrap(stored)
        self._announced.note(run, event)
        for action in actions_in(recorded, run, event):
            self._comparison.add_recorded(action)

    async def _follow(self, run: RunState, event: Payload) -> None:
        """Do to the rerun what this event calls for. It has not been applied to `run` yet."""
        rerun, kind = self._rerun, type(event)
        last_input, self._last_input = self._last_input, None
        if kind in _INPUTS:
            rerun.add(run.id, event)
        elif kind in _OF_A_MODEL_CALL or kind is private.ModelCompleted:
            await self._follow_model(run, event)
        elif kind in _COMMANDS or kind in _OUTCOMES:
            await self._follow_call(event, last_input)
        elif kind in _ANNOUNCED_BY:
            await self._perform(Key(run.id, _ANNOUNCED_BY[kind], getattr(event, "call_id", None)))
        elif kind in _PLAYED_FOR:
            if Key(run.id, _PLAYED_FOR[kind]) in rerun.announced:
                rerun.add(run.id, event)
        elif isinstance(event, private.SetupStarted):
            rerun.set_up.discard(run.id)
        elif isinstance(event, private.TaskRequested):
            is_plan = event.purpose == "planning"
            await self._perform(
                Key(run.id, public.PlanningStarted if is_plan else private.ContextCompacting)
            )
        elif isinstance(event, private.MessageStored):
            await rerun.steer(run.id, event)
        elif isinstance(event, private.RunStopping):
            await self._follow_stop(run, event)
        elif run.agent.is_workflow:
            await self._follow_workflow(run, event, last_input)

    async def _perform(self, key: Key, asked: tuple[workflow.StepRequest, ...] = ()) -> None:
        if self._rerun.can_perform(key):
            for event in await self._rerun.perform(key):
                self._rerun.add(key.run_id, self._as_recorded(event, asked))

    async def _follow_model(self, recorded: RunState, event: Payload) -> None:
        run = self._rerun.tree.runs.get(recorded.id)
        was, now = _model_call(recorded), run and _model_call(run)
        if not (run and was and now and was.is_deferred == now.is_deferred):
            return
        if isinstance(event, private.ModelCompleted):
            outcomes.check_arguments_are_still_refused(run, recorded.agent, event)
            for own in await self._rerun.call_model(run, partial(_stream, event)):
                if not isinstance(own, public.OutputDelta | public.PlanningDelta):
                    self._rerun.add(run.id, _with_recorded_ids(own, event))
        else:
            has_number = hasattr(event, "attempt")
            self._rerun.add(run.id, replace(event, attempt=now.number) if has_number else event)

    async def _follow_call(self, event: Payload, last_input: Payload | None) -> None:
        if (was := self._recorded.calls.get(_subject(event))) is None:
            raise damaged(self._recorded.id, f"it has no tool call {_subject(event)!r:.80}")
        is_led_to = type(last_input) in _LEADS_TO_AN_OUTCOME and _subject(last_input) == was.id
        if type(event) in _COMMANDS or is_led_to or self._awaits_input(was):
            self._last_input = event
            if (now := self._rerun.tree.calls.get(was.id)) and now.phase == was.phase:
                await self._rerun.give(self._recorded, was.id, event)

    def _awaits_input(self, call: Call) -> bool:
        """The timeout of a `Later` is one too, since it may be committed with any command."""
        if call.phase == "external":
            return (self._recorded.waits[call.id].due_at or math.inf) <= self._recorded.now
        return call.phase in ("running", "checking")

    async def _follow_stop(self, run: RunState, event: private.RunStopping) -> None:
        """It is the engine's decision, the failure of an activity, or else an input."""
        if _decides_on(self._recorded, run, event.code):
            return
        failed = [key for kind in _MAY_FAIL if (key := Key(run.id, kind)) in self._announced]
        if failed and event.code != "canceled":
            await self._perform(failed[0])
        else:
            self._rerun.add(run.id, event)

    async def _follow_workflow(
        self, run: RunState, event: Payload, last_input: Payload | None
    ) -> None:
        rerun, state = self._rerun, self._rerun.tree.root.program
        assert isinstance(state, WorkflowState)
        match event:
            case workflow.WorkflowUnloaded():
                rerun.add(run.id, event)
                await rerun.unload()
            case workflow.StepResult() if event.step_id in run.activities:
                self._last_input = event
                if event.step_id in rerun.tree.root.activities:
                    rerun.add(run.id, event)
            case public.StepCompleted() | public.StepFailed():
                self._last_input = last_input
            case workflow.WorkflowAdvanced(delivered=(number,)) if self._has_settled(
                last_input, number
            ):
                # A read's result is given to the function before it is committed.
                if (step := state.undelivered.get(number)) and step.outcome:
                    assignment, results = rerun.assignment(run.id, None), [(number, step.outcome)]
                    for own in await workflow_performers.activate(assignment, results):
                        rerun.add(run.id, self._as_recorded(own, event.asked))
            case workflow.WorkflowAdvanced():
                await self._perform(Key(run.id, workflow.WorkflowResumed), event.asked)

    def _has_settled(self, event: Payload | None, number: int) -> bool:
        state = self._recorded.root.program
        assert isinstance(state, WorkflowState)
        return _subject(event) == state.step_at(number).id

    def _as_recorded(self, event: Payload, recorded: tuple[workflow.StepRequest, ...]) -> Payload:
        """A request that is the same gets its recorded id, and its former place in the code."""
        if not isinstance(event, workflow.WorkflowAdvanced):
            return event
        tree, asked = self._rerun.tree, list(event.asked)
        assert isinstance(tree.root.program, WorkflowState)
        work, first = self._rerun.executions[tree.id].work, len(tree.root.program.steps)
        for index, (now, was) in enumerate(zip(event.asked, recorded, strict=False)):
            # A constant can be the same object as a part of `deps` in only one of two processes.
            if now.from_deps != was.from_deps and (its := work.get(first + index)):
                now = replace(now, digest=its.digest_without(was.from_deps))
            if now.identity == was.identity:
                asked[index] = replace(now, call_id=was.call_id, site=was.site)
        return replace(event, asked=tuple(asked))

    async def _decide(self) -> None:
        """Unless the recorded Run had no driver to do so, as after a command or while closing."""
        rerun, recorded = self._rerun, self._recorded
        may_write = not decide(recorded, set_up=recorded.runs)
        # A driver holds a write back while it has no thread for that.
        if not may_write and decide(recorded, may_write=False, set_up=recorded.runs):
            if not self._comparison.is_behind:
                return
            may_write = True
        await rerun.decide(may_write=may_write)
        while await self._end_what_was_not_recorded():
            await rerun.decide(may_write=may_write)

    async def _end_what_was_not_recorded(self) -> bool:
        """End the activities and pauses that only the rerun has. Returns whether it had any."""
        rerun, recorded = self._rerun, self._recorded
        own = [it for it in rerun.announced.in_flight() if it not in self._announced]
        keys = list(filter(rerun.can_perform, own))
        runs: list[RunState[Any]] = list(rerun.tree.active.values())
        paused = [it for it in runs if retries.is_waiting(rerun.tree, it)]
        paused = [it for it in paused if not retries.is_waiting(recorded, it)]
        for key in keys:
            await self._perform(key)
        for run in paused:
            rerun.add(run.id, private.ModelResumed())
        return bool(keys or paused)


def _subject(event: Payload | None) -> str:
    """The id of the tool call or the step that it is about."""
    return getattr(event, "call_id", None) or getattr(event, "step_id", "")


def _decides_on(tree: Tree, run: RunState, stop_code: str) -> bool:
    for stored in decide(tree, set_up=tree.runs):
        event = private.own_event(stored)
        if isinstance(event, private.RunStopping) and tree.unwrap(stored)[0] is run:
            return event.code == stop_code
    return False


def _model_call(run: RunState) -> ModelCallActivity | None:
    call = run.activities.get(MODEL_CALL)
    return call if isinstance(call, ModelCallActivity) and not call.interrupted else None


async def _stream(reply: private.ModelCompleted, request: ModelRequest) -> AsyncIterator[ReplyPart]:
    yield TextDelta(reply.text)
    for call in reply.calls:
        yield ToolCall(call.echo_id or "", call.tool, call.arguments)
    yield Finish(
        "tool_calls" if reply.calls else "stop",
        usage=reply.usage,
        applied_max_generation_tokens=request.max_generation_tokens,
    )


def _with_recorded_ids(event: Payload, recorded: private.ModelCompleted) -> Payload:
    if not isinstance(event, private.ModelCompleted):
        return event
    calls = [
        was if _is_garbled(was) else replace(now, call_id=was.call_id, echo_id=was.echo_id)
        for now, was in zip(event.calls, recorded.calls, strict=False)
    ]
    return replace(event, calls=tuple(calls), provider_state=recorded.provider_state)


def _is_garbled(call: private.CheckedCall) -> bool:
    """Whether its name or its arguments could not be stored, and so cannot be checked again."""
    if call.fault is None:
        return False
    code, text = call.fault
    is_unparsed = code == "limit_exceeded" or text.startswith("The arguments ")
    return call.tool == "unknown_tool" or (call.arguments == "{}" and is_unparsed)
