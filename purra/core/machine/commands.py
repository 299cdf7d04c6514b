"""Commands: the events that the host adds to a journal, from any process and with no lease.

Each function checks one command against the state, and returns its events. A command that has
already been given returns none, so it is safe to repeat. One that clashes with the state raises.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import delayed_results, submission, uncertain_writes
from purra.core.machine.state import Call, Tree
from purra.core.values import jsontext
from purra.core.values.checks import check_type
from purra.core.values.config import digest
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import exceeded
from purra.core.values.messages import Content

# One of the functions below, with all of its arguments but the state already bound. It is async
# if it must first put its text to a hook.
Command = Callable[[Tree], list[Payload] | Awaitable[list[Payload]]]


def nothing(tree: Tree) -> list[Payload]:
    """Committing any command first ends the pending items that have expired."""
    return []


def stop(tree: Tree, run_id: str, event: private.RunStopping) -> list[Payload]:
    run = tree.runs[run_id]
    return [] if run.stop or run.ending else [tree.wrap(run_id, event)]


def approve(
    tree: Tree, call_id: str, arguments: dict[str, Any] | None, *, by: str | None
) -> list[Payload]:
    """`arguments` must already have been checked against the tool's schema."""
    call = find_call(tree, call_id)
    asked = jsontext.decode((call.as_asked or call.request).arguments)
    arguments = asked if arguments is None else arguments
    if call.has_expired:
        message = f"The approval of the call {call.id} has expired, which is a rejection."
        raise PurraError("approval_expired", message)
    if call.approval and not call.approval.approved:
        raise _already_decided(call, "rejected")
    if call.approval and digest(arguments) != digest(call.arguments):
        raise _already_decided(call, "approved with other arguments")
    if call.approval:
        return []
    _check_is_pending(tree, call, "approval")
    events: list[Payload] = [public.ApprovalResolved(call_id, call.tool_name, True, "", by)]
    if digest(arguments) != digest(asked):  # as JSON, in which true is not 1
        if call.attempts:
            raise invalid(f"The call {call.id} has been tried once, so it cannot be changed.")
        events.insert(0, public.ApprovalAmended(call_id, call.tool_name, arguments, by))
    return _wrapped(tree, call, events)


def reject(tree: Tree, call_id: str, reason: str, *, by: str | None) -> list[Payload]:
    call = find_call(tree, call_id)
    if call.approval and call.approval.approved:
        raise _already_decided(call, "approved")
    if call.approval:
        return []
    _check_is_pending(tree, call, "approval")
    rejected = public.ApprovalResolved(call_id, call.tool_name, False, reason, by)
    return _wrapped(tree, call, [rejected])


def check_is_question(tree: Tree, call_id: str) -> None:
    call = find_call(tree, call_id)
    if not (call.tool and call.tool.policy == "input"):
        _check_is_pending(tree, call, "input")


def answer(tree: Tree, call_id: str, content: Content, *, by: str | None) -> list[Payload]:
    call = find_call(tree, call_id)
    if call.tool and call.tool.policy == "input" and call.result and not call.result.is_error:
        if _is_same(call.content, content):
            return []
        raise _already_decided(call, "answered otherwise")
    _check_is_pending(tree, call, "input")
    provided = public.InputProvided(call_id, call.tool_name, by)
    return _wrapped(tree, call, [provided, *call.success_events(content)])


def resolve(tree: Tree, delivery: private.ToolDelivered) -> list[Payload]:
    """Give a result to a call that has been started, and whose outcome is not yet known.

    It is taken at once only if the call is pending. In any other phase the call may move on before
    this commit lands, without making it stale.
    """
    call = find_call(tree, delivery.call_id)
    if earlier := call.delivery:
        if earlier.is_error == delivery.is_error and _is_same(earlier.content, delivery.content):
            return []
        raise _already_decided(call, "resolved otherwise")
    is_in_flight = call.phase in ("running", "doubted", "checking", "external", "uncertain")
    is_between_attempts = call.phase == "ready" and (
        call.may_have_happened if call.is_write else call.attempts
    )
    if not (call.is_write and is_in_flight):  # a write's outcome is wanted even after a stop
        _check_has_not_ended(tree, call.run_id)
    if not (is_in_flight or is_between_attempts):
        raise _not_pending(tree, call, "a result")
    taken = delayed_results.take_delivery(call, delivery) if call.id in tree.waits else []
    return _wrapped(tree, call, [delivery, *taken])


