"""A Run's state, as its host sees it."""

from typing import Any

from purra.core import payloads as p
from purra.core.errors import RunCanceled, RunFailed
from purra.core.snapshot import RunResult, RunSnapshot
from purra.core.state import RunState, Tree


def result(tree: Tree) -> RunResult[Any]:
    run = tree.root
    if isinstance(run.ending, p.RunCanceled):
        by = f" by {run.ending.by}" if run.ending.by else ""
        raise RunCanceled(f"Run {run.id} was canceled{by}.")
    if error := _error(run):
        raise error
    return RunResult(output=run.output, messages=list(run.messages), usage=run.spent.report())


def snapshot(tree: Tree) -> RunSnapshot[Any]:
    run = tree.root
    return RunSnapshot(
        run_id=run.id,
        status=tree.status,
        final_output=run.output if tree.status == "completed" else None,
        error=_error(run),
        usage=run.spent.report(),
        pending=tree.pending,
        last_seq=tree.seq,
    )


def _error(run: RunState) -> RunFailed | None:
    if isinstance(run.ending, p.RunFailed):
        return RunFailed(run.ending.code, run.ending.message, pending=run.ending.pending)
    return None
