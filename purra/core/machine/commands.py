"""A host's decisions, as events. Each function gives none for a repeat, and raises for a clash."""

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import calls
from purra.core.machine.state import Call, Tree, succeeded
from purra.core.values.errors import PurraError
from purra.core.values.messages import Content
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.tool_results import to_content


def stop(tree: Tree, run_id: str, event: private.RunStopping) -> list[public.Payload]:
    run = tree.runs[run_id]
    return [] if run.stop or run.ending else [tree.wrap(run_id, event)]


def resolve(
    tree: Tree, call_id: str, *, approved: bool, by: str | None, reason: str = ""
) -> list[public.Payload]:
    call = _find(tree, call_id)
    if call.approval:
        if call.approval.approved == approved:
            return []
        raise _decided(call, "approved" if call.approval.approved else "rejected")
    _check_waits_for(tree, call, "approval")
    return _of(
        tree, call, [public.ApprovalResolved(call_id, call.request.tool, approved, reason, by)]
    )


def answer(tree: Tree, call_id: str, value: object, *, by: str | None) -> list[public.Payload]:
    call = _find(tree, call_id)
    content = to_content(value, tree.runs[call.run_id].agent)
    if call.tool and call.tool.policy == "input" and call.result and not call.result.is_error:
        if call.result.content == content:
            return []
        raise _decided(call, "answered otherwise")
    _check_waits_for(tree, call, "input")
    provided = public.InputProvided(call_id, call.request.tool, by)
    return _of(tree, call, [provided, *succeeded(call, content)])


def latest_attempt(tree: Tree, call_id: str) -> int:
    return _find(tree, call_id).attempts


def reconcile(
    tree: Tree, call_id: str, outcome: Happened | NotHappened, *, attempt: int, by: str | None
) -> list[public.Payload]:
    """`attempt` is the one that the verdict is about. The write may have run again since."""
    call = _find(tree, call_id)
    if call.attempts != attempt:  # so somebody else has said that it did not happen
        if isinstance(outcome, Happened):
            raise _decided(call, "reconciled otherwise")
        return []
    agent = tree.runs[call.run_id].agent
    content = to_content(outcome.result, agent) if isinstance(outcome, Happened) else None
    happened = content is not None
    if call.phase != "uncertain":
        if call.reconciled is None:
            raise _not_pending(call, "an uncertain outcome")
        # The write's own result, if it was reported, stands in place of the host's words for it.
        reported = call.report is not None and call.report.outcome == "returned"
        if call.reconciled != happened or (happened and not reported and _content(call) != content):
            raise _decided(call, "reconciled otherwise")
        return []
    events: list[public.Payload] = [private.ToolReconciled(call_id, happened, by)]
    if call.result is not None:
        events.append(calls.late_result(call, content))
    elif content is not None:
        events += succeeded(call, content)
    return _of(tree, call, events)


def report(tree: Tree, event: private.ToolReported) -> list[public.Payload]:
    """A former owner's word on a write. The Run's next driver acts on it.

    An uncertain write is settled at once instead, since its Run may have no next driver.
    """
    call = tree.calls.get(event.call_id)
    if call is None or call.attempts != event.attempt or call.report == event:
        return []
    if call.phase == "uncertain":
        settling = calls.follow_report(replace(call, report=event))
        return _of(tree, call, [event, *settling]) if settling else []
    known = call.phase == "settled" or (event.outcome == "not_begun" and not call.may_have_happened)
    return [] if known else _of(tree, call, [event])


def _of(tree: Tree, call: Call, events: list[public.Payload]) -> list[public.Payload]:
    return [tree.wrap(call.run_id, event) for event in events]


def _content(call: Call) -> Content | None:
    return call.result.content if call.result else None


def _find(tree: Tree, call_id: str) -> Call:
    if call := tree.calls.get(call_id):
        return call
    raise PurraError(
        "unknown_call",
        f"Run {tree.id} has no tool call {call_id!r}. Take the id from its pending items.",
    )


def _check_waits_for(tree: Tree, call: Call, kind: str) -> None:
    run = tree.runs[call.run_id]
    if any(it.stop or it.ending for it in tree.lineage(run)):
        raise PurraError("run_ended", f"Run {run.id} has ended, so it takes no more decisions.")
    pending = tree.awaiting.get(call.request.call_id)
    if pending is None or pending.kind != kind:
        raise _not_pending(call, kind)


def _not_pending(call: Call, what: str) -> PurraError:
    return PurraError(
        "not_pending",
        f"The call {call.request.call_id} is not waiting on {what}. See the Run's pending items.",
    )


def _decided(call: Call, how: str) -> PurraError:
    return PurraError(
        "already_decided",
        f"The call {call.request.call_id} was already {how}, and a decision is final.",
    )
