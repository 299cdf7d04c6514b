"""A host's decisions, as events. Each function gives none for a repeat, and raises for a clash."""

from purra.core import payloads as p
from purra.core import prompts
from purra.core import records as r
from purra.core.errors import PurraError
from purra.core.messages import Content
from purra.core.results import to_content
from purra.core.snapshot import Happened, NotHappened
from purra.core.state import Call, Tree, succeeded


def stop(tree: Tree, run_id: str, event: r.RunStopping) -> list[p.Payload]:
    run = tree.runs[run_id]
    return [] if run.stop or run.ending else [tree.wrap(run_id, event)]


def resolve(
    tree: Tree, call_id: str, *, approved: bool, by: str | None, reason: str = ""
) -> list[p.Payload]:
    call = _find(tree, call_id)
    if call.approval:
        if call.approval.approved == approved:
            return []
        raise _decided(call, "approved" if call.approval.approved else "rejected")
    _check_waits_for(tree, call, "approval")
    return _of(tree, call, [p.ApprovalResolved(call_id, call.request.tool, approved, reason, by)])


def answer(tree: Tree, call_id: str, value: object, *, by: str | None) -> list[p.Payload]:
    call = _find(tree, call_id)
    content = to_content(value, tree.runs[call.run_id].agent)
    if call.tool and call.tool.policy == "input" and call.result and not call.result.is_error:
        if call.result.content == content:
            return []
        raise _decided(call, "answered otherwise")
    _check_waits_for(tree, call, "input")
    provided = p.InputProvided(call_id, call.request.tool, by)
    return _of(tree, call, [provided, *succeeded(call, content)])


def reconcile(
    tree: Tree, call_id: str, outcome: Happened | NotHappened, *, by: str | None
) -> list[p.Payload]:
    call = _find(tree, call_id)
    agent = tree.runs[call.run_id].agent
    content = to_content(outcome.result, agent) if isinstance(outcome, Happened) else None
    happened = content is not None
    if call.phase != "uncertain":
        if call.reconciled is None:
            raise _not_pending(call, "an uncertain outcome")
        if call.reconciled != happened or (happened and _content(call) != content):
            raise _decided(call, "reconciled otherwise")
        return []
    events: list[p.Payload] = [r.ToolReconciled(call_id, happened, by)]
    if call.result is not None:  # its Run has ended, and no public event follows an ending
        text = prompts.DID_NOT_HAPPEN if content is None else content
        events.append(r.ToolResult(call_id, text, is_error=not happened))
    elif content is not None:
        events += succeeded(call, content)
    return _of(tree, call, events)


def _of(tree: Tree, call: Call, events: list[p.Payload]) -> list[p.Payload]:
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
