"""Shows a Run's progress on stderr: the plan as a checklist, tool calls, children and sleeps."""

import re
from dataclasses import dataclass
from typing import Any

from ar_cli.output.console import Console
from ar_cli.output.pending import call_text
from purra.operations.call_texts import is_of_flow_undo
from purra.operations.time_texts import due_text, read_time, sleep_text
from purra.operations.wording import done_by

_TO_DO, _RUNNING, _DONE, _FAILED, _STOPPED = " ", ">", "x", "!", "-"
_PLANNING = {
    "start": "planning",
    "repair": "that plan was not valid; planning again",
    "replan": "a step failed; planning the rest again",
    "steer": "there is a new message; planning the rest again",
}
# The id and goal of a `flow.step` or a `flow.undo`. The goal is a function's name.
_WORKFLOW_STEP = re.compile(r"step-\d+ <?\w+>?")
_STEP_STATUS = {"step.started": "running", "step.completed": "done", "step.failed": "failed"}
_FAILURES = {
    "denied": "denied by a review",
    "skipped": "skipped, since an earlier write failed",
}


@dataclass
class _Step:
    id: str
    goal: str
    mark: str = _TO_DO

    def __str__(self) -> str:
        return f"  [{self.mark}] {self.goal}"


class Progress:
    """Tracks the plan and the tool calls of the latest Run.

    It is separate from the views because `ar exec` receives one Run over several replies.
    With `is_workflow` None, it infers from the steps whether the Run is a workflow's.
    """

    def __init__(self, console: Console, is_workflow: bool | None = None) -> None:
        self._console, self._is_workflow = console, is_workflow
        self._run_id: object = None
        self._steps: list[_Step] = []
        self._labels: dict[str, str] = {}  # by the id of a call, a child Run or a workflow's step
        self._is_steered = False  # by a message that has come since a step last failed

    def update(self, event: Any) -> list[str]:
        """Record an event, and return the lines that describe it."""
        if event.get("run_id", self._run_id) != self._run_id:
            self._run_id, self._steps, self._labels = event["run_id"], [], {}
            self._is_steered = False
        return self._update_flow(event) or self._update_plan(event) or self._update_calls(event)

    def show(self, kind: str, lines: list[str]) -> None:
        """Print the lines from `update`. On a terminal, a checklist change is redrawn in place."""
        is_of_plan = self._steps and (kind == "planning.completed" or kind.startswith("step."))
        if self._console.can_pin and is_of_plan:
            self.show_plan()
        else:
            self._console.note_lines(lines)

    def show_plan(self) -> None:
        """Show the checklist, pinned until the plan has finished."""
        if not self._steps:
            return
        marks = [step.mark for step in self._steps]
        focus = next((n for n, mark in enumerate(marks) if mark in (_RUNNING, _TO_DO)), len(marks))
        self._console.pin(self._checklist(), focus + 1)
        if focus == len(marks) and marks[-1] not in (_FAILED, _STOPPED):
            self._console.unpin()

    def _checklist(self) -> list[str]:
        return ["Plan:", *map(str, self._steps)]

    def _update_flow(self, event: Any) -> list[str]:
        """A workflow's steps have the events of a plan's, but are not known ahead."""
        match event:
            case {"kind": "planning.started" | "planning.completed"}:
                self._is_workflow = False
            case {"kind": "step.started", "payload": {"step_id": str(id), "goal": str(name)}}:
                if self._is_workflow is None and _WORKFLOW_STEP.fullmatch(f"{id} {name}"):
                    self._is_workflow = True
                if self._is_workflow:
                    self._labels[id] = name
        match event:
            case {"kind": str(kind), "payload": {"step_id": str(id)}} if self._is_workflow:
                if status := _STEP_STATUS.get(kind):
                    return [f"[{self._labels.get(id, 'step')}] {status}"]
        return []

    def _update_plan(self, event: Any) -> list[str]:
        match event:
            case {"kind": "planning.started", "payload": {"reason": str(reason)}}:
                reason = "steer" if reason == "replan" and self._is_steered else reason
                return [f"[plan] {_PLANNING.get(reason, 'planning')}"]
            case {"kind": "planning.progress", "payload": {"text": text}}:
                return [f"[plan] {text}"]
            case {"kind": "planning.completed", "payload": {"steps": list(steps)}}:
                past = [step for step in self._steps if step.mark != _TO_DO]
                fresh = [step for step in steps if isinstance(step, dict)]
                self._steps = past + [_Step(str(s.get("id")), str(s.get("goal"))) for s in fresh]
                return self._checklist()
            case {"kind": "step.started", "payload": {"step_id": str(id), "goal": str(goal)}}:
                return self._mark(id, _RUNNING, goal)
            case {"kind": "step.completed", "payload": {"step_id": str(id)}}:
                return self._mark(id, _DONE, f"Step {id}")
            case {"kind": "step.failed", "payload": {"step_id": str(id)}}:
                self._is_steered = False
                return self._mark(id, _FAILED, f"Step {id}")
            case {"kind": "step.interrupted", "payload": {"step_id": str(id)}}:
                return self._mark(id, _STOPPED, f"Step {id}")
        return []

    def mark_stopped(self) -> None:
        """Mark the running step as stopped, after the Run has failed or been canceled."""
        for step in self._steps:
            if step.mark == _RUNNING:
                self.show("step.stopped", self._mark(step.id, _STOPPED, step.goal))

    def _mark(self, id: str, mark: str, goal: str) -> list[str]:
        # Search from the end, since a new plan may reuse the id of a step that failed.
        step = next((step for step in reversed(self._steps) if step.id == id), None)
        if step is None:  # the plan was made before the first event that we received
            self._steps.append(step := _Step(id, goal))
        step.mark = mark
        return [str(step)]

    def _update_calls(self, event: Any) -> list[str]:
        child = event.get("child_run_id")
        prefix = f"{self._labels.get(str(child), 'sub-agent')} > " if child else ""
        match event:
            case {"payload": {"call_id": str(id)}} if self._is_workflow and not child:
                prefix = "undo > " if is_of_flow_undo(id) else ""
        match event:
            case {"kind": "run.sleeping", "payload": {"call_id": str(id)}}:
                return sleep_lines(event, self._labels.get(id, f"{prefix}tool"))
            case {"kind": "run.sleeping" | "run.scheduled"}:
                return sleep_lines(event, f"{prefix}model")
            case {"kind": "message.received", "payload": {"by": by}}:
                self._is_steered |= not child
                return [f"[{prefix}message] {done_by('sent', by)}, for the model's next call"]
            case {"kind": "child.started", "payload": {"child_run_id": str(id), **details}}:
                label = self._labels.get(str(details.get("call_id")))
                label = self._labels[id] = label or f"{prefix}{details.get('agent')}"
                return [f"[{label}] sub-agent, Run {id}"]
            case {"kind": str(kind), "payload": {"tool": tool, **details}}:
                label = self._labels[str(details.get("call_id"))] = f"{prefix}{tool}"
                if child and kind in ("approval.requested", "input.requested"):
                    return [f"[{label}] waiting for you"]
                if status := _tool_status(kind, details) or _wait_status(kind, tool, details):
                    return [f"[{label}] {status}"]
        return []


