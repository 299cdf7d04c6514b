"""Ways to show a Run. Each reads lines of `Event.to_json()`, so the Run may be anywhere."""

import json
from enum import StrEnum
from typing import Protocol

from ar_cli.output.console import Console
from ar_cli.output.progress import Progress


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


class View(Protocol):
    def show(self, line: str) -> None: ...

    def recall(self, line: str, *, last: bool) -> None:
        """Take an event from before the Run was resumed."""


def view_for(output: Output, console: Console) -> View:
    """A view for one Run."""
    return TextView(console, Progress(console)) if output is Output.TEXT else JsonView(console)


class JsonView:
    """For programs: every event on stdout."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def show(self, line: str) -> None:
        self._console.write_line(line)
        _note_bad_ending(self._console, json.loads(line))

    def recall(self, line: str, *, last: bool) -> None:
        self.show(line)


class TextView:
    """For people: the answer on stdout, and what leads up to it on stderr."""

    def __init__(self, console: Console, progress: Progress) -> None:
        self._console = console
        self._progress = progress
        self._attempt: object = None  # the model call whose text was the last to be shown
        self._answered = False

    def show(self, line: str) -> None:
        event = json.loads(line)
        if lines := self._progress.hear(event):
            self._make_way(event["kind"])
            self._progress.tell(event["kind"], lines)
        self._show_answer(event)

    def recall(self, line: str, *, last: bool) -> None:
        # Shown again, an earlier tool call or step would look like a second one.
        event = json.loads(line)
        if self._progress.hear(event):
            self._make_way(event["kind"])
        if last:
            self._progress.show_plan()
        self._show_answer(event)

    def _make_way(self, kind: str) -> None:
        # The last step ends between the answer's text and `output.final`, which must not repeat it.
        if kind == "step.completed":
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
                    self._console.note("[that text was cut off and is withdrawn]")
            case {"kind": "output.final", "payload": {"output": output}}:
                self._finish(output)
            case {"kind": "run.completed"} if not self._answered:
                self._console.note('[the answer is private: response_presentation is "none"]')
            case {"kind": "run.waiting"}:
                self._end_text()
                self._console.unpin()
            case {"kind": "run.failed" | "run.canceled"}:
                self._end_text()
                self._progress.stop()
                self._console.unpin()
                _note_bad_ending(self._console, event)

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


def _note_bad_ending(console: Console, event: object) -> None:
    match event:
        case {"kind": "run.failed", "payload": {"code": str(code), "message": str(message)}}:
            console.error(code, message)
        case {"kind": "run.canceled"}:
            console.note("The Run was canceled.")
