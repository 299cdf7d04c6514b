"""What a Run does next, as a pure function of its state.

An action is the event that announces it. The driver commits `model.started` or `tool.started`,
and only then makes that call; every other event needs no more than its commit.
"""

from purra.core import calls, spending
from purra.core import payloads as p
from purra.core import records as r
from purra.core.state import RunState, Tree


def decide(tree: Tree) -> list[p.Payload]:
    """The next events. Apply them and ask again, until there are none."""
    if tree.status != "running":
        return []
    busy = False
    for run in tree.active.values():
        if events := _next(tree, run):
            return events
        busy = busy or run.busy
    return [] if busy else [p.RunWaiting(tree.pending)]


def _next(tree: Tree, run: RunState) -> list[p.Payload]:
    if run.attempt and run.attempt.dead:
        charge = spending.estimate(run, run.attempt, run.attempt.heard_bytes)
        message = "The model call was interrupted."
        return [r.ModelFailed(run.attempt.number, "interrupted", message, estimate=charge)]
    if run.stop:
        return [] if run.busy else calls.abandon(run) or [_ending(run, run.stop)]
    if run.answered:
        final = p.OutputFinal(run.output, private=run.agent.presentation == "none")
        return [final, p.RunCompleted(run.spent.report())]
    if seconds_left(tree, run) <= 0:
        message = f"The Run passed deadline_s={run.order.budgets.deadline_s}. Allow it more time."
        return [r.RunStopping("deadline_exceeded", message)]
    if run.attempt:
        return []
    if run.calls:
        return calls.advance(tree, run)
    if run.failure and not _may_retry(run, run.failure):
        return [r.RunStopping(run.failure.code, _public_message(run, run.failure))]
    if run.invalid and run.repairs > run.agent.limits.repairs:
        return [_invalid_output(run)]
    if run.to_retract is not None:
        return [p.OutputRetracted(run.to_retract)]
    return [_model_call(tree, run)]


def seconds_left(tree: Tree, run: RunState) -> float:
    deadline_s = run.order.budgets.deadline_s
    return float("inf") if deadline_s is None else deadline_s - tree.driven_s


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
        return r.RunStopping(
            "context_exceeded",
            f"The request needs about {run.input_tokens} tokens, and the model's context window "
            f"holds {window}. Send less, or use a model with a larger window.",
        )
    limit, presenting = spending.generation_limit(run), run.presents and run.draft is not None
    return r.ModelStarted(tree.attempts + 1, "presentation" if presenting else "work", limit)


def _ending(run: RunState, stop: r.RunStopping) -> p.Ending:
    if stop.code == "canceled":
        return p.RunCanceled(stop.by, run.spent.report())
    return p.RunFailed(stop.code, stop.message, run.spent.report(), stop.pending)
