"""What a Run may spend, and what it has spent."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from purra.core.values.checks import check_count, check_seconds
from purra.core.values.model import Usage


@dataclass(frozen=True, slots=True)
class Budgets:
    """The most that a Run and its children may spend. None is no limit."""

    max_run_generation_tokens: int | None
    _: KW_ONLY
    max_model_calls: int | None = 100
    max_tool_calls: int | None = None
    max_run_input_tokens: int | None = None
    deadline_s: float | None = None

    def __post_init__(self) -> None:
        for name in BUDGET_NAMES:
            if (value := getattr(self, name)) is not None:
                check_count(f"Budgets.{name}", value)
        if self.deadline_s is not None:
            check_seconds("Budgets.deadline_s", self.deadline_s)

    @property
    def _counts_tokens(self) -> bool:
        return self.max_run_generation_tokens is not None or self.max_run_input_tokens is not None


class Allowance(NamedTuple):
    """An amount of each counted budget, named as in `Budgets`. No limit is infinity."""

    max_run_generation_tokens: float = 0
    max_model_calls: float = 0
    max_tool_calls: float = 0
    max_run_input_tokens: float = 0

    @classmethod
    def of(cls, budgets: Budgets) -> "Allowance":
        amounts = (getattr(budgets, name) for name in BUDGET_NAMES)
        return cls(*(math.inf if amount is None else amount for amount in amounts))


BUDGET_NAMES = Allowance._fields


class RunUsage(Struct, frozen=True, kw_only=True):
    """The totals of a Run. A token count is None once any call has left it unreported.

    The `estimated_` amounts are for model calls that were cut off before they reported their usage.
    """

    input_tokens: int | None = 0
    generation_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cached_input_tokens: int | None = 0
    estimated_input_tokens: int = 0
    estimated_generation_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0


class Spend(Struct, gc=False):
    """What a Run has spent so far.

    `unknown` names the counts that some call did not report. The reported part of each is still
    kept here, since it counts against the budget.
    """

    input_tokens: int = 0
    generation_tokens: int = 0
    reasoning_tokens: int = 0
    cached_input_tokens: int = 0
    estimated_input_tokens: int = 0
    estimated_generation_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    unknown: set[str] = set()

    def add(self, usage: Usage | None) -> None:
        for name in Usage.__slots__:
            if (tokens := getattr(usage, name, None)) is None:
                self.unknown.add(name)
            else:
                setattr(self, name, getattr(self, name) + tokens)

    def left_of(self, whole: Allowance) -> Allowance:
        return Allowance(
            whole[0] - self.generation_tokens - self.estimated_generation_tokens,
            whole[1] - self.model_calls,
            whole[2] - self.tool_calls,
            whole[3] - self.input_tokens - self.estimated_input_tokens,
        )

    def report(self) -> RunUsage:
        totals: dict[str, Any] = {name: getattr(self, name) for name in RunUsage.__struct_fields__}
        totals.update(dict.fromkeys(self.unknown))
        return RunUsage(**totals)
