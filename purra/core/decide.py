"""What a Run does next, as a pure function of its state.

An action is the event that announces it. The driver commits `model.started` or `tool.started`,
and only then makes that call; every other event needs no more than its commit.
"""

from purra.core import calls, children, spending, steps
from purra.core import payloads as p
from purra.core import records as r
from purra.core.model import Purpose
from purra.core.state import RunState, Tree


def decide(tree: Tree) -> list[p.Payload]:
    """The next events. Apply them and ask again, until there are none."""
    if tree.status != "running":
        return []
    busy = False
    for run in tree.active.values():
        if events := _next(tree, run):
            return events if run.call_id is None else [tree.wrap(run.id, it) for it in events]
        busy = busy or run.busy
    return [] if busy else [p.RunWaiting(tree.pending)]


def _next(tree: Tree, run: RunState) -> list[p.Payload]:
    if run.attempt and run.attempt.dead:
        charge = spending.estimate(run, run.attempt, run.attempt.heard_bytes)
        message = "The model call was interrupted."
        return [r.ModelFailed(run.attempt.number, "interrupted", message, estimate=charge)]
    if run.stop:
        if run.busy or run.children:
            return children.stop(run)
        return calls.abandon(run) or [_ending(run, run.stop)]
    if closing := steps.close_step(run):
        return closing
    if run.answered:
        final = p.OutputFinal(run.output, private=run.agent.presentation == "none")
        return [final, p.RunCompleted(run.spent.report())]
    if seconds_left(tree, run) <= 0:
        message = f"The Run passed deadline_s={run.order.budgets.deadline_s}. Allow it more time."
        return [r.RunStopping("deadline_exceeded", message)]
    if run.attempt or (run.chore and not run.task):
        return []
    if run.calls:
        return steps.defer_to_plan(run) or calls.advance(tree, run)
    if run.failure and not _may_retry(run, run.failure):
        return [_give_up(run, run.failure)]
    if run.task:
        return [_model_call(tree, run)]
    return _prepare(run) or [_model_call(tree, run)]


def _prepare(run: RunState) -> list[p.Payload]:
    """What must come before the Run's own next model call."""
    if run.invalid and run.repairs > run.agent.limits.repairs:
        return [_invalid_output(run)]
    if run.to_retract is not None:
        return [p.OutputRetracted(run.to_retract)]
    if run.agent.gathers and not run.gathered:
        return [r.ContextGathering()]
    if _is_crowded(run):
        return [r.ContextCompacting()]
    return steps.open_step(run)


def _is_crowded(run: RunState) -> bool:
    """Whether to compact: a quarter of the window is for the reply, and a try must be worth it."""
    size = run.agent.model.context_window
    if not (size and run.agent.compacts):
        return False
    used = run.input_tokens
    grown = used - run.window.compacted_at
    return used > size * 3 // 4 and (grown > size // 10 or (used >= size and grown > 0))


def _give_up(run: RunState, failure: r.ModelFailed) -> p.Payload:
    if run.task:
        return r.TaskFailed(failure.code, failure.message)
    if failure.code == "context_exceeded" and run.agent.compacts and not run.window.overflowed:
        return r.ContextCompacting(forced=True)
    return r.RunStopping(failure.code, _public_message(run, failure))


def seconds_left(tree: Tree, run: RunState) -> float:
    deadline_s = run.order.budgets.deadline_s
    return float("inf") if deadline_s is None else deadline_s - (tree.driven_s - run.began_s)


def _may_retry(run: RunState, failure: r.ModelFailed) -> bool:
    retries = run.agent.retries
    return (
        failure.retryable
        and run.failures <= retries.max_retries
        and (failure.retry_after or 0) <= retries.max_wait_s
    )


def _public_message(run: RunState, failure: r.ModelFailed) -> str:
    """An error that a gateway raised while reading a reply may quote that reply."""
    cut_short = failure.estimate is not None and failure.code != "limit_exceeded"
    may_quote = cut_short or failure.code in ("provider_error", "gateway_error")
    if may_quote and run.agent.presentation == "none":
        return (
            f"The model call failed with {failure.code}. Its message may quote the private answer: "
            "read it in the model.failed event, with events(private=True)."
        )
    return failure.message


def _invalid_output(run: RunState) -> r.RunStopping:
    cause = "" if run.agent.presentation == "none" else f" The last fault: {run.invalid}"
    return r.RunStopping(
        "invalid_output",
        f"The model gave no valid output in {run.repairs} tries. Simplify the type, or raise "
        f"Limits(repairs=...).{cause}",
    )


def _model_call(tree: Tree, run: RunState) -> p.Payload:
    if stop := spending.shortfall(run, model_calls=1):
        return stop
    window = run.agent.model.context_window
    if window and run.input_tokens >= window:
        refusal = r.TaskFailed if run.task else r.RunStopping
        return refusal("context_exceeded", spending.too_large(run.input_tokens, window))
    purpose: Purpose = "presentation" if run.presents and run.draft is not None else "work"
    limit = spending.generation_limit(run)
    return r.ModelStarted(tree.attempts + 1, run.task.purpose if run.task else purpose, limit)


def _ending(run: RunState, stop: r.RunStopping) -> p.Ending:
    if stop.code == "canceled":
        return p.RunCanceled(stop.by, run.spent.report())
    return p.RunFailed(stop.code, stop.message, run.spent.report(), stop.pending)
