"""What a Run may spend, and what it has spent."""

import math
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from purra.core.values import money
from purra.core.values.checks import check_count, check_seconds
from purra.core.values.model import Usage
from purra.core.values.money import Amount


@dataclass(frozen=True, slots=True)
class Budgets:
    """The most that a Run and its sub-agents may spend together. None means no limit.

    A Run that runs out fails with `budget_exceeded` or `deadline_exceeded`. See `docs/budgets.md`.

    - `max_run_generation_tokens` counts output tokens, including reasoning.
    - `max_run_input_tokens` counts input tokens, including cached ones.
    - `max_model_calls` counts each attempt, including retries.
    - `deadline_s` counts working time, and not sleeps, downtime or waits for a decision.
    - `max_cost` is an amount of money, in the currency of the model's `Price`.
    """

    max_run_generation_tokens: int | None
    _: KW_ONLY
    max_model_calls: int | None = 100
    max_tool_calls: int | None = None
    max_run_input_tokens: int | None = None
    deadline_s: float | None = None
    max_cost: Decimal | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            max_run_generation_tokens: int | None,
            *,
            max_model_calls: int | None = 100,
            max_tool_calls: int | None = None,
            max_run_input_tokens: int | None = None,
            deadline_s: float | None = None,
            max_cost: Amount | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None:
                check_count(f"Budgets.{name}", value)
        if self.max_cost is not None:
            amount = money.check_amount("Budgets.max_cost", self.max_cost)
            object.__setattr__(self, "max_cost", amount)
        if self.deadline_s is not None:
            check_seconds("Budgets.deadline_s", self.deadline_s)

    @property
    def _counts_tokens(self) -> bool:
        limits = self.max_run_generation_tokens, self.max_run_input_tokens, self.max_cost
        return limits != (None, None, None)


class Allowance(NamedTuple):
    """An amount of each counted budget, named as in `Budgets`. No limit is infinity.

    `max_cost` is in the whole units of `money.py`, of which a float would lose some.
    """

    max_run_generation_tokens: float = 0
    max_model_calls: float = 0
    max_tool_calls: float = 0
    max_run_input_tokens: float = 0
    max_cost: float = 0

    @classmethod
    def of(cls, budgets: Budgets) -> "Allowance":
        amounts = [getattr(budgets, name) for name in _COUNTS]
        amounts.append(None if budgets.max_cost is None else money.to_units(budgets.max_cost))
        return cls(*(math.inf if amount is None else amount for amount in amounts))

    def as_budgets(self, deadline_s: float | None) -> Budgets:
        *counts, cost = (None if amount == math.inf else int(amount) for amount in self)
        return Budgets(
            **dict(zip(_COUNTS, counts, strict=True)),
            deadline_s=deadline_s,
            max_cost=None if cost is None else money.from_units(cost),
        )


BUDGET_NAMES = Allowance._fields
_COUNTS = BUDGET_NAMES[:-1]
_NOTHING = Decimal(0)
NO_BUDGETS = Budgets(None, max_model_calls=None)


class RunUsage(Struct, frozen=True, kw_only=True):
    """The totals of a Run. A token count is None once any call has left it unreported.

    The `estimated_` amounts are for model calls that were cut off before they reported their usage.
    `cost` leaves those out. It is None if the price or the usage of any other call is unknown.
    Both costs are None if the model has no price.
    """

    input_tokens: int | None = 0
    generation_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cached_input_tokens: int | None = 0
    estimated_input_tokens: int = 0
    estimated_generation_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cache_write_tokens: int | None = None
    cost: Decimal | None = None
    estimated_cost: Decimal | None = None


class Spend(Struct, gc=False):
    """What a Run has spent so far.

    `unknown` names the counts that some call did not report. The reported part of each is still
    kept here, since it counts against the budget. Costs are in the units of `money.py`.
    """

    input_tokens: int = 0
    generation_tokens: int = 0
    reasoning_tokens: int = 0
    cached_input_tokens: int = 0
    estimated_input_tokens: int = 0
    estimated_generation_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cache_write_tokens: int = 0
    cost: int = 0
    estimated_cost: int = 0
    unknown: set[str] = set()

    def add(self, usage: Usage | None, cost: Decimal | None) -> None:
        if cost is None:
            self.unknown.add("cost")
        else:
            self.cost += money.to_units(cost)
        for name in Usage.__slots__:
            if (tokens := getattr(usage, name, None)) is None:
                self.unknown.add(name)
            else:
                setattr(self, name, getattr(self, name) + tokens)

    def add_estimated_cost(self, cost: Decimal | None) -> None:
        if cost is None:
            self.unknown.add("cost")
        else:
            self.estimated_cost += money.to_units(cost)

    def left_of(self, whole: Allowance) -> Allowance:
        return Allowance(
            whole[0] - self.generation_tokens - self.estimated_generation_tokens,
            whole[1] - self.model_calls,
            whole[2] - self.tool_calls,
            whole[3] - self.input_tokens - self.estimated_input_tokens,
            whole[4] - self.cost - self.estimated_cost,
        )

    def report(self, *, is_priced: bool) -> RunUsage:
        totals: dict[str, Any] = {name: getattr(self, name) for name in RunUsage.__struct_fields__}
        for name in "cost", "estimated_cost":
            totals[name] = money.from_units(totals[name]) if totals[name] else _NOTHING
        # Before any call, these stay as they will be after one that does not report them.
        if not (self.cost or self.estimated_cost or is_priced):
            totals["cost"] = totals["estimated_cost"] = None
        if not (self.cache_write_tokens or self.input_tokens):
            totals["cache_write_tokens"] = None
        totals.update(dict.fromkeys(self.unknown))
        return RunUsage(**totals)
