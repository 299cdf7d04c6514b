"""Adds up what stored Runs have spent, by agent, by model or by a label."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import cast

from msgspec import Struct

from purra.core.journal import private_events as private
from purra.core.journal.errors import UNREADABLE
from purra.core.journal.public_events import Payload
from purra.core.machine.agent_loop.state import AgentRunState, current_model
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.state import Tree
from purra.core.values import money
from purra.core.values.budgets import Spend
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import RunInfo
from purra.engine import journals
from purra.operations.selection import Selection, each_run
from purra.repositories.protocol import RunRepository

_LABEL = "label:"
# The events that change what a model's calls have used.
_CHARGES = frozenset(
    {private.ModelStarted, private.ModelCompleted, private.ModelFailed}
    | {private.ModelDeferred, private.QuotaRefused}
)


class Totals(Struct, kw_only=True):
    """The sums of what is known. `unknown_cost_runs` have a call that `cost` leaves out."""

    runs: int = 0
    model_calls: int = 0
    input_tokens: int = 0
    generation_tokens: int = 0
    cost: Decimal = Decimal(0)
    estimated_cost: Decimal = Decimal(0)
    unknown_cost_runs: int = 0

    def add_run(self, parts: Iterable[Spend]) -> None:
        """Count one Run, which has spent all of these."""
        is_unknown = False
        for part in parts:
            self.model_calls += part.model_calls
            self.input_tokens += part.input_tokens
            self.generation_tokens += part.generation_tokens
            self.cost = money.add(self.cost, money.from_units(part.cost))
            estimate = money.from_units(part.estimated_cost)
            self.estimated_cost = money.add(self.estimated_cost, estimate)
            is_unknown |= "cost" in part.unknown
        self.runs += 1
        self.unknown_cost_runs += is_unknown


@dataclass
class UsageReport:
    """The group None has the Runs that lack the label, or that called no model."""

    groups: defaultdict[str | None, Totals] = field(default_factory=lambda: defaultdict(Totals))
    total: Totals = field(default_factory=Totals)

    @property
    def costliest_first(self) -> list[tuple[str | None, Totals]]:
        """The group None comes last."""
        by_name = sorted(self.groups.items(), key=lambda it: it[0] or "")
        return sorted(by_name, key=lambda it: (it[0] is not None, it[1].cost), reverse=True)


def check_grouping(option: str, by: str) -> None:
    if by not in ("agent", "model") and not (by.startswith(_LABEL) and by != _LABEL):
        raise invalid(
            f"{option} must be agent, model or label:NAME, such as label:tenant, not {by!r:.80}."
        )


async def add_up(
    repository: RunRepository,
    by: str,
    selection: Selection,
    on_unreadable: Callable[[str, PurraError], None],
) -> UsageReport:
    """A Run whose journal cannot be read is left out, and passed to `on_unreadable`."""
    report = UsageReport()
    async for info in each_run(repository, selection):
        try:
            parts = await _spent_by_group(repository, info, by)
        except PurraError as error:
            if error.code in UNREADABLE:
                on_unreadable(info.run_id, error)
            elif error.code != "unknown_run":  # which means that it has just been deleted
                raise
            continue
        report.total.add_run(part for group in parts.values() for part in group)
        for name, group in parts.items():
            report.groups[name].add_run(group)
    return report


async def _spent_by_group(
    repository: RunRepository, info: RunInfo, by: str
) -> dict[str | None, list[Spend]]:
    if by == "model":
        by_model = await _spent_by_model(repository, info)
        return {model: [spent] for model, spent in by_model.items()} or {None: []}
    name = info.agent if by == "agent" else info.labels.get(by.removeprefix(_LABEL))
    if listed := _spent_as_listed(info):
        return {name: [listed]}
    return {name: list((await _spent_by_model(repository, info)).values())}


def _spent_as_listed(info: RunInfo) -> Spend | None:
    """None if the listing is out of date, or if one unknown call hides the sums of the others."""
    if (usage := info.usage) is None or usage.cost is None or info.status == "running":
        return None
    return Spend(
        model_calls=usage.model_calls,
        input_tokens=usage.input_tokens or 0,
        generation_tokens=usage.generation_tokens or 0,
        cost=money.to_units(usage.cost),
        estimated_cost=money.to_units(usage.estimated_cost or Decimal(0)),
    )


async def _spent_by_model(repository: RunRepository, info: RunInfo) -> dict[str, Spend]:
    """Fold the journal, and keep apart what each model's calls have used.

    `apply` charges every call of a tree to its root. So before each such event, the root is given
    that model's `Spend`. What a retry has inherited is inside another event, and is not counted.
    """
    by_model = defaultdict[str, Spend](Spend)
    asked_last = defaultdict[str, str](str)  # a model's name, by the id of the Run or child

    def apply_by_model(tree: Tree, stored: Payload) -> None:
        if type(private.own_event(stored)) in _CHARGES:
            run, event = tree.unwrap(stored)
            if type(event) is private.ModelStarted:
                # Journals of format 1 do not name it.
                asked_last[run.id] = event.model or current_model(cast(AgentRunState, run)).model
            tree.root.spent = by_model[asked_last[run.id]]
        apply(tree, stored)

    tree = Tree(info.run_id)
    while tree.seq < info.last_seq:
        fold(tree, await journals.read(repository, tree.id, tree.seq), apply_by_model)
    # A model whose calls were never sent has used nothing.
    return {
        model: spent
        for model, spent in by_model.items()
        if spent.model_calls or spent.estimated_cost or spent.unknown
    }
