"""A Run's state as others see it: a result or a snapshot for the host, a summary for the store."""

from collections.abc import Callable
from copy import deepcopy
from datetime import UTC, datetime
from typing import Any

from purra.core.journal import public_events as public
from purra.core.journal.errors import reporting_faults
from purra.core.journal.segments import Summary
from purra.core.machine import adoption, waits
from purra.core.machine.state import RunState, Tree, Wait
from purra.core.values import jsontext
from purra.core.values.errors import PurraError, RunCanceled, RunFailed
from purra.core.values.snapshot import RunResult, RunSnapshot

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
        output=_output(run, load), messages=list(run.program.messages), usage=run.spent.report()
    )


def snapshot(tree: Tree, run: RunState, load: LoadOutput) -> RunSnapshot[Any]:
    def is_in_subtree(wait: Wait) -> bool:
        return any(it is run for it in tree.path_to_root(tree.runs[wait.run_id]))

    with reporting_faults(tree.id):
        scope = deepcopy(run.request.scope)
        due_at = waits.wake_at(tree, run) if tree.waits else None
        wake_at = None if due_at is None else datetime.fromtimestamp(due_at, UTC)
    return RunSnapshot(
        run_id=run.id,
        status=run.status if run.ending else tree.status,
        final_output=_output(run, load) if run.status == "completed" else None,
        error=_error(run),
        usage=run.spent.report(),
        pending=[it.pending for it in tree.waits.values() if it.pending and is_in_subtree(it)],
        last_seq=tree.seq,
        session=tree.session,
        scope=scope,
        wake_at=wake_at,
        blocked=None if run.ending else _blocked(tree),
        origin=tree.origin if run is tree.root else None,
    )


def summary(tree: Tree) -> Summary:
    pending = jsontext.encode(items) if (items := tree.pending) else b""
    config = adoption.stored_config(tree) if tree.has_changed_config else None
    if tree.session is None or tree.root.ending is None:
        return Summary(tree.status, pending, blocked=_blocked(tree), config=config)
    messages, whole = tree.root.program.transcript(tree)
    return Summary(tree.status, pending, jsontext.encode(messages), whole, config=config)


def reason(code: str, message: str) -> str:
    """Why a Run cannot be driven, as `snapshot.blocked` and `Stranded` give it."""
    return f"{code}: {message}"


def _blocked(tree: Tree) -> str | None:
    return reason(tree.blocked.code, tree.blocked.message) if tree.blocked else None


def _error(run: RunState) -> RunFailed | None:
    if isinstance(run.ending, public.RunFailed):
        # The host may read what its own code raised, though the public event does not have it.
        message = f"{run.ending.message} {run.stop.detail if run.stop else ''}".rstrip()
        return RunFailed(run.ending.code, message, pending=run.ending.pending)
    return None


def _output(run: RunState, load: LoadOutput) -> Any:
    try:
        return load(run.program.output) if load else run.program.output
    except ValueError:
        raise PurraError(
            "invalid_output",
            f"The output of Run {run.id} no longer passes its type's checks. Read it as JSON, "
            "through Run.open.",
        ) from None
