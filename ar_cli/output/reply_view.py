"""Prints a function's reply for `ar exec`: as a chat, byte for byte, or as lines of JSON."""

import json
from typing import Any

from ar_cli.output.console import Console
from ar_cli.output.progress import Progress
from ar_cli.output.run_views import TextView
from purra.faas.outcomes import Outcome, parse_payload, read_outcome

_TO_SPACES = str.maketrans("\n\r\t", "   ")


class PayloadView:
    """Prints each payload on a line. As JSON, a payload that is not JSON becomes a string."""

    def __init__(self, console: Console, *, as_json: bool) -> None:
        self._console, self._as_json = console, as_json
        self._last = ""

    @property
    def outcome(self) -> Outcome | None:
        return read_outcome(parse_payload(self._last))

    def show(self, payload: str) -> None:
        self._last = payload
        if not self._as_json:
            self._console.write_raw(payload)
        elif parse_payload(payload) is None and payload != "null":
            self._console.write_json(payload)
        else:
            # Not encoded again, which could round a number. In JSON these are only ever spacing.
            self._console.write_line(payload.translate(_TO_SPACES))

    def has_reported(self, message: str) -> bool:
        """It prints no failure on stderr."""
        return False


class ReplyView:
    """Shows one reply: a Purra agent's events as a chat, and any other payload unchanged."""

    def __init__(self, console: Console, progress: Progress) -> None:
        self._progress = progress
        self._console = console
        self._run_id: str | None = None
        self._earlier_id: str | None = None
        self._run_view = TextView(console, progress)
        self._answered = False
        self._failure: str | None = None
        self.error_code: str | None = None  # why the function refused the request
        self.outcome: Outcome | None = None

    @property
    def saw_events(self) -> bool:
        return self._run_id is not None

    def show(self, payload: str) -> None:
        try:
            value = json.loads(payload)
        except (ValueError, RecursionError):
            value = None
        match value:
            case {"run_id": str(), "kind": str(), "payload": dict(), "earlier_turn": True}:
                self._show_earlier(value)
            case {"status": "error", "error": {"code": str(code), "message": str(message)}}:
                self._console.end_line()
                self._console.error(code, message)
                self.error_code, self._failure = code, f"{code}: "
            case {"run_id": str(run_id), "seq": int(), "kind": str(), "payload": dict()}:
                if run_id != self._run_id:  # an older handler does not mark an earlier turn
                    self._console.end_line()
                    self._run_id, self._run_view = run_id, TextView(self._console, self._progress)
                    self._answered, self._failure = False, None
                self._run_view.show(payload)
                self._answered |= value["kind"] == "output.final"
                if value["kind"] == "run.failed":
                    self._failure = str(value["payload"].get("message") or "")
            case dict() if outcome := read_outcome(value):
                self.outcome = outcome
                if value.get("too_large"):
                    self._console.note("The reply is too large to send. `ar runs show` has it.")
                if "output" in value and not self._answered:
                    final = {"kind": "output.final", "payload": {"output": value["output"]}}
                    self._run_view.show(json.dumps(final))
            case _:
                self._console.end_line()
                self._console.write(f"{payload}\n")

    def _show_earlier(self, event: dict[str, Any]) -> None:
        """All of it goes to stderr, so that nobody takes it for the answer to the new message."""
        note = self._console.note
        if event["run_id"] != self._earlier_id:
            self._earlier_id = event["run_id"]
            note(f"[earlier turn] going on with Run {self._earlier_id} first")
        self._progress.show(event["kind"], self._progress.update(event))
        match event:
            case {"kind": "output.final", "payload": {"output": output}}:
                text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
                for line in text.splitlines():
                    note(f"[earlier turn] {line}")
            case {"kind": "run.failed", "payload": {"code": code, "message": message}}:
                note(f"[earlier turn] failed ({code}): {message}")
            case {"kind": "run.canceled"}:
                note("[earlier turn] canceled")
        if event["kind"] in ("run.completed", "run.failed", "run.canceled"):
            self._console.unpin()

    def has_reported(self, message: str) -> bool:
        """Whether an error frame only repeats a failure that is already printed."""
        return bool(self._failure and self._failure.rstrip(".") in message)
