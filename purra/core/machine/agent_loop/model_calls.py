"""Model calls: when one starts, what it is charged, and what ends its tries."""

from decimal import Decimal

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import quotas, spending
from purra.core.machine.agent_loop import (
    answers,
    costs,
    host_activities,
    input_bound,
    model_budget,
    quota_refusals,
    replies,
    retries,
)
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.state import Activity, Changes, Tree
from purra.core.values import jsontext, tokens
from purra.core.values.model import Purpose, Usage, is_outage
from purra.core.values.quotas import Charge, Quota

# A Run makes one at a time, so this serves as its key.
MODEL_CALL = "model call"


class ModelCallActivity(Activity, kw_only=True):
    """`model.started` announces it, and `model.completed` or `model.failed` settles it.

    So does `quota.refused`, for a call that was not sent.

    After `model.deferred` it is only a place in the gateway's queue, which `model.admitted` or
    `model.failed` settles.
    """

    number: int
    purpose: Purpose
    # The most tokens that it may generate.
    limit: int | None
    # Whether that was all of the Run's budget. A workflow can add to that during the call.
    has_whole_budget: bool
    # Under `max_cost` or a quota, the most that it can use.
    bound: Charge | None
    # The number of its journalled deltas, their size in bytes, and whether any was public text.
    chunks: int = 0
    size: int = 0
    was_shown: bool = False
    # The tokens that `model.progress` has reported, for text that is not journalled.
    progress: int = 0
    is_deferred: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether its `bound` covers its tokens and its cost, and not only the one request."""
        return self.bound is not None and self.bound.tokens > 0

    def cost_if_dead(self, run: AgentRunState, estimate: Usage) -> Decimal | None:
        """Its charge, if it may have been billed but never reported its usage."""
        if self.bound and self.is_bounded and costs.price_of(current_model(run)):
            return self.bound.cost
        return costs.of_usage(run, estimate)

    def interrupt(self, tree: Tree, run: AgentRunState) -> None:
        if self.is_deferred:
            super().interrupt(tree, run)
        else:
            self.interrupted = True  # it must still be charged

    def events_after_interruption(self, tree: Tree, run: AgentRunState) -> list[Payload]:
        """Charge it an estimate, since it will never report its usage.

        A child that is stopped before any text came may have been reasoning unseen. It is charged
        its whole limit, since its parent goes on, and may call it again and again.
        """
        generated = max(tokens.of_stream(self.chunks, self.size), self.progress)
        budgeted = run.request.budgets.max_run_generation_tokens is not None
        if not generated and budgeted and run.stop and not tree.root.stop:
            generated = self.limit or 0
        charge = model_budget.estimate_cut_off(run, self.limit, generated)
        cost = self.cost_if_dead(run, charge)
        message = "The model call was interrupted."
        return [
            private.ModelFailed(
                self.number, "interrupted", message, estimate=charge, died=True, cost=cost
            )
        ]


def current_attempt(run: AgentRunState) -> ModelCallActivity:
    attempt = run.activities.get(MODEL_CALL)
    assert type(attempt) is ModelCallActivity
    return attempt


# Decisions


def start(tree: Tree, run: AgentRunState) -> list[Payload]:
    """Announce a model call, or else say why there can be none.

    The counted budgets come first, since no other model could get past them. The window, the money
    and the quotas depend on the model. Each needs what the one before has worked out: the size of
    the request, then its generation limit, and then its bound.
    """
    loop, model, task = run.program, current_model(run), host_activities.current_task(run)
    size = model_budget.input_tokens(run)
    if stop := spending.stop_if_short(run, model_budget.least_cost(run, 1, None)):
        return stop
    if not run.agent.model.reports_usage and run.request.budgets._counts_tokens:
        return [private.RunStopping("usage_unavailable", model_budget.NEEDS_USAGE)]
    if model.context_window and size >= model.context_window:
        refusal = private.TaskFailed if task else private.RunStopping
        too_large = model_budget.too_large(size, model.context_window)
        return _pass_over_a_spare(tree, run) or [refusal("context_exceeded", too_large)]
    purpose: Purpose = "presentation" if loop.presents and loop.answer.draft is not None else "work"
    purpose = task.purpose if task else purpose
    covering, is_bounded = quotas.covering(tree, run), quotas.is_bounded(tree, run)
    if is_bounded and (stop := _stop_if_it_cannot_pay(run, covering)):
        return _pass_over_a_spare(tree, run) or stop
    own_limit = task.limit if task else None
    limit = model_budget.generation_limit(run, size, own_limit, is_bounded=is_bounded)
    bound = Charge(requests=1) if covering else None
    if is_bounded and limit:
        bound = costs.upper_bound(run, limit)
    if bound and (stop := quota_refusals.stop_if_too_large(covering, bound)):
        return _pass_over_a_spare(tree, run) or stop
    number, mark = tree.model_attempts + 1, _history_mark(tree, run)
    return [private.ModelStarted(number, purpose, limit, model.model, bound, mark)]


def _history_mark(tree: Tree, run: AgentRunState) -> private.HistoryMark | None:
    """The history is not in the journal, and deletions and late results change it afterwards."""
    history = tree.history
    if history.digest == run.program.history_digest or run.call_id is not None:
        return None
    is_stored = not history.rebuilt or (tree.rewound and not history.replace_copy)
    messages = None if is_stored else tuple(history.messages)
    return private.HistoryMark(history.digest, history.transcripts, history.read_at, messages)


def _stop_if_it_cannot_pay(run: AgentRunState, covering: list[Quota]) -> list[Payload]:
    """A later model's lack of a price counts too, or it would show only in an outage."""
    limits = ["a quota's cost" for it in covering if it.cost is not None]
    limits += ["max_cost"] if run.request.budgets.max_cost is not None else []
    if limits and (unpriced := [it for it in run.agent.models if costs.price_of(it) is None]):
        return [private.RunStopping("price_unknown", costs.needs_price(unpriced[0], limits[0]))]
    needed = model_budget.least_cost(run, 1, run.program.model_index)
    return spending.stop_if_short(run, needed)


