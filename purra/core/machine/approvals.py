"""Reviews and approvals: what stands between a valid call and its start.

A review is an activity, whose verdict is journalled. An approval is a wait. A call that is approved
with other arguments is reviewed again, even with no hook, since only the tool's code can check
them fully and give their `dedupe` key.
"""

from datetime import UTC, datetime

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import repeats
from purra.core.machine.phases import set_phase, wait_for_host
from purra.core.machine.state import Activity, Call, Changes, RunState, Tree
from purra.core.values import jsontext

_AFTER_A_FORK = "An earlier version of this conversation may already have made such a change."

# Decisions


def needs_review(tree: Tree, run: RunState, call: Call) -> bool:
    """A call that has begun is past reviewing, though a deploy may have added a hook since."""
    if call.review is not None or call.attempts or call.tool is None or call.undoes:
        return False
    return call.tool.has_review or tree.has_hook(run, "review")


def ask(tree: Tree, call: Call) -> list[Payload]:
    """Request an approval, if the call needs one that it does not have. An undo never does."""
    if call.approval is not None or call.tool is None or call.undoes:
        return []
    review = call.review
    verdict, note, expires_at = review and review.verdict, "", None
    if review and verdict == "ask":
        note = review.note
        if review.expires_s is not None:
            expires_at = datetime.fromtimestamp(tree.now + review.expires_s, UTC)
    elif tree.rewound and repeats.may_repeat_a_write(tree, call):
        note = _AFTER_A_FORK
    elif call.tool.policy != "confirm" or verdict == "allow":
        return []
    return [public.ApprovalRequested(call.id, call.tool_name, call.arguments, note, expires_at)]


# Changes


def _reviewing(tree: Tree, run: RunState, event: private.ToolReviewing) -> None:
    run.activities[tree.calls[event.call_id].id] = Activity(event.call_id)


def _reviewed(tree: Tree, run: RunState, event: private.ToolReviewed) -> None:
    call = set_phase(tree, event.call_id, "ready", only_from="ready")  # which settles the activity
    call.review, tree.crashes = event, 0
    if event.fault:
        call.request = replace(call.request, fault=event.fault)
    elif call.as_asked:
        repeats.change_key(tree, call, event.key)


def _requested(tree: Tree, run: RunState, event: public.ApprovalRequested) -> None:
    expired = (public.ApprovalExpired(event.call_id, event.tool),)
    wait_for_host(
        tree,
        event.call_id,
        "approval",
        note=event.note,
        expires_at=event.expires_at,
        on_expiry=expired,
    )


def _amended(tree: Tree, run: RunState, event: public.ApprovalAmended) -> None:
    call = tree.calls[event.call_id]
    call.as_asked, call.review = call.request, None
    call.request = replace(call.request, arguments=jsontext.encode(event.arguments).decode())


def _resolved(tree: Tree, run: RunState, event: public.ApprovalResolved) -> None:
    set_phase(tree, event.call_id, "ready").approval = event  # which ends the wait


def _expired(tree: Tree, run: RunState, event: public.ApprovalExpired) -> None:
    _resolved(tree, run, public.ApprovalResolved(event.call_id, event.tool, False, "", None))
    tree.calls[event.call_id].has_expired = True


CHANGES: Changes = {
    private.ToolReviewing: _reviewing,
    private.ToolReviewed: _reviewed,
    public.ApprovalRequested: _requested,
    public.ApprovalAmended: _amended,
    public.ApprovalResolved: _resolved,
    public.ApprovalExpired: _expired,
}
