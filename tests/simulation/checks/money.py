"""Checks of the provider's bill against each ceiling, and against what Runs say that they cost."""

from decimal import Decimal

from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.lineages import budgets_of, sharing_budgets
from tests.simulation.checks.models import outcome_of
from tests.simulation.prices import most_cost
from tests.simulation.quotas import covering
from tests.simulation.scenario import is_within, root_of

# More than the tools, the instructions and the results of one turn ever take.
_TURN_BYTES = 4000


def _charges(world, run, run_ids):
    bill = world.provider.bill
    return [it for it in bill if it.start.run_id in run_ids and is_within(it.run, run)]


def _ceilings(world, root, budgets):
    """By the name of each Run of a tree, the `max_cost` that the host gave it."""
    helpers = {it.name: it.budgets.max_cost for it in world.scenario.helpers}
    calls = [it for it in world.scenario.calls.values() if root_of(it.name) == root]
    given = {root: budgets.get("max_cost")} | {it.name: helpers.get(it.tool) for it in calls}
    return {run: Decimal(ceiling) for run, ceiling in given.items() if ceiling}


def bill_within_ceilings(world):
    """It holds through every fault, and over the retries that spend what their origin left."""
    for root in world.store.journals if world.scenario.pricing else ():
        for budgets, run_ids in sharing_budgets(world, root):
            for run, ceiling in _ceilings(world, root, budgets).items():
                charges = _charges(world, run, run_ids)
                if (billed := sum(it.cost for it in charges)) > ceiling:
                    world.fail("bill within ceilings", f"{run} was billed {billed} of {ceiling}")
                if len({it.start.run_id for it in charges}) > 1:
                    world.count("money", "retry spent what was left")
                if charges and run != root:
                    world.count("money", "sub-agent had its own ceiling")


def _is_bounded(world, run, run_id):
    ceilings = _ceilings(world, root_of(run), budgets_of(world, run_id))
    has_quota = any(it.cost or it.tokens for it in covering(world.scenario, run))
    return has_quota or any(is_within(run, it) for it in ceilings)


def costs_match_the_bill(world):
    for run_id, journal in world.store.runs.items() if world.scenario.pricing else ():
        for ending in (it for it in journal if it.kind in ENDINGS):
            # A sub-agent that a retry has inherited may have spent something before.
            is_new = any(it.run == ending.run and "order" in it.data for it in journal)
            if is_new or "/" not in ending.run:
                _check_cost(world, journal, ending, _charges(world, ending.run, [run_id]))


def _check_cost(world, journal, ending, charges):
    """`cost` is the bill of the calls whose usage was stored, and the rest is an estimate."""
    run, usage = ending.run, ending.data["usage"]
    billed = sum(it.cost for it in charges)
    reported = sum(it.cost for it in charges if outcome_of(world, it.start).get("usage"))
    estimated = Decimal(usage.get("estimated_cost") or 0)
    if usage.get("cost") is None:
        world.count("money", "cost unknown")
        is_right = any(it.omitted_usage for it in charges)
    else:
        cost = Decimal(usage["cost"])
        is_covered = billed <= cost + estimated or not _is_bounded(world, run, ending.run_id)
        is_right = cost == reported and is_covered
        if not _may_have_died(world, journal, run, charges):
            world.count("money", "cost was the whole bill")
            is_right &= (cost, estimated) == (billed, 0)
    if not is_right:
        found = f"{run} was billed {billed}, of which {reported} was reported, but has {usage}"
        world.fail("costs match the bill", found)
    if len({it.gateway.tariff for it in charges}) > 1:
        world.count("money", "price changed during a Run")


def _may_have_died(world, journal, run, charges):
    """Whether a call was cut off, or was billed without saying how much."""
    if any(it.input and (it.error or it.omitted_usage) for it in charges):
        return True
    failures = [it for it in journal if it.kind == "model.failed" and is_within(it.run, run)]
    return any(it.data["code"] == "interrupted" for it in failures)


def calls_keep_their_bounds(world):
    """Under a limit in money or tokens, no call can use more than was set aside for it."""
    for charge in (it for it in world.provider.bill if it.input):
        usage, bound = charge.usage, charge.start.data.get("bound")
        if usage.input_tokens > world.scenario.pricing.tier_tokens:
            world.count("money", "call in the higher tier")
        if not _is_bounded(world, charge.run, charge.start.run_id):
            continue
        if not outcome_of(world, charge.start).get("usage"):
            world.count("money", "dead attempt was billed")
        if not (
            bound
            and charge.cost <= Decimal(bound["cost"])
            and usage.input_tokens + charge.limit <= bound["tokens"]
        ):
            found = f"{charge.run} used {usage} for {charge.cost}, with the bound {bound}"
            world.fail("calls keep their bounds", found)


def most_input(world, run):
    """Well above the engine's bound on the input of any call that this Run could make next."""
    charges = [it for it in world.provider.bill if it.run == run or world.scenario.session]
    sizes = [sum(len(message.text) + 100 for message in it.messages) for it in charges]
    return max(sizes, default=0) + _TURN_BYTES


def is_short(world, journal, ending):
    """Whether a Run had too little money left to be sure of a few more calls."""
    run = ending.run
    groups = sharing_budgets(world, root_of(run))
    budgets, run_ids = next(it for it in groups if ending.run_id in it[1])
    if "/" in run:
        start = next(it for it in journal if it.run == run and "order" in it.data)
        budgets = start.data["order"]["budgets"]
    if budgets.get("max_cost") is None:
        return False
    own = [it for it in journal if it.run_id in run_ids and is_within(it.run, run)]
    left = Decimal(budgets["max_cost"]) - sum(Decimal(it.data.get("cost") or 0) for it in own)
    if is_short := left < most_cost(most_input(world, run), 1000):
        world.count("money", "ran out")
    return is_short