def steer(tree: Tree, run_id: str, stored: private.MessageStored, by: str | None) -> list[Payload]:
    if not takes_message(tree, run_id, stored.key):
        return []
    run, limits = tree.runs[run_id], tree.root.agent.limits
    if run.unread >= limits.unread_messages:
        raise exceeded("Another unread message", "unread_messages", limits.unread_messages)
    if submission.size_of([*run.unread_messages, *stored.messages]) > limits.input_bytes:
        raise exceeded("The size of the unread messages", "input_bytes", limits.input_bytes)
    return [tree.wrap(run_id, it) for it in (stored, public.MessageReceived(by))]


def takes_message(tree: Tree, run_id: str, key: str | None) -> bool:
    """False if the tree has had a message with this key. Raises `run_ended` if it is too late."""
    if key in tree.message_keys:
        return False
    _check_has_not_ended(tree, run_id)
    if not (run := tree.runs[run_id]).program.calls_a_model:
        kind = "a workflow" if run.agent.is_workflow and not tree.undoing else "an undo"
        raise invalid(f"Run {run_id} is {kind}, so no model would read a message.")
    return True


def reconcile(
    tree: Tree, call_id: str, content: Content | None, *, attempt: int, by: str | None
) -> list[Payload]:
    """`content` is the write's result, or None if that `attempt` at it did not happen."""
    call = find_call(tree, call_id)
    if call.attempts != attempt:  # so somebody else has said that it did not happen
        if content is not None:
            raise _already_decided(call, "reconciled otherwise")
        return []
    happened = content is not None
    if call.phase != "uncertain":
        if call.reconciled is None:
            raise _not_pending(tree, call, "an uncertain outcome")
        # If the write's real result was reported, the host's own wording of it need not match.
        reported = call.report is not None and call.report.outcome == "returned"
        same_result = reported or _is_same(call.content, content)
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
    has_returned = call.phase in ("settled", "external", "sleeping")
    known = has_returned or (event.outcome == "not_begun" and not call.may_have_happened)
    return [] if known else _wrapped(tree, call, [event])


def find_call(tree: Tree, call_id: str) -> Call:
    check_type("call_id", call_id, str, "the call_id of a pending item")
    if call := tree.calls.get(call_id):
        return call
    raise PurraError(
        "unknown_call",
        f"Run {tree.id} has no tool call {call_id!r}. Take the id from its pending items.",
    )


def _is_same(stored: Content | None, given: Content | None) -> bool:
    """Parts are given as a tuple, and read back as a list."""
    return (tuple(stored) if isinstance(stored, list) else stored) == given


def _wrapped(tree: Tree, call: Call, events: list[Payload]) -> list[Payload]:
    return [tree.wrap(call.run_id, event) for event in events]


def _check_has_not_ended(tree: Tree, run_id: str) -> None:
    if tree.is_stopping(tree.runs[run_id]):
        message = f"Run {run_id} has ended, so it takes no more decisions or messages."
        raise PurraError("run_ended", message)


def _check_is_pending(tree: Tree, call: Call, kind: str) -> None:
    _check_has_not_ended(tree, call.run_id)
    wait = tree.waits.get(call.id)
    if not (wait and wait.pending and wait.pending.kind == kind):
        raise _not_pending(tree, call, kind)


_COMMANDS = {
    "approval": "approve or reject",
    "input": "answer",
    "external": "resolve",
    "uncertain": "reconcile",
}


def _not_pending(tree: Tree, call: Call, what: str) -> PurraError:
    wait, remedy = tree.waits.get(call.id), "See the Run's pending items."
    if wait and wait.pending:
        remedy = f"Use {_COMMANDS[wait.pending.kind]}."
    return PurraError("not_pending", f"The call {call.id} is not waiting on {what}. {remedy}")


def _already_decided(call: Call, how: str) -> PurraError:
    return PurraError(
        "already_decided", f"The call {call.id} was already {how}, and a decision is final."
    )
