"""The arithmetic of a model call: its size, its generation limit, and what it costs."""

import math
from collections.abc import Sequence

from purra.core.machine.agent_loop import costs, host_activities
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.spending import exceeded_message
from purra.core.values import money, tokens
from purra.core.values.budgets import Allowance
from purra.core.values.messages import Message
from purra.core.values.model import Finish, Usage

# The fewest tokens charged for a call that was cut off, which may have generated some unseen.
LEAST_ESTIMATE = 16

NEEDS_USAGE = (
    "The model reports no token usage, so a budget in tokens or money cannot be kept. "
    "Turn usage reports on in its server, or use Budgets(None)."
)


def input_tokens(run: AgentRunState) -> int:
    """An estimate of the size of the next request."""
    if task := host_activities.current_task(run):
        return task.tokens
    loop = run.program
    size = loop.fixed_tokens + loop.window.tokens + loop.window.undercount
    follow_up = loop.answer.follow_up(run.agent.output_schema)
    return size + tokens.of_messages(follow_up) if follow_up else size


def least_input_tokens(run: AgentRunState) -> int:
    """An estimate of the smallest that a compaction could make the next request."""
    size, loop = input_tokens(run), run.program
    if not run.agent.compacts or host_activities.current_task(run):
        return size
    return min(size, loop.fixed_tokens + tokens.of_messages(list(loop.window.pinned.values())))


def least_cost(
    run: AgentRunState, model_calls: int, model_index: int | None, added: Sequence[Message] = ()
) -> Allowance:
    """What that many calls cost, if each generates just one token.

    Each is like the next request, with the `added` messages. No money is counted if it is not yet
    known which model they will go to.
    """
    size, cost = input_tokens(run) + tokens.of_messages(added), 0
    if model_index is not None and run.request.budgets.max_cost is not None:
        cost = costs.least_needed(run, model_index, model_calls, size, added)
    return Allowance(
        max_run_generation_tokens=model_calls,
        max_model_calls=model_calls,
        max_run_input_tokens=model_calls * size,
        max_cost=cost,
    )


def needed_to_finish(run: AgentRunState, added: Sequence[Message] = ()) -> Allowance:
    """The least cost of the model calls that must follow the open tool calls."""
    loop = run.program
    model_calls = 1 + loop.presents + (len(loop.plan.todo) if loop.plan else 0)
    return least_cost(run, model_calls, 0, added)


def generation_limit(
    run: AgentRunState, size: int, own_limit: int | None, *, is_bounded: bool
) -> int | None:
    """The most that a request of `size` tokens may generate, under every limit that applies.

    A call that `is_bounded` sets all of that aside, so it needs a limit even if it was given none.
    """
    model = current_model(run)
    if is_bounded:
        most = own_limit or run.request.max_generation_tokens or run.agent.limits.reserved_tokens
        own_limit = int(min(most, costs.affordable_tokens(run)))
    limit = min(
        run.budget_left.max_run_generation_tokens,
        run.request.max_generation_tokens or math.inf,
        model.max_generation_tokens or math.inf,
        own_limit or math.inf,
        _room(model.context_window, size) if model.context_window else math.inf,
    )
    return None if limit == math.inf else int(limit)


def _room(window: int, used: int) -> int:
    """Room in the window, less a margin, since some servers refuse a limit that overflows it.

    The margin allows for `used` being an estimate. It never takes more than half of the room.
    """
    room = window - used
    return max(room - used // 3 - 16, (room + 1) // 2)


def estimate_cut_off(run: AgentRunState, limit: int | None, received_tokens: int) -> Usage:
    """The charge for a call that was cut off before it reported its usage."""
    generated = max(received_tokens, LEAST_ESTIMATE)
    if limit is not None:
        generated = min(generated, limit)
    return Usage(input_tokens=input_tokens(run), generation_tokens=generated)


def estimate_unreported(
    run: AgentRunState, limit: int | None, received_tokens: int
) -> Usage | None:
    """The charge for a reply that finished without the usage that a token budget needs.

    It is the most that the call could have generated, since a parent or a planner may call again.
    """
    if not run.request.budgets._counts_tokens:
        return None
    generated = max(received_tokens, limit or 0)
    return Usage(input_tokens=input_tokens(run), generation_tokens=generated)


def reason_to_refuse(
    run: AgentRunState,
    limit: int | None,
    finish: Finish,
    *,
    was_bounded: bool,
    had_whole_budget: bool,
) -> tuple[str, str] | None:
    """The error code and message for a finished reply that cannot be accepted, or else None."""
    left, usage, applied = run.budget_left, finish.usage, finish.applied_max_generation_tokens
    is_lower = type(applied) is int and 0 < applied < (limit or math.inf)
    if applied != limit and not is_lower:
        return "limit_not_applied", (
            f"The gateway was asked for a generation limit of {limit}, but confirmed {applied}. It "
            "must send that limit or a lower one, and report it in "
            "Finish.applied_max_generation_tokens."
        )
    if usage is None and run.request.budgets._counts_tokens:
        return "usage_unavailable", NEEDS_USAGE
    if usage and usage.generation_tokens > left.max_run_generation_tokens:
        return "budget_exceeded", exceeded_message(run, "max_run_generation_tokens")
    if usage and usage.input_tokens > left.max_run_input_tokens:
        return "budget_exceeded", exceeded_message(run, "max_run_input_tokens")
    if left.max_cost < math.inf and _is_past_max_cost(run, finish):
        return "budget_exceeded", exceeded_message(run, "max_cost")
    if finish.reason == "length" and had_whole_budget and applied == limit:
        return "budget_exceeded", exceeded_message(run, "max_run_generation_tokens")
    if finish.reason == "length" and _results_took_the_room(run, applied):
        return "context_exceeded", (
            f"The reply was cut off at {applied} tokens, which is all the room that the tools' "
            "results left in the context window. Have the tools return less."
        )
    if finish.reason == "length" and was_bounded and applied == run.agent.limits.reserved_tokens:
        return "output_limit", (
            f"The reply was cut off at reserved_tokens ({applied}), the limit of a call under "
            "max_cost or a quota. Give the Run a max_generation_tokens, or raise "
            "Limits(reserved_tokens=...)."
        )
    if finish.reason == "length":
        return "output_limit", (
            f"The reply was cut off at its limit ({applied or 'the default of the server'}). "
            "Raise max_generation_tokens, or ask for less."
        )
    if finish.reason == "refusal":
        return "model_refused", "The model refused to answer. Reword the request."
    return None


def _is_past_max_cost(run: AgentRunState, finish: Finish) -> bool:
    """Whether the reply was cut off for lack of money, or else the provider broke its bound."""
    applied = finish.applied_max_generation_tokens
    if finish.reason == "length" and applied == costs.affordable_tokens(run):
        return True
    cost = costs.of_usage(run, finish.usage)
    return cost is not None and money.to_units(cost) > run.budget_left.max_cost


def _results_took_the_room(run: AgentRunState, limit: int | None) -> bool:
    """Whether a compaction, which cuts the latest results, would give the reply a higher limit."""
    window, size = current_model(run).context_window, input_tokens(run)
    if not (window and run.agent.compacts) or host_activities.current_task(run):
        return False
    follows_results = run.program.window.messages[-1].role == "tool"
    return follows_results and size > window * 3 // 4 and limit == _room(window, size)


def too_large(request_tokens: int, window: int) -> str:
    return (
        f"The request needs about {request_tokens} tokens, and the model's context window holds "
        f"{window}. Send less, or use a model with a larger window."
    )
