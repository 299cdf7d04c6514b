"""A Run's journal, retold for a person: one entry for each step, with its time and tokens."""

from collections.abc import Hashable
from contextlib import aclosing
from datetime import datetime
from typing import Any

from msgspec import Struct

from purra.core import jsontext
from purra.core import payloads as p
from purra.core import records as r
from purra.core.events import Event
from purra.core.messages import Message
from purra.core.model import Usage
from purra.run import Run


class Entry(Struct, kw_only=True):
    """A step that began at event `seq`. It has a `duration_s` once it has ended, if it took time.

    `text` holds what models and tools wrote, unescaped.
    """

    seq: int
    at: datetime
    step: str
    text: str
    call_id: str | None = None
    outcome: str | None = None
    duration_s: float | None = None
    usage: Usage | None = None


async def read_timeline(run: Run[Any], *, last_seq: int, private: bool = False) -> list[Entry]:
    """The steps up to `last_seq`. Only with `private` are tool results and private answers told."""
    teller = _Teller(private)
    async with aclosing(run.events(private=True, follow=False)) as events:
        async for event in events:
            if event.seq > last_seq:
                break
            teller.hear(event)
    return teller.entries


class _Teller:
    def __init__(self, private: bool) -> None:
        self.entries: list[Entry] = []
        self._private = private
        self._open: dict[Hashable, Entry] = {}  # by call id, or by a model call's attempt
        self._calls: dict[str, str] = {}

    def hear(self, event: Event) -> None:
        self._hear_run(event)
        self._hear_model(event)
        self._hear_tool(event)
        self._hear_host(event)

    def _hear_run(self, event: Event) -> None:
        match event.payload:
            case r.RunConfigured(order=order):
                for message in order.input:
                    self._add(event, "input", f"{message.role}: {message.text}")
            case r.RunInterrupted():
                for key, entry in list(self._open.items()):
                    if entry.step in ("model", "tool"):
                        # No duration: this is when it was noticed, perhaps days later.
                        self._open.pop(key).outcome = "interrupted"
                self._add(event, "run", "interrupted")
            case p.OutputFinal(output=output, private=private):
                text = output if isinstance(output, str) else jsontext.encode(output).decode()
                self._add(event, "answer", "(private)" if private and not self._private else text)
            case p.RunCompleted():
                self._finish(event, "completed")
            case p.RunFailed(code=code, message=text):
                self._finish(event, f"failed [{code}]: {text}")
            case p.RunCanceled(by=by):
                self._finish(event, _by("canceled", by))

    def _hear_model(self, event: Event) -> None:
        match event.payload:
            case r.ModelStarted(attempt=attempt, purpose=purpose):
                self._open[attempt] = self._add(event, "model", purpose)
            case r.ModelCompleted(attempt=attempt, calls=calls, usage=usage):
                self._calls |= {call.call_id: f"{call.tool} {call.arguments}" for call in calls}
                self._end(event, attempt, "done", usage)
            case r.ModelFailed(attempt=attempt, code=code, usage=usage):
                self._end(event, attempt, f"failed ({code})", usage)

    def _hear_tool(self, event: Event) -> None:
        match event.payload:
            case p.ToolStarted(call_id=call_id):
                self._begin(event, "tool", call_id)
            case p.ToolCompleted(call_id=call_id):
                self._settle(event, call_id, "done")
            case p.ToolFailed(call_id=call_id, code=code):
                self._settle(event, call_id, f"failed ({code})")
            case r.ToolDoubted(call_id=call_id):
                self._end(event, call_id, "outcome unknown")
            case r.ToolChecking(call_id=call_id):
                self._begin(event, "check", call_id)
            case r.ToolCleared(call_id=call_id):
                self._end(event, call_id, "safe to run again")
            case r.ToolResult(call_id=call_id, content=content) if self._private:
                self._add(event, "result", Message("tool", content).text, call_id)

    def _hear_host(self, event: Event) -> None:
        match event.payload:
            case p.ApprovalRequested(call_id=call_id):
                self._begin(event, "approval", call_id)
            case p.ApprovalResolved(call_id=call_id, approved=approved, reason=reason, by=by):
                verdict = _by("approved" if approved else "rejected", by)
                self._end(event, call_id, f"{verdict}: {reason}" if reason else verdict)
            case p.InputRequested(call_id=call_id):
                self._begin(event, "question", call_id)
            case p.InputProvided(call_id=call_id, by=by):
                self._end(event, call_id, _by("answered", by))
            case p.ToolUncertain(call_id=call_id):
                self._end(event, call_id, "outcome unknown")
                self._begin(event, "uncertain", call_id)
            case r.ToolReconciled(call_id=call_id, happened=happened, by=by):
                verdict = "happened" if happened else "did not happen"
                self._end(event, call_id, f"{verdict}, {_by('reconciled', by)}")

    def _add(self, event: Event, step: str, text: str, call_id: str | None = None) -> Entry:
        entry = Entry(seq=event.seq, at=event.at, step=step, text=text, call_id=call_id)
        self.entries.append(entry)
        return entry

    def _begin(self, event: Event, step: str, call_id: str) -> None:
        self._open[call_id] = self._add(event, step, self._calls[call_id], call_id)

    def _end(self, event: Event, key: Hashable, outcome: str, usage: Usage | None = None) -> None:
        if entry := self._open.pop(key, None):
            entry.outcome, entry.usage = outcome, usage
            entry.duration_s = max(0.0, (event.at - entry.at).total_seconds())

    def _settle(self, event: Event, call_id: str, outcome: str) -> None:
        entry = self._open.get(call_id)
        if entry is None:  # it was refused, or settled without running
            self._add(event, "tool", self._calls[call_id], call_id).outcome = outcome
        elif entry.step != "uncertain":  # which outlives its Run
            self._end(event, call_id, outcome)

    def _finish(self, event: Event, text: str) -> None:
        for key, entry in list(self._open.items()):
            if entry.step != "uncertain":
                self._end(event, key, "stopped")
        self._add(event, "run", text)


def _by(verb: str, by: str | None) -> str:
    return f"{verb} by {by}" if by else verb
