"""Tells the caller of a function the outcome of its request, and how to continue its Run."""

import json
import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ar_cli.output.pending import call_text, detail_lines
from purra.faas.outcomes import Outcome
from purra.operations.time_texts import read_time

_IN_A_CHAT = {
    "approve": "/approve",
    "reject": "/reject [REASON]",
    "answer": "your answer",
    "resolve": "/resolve CALL_ID RESULT",
    "wait": "/wait",
}


def outcome_lines(outcome: Outcome) -> Iterator[str]:
    """What the Run waits for, and the function's notice."""
    notice = outcome.notice
    for item in outcome.pending:
        match item:
            case {"kind": "input", "arguments": {"question": str(question)}}:
                if (line := f"The agent asks: {question}") not in notice:
                    yield line
            case _:
                yield f"Waiting ({item['kind']}): {call_text(item['tool'], item['arguments'])}"
                yield from detail_lines(*details_of(item))
                may_resolve = item["kind"] == "external" and not outcome.needs_operator(item)
                if may_resolve and "outside result" not in notice:
                    yield f"  Give it with: /resolve {item['call_id']} RESULT"
    yield from notice_lines(outcome)


def notice_lines(outcome: Outcome) -> list[str]:
    return outcome.notice.splitlines() or (["Nothing was done."] if outcome.did_nothing else [])


def chat_hint(outcome: Outcome) -> str:
    """What to type next, for an unfinished Run."""
    choices = dict.fromkeys(_IN_A_CHAT[body["decision"]] for body in outcome.next_decisions())
    return f"{_state(outcome)} Send {', '.join(choices)} or /cancel."


def command_lines(outcome: Outcome, command: str) -> Iterator[str]:
    """How to continue an unfinished Run. `command` is the `ar exec` that reaches its session."""
    yield f"{_state(outcome)} Go on with:"
    for body in outcome.next_decisions():
        yield f"  {command} --args {shlex.quote(json.dumps(body, ensure_ascii=False))}"


def details_of(item: dict[str, Any]) -> tuple[str, datetime | None]:
    """A pending item's note and expiry, which an older function does not send."""
    return str(item.get("note") or ""), read_time(item.get("expires_at"))


def _state(outcome: Outcome) -> str:
    if any(map(outcome.needs_operator, outcome.pending)):
        return f"Run {outcome.run_id} is waiting for an operator: see `ar runs pending`."
    return f"Run {outcome.run_id} {'is waiting' if outcome.pending else 'has not ended'}."
