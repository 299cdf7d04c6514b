"""Reads, for a caller, what became of its request from the return value of Purra's handler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from purra.core.values import jsontext


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The keys are described in `docs/functions.md`."""

    run_id: str | None
    status: str
    pending: list[dict[str, Any]]
    notice: str
    did_nothing: bool  # a decision found nothing to act on, or a message was not taken
    caller_approvals: bool

    @property
    def is_unfinished(self) -> bool:
        return self.run_id is not None and self.status in ("waiting", "running")

    @property
    def approvals(self) -> list[dict[str, Any]]:
        """Those that the caller may decide."""
        return [it for it in self.pending if it["kind"] == "approval" and self.caller_approvals]

    def fails(self, body: Mapping[str, object] | bytes) -> bool:
        """Whether that request did nothing, or met a cancellation that it had not asked for."""
        return self.did_nothing or (self.status == "canceled" and not _asks_to_cancel(body))

    def next_decisions(self) -> list[dict[str, str]]:
        """The bodies that would move the Run on. Words in capitals are for the caller to fill."""
        run = {"run_id": self.run_id or ""}
        bodies = [
            {"decision": verb, **run, "call_id": item["call_id"], **fields}
            for item in self.pending
            if not self.needs_operator(item)
            for verb, fields in _DECISIONS[item["kind"]].items()
        ]
        return bodies or [{"decision": "wait", **run}]

    def needs_operator(self, item: dict[str, Any]) -> bool:
        kind = item["kind"]
        return kind not in _DECISIONS or (kind != "input" and not self.caller_approvals)


_DECISIONS: dict[str, dict[str, dict[str, str]]] = {
    "approval": {"approve": {}, "reject": {}},
    "input": {"answer": {"value": "ANSWER"}},
    "external": {"resolve": {"result": "RESULT"}},
}


def read_outcome(value: object) -> Outcome | None:
    """From a parsed payload. None if it is not such a return value."""
    match value:
        case {
            "run_id": str() | None as run_id,
            "status": "completed" | "waiting" | "running" | "canceled" | "idle" as status,
            **rest,
        } if isinstance(rest.get("pending"), list) or rest.get("too_large"):
            pending, notice = rest.get("pending"), str(rest.get("notice") or "")
            # A handler from before `ignored` shows it only in these ways.
            looks_ignored = rest.get("earlier_turn") or (status == "idle" and notice)
            return Outcome(
                run_id=run_id,
                status=status,
                pending=list(
                    filter(_is_pending_item, pending if isinstance(pending, list) else [])
                ),
                notice=notice,
                did_nothing=bool(rest.get("ignored") or looks_ignored),
                caller_approvals=rest.get("caller_approvals") is not False,
            )
    return None


def parse_payload(payload: str | bytes) -> object:
    """None if it is not JSON, since a function may write any text."""
    try:
        return jsontext.decode(payload)
    except ValueError:
        return None


def _asks_to_cancel(body: Mapping[str, object] | bytes) -> bool:
    match parse_payload(body) if isinstance(body, bytes) else body:
        case {"decision": verb}:
            return bool(verb == "cancel")
        case {"message": str(message)}:
            return message.split(maxsplit=1)[:1] == ["/cancel"]
    return False


def _is_pending_item(item: object) -> bool:
    match item:
        case {"kind": str(), "call_id": str(), "tool": str(), "arguments": _}:
            return True
    return False
