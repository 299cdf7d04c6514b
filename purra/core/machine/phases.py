"""The phases of a tool call, and the activity or the wait that goes with each.

    ready ──► asking ──► ready                 a wait, for an approval
    ready ──► asking ──► settled               a wait, for the answer to a question
    ready ──► running ──► settled              an activity: the tool runs
    ready ──► running ──► delegated ──► settled       a child Run does the work
    ready ──► running ──► external ──► settled        a wait, for a result from the host
    ready ──► running ──► sleeping ──► settled        a wait, for the clock
    ready ──► settled                          refused, rejected, or a repeat

A read that is interrupted goes back to `ready`. A write that stops with no known outcome does not,
since it may have happened. It usually takes this path, whose events `uncertain_writes.py` applies:

    running ──► doubted ──► checking ──► ready or settled     an activity: the tool checks
                            checking ──► uncertain ──► ready or settled     a wait, for the host

A late report, a stop or repeated crashes can skip the check, and settle the write or make it
uncertain at once. An `external` write whose result does not come is uncertain too.
"""

from datetime import UTC, datetime

from purra.core.journal.public_events import Payload
from purra.core.machine import waits
from purra.core.machine.state import Activity, Call, Phase, RunState, Tree, Wait
from purra.core.values.pending import Pending, PendingKind

_PHASES: dict[PendingKind, Phase] = {
    "approval": "asking",
    "input": "asking",
    "external": "external",
    "uncertain": "uncertain",
}
_ABOUT_THE_UNDO = "This is about the undo of the call, and not about the call itself."


class ToolActivity(Activity):
    """An attempt at a tool call, or a check on a write. Its key is the call's id."""

    def interrupt(self, tree: Tree, run: RunState) -> None:
        set_phase(tree, self.key, "doubted" if tree.calls[self.key].is_write else "ready")


def set_phase(tree: Tree, call_id: str, phase: Phase, *, only_from: Phase | None = None) -> Call:
    """Put a call in a new phase, and keep the rest of the state in step with it.

    That adds or settles the call's activity, ends its wait, and frees the tree for the next write.
    """
    call = tree.calls[call_id]
    if only_from and call.phase != only_from:
        raise ValueError(f"a call cannot go from {call.phase} to {phase}")
    call.phase, call.found_not_happened = phase, False
    activities = tree.runs[call.run_id].activities
    if phase in ("running", "checking"):
        activities[call_id] = ToolActivity(call_id)
    else:
        activities.pop(call_id, None)
    if call_id in tree.waits:
        waits.end(tree, call_id)
    if tree.open_write is call and phase in ("ready", "settled", "sleeping"):
        # A late report can make one write uncertain while another is running.
        uncertain = (it.call_id for it in tree.pending if it.kind == "uncertain")
        tree.open_write = next((tree.calls[id] for id in uncertain), None)
    return call


def wait_for_host(
    tree: Tree,
    call_id: str,
    kind: PendingKind,
    *,
    note: str = "",
    expires_at: datetime | None = None,
    on_expiry: tuple[Payload, ...] = (),
) -> Call:
    call, root = set_phase(tree, call_id, _PHASES[kind]), tree.root
    call.times_pending += 1
    item = Pending(
        run_id=tree.id,
        kind=kind,
        call_id=call_id,
        tool=call.tool_name,
        arguments=call.arguments,
        since=datetime.fromtimestamp(tree.now, UTC),
        expires_at=expires_at,
        note=_ABOUT_THE_UNDO if call.undoes else note,
        agent=root.agent.name,
        session=tree.session,
        labels=root.request.labels,
    )
    due_at = expires_at.timestamp() if expires_at else None
    waits.begin(tree, Wait(call_id, call.run_id, item, due_at, on_expiry))
    return call
