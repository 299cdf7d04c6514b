"""A Run's state, as its host sees it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from purra.core.journal import public_events as public
from purra.core.journal.segments import reporting_faults
from purra.core.machine.state import RunState, Tree
from purra.core.values.errors import PurraError, RunCanceled, RunFailed
from purra.core.values.pending import Pending
from purra.core.values.snapshot import RunResult, RunSnapshot

Load = Callable[[Any], Any] | None


def result(run: RunState, load: Load) -> RunResult[Any]:
    if isinstance(run.ending, public.RunCanceled):
        by = f" by {run.ending.by}" if run.ending.by else ""
        raise RunCanceled(f"Run {run.id} was canceled{by}.")
    if error := _error(run):
        raise error
    return RunResult(
        output=_output(run, load), messages=list(run.messages), usage=run.spent.report()
    )


def snapshot(tree: Tree, run: RunState, load: Load) -> RunSnapshot[Any]:
    def is_below(item: Pending) -> bool:
        return any(it is run for it in tree.lineage(tree.runs[tree.calls[item.call_id].run_id]))

    with reporting_faults(tree.id):
        scope = deepcopy(run.order.scope)
    return RunSnapshot(
        run_id=run.id,
        status=run.status if run.ending else tree.status,
        final_output=_output(run, load) if run.status == "completed" else None,
        error=_error(run),
        usage=run.spent.report(),
        pending=list(filter(is_below, tree.pending)),
        last_seq=tree.seq,
        session=tree.session,
        scope=scope,
    )


def _error(run: RunState) -> RunFailed | None:
    if isinstance(run.ending, public.RunFailed):
        # The host may read what its own code raised, though the public event does not have it.
        message = f"{run.ending.message} {run.stop.detail if run.stop else ''}".rstrip()
        return RunFailed(run.ending.code, message, pending=run.ending.pending)
    return None


def _output(run: RunState, load: Load) -> Any:
    """The journal keeps a typed output as JSON data, which is what a handle with no Agent gives."""
    try:
        return load(run.output) if load else run.output
    except ValueError:
        raise PurraError(
            "invalid_output",
            f"The output of Run {run.id} no longer passes its type's checks. Read it as JSON, "
            "through Run.open.",
        ) from None
