"""A Run's state as others see it: a result or a snapshot for the host, a summary for the store."""

from collections.abc import Callable
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from purra.core.journal import public_events as public
from purra.core.journal.errors import reporting_faults
from purra.core.journal.segments import Summary
from purra.core.machine import adoption, setups, waits
from purra.core.machine.decide import decide
from purra.core.machine.state import RunState, Tree
from purra.core.values import jsontext
from purra.core.values.errors import PurraError, RunCanceled, RunFailed
from purra.core.values.snapshot import RunResult, RunSnapshot, SessionMessage, Undone

# Converts an output's JSON data to the Agent's `output_type`. With None, it stays as JSON data.
LoadOutput = Callable[[Any], Any] | None


def result(run: RunState, load: LoadOutput) -> RunResult[Any]:
    """The result of an ended Run. Raises `RunFailed` or `RunCanceled` if it did not complete."""
    if isinstance(run.ending, public.RunCanceled):
        by = f" by {run.ending.by}" if run.ending.by else ""
        raise RunCanceled(f"Run {run.id} was canceled{by}.")
    if error := _error(run):
        raise error
    return RunResult(
        output=_output(run, load), messages=list(run.program.messages), usage=run.usage
    )


def snapshot(tree: Tree, run: RunState, load: LoadOutput) -> RunSnapshot[Any]:
    own_waits = (it for it in tree.waits.values() if tree.is_within(it.run_id, run.id))
    with reporting_faults(tree.id):
        scope = deepcopy(run.request.scope)
        pending = deepcopy([it.pending for it in own_waits if it.pending])
        due_at = waits.wake_at(tree, run) if tree.waits else None
        if due_at and run is tree.root and decide(tree, set_up=tree.runs):
            due_at = None  # a command has given it work, for which it lacks only a driver
        wake_at = None if due_at is None else datetime.fromtimestamp(due_at, UTC)
    return RunSnapshot(
        run_id=run.id,
        status=run.status if run.ending else tree.status,
        final_output=_output(run, load) if run.status == "completed" else None,
        error=_error(run),
        usage=run.usage,
        pending=pending,
        last_seq=tree.seq,
        session=tree.session,
        scope=scope,
        wake_at=wake_at,
        blocked=None if run.ending else _blocked(tree),
        origin=origin(tree) if run is tree.root else None,
        labels=dict(tree.root.request.labels),
    )


def summary(tree: Tree) -> Summary:
    pending = jsontext.encode(items) if (items := tree.pending) else b""
    config = adoption.stored_config(tree) if tree.has_changed_config else None
    root, status = tree.root, tree.status
    if (ending := root.ending) is None:
        due_at = usage = None
        if status == "waiting":
            due_at, usage = waits.rests_until(tree), root.usage
        blocked = _blocked(tree)
        return Summary(status, pending, blocked=blocked, config=config, due_at=due_at, usage=usage)
    transcript, whole = None, False
    if tree.session is not None:
        messages, whole = root.program.transcript(tree)
        transcript = jsontext.encode(messages)
    code = ending.code if isinstance(ending, public.RunFailed) else None
    return Summary(
        status, pending, transcript, whole, config=config, error_code=code, usage=ending.usage
    )


def session_messages(tree: Tree) -> list[SessionMessage]:
    """What the user said to a root Run, and its answer if it has one. An undo has neither."""
    if tree.undoing:
        return []
    root = tree.root
    said = [(it, tree.start_at or tree.asked_at or tree.created_at) for it in root.request.input]
    said += [(it, stored.at) for stored in root.received for it in stored.messages]
    messages = [
        SessionMessage(tree.id, "user", it.content, datetime.fromtimestamp(at, UTC))
        for it, at in said
        if it.role == "user"
    ]
    if tree.status == "completed":
        output, at = root.program.output, datetime.fromtimestamp(tree.ended_at, UTC)
        text = output if root.agent.output_schema is None else jsontext.encode(output).decode()
        messages.append(SessionMessage(tree.id, "assistant", text, at))
    return messages


def reason(code: str, message: str) -> str:
    """Why a Run cannot be driven, as `snapshot.blocked` and `Stranded` give it."""
    return f"{code}: {message}"


def _blocked(tree: Tree) -> str | None:
    if tree.blocked:
        return reason(tree.blocked.code, tree.blocked.message)
    if tree.hooks and setups.is_failing(tree):
        return reason("hook_failed", "The hook setup raised, and will be tried again. See the log.")
    return None


def origin(tree: Tree) -> str | None:
    opening = tree.rewound or tree.undoing
    return tree.retry_of or (opening.origin if opening else None)


def _error(run: RunState) -> RunFailed | None:
    if isinstance(run.ending, public.RunFailed):
        # The host may read what its own code raised, though the public event does not have it.
        message = f"{run.ending.message} {run.stop.detail if run.stop else ''}".rstrip()
        return RunFailed(run.ending.code, message, pending=run.ending.pending)
    return None


def _output(run: RunState, load: LoadOutput) -> Any:
    if isinstance(run.program.output, Undone):
        return deepcopy(run.program.output)
    try:
        return load(run.program.output) if load else run.program.output
    except ValueError:
        raise PurraError(
            "invalid_output",
            f"The output of Run {run.id} no longer passes its type's checks. Read it as JSON, "
            "through Run.open.",
        ) from None
