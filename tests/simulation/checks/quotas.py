"""Checks of the quotas against the provider's bill, and of their counts against the calls."""

import math
from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import astuple

from purra import Charge
from tests.simulation.checks.exclusions import excuse, for_call_in_other_period
from tests.simulation.checks.models import is_quota_sleep, outcome_of
from tests.simulation.checks.money import most_input
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.prices import most_cost
from tests.simulation.process import Process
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


class _Sent(NamedTuple):
    """A call that the provider got, at this time by its caller's clock."""

    quotas: list
    reservation: object
    process: Process
    unix_time: float
    billed: Charge


def _sent(world):
    for it in world.provider.bill:
        quotas, reservation = covering(world.scenario, it.run), _reservation(world, it.start)
        yield _Sent(quotas, reservation, it.start.process, it.unix_time, _billed(it))
    for one in world.invocations:
        for it in one.calls:
            yield _Sent(one.quotas, it.reservation, one.process, it.unix_time, it.billed)


def _counts(quotas, unix_time):
    return dict.fromkeys(count_of(it, unix_time) for it in quotas)


def limits_are_kept(world):
    """No call takes a period's bill past its own Run's limits. Periods go by the caller's clock."""
    if not world.scenario.quotas:
        return
    totals, processes = defaultdict(Charge), defaultdict(set)
    places = {id(it): place for place, it in enumerate(world.store.reserved.values())}
    for call in sorted(_sent(world), key=lambda it: places.get(id(it.reservation), math.inf)):
        if call.reservation is None or places.pop(id(call.reservation), None) is None:
            world.fail(
                "calls are reserved", f"{call.process.name} sent one with no room of its own"
            )
        elif excuse(world, for_call_in_other_period(world, call), call.process.name):
            continue
        for count in _counts(call.quotas, call.unix_time):
            totals[count] += call.billed
            processes[count].add(call.process)
        for quota in call.quotas:
            if _passes(quota, total := totals[count_of(quota, call.unix_time)]):
                world.fail("limits are kept", f"{call.process.name} took {quota} to {total}")
    if any(len(it) > 1 for it in processes.values()):
        world.count("quota", "shared by processes")


def counts_match_the_calls(world):
    """Each reservation is settled once, at what its call used. Nothing stays reserved."""
    if not world.scenario.quotas or world.scenario.has("plain store"):
        return
    least, most = defaultdict(Charge), defaultdict(Charge)
    for quotas, reservation, low, high in (*_stored_uses(world), *_invoked_uses(world)):
        for count in _counts(quotas, reservation.at):
            least[count] += low
            most[count] += high
    for usage in _counts_an_hour_later(world):
        count = usage.name, usage.per, usage.starts_at.timestamp()
        low, high = least.pop(count, Charge()), most[count]
        amounts = zip(astuple(low), astuple(usage.used), astuple(high), strict=True)
        if usage.reserved != Charge() or not all(a <= b <= c for a, b, c in amounts):
            world.fail("counts match the calls", f"the calls used {low} to {high}, not {usage}")
    if least:
        world.fail("counts match the calls", f"nothing was counted for {list(least)}")


def _counts_an_hour_later(world):
    """By then the store has settled what a dead process had reserved for `invoke`."""
    world.loop.process.clock_error_s += (later_s := 2 * 3600)
    counts = finish(world.store.repository.list_quotas())
    world.loop.process.clock_error_s -= later_s
    return counts


def _stored_uses(world):
    """For each reservation: its quotas, itself, and the least and the most that it has used."""
    sent = {it.start: it for it in world.provider.bill}
    for journal in world.store.runs.values():
        for start in (it for it in journal if it.kind == "model.started"):
            if reservation := _reservation(world, start):
                used = _used(world, start, sent.get(start), reservation)
                yield covering(world.scenario, start.run), reservation, used, used


def _invoked_uses(world):
    """A settlement that does not reach the store leaves its call charged at the bound."""
    for invocation in world.invocations:
        faults = world.faults.during(invocation.process, 0, world.now, _KEEP_FROM_THE_STORE)
        for reservation in invocation.reservations:
            call = next((it for it in invocation.calls if it.reservation is reservation), None)
            used = (
                Charge() if not call else call.billed if call.has_finished else reservation.charge
            )
            both = astuple(used), astuple(reservation.charge if faults else used)
            yield invocation.quotas, reservation, Charge(*map(min, *both)), Charge(*map(max, *both))


_KEEP_FROM_THE_STORE = (*STORE_FAULTS, "crash", "graceful stop", "pause", "deploy")


def invocations_end(world):
    """One that waits for its quotas completes, unless the store or the provider fails it."""
    for invocation in world.invocations:
        faults = world.faults.during(invocation.process, 0, world.now, _KEEP_FROM_THE_STORE)
        causes = {
            "completed": True,
            None: faults,
            "storage_failed": faults,
            "capability_missing": world.scenario.has("plain store"),
            "truncated_stream": any(not it.has_finished for it in invocation.calls),
            "shared_quota_spent": not all(it.wait for it in invocation.quotas),
        }
        world.count("quota", f"invoke: {invocation.code or 'cut off'}")
        if not causes.get(invocation.code):
            world.fail("invocations end", f"{invocation.process.name} got {invocation.code}")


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


def refusals_are_spaced(world):
    """A Run that waits for room does not hammer the store, whatever the clocks say."""
    for journal in world.store.runs.values():
        refusals = [it for it in journal if it.kind == "quota.refused"]
        for run in dict.fromkeys(it.run for it in refusals):
            times = [it.at for it in refusals if it.run == run]
            if any(last - first < 1 for first, last in zip(times, times[10:], strict=False)):
                world.fail("refusals are spaced", f"{run} was refused {len(times)} times")


def had_no_room(world, journal, ending):
    """Whether a quota that does not wait refused its last call, or one was too small for any."""
    run = ending.run
    quotas, start = covering(world.scenario, run), _last_start(journal, run)
    stop = next(it for it in reversed(journal) if (it.run, it.kind) == (run, "run.stopping"))
    if "more than all of" in stop.data["detail"]:
        world.count("quota", "too small for a call")
        input = most_input(world, run)
        return any(_passes(it, Charge(most_cost(input, 1000), input + 1000, 1)) for it in quotas)
    world.count("quota", "failed a Run that does not wait")
    return start and not _reservation(world, start) and not all(it.wait for it in quotas)