def _pass_over_a_spare(tree: Tree, run: AgentRunState) -> list[Payload]:
    """A later model of a `Fallback` that cannot take the call must not be the end of the Run."""
    if not run.program.model_index:
        return []
    return retries.move_on(tree, run, model_budget.least_input_tokens(run))


def after_refusal(tree: Tree, run: AgentRunState, refusal: private.QuotaRefused) -> list[Payload]:
    """Sleep, give up, or turn to a model that may be cheaper. With no events, it asks again."""
    events = quota_refusals.after_refusal(tree, run, refusal)
    if events and (refusal.is_spent or type(events[0]) is private.RunStopping):
        return _pass_over_a_spare(tree, run) or events
    return events


def after_failure(tree: Tree, run: AgentRunState, failure: private.ModelFailed) -> list[Payload]:
    """Compact, try again, or give up. No time is spent waiting for a call beyond the budget."""
    is_task = host_activities.current_task(run) is not None
    may_compact = run.agent.compacts and not (is_task or run.program.window.overflowed)
    if failure.code == "context_exceeded" and may_compact:
        return [private.ContextCompacting(forced=True)]
    if again := retries.try_again(tree, run, model_budget.least_input_tokens(run)):
        is_switch = type(again[0]) is private.ModelSwitched
        cost = model_budget.least_cost(run, 1, None if is_switch else 0)
        return answers.retract(run) or spending.stop_if_short(run, cost) or again
    if is_task:
        return [private.TaskFailed(failure.code, failure.message, _quotes_host(failure))]
    return [stop_for(run, failure)]


def stop_for(run: AgentRunState, failure: private.ModelFailed) -> private.RunStopping:
    """The stop for a failed call. It keeps the failure's message, in public if that is safe."""
    is_private = run.agent.presentation == "none" or "on_output" in run.agent.hooks
    if is_private and _may_quote_reply(failure):
        message = (
            f"The model call failed with {failure.code}. Its message may quote the private answer: "
            "read it in the model.failed event, with events(private=True)."
        )
        return private.RunStopping(failure.code, message)
    if _quotes_host(failure):
        message = "The model's gateway failed."
        return private.RunStopping(failure.code, message, detail=failure.message)
    return private.RunStopping(failure.code, failure.message)


def _quotes_host(failure: private.ModelFailed) -> bool:
    # Journals in storage format 1 have no `quotes_host`, and give such exceptions this code.
    return failure.quotes_host or failure.code == "gateway_error"


def _may_quote_reply(failure: private.ModelFailed) -> bool:
    """An error that a gateway raised while reading a reply may quote that reply."""
    cut_short = failure.estimate and not failure.finished and failure.code != "limit_exceeded"
    return bool(cut_short) or failure.code in ("provider_error", "gateway_error")


# Changes


def _started(tree: Tree, run: AgentRunState, event: private.ModelStarted) -> None:
    tree.model_attempts, run.program.failure, run.program.no_room = event.attempt, None, None
    run.activities[MODEL_CALL] = ModelCallActivity(
        MODEL_CALL,
        number=event.attempt,
        purpose=event.purpose,
        limit=event.limit,
        has_whole_budget=event.limit == run.budget_left.max_run_generation_tokens,
        bound=event.bound,
    )
    if event.history:
        run.program.history_digest = event.history.digest
    _count_calls(tree, run, 1)


