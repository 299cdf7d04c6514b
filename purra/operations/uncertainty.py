"""Explains why a write is uncertain: what cut it off, and why its tool did not settle the doubt."""

from typing import Any

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import Call, RunState, Tree
from purra.core.values.snapshot import RunSnapshot
from purra.engine import journals
from purra.run import Run

_CUT_OFF = "It was cut off before its outcome was recorded."


async def why_uncertain(run: Run[Any], snapshot: RunSnapshot[Any]) -> dict[str, str]:
    """A sentence or two for each uncertain write of the snapshot, by its call's id."""
    call_ids = [item.call_id for item in snapshot.pending if item.kind == "uncertain"]
    if not call_ids:
        return {}
    tree, watcher = Tree(run._root.id), _Watcher()
    while tree.seq < snapshot.last_seq:
        fold(tree, await journals.read(run._root.repository, tree.id, tree.seq), watcher.apply)
    return {call_id: watcher.reasons.get(call_id, _CUT_OFF) for call_id in call_ids}


class _Watcher:
    """`tool.uncertain` gives no reason, so this looks at the state just before each event."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._causes: dict[str, str] = {}  # what ended each call's latest attempt
        self._is_recovery = False  # whether the interruptions that come next are after a crash

    def apply(self, tree: Tree, stored: Payload) -> None:
        event = private.own_event(stored)
        match event:
            case public.ToolStarted(call_id=call_id):
                self._causes.pop(call_id, None)
            case private.ToolDoubted(call_id=call_id, cause=cause):
                self._causes[call_id] = _sentence(f"Its tool gave no result: {cause}")
            case private.RunInterrupted():
                run, _ = tree.unwrap(stored)
                for call in run.calls:
                    if call.phase == "running":
                        self._causes[call.id] = self._interruption(tree, run)
            case public.ToolUncertain(call_id=call_id):
                self.reasons[call_id] = self._reason(tree, tree.calls[call_id])
        if not isinstance(event, private.RunInterrupted):
            self._is_recovery = isinstance(event, private.RunRecovered)
        apply(tree, stored)

    def _interruption(self, tree: Tree, run: RunState) -> str:
        if self._is_recovery:
            return "The process that was making it died, or lost its lease."
        if stop := why_stopped(tree, run):
            return f"It was still running when {stop}."
        return "It was still running when its process shut down."

    def _reason(self, tree: Tree, call: Call) -> str:
        run = tree.runs[call.run_id]
        stop = why_stopped(tree, run)
        if call.phase == "external":
            when = f"before {stop}" if stop else "in time"
            return f"Its tool returned Later, and no result came {when}."
        if call.phase == "running":
            return f"{self._interruption(tree, run)} It may have left work running."
        cause = self._causes.get(call.id, _CUT_OFF)
        if stop:
            return cause if stop in cause else f"{cause} Then {stop}."
        return f"{cause} {_why_unsettled(call, run)}"


def _why_unsettled(call: Call, run: RunState) -> str:
    if call.left_work_running or (call.report and call.report.outcome == "running"):
        return "It may have left work running."
    if call.report and call.report.outcome == "deferred":
        return "Its tool has since returned Later."
    if call.is_outdated:
        return "Its tool has changed since, and so was not asked."
    if call.phase == "ready":
        return "Another attempt was not approved."
    if call.phase == "doubted":
        return "The Run has crashed too often for its tool to be asked."
    if call.tool and call.tool.idempotent and call.attempts >= run.agent.limits.tool_attempts:
        return "The tool is idempotent, but has used up Limits.tool_attempts."
    return "The tool is not idempotent, and no reconcile could tell what happened."


def why_stopped(tree: Tree, run: RunState) -> str | None:
    stop = next((it.stop for it in tree.path_to_root(run) if it.stop), None)
    if stop is None:
        return None
    if stop.code == "canceled":
        return f"the Run was canceled by {stop.by}" if stop.by else "the Run was canceled"
    return f"the Run failed with {stop.code}"


def _sentence(text: str) -> str:
    text = text.rstrip(": ")
    return text if text.endswith((".", "!", "?")) else f"{text}."
