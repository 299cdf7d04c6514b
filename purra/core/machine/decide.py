"""What a Run does next, as a pure function of its state.

An action is the event that announces it. The driver commits `model.started` or `tool.started`,
and only then makes that call; every other event needs no more than its commit.
"""

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine import calls, children, spending, steps
from purra.core.machine.deadlines import seconds_left
from purra.core.machine.state import RunState, Tree
from purra.core.values.model import Purpose


def decide(tree: Tree, *, may_write: bool = True) -> list[public.Payload]:
    """The next events. Apply them and ask again, until there are none.

    Without `may_write`, a write that is ready to start is left for the driver to ask for later.
    """
    if tree.status != "running":
        return []
    # Reports come first, since one may forbid the write that another Run of the tree would start.
    for run in tree.active.values():
        if run.calls and (events := calls.follow_reports(run)):
            return [tree.wrap(run.id, it) for it in events]
    busy = not may_write
    for run in tree.active.values():
        if events := _next(tree, run, may_write):
            return events if run.call_id is None else [tree.wrap(run.id, it) for it in events]
        busy = busy or run.busy
    return [] if busy else [public.RunWaiting([] if tree.listed else tree.pending)]


def _next(tree: Tree, run: RunState, may_write: bool) -> list[public.Payload]:
    if run.attempt and run.attempt.dead:
        charge = spending.interrupted(tree, run, run.attempt)
        message = "The model call was interrupted."
        return [private.ModelFailed(run.attempt.number, "interrupted", message, estimate=charge)]
    if run.stop:
        if run.busy or run.children:
            return children.stop(run)
        return calls.abandon(run) or [_ending(run, run.stop)]
    if closing := steps.close_step(run):
        return closing
    if run.answered:
        final = public.OutputFinal(run.output, private=run.agent.presentation == "none")
        return [final, public.RunCompleted(run.spent.report())]
    if seconds_left(tree, run) <= 0:
        message = f"The Run passed deadline_s={run.order.budgets.deadline_s}. Allow it more time."
        return [private.RunStopping("deadline_exceeded", message)]
    if tree.crashes >= tree.root.agent.limits.crashes and run.call_id is None:
        return [_crashed_too_often(tree)]
    if run.attempt or (run.chore and not run.task):
        return []
    if run.calls:
        return steps.defer_to_plan(run) or calls.advance(tree, run, may_write)
    if run.failure and not _may_retry(run, run.failure):
        return [_give_up(run, run.failure)]
    if run.task:
        return [_model_call(tree, run)]
    return _prepare(run) or [_model_call(tree, run)]


def _prepare(run: RunState) -> list[public.Payload]:
    """What must come before the Run's own next model call."""
    if run.invalid and run.repairs > run.agent.limits.repairs:
        return [_invalid_output(run)]
    if run.to_retract is not None:
        return [public.OutputRetracted(run.to_retract)]
    if run.agent.gathers and not run.gathered:
        return [private.ContextGathering()]
    if _is_crowded(run):
        return [private.ContextCompacting()]
    return steps.open_step(run)


def _is_crowded(run: RunState) -> bool:
    """Whether to compact: a quarter of the window is for the reply, and a try must be worth it."""
    size = run.agent.model.context_window
    if not (size and run.agent.compacts):
        return False
    used = run.input_tokens
    grown = used - run.window.compacted_at
    return used > size * 3 // 4 and (grown > size // 10 or (used >= size and grown > 0))


def _give_up(run: RunState, failure: private.ModelFailed) -> public.Payload:
    if run.task:
        return private.TaskFailed(failure.code, failure.message, _is_private(failure))
    if failure.code == "context_exceeded" and run.agent.compacts and not run.window.overflowed:
        return private.ContextCompacting(forced=True)
    return _model_failure(run, failure)


def _crashed_too_often(tree: Tree) -> private.RunStopping:
    return private.RunStopping(
        "interrupted",
        f"The Run lost its process {tree.crashes} times in a row with nothing finished, so its own "
        "work may be the cause. Look at its last step, or raise Limits(crashes=...).",
    )


def _may_retry(run: RunState, failure: private.ModelFailed) -> bool:
    retries = run.agent.retries
    return (
        failure.retryable
        and run.failures <= retries.max_retries
        and (failure.retry_after or 0) <= retries.max_wait_s
    )


def _model_failure(run: RunState, failure: private.ModelFailed) -> private.RunStopping:
    """An error that a gateway raised while reading a reply may quote that reply."""
    cut_short = failure.estimate and not failure.finished and failure.code != "limit_exceeded"
    may_quote = cut_short or failure.code in ("provider_error", "gateway_error")
    if may_quote and run.agent.presentation == "none":
        return private.RunStopping(
            failure.code,
            f"The model call failed with {failure.code}. Its message may quote the private answer: "
            "read it in the model.failed event, with events(private=True).",
        )
    if _is_private(failure):
        return private.RunStopping(
            failure.code, "The model's gateway failed.", detail=failure.message
        )
    return private.RunStopping(failure.code, failure.message)


def _is_private(failure: private.ModelFailed) -> bool:
    """Format 1 has no `quotes_host`, and gives the host's exceptions this code."""
    return failure.quotes_host or failure.code == "gateway_error"


def _invalid_output(run: RunState) -> private.RunStopping:
    return private.RunStopping(
        "invalid_output",
        f"The model gave no valid output in {run.repairs} tries. Simplify the type, or raise "
        "Limits(repairs=...).",
        detail="" if run.agent.presentation == "none" else f"The last fault: {run.invalid}",
    )


def _model_call(tree: Tree, run: RunState) -> public.Payload:
    if stop := spending.shortfall(run, model_calls=1):
        return stop
    if run.order.budgets._counts_tokens and not run.agent.model.reports_usage:
        return private.RunStopping("usage_unavailable", spending.NEEDS_USAGE)
    window = run.agent.model.context_window
    if window and run.input_tokens >= window:
        refusal = private.TaskFailed if run.task else private.RunStopping
        return refusal("context_exceeded", spending.too_large(run.input_tokens, window))
    purpose: Purpose = "presentation" if run.presents and run.draft is not None else "work"
    limit = spending.generation_limit(run)
    return private.ModelStarted(tree.attempts + 1, run.task.purpose if run.task else purpose, limit)


def _ending(run: RunState, stop: private.RunStopping) -> public.Ending:
    if stop.code == "canceled":
        return public.RunCanceled(stop.by, run.spent.report())
    return public.RunFailed(stop.code, stop.message, run.spent.report(), stop.pending)
