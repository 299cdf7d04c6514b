"""Commands: the events that the host adds to a journal, from any process and with no lease.

Each function checks one command against the state, and returns its events. A command that has
already been given returns none, so it is safe to repeat. One that clashes with the state raises.
"""

from collections.abc import Callable

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import uncertain_writes
from purra.core.machine.state import Call, Tree
from purra.core.values.errors import PurraError
from purra.core.values.snapshot import Happened, NotHappened
from purra.core.values.tool_results import to_content

# One of the functions below, with all of its arguments but the state already bound.
Command = Callable[[Tree], list[Payload]]


def stop(tree: Tree, run_id: str, event: private.RunStopping) -> list[Payload]:
    run = tree.runs[run_id]
    return [] if run.stop or run.ending else [tree.wrap(run_id, event)]


def resolve_approval(
    tree: Tree, call_id: str, *, approved: bool, by: str | None, reason: str = ""
) -> list[Payload]:
    call = find_call(tree, call_id)
    if call.approval:
        if call.approval.approved == approved:
            return []
        raise _already_decided(call, "approved" if call.approval.approved else "rejected")
    _check_is_pending(tree, call, "approval")
    resolved = public.ApprovalResolved(call_id, call.tool_name, approved, reason, by)
    return _wrapped(tree, call, [resolved])


def answer(tree: Tree, call_id: str, value: object, *, by: str | None) -> list[Payload]:
    call = find_call(tree, call_id)
    content = to_content(value, tree.runs[call.run_id].agent)
    if call.tool and call.tool.policy == "input" and call.result and not call.result.is_error:
        if call.result.content == content:
            return []
        raise _already_decided(call, "answered otherwise")
    _check_is_pending(tree, call, "input")
    provided = public.InputProvided(call_id, call.tool_name, by)
    return _wrapped(tree, call, [provided, *call.success_events(content)])


def reconcile(
    tree: Tree, call_id: str, outcome: Happened | NotHappened, *, attempt: int, by: str | None
) -> list[Payload]:
    """`attempt` is the one that the `outcome` is about. The write may have run again since."""
    call = find_call(tree, call_id)
    if call.attempts != attempt:  # so somebody else has said that it did not happen
        if isinstance(outcome, Happened):
            raise _already_decided(call, "reconciled otherwise")
        return []
    agent = tree.runs[call.run_id].agent
    content = to_content(outcome.result, agent) if isinstance(outcome, Happened) else None
    happened = content is not None
    if call.phase != "uncertain":
        if call.reconciled is None:
            raise _not_pending(call, "an uncertain outcome")
        # If the write's real result was reported, the host's own wording of it need not match.
        reported = call.report is not None and call.report.outcome == "returned"
        same_result = reported or (call.result is not None and call.result.content == content)
        if call.reconciled != happened or (happened and not same_result):
            raise _already_decided(call, "reconciled otherwise")
        return []
    events: list[Payload] = [private.ToolReconciled(call_id, happened, by)]
    if call.result is not None:
        events.append(uncertain_writes.late_result(call, content))
    elif content is not None:
        events += call.success_events(content)
    return _wrapped(tree, call, events)


def report(tree: Tree, event: private.ToolReported) -> list[Payload]:
    """A late report about a write. It comes from a former owner, and not from the host.

    The Run's next driver acts on it. An uncertain write is settled at once instead, since its Run
    may have ended, and so have no next driver.
    """
    call = tree.calls.get(event.call_id)
    if call is None or call.attempts != event.attempt or call.report == event:
        return []
    if call.phase == "uncertain":
        settling = uncertain_writes.act_on_report(replace(call, report=event))
        return _wrapped(tree, call, [event, *settling]) if settling else []
    known = call.phase == "settled" or (event.outcome == "not_begun" and not call.may_have_happened)
    return [] if known else _wrapped(tree, call, [event])


def find_call(tree: Tree, call_id: str) -> Call:
    if call := tree.calls.get(call_id):
        return call
    raise PurraError(
        "unknown_call",
        f"Run {tree.id} has no tool call {call_id!r}. Take the id from its pending items.",
    )


def _wrapped(tree: Tree, call: Call, events: list[Payload]) -> list[Payload]:
    return [tree.wrap(call.run_id, event) for event in events]


def _check_is_pending(tree: Tree, call: Call, kind: str) -> None:
    run = tree.runs[call.run_id]
    if any(it.stop or it.ending for it in tree.path_to_root(run)):
        raise PurraError("run_ended", f"Run {run.id} has ended, so it takes no more decisions.")
    wait = tree.waits.get(call.id)
    if not (wait and wait.pending and wait.pending.kind == kind):
        raise _not_pending(call, kind)


def _not_pending(call: Call, what: str) -> PurraError:
    return PurraError(
        "not_pending", f"The call {call.id} is not waiting on {what}. See the Run's pending items."
    )


def _already_decided(call: Call, how: str) -> PurraError:
    return PurraError(
        "already_decided", f"The call {call.id} was already {how}, and a decision is final."
    )
