"""Turns the events of one Run into the rows of its timeline."""

from collections.abc import Hashable

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.events import AnyEvent
from purra.core.values import jsontext
from purra.core.values.messages import Message
from purra.operations import call_texts
from purra.operations.sleeps import refusal_text
from purra.operations.timeline.rows import Entry, Rows, time_text
from purra.operations.wording import done_by

_ACTIVITIES = frozenset({"model", "deferred", "tool", "plan", "context", "compaction", "setup"})


class TimelineBuilder(Rows):
    def __init__(
        self, private: bool, is_undo: bool, calls: dict[str, str], heading: Entry | None = None
    ) -> None:
        super().__init__(calls)
        self._heading = heading  # a child's entry in its parent's timeline
        self._private, self._is_undo = private, is_undo
        self._cut_off: dict[Hashable, Entry] = {}  # a model call among these is charged later
        self._model: str | None = None  # the one that was asked last
        self._has_switched = False
        self._unread: list[Entry] = []  # the messages that the Run has been steered with

    def branch(self, event: AnyEvent, started: public.ChildStarted) -> "TimelineBuilder":
        """Turn a tool's entry into a child's, and give the builder that fills it."""
        if started.call_id not in self._open:  # a retry goes on with a child that its origin began
            self._begin(event, "tool", started.call_id)
        entry = self._open[started.call_id]
        is_undo = self._is_undo or call_texts.is_of_flow_undo(started.call_id)
        child = TimelineBuilder(self._private, is_undo, self._calls, entry)
        entry.step, entry.child_run_id = "child", started.child_run_id
        entry.timeline = child.entries
        return child

    def add(self, event: AnyEvent) -> None:
        if self._heading and isinstance(event.payload, public.Ending):
            usage = self._heading.usage = event.payload.usage
            self._heading.cost, self._heading.estimated_cost = usage.cost, usage.estimated_cost
        self._add_plan(event)
        self._add_context(event)
        self._add_run(event)
        self._add_owner(event)
        self._add_undo(event)
        self._add_pause(event)
        self._add_model(event)
        self._add_tool(event)
        self._add_approval(event)
        self._add_host(event)
        self._add_delay(event)
        self._add_admission(event)
        self._add_message(event)
        self._add_hook(event)

    def _add_run(self, event: AnyEvent) -> None:
        match event.payload:
            case private.RunConfigured(order=request) | private.ChildConfigured(order=request) if (
                not self._heading
            ):
                for message in request.input:
                    self._entry(event, "input", f"{message.role}: {message.text}")
            case private.RunInterrupted():
                for key, entry in list(self._open.items()):
                    if entry.step in _ACTIVITIES:
                        # No duration: this is when it was noticed, perhaps days later.
                        self._open.pop(key).outcome = "interrupted"
                        self._cut_off[key] = entry
                self._entry(event, "run", "interrupted")
            case public.OutputFinal(output=output, private=is_private) if not self._is_undo:
                text = output if isinstance(output, str) else jsontext.encode(output).decode()
                # To its parent, a child's answer is a tool's result.
                hidden = (is_private or self._heading) and not self._private
                self._entry(event, "answer", "(private)" if hidden else text)
            case public.RunCompleted():
                self._finish(event, "completed")
            case public.RunFailed(code=code, message=text):
                self._finish(event, f"failed [{code}]: {text}")
            case public.RunCanceled(by=by):
                self._finish(event, done_by("canceled", by))

    def _add_owner(self, event: AnyEvent) -> None:
        match event.payload:
            case private.RunReconfigured(agents=(agent, *_), outdated=outdated):
                text = f"by version {agent.version}, with the model {agent.model.model}"
                if agent.is_workflow:
                    text = "by a Workflow with other tools, agents or settings"
                if outdated:
                    text += f". Cannot go on: {'; '.join(self._calls[it] for it in outdated)}"
                self._entry(event, "adoption", text)
            case private.RunBlocked(code=code, message=message):
                self._end(event, "blocked", "still blocked")
                self._open["blocked"] = self._entry(event, "blocked", f"{code}: {message}")
            case private.RunUnblocked():
                self._end(event, "blocked", "unblocked")
            case private.RunContinued(origin=origin, budgets=budgets):
                afresh = ", with new budgets" if budgets else ""
                self._entry(event, "run", f"goes on from Run {origin}{afresh}")
            case private.RunRetried(run_id=run_id):
                self._entry(event, "run", f"retried as Run {run_id}")
            case private.RunRewound(origin=origin, branched_from=branched_from):
                how = "" if branched_from is None else ", into another session"
                self._entry(event, "run", f"forked from Run {origin}{how}")
            case private.RunForked(run_id=run_id):
                self._entry(event, "run", f"forked as Run {run_id}")

    def _add_undo(self, event: AnyEvent) -> None:
        match event.payload:
            case private.RunUndoing(target=target, origin=origin, by=by, kept=kept):
                again = "" if origin == target else f", going on from Run {origin}"
                entry = self._entry(event, "run", f"undo of Run {target}{again}")
                entry.outcome = done_by("asked", by)
                texts = call_texts.of_calls(kept)
                for it in kept:
                    why = f"belongs to Run {it.made_by}" if it.made_by else "has no undo"
                    self._entry(event, "kept", texts[it.call_id], it.call_id).outcome = why
            case public.OutputFinal(output={"undone": [*undone], "kept": [*left]}) if self._is_undo:
                self._entry(event, "answer", f"{len(undone)} undone, {len(left)} kept")
            case private.RunUndone(run_id=run_id, call_ids=()):
                self._entry(event, "run", f"followed by Run {run_id}, an undo")
            case private.RunUndone(run_id=run_id, call_ids=call_ids):
                text = f"Run {run_id} is to undo {len(call_ids)} of its writes"
                self._entry(event, "run", text)

    def _add_pause(self, event: AnyEvent) -> None:
        match event.payload:
            case private.ModelPaused():
                self._open["pause"] = self._entry(event, "pause", "before a retry")
            case public.RunSleeping(until=until, reason=reason, call_id=None):
                text = f"after {reason}, until {time_text(until)}"
                self._open["pause"] = self._entry(event, "sleep", text)
            case private.ModelDeferred(attempt=attempt):
                self._end(event, attempt, "not sent")
                self._open["pause"] = self._entry(event, "deferred", "for its turn at the gateway")
            case private.ModelResumed() | public.RunWoken(call_id=None) | private.ModelAdmitted():
                self._end(event, "pause", "done")
            case private.ModelStarted():  # an adoption ends a pause with no event of its own
                self._end(event, "pause", "cut short")

    def _add_plan(self, event: AnyEvent) -> None:
        match event.payload:
            case public.PlanningStarted(reason=reason):
                self._open["plan"] = self._entry(event, "plan", reason)
            case public.PlanningCompleted(steps=steps):
                if entry := self._open.get("plan"):
                    entry.text += ": " + "; ".join(f"{step.id}. {step.goal}" for step in steps)
                self._end(event, "plan", "done")
            case private.PlanRejected(problem=problem):
                if entry := self._open.get("plan"):
                    entry.text += f": {problem}"
                self._end(event, "plan", "invalid")
            case public.StepStarted(step_id=step_id, goal=goal):
                self._open["step"] = self._entry(event, "step", f"{step_id}. {goal}")
            case public.StepCompleted():
                self._end(event, "step", "done")
            case public.StepFailed():
                self._end(event, "step", "failed")
            case public.StepInterrupted():
                self._end(event, "step", "interrupted by a message")

    def _add_context(self, event: AnyEvent) -> None:
        match event.payload:
            case private.ContextGathering():
                self._open["context"] = self._entry(event, "context", "from the context providers")
            case private.ContextGathered():
                self._end(event, "context", "done")
            case private.ContextCompacting(forced=forced):
                why = "the provider refused the request" if forced else "the window is nearly full"
                self._open["compaction"] = self._entry(event, "compaction", why)
            case private.ContextCompacted(messages=messages):
                self._end(event, "compaction", f"{len(messages)} messages left")
            case private.ContextKept(cause=cause):
                if entry := self._open.get("compaction"):
                    entry.text += f": {cause}"
                self._end(event, "compaction", "no change")

    def _add_model(self, event: AnyEvent) -> None:
        match event.payload:
            case private.ModelStarted(attempt=attempt, purpose=purpose, model=model):
                is_other = self._has_switched or self._model not in (None, model)
                text = f"{purpose}, by {model}" if is_other else purpose
                self._open[attempt] = self._entry(event, "model", text)
                self._model, self._has_switched = model, False
            case private.ModelSwitched():
                self._has_switched = True
            case private.ModelCompleted(attempt=attempt, calls=calls, usage=usage, cost=cost):
                self._calls |= call_texts.of_calls(calls)
                if entry := self._end(event, attempt, "done", usage):
                    entry.cost = cost
            case private.ModelFailed(attempt=attempt, code=code, usage=usage, cost=cost) as failure:
                outcome = f"{'not sent' if failure.unsent else 'failed'} ({code})"
                if entry := self._end(event, attempt, outcome, usage) or self._cut_off.get(attempt):
                    entry.cost, entry.estimated_cost = (
                        (None, cost) if failure.died else (cost, None)
                    )
            case private.QuotaRefused(attempt=attempt) as refusal:
                if entry := self._end(event, attempt, "not sent"):
                    entry.text += f": {refusal_text(refusal)}"

    def _add_tool(self, event: AnyEvent) -> None:
        match event.payload:
            case public.ToolStarted(call_id=call_id):
                self._begin(event, "tool", call_id)
            case public.ToolCompleted(call_id=call_id):
                self._settle(event, call_id, "done")
            case public.ToolFailed(call_id=call_id, code=code):
                self._settle(event, call_id, f"failed ({code})")
            case private.ToolDoubted(call_id=call_id):
                self._end(event, call_id, "outcome unknown")
            case private.ToolChecking(call_id=call_id):
                self._begin(event, "check", call_id)
            case private.ToolCleared(call_id=call_id):
                self._end(event, call_id, "safe to run again")
            case private.ToolResult(call_id=call_id, content=content) if self._private:
                self._entry(event, "result", Message("tool", content).text, call_id)

    def _add_approval(self, event: AnyEvent) -> None:
        match event.payload:
            case public.ApprovalRequested(call_id=call_id, note=note):
                self._begin(event, "approval", call_id)
                if note:
                    self._entry(event, "note", note, call_id)
            case public.ApprovalAmended(call_id=call_id, by=by) as amendment:
                text = self._calls[call_id] = call_texts.of_amendment(amendment)
                self._entry(event, "amendment", text, call_id).outcome = done_by("amended", by)
            case public.ApprovalExpired(call_id=call_id):
                self._end(event, call_id, "expired")
            case public.ApprovalResolved(call_id=call_id, approved=approved, reason=reason, by=by):
                verdict = done_by("approved" if approved else "rejected", by)
                self._end(event, call_id, f"{verdict}: {reason}" if reason else verdict)

    def _add_host(self, event: AnyEvent) -> None:
        match event.payload:
            case public.InputRequested(call_id=call_id):
                self._begin(event, "question", call_id)
            case public.InputProvided(call_id=call_id, by=by):
                self._end(event, call_id, done_by("answered", by))
            case public.ToolUncertain(call_id=call_id):
                self._end(event, call_id, "outcome unknown")
                self._begin(event, "uncertain", call_id)
            case private.ToolReconciled(call_id=call_id, happened=happened, by=by):
                verdict = "happened" if happened else "did not happen"
                self._end(event, call_id, f"{verdict}, {done_by('reconciled', by)}")

    def _add_delay(self, event: AnyEvent) -> None:
        """A call's result that comes later: from the host, or after a sleep."""
        match event.payload:
            case public.ToolDeferred(call_id=call_id):
                self._end(event, call_id, "result comes later")
                self._begin(event, "external", call_id)
            case public.ToolResolved(call_id=call_id, by=by):
                self._end(event, call_id, done_by("resolved", by))
            case public.RunSleeping(until=until, call_id=str(call_id)):
                self._end(event, call_id, "fell asleep")
                text = f"until {time_text(until)}, in {self._calls[call_id]}"
                self._open[call_id] = self._entry(event, "sleep", text, call_id)
            case private.ToolWoken(call_id=call_id):
                self._end(event, call_id, "ended by a message")
            case private.RunStopping():  # the call will succeed, as if it had slept its time
                for key, entry in list(self._open.items()):
                    if entry.step == "sleep" and entry.call_id:
                        self._end(event, key, "stopped")

    def _add_admission(self, event: AnyEvent) -> None:
        match event.payload:
            case public.RunScheduled(start_at=start_at):
                self._open["start"] = self._entry(event, "scheduled", f"for {time_text(start_at)}")
            case private.RunQueued() if "start" not in self._open:
                self._open["start"] = self._entry(event, "queued", "for its turn in the session")
            case private.RunAdmitted():
                self._end(event, "start", "done")

    def _add_message(self, event: AnyEvent) -> None:
        match event.payload:
            case private.MessageStored(messages=messages):
                entry = self._entry(event, "steer", "user: " + " ".join(it.text for it in messages))
                self._unread.append(entry)
            case public.MessageReceived(by=by) if self._unread:
                self._unread[-1].outcome = f"{done_by('sent', by)}, unread"
            case private.MessageRead():
                for entry in self._unread:
                    entry.outcome = f"{entry.outcome}".removesuffix("unread") + "read"
                    entry.duration_s = max(0.0, (event.at - entry.at).total_seconds())
                self._unread.clear()
            case public.OutputRetracted():
                self._entry(event, "withdrawal", "of the answer that had been shown")

    def _add_hook(self, event: AnyEvent) -> None:
        match event.payload:
            case private.SetupStarted():
                self._open["setup"] = self._entry(event, "setup", "by the setup hook")
            case private.SetupCompleted():
                self._end(event, "setup", "done")
            case private.SetupFailed():
                self._end(event, "setup", "failed (hook_failed)")
            case private.OutputRefused(reason=reason):
                text = reason if self._private else "(private)"
                self._entry(event, "withdrawal", text).outcome = "refused by on_output"
            case private.PendingNotified(call_id=call_id, failed=True):
                entry = self._entry(event, "notification", self._calls[call_id], call_id)
                entry.outcome = "on_pending failed"
