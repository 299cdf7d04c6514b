"""Prints a Run's events as text or JSON.

Views take lines of `Event.to_json()`, so they work for local and remote Runs alike.
"""

import json
from typing import Protocol

from ar_cli.output.console import Console
from ar_cli.output.progress import Progress, sleep_lines


class View(Protocol):
    def show(self, line: str) -> None:
        """Print a new event."""

    def replay(self, line: str, *, last: bool) -> None:
        """Handle an event stored before the Run was resumed. `last` marks the newest of those."""


def view_for(console: Console, *, as_json: bool, is_workflow: bool) -> View:
    """A view for one Run."""
    return JsonView(console) if as_json else TextView(console, Progress(console, is_workflow))


class JsonView:
    """Prints every event on stdout, for programs to read."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def show(self, line: str) -> None:
        self._console.write_line(line)
        event = json.loads(line)
        _report_failure_or_cancel(self._console, event)
        for note in sleep_lines(event):
            self._console.note(note)

    def replay(self, line: str, *, last: bool) -> None:
        self._console.write_line(line)
        _report_failure_or_cancel(self._console, json.loads(line))


class TextView:
    """Prints the answer on stdout and progress on stderr, for people to read."""

    def __init__(self, console: Console, progress: Progress) -> None:
        self._console = console
        self._progress = progress
        self._attempt: object = None  # the model call whose text was printed last
        self._answered = False

    def show(self, line: str) -> None:
        event = json.loads(line)
        if lines := self._progress.update(event):
            self._end_line_before(event["kind"])
            self._progress.show(event["kind"], lines)
        self._show_answer(event)

    def replay(self, line: str, *, last: bool) -> None:
        # Progress lines are not printed again: they would look like a second tool call or step.
        event = json.loads(line)
        if self._progress.update(event):
            self._end_line_before(event["kind"])
        if last:
            self._progress.show_plan()
        self._show_answer(event)

    def _end_line_before(self, kind: str) -> None:
        # The last `step.completed` comes between the answer's text and `output.final`. Keep
        # `_attempt` across it, or `output.final` would print the answer a second time.
        # A message comes between the text and its retraction, which needs `_attempt` too.
        if kind in ("step.completed", "step.interrupted", "message.received"):
            self._console.end_line()
        else:
            self._end_text()

    def _show_answer(self, event: object) -> None:
        match event:
            case {"kind": "output.delta", "payload": {"text": str(text), "attempt": attempt}}:
                if attempt != self._attempt:
                    self._console.end_line()
                self._attempt = attempt
                self._console.write(text)
            case {"kind": "output.retracted", "payload": {"attempt": attempt}}:
                if attempt == self._attempt:
                    self._end_text()
                    self._console.note("[that text is withdrawn]")
            case {"kind": "output.final", "payload": {"output": output}}:
                self._finish(output)
            case {"kind": "run.completed"} if not self._answered:
                self._console.note('[the answer is private: response_presentation is "none"]')
            case {"kind": "run.waiting"}:
                self._end_text()
                self._console.unpin()
            case {"kind": "run.failed" | "run.canceled"}:
                self._end_text()
                self._progress.mark_stopped()
                self._console.unpin()
                _report_failure_or_cancel(self._console, event)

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


def _report_failure_or_cancel(console: Console, event: object) -> None:
    match event:
        case {"kind": "run.failed", "payload": {"code": str(code), "message": str(message)}}:
            console.error(code, message)
        case {"kind": "run.canceled"}:
            console.note("The Run was canceled.")
