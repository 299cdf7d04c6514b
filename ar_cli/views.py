"""Ways to show a Run. Each reads lines of `Event.to_json()`, so the Run may be anywhere."""

import json
from enum import StrEnum
from typing import Protocol

from ar_cli.console import Console


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


class View(Protocol):
    def show(self, line: str) -> None: ...


def view_for(output: Output, console: Console) -> View:
    """A view for one Run."""
    return TextView(console) if output is Output.TEXT else JsonView(console)


class JsonView:
    """For programs: every event on stdout."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def show(self, line: str) -> None:
        self._console.write_line(line)
        _note_bad_ending(self._console, json.loads(line))


class TextView:
    """For people: the answer on stdout, and what leads up to it on stderr."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._attempt: object = None  # the model call whose text was the last to be shown
        self._answered = False

    def show(self, line: str) -> None:
        event = json.loads(line)
        match event:
            case {"kind": "output.delta", "payload": {"text": str(text), "attempt": attempt}}:
                if attempt != self._attempt:
                    self._console.end_line()
                self._attempt = attempt
                self._console.write(text)
            case {"kind": "output.retracted", "payload": {"attempt": attempt}}:
                if attempt == self._attempt:
                    self._end_text()
                    self._console.note("[that text was cut off and is withdrawn]")
            case {"kind": "output.final", "payload": {"output": output}}:
                self._finish(output)
            case {"kind": "run.completed"} if not self._answered:
                self._console.note('[the answer is private: response_presentation is "none"]')
            case {"kind": "run.waiting" | "run.failed" | "run.canceled"}:
                self._end_text()
                _note_bad_ending(self._console, event)
            case {"kind": str(kind), "payload": {"tool": tool, **details}}:
                if activity := _activity(kind, details):
                    self._end_text()
                    self._console.note(f"[{tool}] {activity}")

    def _finish(self, output: object) -> None:
        if not isinstance(output, str):
            self._end_text()
            self._console.write_line(json.dumps(output, ensure_ascii=False))
        elif self._attempt is None:
            self._console.write(output)
        self._end_text()
        self._answered = True

    def _end_text(self) -> None:
        self._console.end_line()
        self._attempt = None


def _activity(kind: str, details: dict[object, object]) -> str | None:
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
            return f"failed ({code})"
        case "tool.uncertain", _:
            return "stopped, and may or may not have taken effect"
        case "approval.resolved", {"approved": approved}:
            return "approved" if approved else "rejected"
    return None


def _note_bad_ending(console: Console, event: object) -> None:
    match event:
        case {"kind": "run.failed", "payload": {"code": str(code), "message": str(message)}}:
            console.error(code, message)
        case {"kind": "run.canceled"}:
            console.note("The Run was canceled.")
