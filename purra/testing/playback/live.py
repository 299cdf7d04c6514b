"""Lets the real model move the rerun, and gives each call what its recorded twin was given.

A call takes its twin's id, so that their actions are paired, as are the child Runs that they start.
"""

import asyncio
from collections import Counter
from typing import Any

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import workflow_events as workflow
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import unpack
from purra.core.machine.agent_loop.model_calls import MODEL_CALL
from purra.core.machine.fold import fold
from purra.core.machine.recording import Recording
from purra.core.machine.state import RunState, Tree
from purra.core.machine.workflow.state import WorkflowState
from purra.testing.playback import opening
from purra.testing.playback.actions import Action, place_in
from purra.testing.playback.comparison import Comparison, diverged
from purra.testing.playback.differences import NOTHING, between
from purra.testing.playback.rerun import Rerun
from purra.testing.playback.script import Request, Script, request_of_call, request_of_step


class LivePlayer:
    def __init__(self, recording: Recording, rerun: Rerun, comparison: Comparison) -> None:
        self._first, self._script = recording.segments[0], Script(recording)
        self._rerun, self._tree, self._comparison = rerun, rerun.tree, comparison
        self._replies = Counter[str]()
        self._ending: Action | None = None
        # By a recorded step's id, the number of its twin.
        self._step_numbers: dict[str, int] = {}
        rerun.on_action = self._check
        for action in self._script.call_actions:
            comparison.add_recorded(action)

    async def play(self) -> None:
        rerun, tree = self._rerun, self._tree
        fold(start := Tree(tree.id), [self._first])
        await opening.begin(rerun, start, unpack(tree.id, self._first))
        # As in `invoke`, it then has no patience with an outage.
        tree.root.request = replace(tree.root.request, unstored=True)
        rerun.add(tree.id, private.RunAdmitted())
        await self._steer(tree.root)
        while True:
            await rerun.decide()
            if not (await self._work() or await self._give() or await self._end_a_timer()):
                return self._compare_ends()

    def _check(self, action: Action) -> None:
        if action.subject in self._tree.calls:
            self._comparison.add_rerun(action)
            was, now = self._comparison.first_unpaired(action.subject)
            if was and now:
                raise self._comparison.mismatch(was, now)
        elif action.subject == self._tree.id and (action.is_stop or action.kind == "output"):
            self._ending = action

    async def _work(self) -> bool:
        """Perform one activity that is not a tool's. Returns whether there was one."""
        rerun = self._rerun
        for run in self._tree.active.values():
            if run.busy and (run.stop or run.must_halt) and not run.has_wound_down:
                rerun.add(run.id, private.RunInterrupted())
                return True
            if MODEL_CALL in run.activities:
                await self._call_model(run)
                return True
        for key in filter(rerun.can_perform, rerun.announced.in_flight()):
            run = self._tree.runs[key.run_id]
            events = await rerun.perform(key)
            if key.kind is private.ContextGathering:
                events = [self._script.material.get(run.id, events[0])]
            for event in events:
                rerun.add(run.id, self._with_twins(run, event))
            return True
        return False

    async def _call_model(self, run: RunState[Any]) -> None:
        for event in await self._rerun.call_model(run, None):
            self._rerun.add(run.id, self._with_twins(run, event))
            if isinstance(event, private.ModelCompleted):
                self._replies[run.id] += 1
                answer = run.program.answer
                await self._steer(run, has_answer=answer.is_final or answer.blank is not None)

    async def _steer(self, run: RunState, *, has_answer: bool = False) -> None:
        """Each message comes after as many replies as it did, or else before the Run would end."""
        messages = self._script.messages[run.id]
        due = max(self._replies[run.id], messages[0][0] if messages and has_answer else 0)
        while messages and messages[0][0] <= due:
            await self._rerun.steer(run.id, messages.popleft()[1])

    def _with_twins(self, run: RunState, event: Payload) -> Payload:
        if isinstance(event, private.ModelCompleted):
            place, calls = f"model call {event.attempt}", list(event.calls)
            for index, call in enumerate(calls):
                if not call.fault:
                    twin = self._twin(run, place, request_of_call(run, call))
                    calls[index] = replace(call, call_id=twin.id)
            return replace(event, calls=tuple(calls))
        if isinstance(event, workflow.WorkflowAdvanced):
            assert isinstance(run.program, WorkflowState)
            asked = []
            for number, step in enumerate(event.asked, len(run.program.steps)):
                twin = self._twin(run, f"step {number + 1}", request_of_step("", step))
                self._step_numbers[twin.id] = number
                asked.append(replace(step, call_id=step.call_id and twin.id, site=twin.site))
            return replace(event, asked=tuple(asked))
        return event

    def _twin(self, run: RunState, place: str, request: Request) -> Request:
        if twin := self._script.take_twin(run.id, request):
            return twin
        unmade = self._script.unmade[run.id]
        raise diverged(run, place, unmade[0].words if unmade else NOTHING, request.words)

    async def _give(self) -> bool:
        """Give one open call its decision or its outcome. Returns whether there was one."""
        rerun, script, tree = self._rerun, self._script, self._tree
        for item in tree.pending:
            if item.kind == "approval" and (events := script.decisions.pop(item.call_id, None)):
                for event in events:
                    rerun.add(tree.calls[item.call_id].run_id, event)
                return True
        for id, events in script.outcomes.items():
            if await self._give_outcome(id, events):
                del script.outcomes[id]
                return True
        return False

    async def _give_outcome(self, id: str, events: list[Payload]) -> bool:
        tree, state = self._tree, self._tree.root.program
        if isinstance(result := events[0], workflow.StepResult):
            assert isinstance(state, WorkflowState)
            number = self._step_numbers.get(id)
            step = state.open.get(id) if number is None else state.step_at(number)
            if step is None or not (step.id in tree.root.activities or step.id in tree.waits):
                return False
            self._rerun.add(tree.id, replace(result, step_id=step.id))
            return True
        call = tree.calls.get(id)
        is_question = call and call.phase == "asking" and call.tool and call.tool.policy == "input"
        if not (call and (is_question or call.phase in ("running", "checking", "sleeping"))):
            return False
        for event in events:
            await self._rerun.give(self._script.tree, id, event)
        return True

    async def _end_a_timer(self) -> bool:
        """Only the pause before another try at the provider takes its time."""
        tree = self._tree
        for wait in tree.waits.values():
            if wait.when_due == (private.ModelResumed(),) and wait.due_at:
                await asyncio.sleep(wait.due_at - tree.now)
                self._rerun.add(wait.run_id, private.ModelResumed())
                return True
        return False

    def _compare_ends(self) -> None:
        script, found = self._script, self._comparison.differences
        for run in self._tree.runs.values():
            if unmade := script.unmade[run.id]:
                where = place_in(run, "the calls")
                found.append(between("action", run.id, where, unmade[0].words, NOTHING))
            elif run.id in script.tree.runs:
                self._compare_writes(script.tree.runs[run.id], run)
        was, now = script.ending, self._ending
        # A Run that was canceled, or had not ended, does not say how this one should end.
        if was and was.identity != "canceled" and not (now and was.is_same(now)):
            raise self._comparison.mismatch(was, now)

    def _compare_writes(self, recorded: RunState, run: RunState) -> None:
        was, now = ([it for it in r.writes if it.run_id == r.id] for r in (recorded, run))
        for old, new in zip(was, now, strict=False):
            if old.id != new.id:
                words = (request_of_call(run, it.request).words for it in (old, new))
                where = place_in(run, "the order of writes")
                self._comparison.differences.append(between("action", run.id, where, *words))
                return
