"""Checks of the quotas against the provider's bill, and of their counts against the calls."""

from collections import defaultdict
from datetime import datetime

from purra import Charge
from tests.simulation.checks import exclusions
from tests.simulation.checks.models import is_quota_sleep, outcome_of
from tests.simulation.checks.money import most_input
from tests.simulation.prices import most_cost
from tests.simulation.quotas import count_of, covering
from tests.simulation.store import finish


def _billed(charge):
    """What the provider counts for a call. One that it refuses is still a request."""
    tokens = charge.input.input_tokens + charge.tokens if charge.input else 0
    return Charge(charge.cost, tokens, 1)


def _passes(quota, total):
    limits = {name: getattr(quota, name) for name in ("cost", "tokens", "requests")}
    return any(limit and getattr(total, name) > limit for name, limit in limits.items())


def _reservation(world, start):
    return world.store.reserved.get((start.run_id, start.data["attempt"]))


def limits_are_kept(world):
    """No call takes a period's bill past its own Run's limits. Periods go by the caller's clock."""
    totals, processes = defaultdict(Charge), defaultdict(set)
    for charge in sorted(world.provider.bill, key=lambda it: (it.start.at, it.start.seq)):
        quotas = covering(world.scenario, charge.run)
        if not quotas or exclusions.excuse(
            world, exclusions.for_call_in_other_period(world, charge), charge.run
        ):
            continue
        for count in dict.fromkeys(count_of(it, charge.unix_time) for it in quotas):
            totals[count] += _billed(charge)
            processes[count].add(charge.start.process)
        for quota in quotas:
            if _passes(quota, total := totals[count_of(quota, charge.unix_time)]):
                world.fail("limits are kept", f"{charge.run} took {quota} to {total}")
    if any(len(it) > 1 for it in processes.values()):
        world.count("quota", "shared by processes")


def counts_match_the_calls(world):
    """Each call that was sent had room, and is counted once. Nothing stays reserved."""
    if not world.scenario.quotas or world.scenario.has("plain store"):
        return
    true, sent = defaultdict(Charge), {it.start: it for it in world.provider.bill}
    for journal in world.store.runs.values():
        for start in (it for it in journal if it.kind == "model.started"):
            if reservation := _reservation(world, start):
                used = _used(world, start, sent.get(start), reservation)
                quotas = covering(world.scenario, start.run)
                for count in dict.fromkeys(count_of(it, reservation.at) for it in quotas):
                    true[count] += used
            elif start in sent:
                world.fail("counts match the calls", f"{start.run} called with no reservation")
    for usage in finish(world.store.repository.list_quotas()):
        used = true.pop((usage.name, usage.per, usage.starts_at.timestamp()), Charge())
        if (usage.used, usage.reserved) != (used, Charge()):
            world.fail("counts match the calls", f"the calls used {used}, but there is {usage}")
    if true:
        world.fail("counts match the calls", f"nothing was counted for {list(true)}")


def _used(world, start, charge, reservation):
    """What the table in docs/money.md says that a call uses."""
    outcome = outcome_of(world, start)
    was_cut_off = outcome.get("code") == "interrupted" and not outcome.get("unsent")
    if outcome.get("usage"):
        how, used = "by its usage", _billed(charge)
    elif was_cut_off or (charge and charge.input):
        how, used = "at its bound", reservation.charge
    else:
        how, used = ("as a refusal", _billed(charge)) if charge else ("as unsent", Charge())
    world.count("quota", f"settled {how}")
    return used


def _last_start(journal, run):
    return next(
        (it for it in reversed(journal) if (it.run, it.kind) == (run, "model.started")), None
    )


def sleeps_have_causes(world):
    """A Run sleeps only for a quota that waits, and for no longer than its period lasts."""
    for journal in world.store.journals.values():
        for sleep in filter(is_quota_sleep, journal):
            start = _last_start(journal[: sleep.seq], sleep.run)
            refusal = outcome_of(world, start)
            waits = any(it.wait for it in covering(world.scenario, sleep.run))
            until = datetime.fromisoformat(sleep.data["until"]).timestamp()
            is_brief = until <= (refusal.get("resets_at") or until) + 1.001
            if not (waits and refusal["kind"] == "quota.refused" and is_brief):
                world.fail("sleeps have causes", f"{sleep.run} sleeps after {refusal}")
            cause = "the next period" if refusal.get("is_spent") else "calls in flight"
            world.count("quota", f"slept for {cause}")


def had_no_room(world, journal, ending):
    """Whether a quota that does not wait refused its last call, or one was too small for any."""
    run = ending.run
    quotas, start = covering(world.scenario, run), _last_start(journal, run)
    if "more than all of" in ending.data["message"]:
        world.count("quota", "too small for a call")
        input = most_input(world, run)
        return any(_passes(it, Charge(most_cost(input, 1000), input + 1000, 1)) for it in quotas)
    world.count("quota", "failed a Run that does not wait")
    return start and not _reservation(world, start) and not all(it.wait for it in quotas)
