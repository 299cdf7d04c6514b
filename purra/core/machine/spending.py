"""Stops a Run that cannot afford its next step."""

from purra.core.journal.private_events import RunStopping
from purra.core.journal.public_events import Payload
from purra.core.machine.state import RunState
from purra.core.values import money
from purra.core.values.budgets import BUDGET_NAMES, Allowance


def stop_if_short(run: RunState, needed: Allowance) -> list[Payload]:
    """`run.stopping`, if any of the Run's budgets has less left than is `needed`."""
    for name, need, left in zip(BUDGET_NAMES, needed, run.budget_left, strict=True):
        if need > left:
            detail = _shortfall(int(need), int(left)) if name == "max_cost" else ""
            return [RunStopping("budget_exceeded", exceeded_message(run, name), detail=detail)]
    return []


def _shortfall(needed: int, left: int) -> str:
    amounts = (money.as_text(money.from_units(it)) for it in (needed, left))
    return "Its next input could cost up to {}, and {} is left.".format(*amounts)


def exceeded_message(run: RunState, budget: str) -> str:
    amount = money.as_text(getattr(run.request.budgets, budget))
    return f"The Run needs more than its budget, {budget}={amount}. Raise it, or ask for less."
