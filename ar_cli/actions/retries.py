"""`ar retry`: prints a line for each retry as it ends, waits or sleeps, and then the totals."""

import asyncio
from collections import Counter

from ar_cli.actions.stores import open_runner, require_store
from ar_cli.exits import Exit, exit_code, exit_for_status
from ar_cli.input.signals import cancel_on_interrupt, run_loop
from ar_cli.output.console import Console
from ar_cli.output.pending import pending_call_text
from purra.core.values import money
from purra.core.values.errors import invalid
from purra.operations.amounts import to_json
from purra.operations.loading import as_workflow, kind_of, load_runner
from purra.operations.retrying import NotRetried, Outcome, Retried, Retrier, SkippedUndo
from purra.operations.time_texts import delay_text
from purra.operations.times import read_past_time

_WORST_FIRST = Exit.USAGE, Exit.FAILED, Exit.WAITING
_NEEDS_SAME_STEPS = (
    "A retry needs a function that asks for the same steps as before, up to the one that failed. "
    "Retry with such code, or submit a new Run."
)


def retry_runs(
    console: Console,
    target: str,
    run_ids: list[str] | None,
    *,
    since: str | None,
    db: str | None,
    as_json: bool,
    fresh_budgets: bool,
    max_cost: str | None,
    concurrency: int,
) -> Exit:
    """Retry the Runs that are named, or with none, those that have failed `since`."""
    failed_since = None if since is None else read_past_time("--since", since)
    ceiling = None if max_cost is None else money.check_amount("--max-cost", max_cost)
    runner = load_runner(target)
    require_store(runner, db)
    if fresh_budgets and runner.budgets is None:
        kind = kind_of(runner)
        raise invalid(f"--fresh-budgets gives the {kind}'s budgets, and this {kind} has none.")
    budgets = runner.budgets if fresh_budgets else None
    report = _Report(
        console, as_json, are_named=bool(run_ids), of_workflow=bool(as_workflow(runner))
    )

    async def retry() -> Exit:
        async with open_runner(runner, db, create=False) as stored:
            retrier = Retrier(stored, report.add, budgets, ceiling, concurrency)
            work = retrier.retry_named(run_ids) if run_ids else retrier.retry_failed(failed_since)
            notice = "Handing the retries back. Ctrl-C again quits at once."
            with cancel_on_interrupt(lambda: console.note(notice)):
                try:
                    await work
                except asyncio.CancelledError:
                    report.finish()
                    return Exit.INTERRUPTED
        return report.finish()

    return run_loop(retry())


class _Report:
    def __init__(
        self, console: Console, as_json: bool, *, are_named: bool, of_workflow: bool
    ) -> None:
        self._console, self._as_json, self._are_named = console, as_json, are_named
        self._of_workflow = of_workflow
        self._counts = Counter[str]()
        self._exits: set[Exit] = set()
        self._advice: dict[str, None] = {}  # a set that keeps its order

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, SkippedUndo):
            self._counts["skipped"] += 1
            self._advice[f"Run {outcome.run_id} is an undo. To retry it, give its id."] = None
            return
        if isinstance(outcome, NotRetried):
            self._add_refusal(outcome)
            return
        snapshot = outcome.snapshot
        state = "asleep" if snapshot.wake_at else snapshot.status
        self._counts["blocked" if snapshot.blocked else state] += 1
        self._exits.add(exit_for_status(snapshot.status))
        self._advice |= dict.fromkeys(_advice(outcome))
        self._console.write_line(_json(outcome) if self._as_json else _text(outcome))

    def _add_refusal(self, outcome: NotRetried) -> None:
        error = outcome.error
        if (
            not self._are_named and error.code == "already_undone"
        ):  # somebody has dealt with the failure
            if self._of_workflow:  # unless the workflow itself called flow.undo
                self._counts["skipped"] += 1
                self._advice["A Run is skipped if it has had a write undone."] = None
            return
        if not self._are_named and error.code == "session_moved_on":
            self._counts["skipped"] += 1
            self._advice["A Run is skipped if its session has later Runs."] = None
            return
        if error.code == "workflow_changed":
            self._advice[_NEEDS_SAME_STEPS] = None
        self._counts["refused"] += 1
        self._exits.add(exit_code(error))
        self._console.error(error.code, f"Cannot retry {outcome.origin}. {error.message}")
        if self._as_json:
            self._console.write_line(_json(outcome))

    def finish(self) -> Exit:
        totals = ", ".join(f"{count} {word}" for word, count in sorted(self._counts.items()))
        self._console.note(f"Retries: {totals}." if totals else "No Run was retried.")
        self._console.note_lines(self._advice)
        return next((code for code in _WORST_FIRST if code in self._exits), Exit.OK)


def _advice(outcome: Retried) -> list[str]:
    snapshot, lines = outcome.snapshot, []
    if any(item.kind != "external" for item in snapshot.pending):
        lines.append("`ar runs pending` lists what waits for a person.")
    if any(item.kind == "external" for item in snapshot.pending):
        lines.append("`ar runs resolve` gives a call the outside result that it waits for.")
    if not snapshot.ended:
        lines.append("Retries that have not ended continue under `ar worker` or `ar resume`.")
    if snapshot.error and snapshot.error.code in ("budget_exceeded", "deadline_exceeded"):
        lines.append(
            "For a retry that ran out of budget, give its own id and --fresh-budgets or --max-cost."
        )
    if snapshot.error and snapshot.error.code == "workflow_failed" and not outcome.repeated:
        lines.append("For a workflow that failed again, fix the cause and give its retry's id.")
    if outcome.repeated and snapshot.status in ("failed", "canceled"):
        lines.append("A Run is retried only once. To try again, give the id of its retry.")
    return lines


def _text(outcome: Retried) -> str:
    snapshot = outcome.snapshot
    how: str = snapshot.status
    if snapshot.error:
        how += f" [{snapshot.error.code}]: {snapshot.error.message}"
    elif delay := delay_text(snapshot, outcome.sleep_reason):
        how = delay
    if snapshot.pending and not snapshot.error:
        item = snapshot.pending[0]
        undo_of = "undo of " if outcome.is_undo else ""
        call = pending_call_text(item.call_id, item.tool, item.arguments)
        how += f" ({item.kind}): {undo_of}{call}"
    verb = "was already retried" if outcome.repeated else "is retried"
    return f"Run {outcome.origin} {verb} as {snapshot.run_id}: {how}"


def _json(outcome: Retried | NotRetried) -> str:
    """Every line has the same keys."""
    retried = outcome if isinstance(outcome, Retried) else None
    error = outcome.snapshot.error if isinstance(outcome, Retried) else outcome.error
    data = {
        "origin": outcome.origin,
        "run_id": retried and retried.snapshot.run_id,
        "status": retried.snapshot.status if retried else "refused",
        "error": error and {"code": error.code, "message": error.message},
        "pending": retried.snapshot.pending if retried else [],
        "wake_at": retried and retried.snapshot.wake_at,
        "sleep_reason": retried and retried.sleep_reason,
    }
    return to_json(data)