def sleep_lines(event: object, label: str | None = None) -> list[str]:
    """`label` names what sleeps: a model in an outage, or a tool that has asked to."""
    match event:
        case {"kind": "run.sleeping", "payload": {"until": until, "reason": "workflow"}}:
            if wake_at := read_time(until):
                return [f"[workflow] {sleep_text(wake_at, None)}"]
        case {"kind": "run.sleeping", "payload": {"until": until, "call_id": str()}}:
            if wake_at := read_time(until):
                return [f"[{label or 'tool'}] {sleep_text(wake_at, None)}"]
        case {"kind": "run.sleeping", "payload": {"until": until, "reason": str(reason)}}:
            if wake_at := read_time(until):
                return [f"[{label or 'model'}] {sleep_text(wake_at, reason)}"]
        case {"kind": "run.scheduled", "payload": {"start_at": start}}:
            if start_at := read_time(start):
                return [f"[run] scheduled for {due_text(start_at)}"]
    return []


def _tool_status(kind: str, details: dict[object, object]) -> str | None:
    match kind, details:
        case "tool.started", _:
            return "running"
        case "tool.progress", {"message": message, "fraction": float(done) | int(done)}:
            return f"{done:.0%} {message}"
        case "tool.progress", {"message": message}:
            return f"{message}"
        case "tool.completed", _:
            return "done"
        case "tool.failed", {"code": code}:
            return _FAILURES.get(str(code), f"failed ({code})")
        case "tool.uncertain", _:
            return "stopped, and may or may not have taken effect"
    return None


def _wait_status(kind: str, tool: object, details: dict[object, object]) -> str | None:
    match kind, details:
        case "approval.amended", {"arguments": arguments}:
            return f"{done_by('amended', details.get('by'))}: {call_text(str(tool), arguments)}"
        case "approval.resolved", {"approved": approved}:
            return "approved" if approved else "rejected"
        case "approval.expired", _:
            return "the approval expired, which rejects the call"
        case "tool.deferred", _:
            until = read_time(details.get("expires_at"))
            return "waiting for its result" + (f" until {due_text(until)}" if until else "")
        case "tool.resolved", _:
            return done_by("resolved", details.get("by"))
    return None
