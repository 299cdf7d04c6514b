"""The rows that only a workflow's timeline has: its `flow.step`, `flow.sleep` and `flow.undo`."""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import AnyEvent
from purra.core.journal.workflow_events import StepResult, WorkflowAdvanced
from purra.core.values import jsontext
from purra.core.values.messages import Message
from purra.operations import call_texts
from purra.operations.timeline.builder import TimelineBuilder
from purra.operations.timeline.rows import time_text


class WorkflowBuilder(TimelineBuilder):
    def __init__(self, private: bool, is_undo: bool, calls: dict[str, str]) -> None:
        super().__init__(private, is_undo, calls)
        self._functions: set[str] = set()  # the names that `flow.step` has been given
        self._names: dict[str, str] = {}  # by id, those of the steps that have been started
        self._blocked_seq: int | None = None

    def add(self, event: AnyEvent) -> None:
        match event.payload:
            case private.RunConfigured(order=request):
                for message in request.input:
                    self._entry(event, "input", message.text)
            case WorkflowAdvanced(asked=asked):
                self._calls |= call_texts.of_requests(asked)
                self._functions.update(it.name for it in asked if it.method == "step")
            case public.StepStarted(step_id=id, goal="undo") if "undo" not in self._functions:
                self._open[id] = self._entry(event, "undo", "of the writes so far")
            case public.StepStarted(step_id=id, goal=name):
                self._open[id], self._names[id] = self._entry(event, "step", name), name
            case public.RunSleeping(reason="workflow", until=until, call_id=id):
                self._open[id] = self._entry(event, "sleep", f"until {time_text(until)}")
            case StepResult() as result:
                self._add_result(event, result)
            case private.RunBlocked():
                self._blocked_seq = event.seq
                super().add(event)
            case private.RunInterrupted() if self._blocked_seq == event.seq - 1:
                pass  # it only ends the replay that found the change
            case private.RunInterrupted():
                for key, entry in list(self._open.items()):
                    if entry.step == "step":
                        self._open.pop(key).outcome = "interrupted"
                super().add(event)
            case _:
                super().add(event)

    def _add_result(self, event: AnyEvent, result: StepResult) -> None:
        id, code, text = result.step_id, result.code, Message("tool", result.content).text
        outcome = (
            "done" if code is None else "canceled" if code == "stopped" else f"failed ({code})"
        )
        entry = self._end(event, id, outcome)
        if entry is None and id in self._names:  # it was interrupted, and has not run again
            entry = self._entry(event, "step", self._names[id])
            entry.outcome = outcome
        if entry is None or entry.step == "sleep":
            return
        if entry.step == "undo" and code is None:
            match jsontext.decode(text):
                case {"undone": [*undone], "kept": [*kept]}:
                    entry.text += f": {len(undone)} undone, {len(kept)} kept"
        elif self._private:
            self._entry(event, "result", text)
