"""Whether a Run can afford its next step, and what a model call may generate."""

import math

from purra.core.journal.private_events import RunStopping
from purra.core.machine.state import Attempt, RunState, Tree
from purra.core.values import tokens
from purra.core.values.budgets import BUDGET_NAMES, Allowance
from purra.core.values.model import Finish, Usage

# An attempt can die after generating text that we never saw.
LEAST_ESTIMATE = 16


def shortfall(run: RunState, *, model_calls: int = 0, tool_calls: int = 0) -> RunStopping | None:
    """The failure, if the budget has no room for this many more calls."""
    needed = Allowance(model_calls, model_calls, tool_calls, model_calls * run.input_tokens)
    for name, need, left in zip(BUDGET_NAMES, needed, run.left, strict=True):
        if need > left:
            return RunStopping("budget_exceeded", _out_of(run, name))
    return None


def calls_to_finish(run: RunState) -> int:
    """How many model calls must follow a tool call."""
    return 1 + run.presents + (len(run.plan.todo) if run.plan else 0)


def generation_limit(run: RunState) -> int | None:
    model = run.agent.model
    limit = min(
        run.left.max_run_generation_tokens,
        run.order.max_generation_tokens or math.inf,
        model.max_generation_tokens or math.inf,
        (run.task and run.task.limit) or math.inf,
        _room(model.context_window, run.input_tokens) if model.context_window else math.inf,
    )
    return None if limit == math.inf else int(limit)


def _room(window: int, used: int) -> int:
    """Room in the window, less a margin: some servers refuse a limit that would overflow it."""
    room = window - used
    return max(room - used // 3 - 16, (room + 1) // 2)


def estimate(run: RunState, attempt: Attempt, heard_tokens: int) -> Usage:
    """The charge for an attempt that died before reporting its usage."""
    generated = max(heard_tokens, LEAST_ESTIMATE)
    if attempt.limit is not None:
        generated = min(generated, attempt.limit)
    return Usage(input_tokens=run.input_tokens, generation_tokens=generated)


def interrupted(tree: Tree, run: RunState, attempt: Attempt) -> Usage:
    """The charge for an attempt that was halted, or lost with its owner.

    A child that is stopped before any text came may have been reasoning unseen. It is charged all
    that it could have generated, since its parent goes on, and may call it again and again.
    """
    heard = max(tokens.of_stream(attempt.chunks, attempt.size), attempt.progress)
    budgeted = run.order.budgets.max_run_generation_tokens is not None
    if not heard and budgeted and run.stop and not tree.root.stop:
        heard = attempt.limit or 0
    return estimate(run, attempt, heard)


def unreported(run: RunState, attempt: Attempt, heard_tokens: int) -> Usage | None:
    """The charge for a reply that finished without the usage that a token budget needs.

    It is the most that the call could have generated, since a parent or a planner may call again.
    """
    if not run.order.budgets._counts_tokens:
        return None
    generated = max(heard_tokens, attempt.limit or 0)
    return Usage(input_tokens=run.input_tokens, generation_tokens=generated)


def judge(run: RunState, attempt: Attempt, finish: Finish) -> tuple[str, str] | None:
    """The code and message of the reason, if any, not to accept a finished reply."""
    left, usage = run.left, finish.usage
    if finish.applied_max_generation_tokens != attempt.limit:
        return "limit_not_applied", (
            f"The gateway was asked for a generation limit of {attempt.limit}, but confirmed "
            f"{finish.applied_max_generation_tokens}. It must send the limit that it is given, "
            "and report it in Finish.applied_max_generation_tokens."
        )
    if usage is None and run.order.budgets._counts_tokens:
        return "usage_unavailable", NEEDS_USAGE
    if usage and usage.generation_tokens > left.max_run_generation_tokens:
        return "budget_exceeded", _out_of(run, "max_run_generation_tokens")
    if usage and usage.input_tokens > left.max_run_input_tokens:
        return "budget_exceeded", _out_of(run, "max_run_input_tokens")
    if finish.reason == "length" and attempt.limit == left.max_run_generation_tokens:
        return "budget_exceeded", _out_of(run, "max_run_generation_tokens")
    if finish.reason == "length":
        return "output_limit", (
            f"The reply was cut off at its limit ({attempt.limit or 'the default of the server'}). "
            "Raise max_generation_tokens, or ask for less."
        )
    if finish.reason == "refusal":
        return "model_refused", "The model refused to answer. Reword the request."
    return None


NEEDS_USAGE = (
    "The model reports no token usage, so a finite token budget cannot be kept. "
    "Turn usage reports on in its server, or use Budgets(None)."
)


def _out_of(run: RunState, name: str) -> str:
    amount = getattr(run.order.budgets, name)
    return f"The Run needs more than its budget, {name}={amount}. Raise it, or ask for less."


def too_large(request_tokens: int, window: int) -> str:
    return (
        f"The request needs about {request_tokens} tokens, and the model's context window holds "
        f"{window}. Send less, or use a model with a larger window."
    )