def _count_calls(tree: Tree, run: AgentRunState, count: int) -> None:
    for payer in tree.path_to_root(run):
        payer.spent.model_calls += count


def _deferred(tree: Tree, run: AgentRunState, event: private.ModelDeferred) -> None:
    attempt = current_attempt(run)
    assert not attempt.is_deferred
    attempt.is_deferred, run.program.has_turn = True, False
    _count_calls(tree, run, -1)


def _refused(tree: Tree, run: AgentRunState, event: private.QuotaRefused) -> None:
    assert not current_attempt(run).is_deferred
    del run.activities[MODEL_CALL]
    loop = run.program
    loop.no_room, loop.times_refused, loop.has_turn = event, loop.times_refused + 1, False
    _count_calls(tree, run, -1)


def _admitted(tree: Tree, run: AgentRunState, event: private.ModelAdmitted) -> None:
    assert current_attempt(run).is_deferred
    del run.activities[MODEL_CALL]
    run.program.has_turn = True


def _delta(
    tree: Tree,
    run: AgentRunState,
    event: public.OutputDelta | public.PlanningDelta | private.Reasoning,
) -> None:
    attempt = run.activities.get(MODEL_CALL)  # inline, since this runs for every delta
    if attempt is None and (run.program.answer.blank or run.program.answer.is_unshown):
        return  # the draft, after a blank presentation, or the answer that a retry has inherited
    assert type(attempt) is ModelCallActivity
    attempt.chunks += 1
    attempt.size += jsontext.utf8_size(event.text)
    attempt.was_shown = attempt.was_shown or type(event) is public.OutputDelta


def _progress(tree: Tree, run: AgentRunState, event: private.ModelProgress) -> None:
    current_attempt(run).progress = event.tokens


def _failed(tree: Tree, run: AgentRunState, event: private.ModelFailed) -> None:
    loop, attempt = run.program, current_attempt(run)
    del run.activities[MODEL_CALL]
    for payer in tree.path_to_root(run):
        if event.finished:
            payer.spent.add(event.usage, None if event.died else event.cost)
        if event.died:
            payer.spent.add_estimated_cost(event.cost)
        if event.estimate:
            payer.spent.estimated_input_tokens += event.estimate.input_tokens
            payer.spent.estimated_generation_tokens += event.estimate.generation_tokens
    if attempt.was_shown:
        loop.answer.to_retract = event.attempt
    # Patience would be no use if waiting out an outage used up the budget.
    was_refused = is_outage(event.code, event.retryable) and not (event.finished or event.estimate)
    is_free = event.unsent or (was_refused and loop.tries and loop.tries.sleeps)
    if is_free and not attempt.is_deferred:
        _count_calls(tree, run, -1)
    loop.has_turn, loop.times_refused = False, 0
    if not attempt.interrupted:  # which says nothing about the provider, so it uses up no retry
        retries.note_failure(tree, run, event)


def _completed(tree: Tree, run: AgentRunState, event: private.ModelCompleted) -> None:
    loop, attempt = run.program, current_attempt(run)
    del run.activities[MODEL_CALL]
    if attempt.is_bounded and not host_activities.current_task(run):
        input_bound.note_count(run, loop.model_index, event)
    loop.times_refused = 0
    # A round that a compaction has interrupted goes on, with the model that needed it.
    loop.model_index, loop.has_turn = loop.window.compacting_for, False
    loop.tries = loop.tries if loop.model_index else None
    for payer in tree.path_to_root(run):
        payer.spent.add(event.usage, event.cost)
    if task := host_activities.current_task(run):
        host_activities.settle_task(run, task, event.text)
        return
    loop.model_index, loop.tries, loop.window.compacting_for = 0, None, 0
    window, answer = loop.window, loop.answer
    window.overflowed = False
    if event.usage and answer.draft is None:
        window.undercount = max(0, event.usage.input_tokens - loop.fixed_tokens - window.tokens)
    answer.blank, answer.is_asking_again = None, False
    if event.calls:
        replies.open_turn(tree, run, event)
    else:
        tree.crashes = 0
        replies.take_text(run, event, attempt.purpose, was_shown=attempt.was_shown)


CHANGES: Changes = {
    private.ModelStarted: _started,
    private.ModelDeferred: _deferred,
    private.ModelAdmitted: _admitted,
    private.QuotaRefused: _refused,
    public.OutputDelta: _delta,
    public.PlanningDelta: _delta,
    private.Reasoning: _delta,
    private.ModelProgress: _progress,
    private.ModelFailed: _failed,
    private.ModelCompleted: _completed,
}
