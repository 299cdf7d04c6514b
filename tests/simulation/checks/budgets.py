"""Checks of the provider's bill, and of the time that Runs really worked."""

from tests.simulation.checks import exclusions
from tests.simulation.checks.exclusions import excuse
from tests.simulation.checks.journals import ENDINGS
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.scenario import is_within, root_of


def bill_within_budget(world):
    for job in world.scenario.jobs:
        budget = job.budgets.max_run_generation_tokens
        charges = [it for it in world.provider.bill if root_of(it.run) == job.name]
        billed = sum(charge.tokens for charge in charges)
        if budget is None or billed <= budget:
            continue
        if billed - sum(_excused_tokens(world, charge) for charge in charges) > budget:
            world.fail("bill within budget", f"{job.name} generated {billed} tokens of {budget}")


def _excused_tokens(world, charge):
    """What an attempt generated beyond the estimate for it, if its owner could not record that."""
    later = world.store.journals[root_of(charge.run)][charge.start.seq :]
    kinds = ("model.completed", "model.failed", "run.interrupted")
    ends = [it for it in later if it.run == charge.run and it.kind in kinds]
    case = exclusions.for_unrecorded_tokens(world, charge.start, ends[0] if ends else None)
    if not excuse(world, case, charge.run):
        return 0
    failure = next((it.data for it in ends if it.kind == "model.failed"), {})
    return max(0, charge.tokens - failure.get("estimate", {}).get("generation_tokens", 0))


def deadlines_count_work(world):
    """A Run fails at its deadline, if and only if it has worked for about that long."""
    for journal in world.store.journals.values():
        for start in journal:
            if start.kind not in ("run.configured", "child.configured"):
                continue
            if deadline_s := start.data["order"]["budgets"].get("deadline_s"):
                _check_deadline(world, journal, start, deadline_s)


def _check_deadline(world, journal, start, deadline_s):
    run, kinds = start.run, ("run.stopping", *ENDINGS)
    stop = next((it for it in journal if it.run == run and it.kind in kinds), None)
    if stop is None:
        return
    entries = journal[start.seq - 1 : stop.seq]
    work = [it for it in world.work if is_within(it.name, run) and it.began < stop.at]
    if stop.data.get("code") == "deadline_exceeded":
        most_s = _most_worked_s(world, entries, work)
        if most_s < deadline_s:
            found = f"{run} failed after at most {most_s:.2f} s of {deadline_s:.2f}"
            world.fail("deadlines count work", found)
    if (least_s := _least_worked_s(world, entries, work)) > deadline_s:
        world.fail("deadlines count work", f"{run} went on for {least_s:.2f} s of {deadline_s:.2f}")


def _most_worked_s(world, entries, work):
    """The work, with the commits and backoffs between, and the pauses that its owner can't see."""
    began, ended = entries[0].at, entries[-1].at
    spans = [(it.began, min(it.ended, it.process.died_at)) for it in work]
    spans += [(it.began, it.ended) for it in world.faults.past if it.kind == "pause"]
    commits = len({it.at for it in entries})
    backoffs = sum(it.kind in ("model.failed", "tool.checking") for it in entries)
    slack_s = 0.05 + 3 * world.scenario.latency_s * commits + 0.4 * backoffs
    # An owner needs a moment to tell an outage from a slow call.
    for fault in world.faults.past:
        if fault.kind in STORE_FAULTS and fault.began < ended and fault.ended > began - 0.5:
            slack_s += min(fault.ended - fault.began, 0.3)
    return _covered_s(spans, began, ended) + slack_s


def _least_worked_s(world, entries, work):
    """The work under a lease and clear of faults, less what each lost owner had yet to record."""
    scenario, began, ended = world.scenario, entries[0].at, entries[-1].at
    faults = [it for it in world.faults.past if it.kind in (*STORE_FAULTS, "pause")]
    troubled = [(it.began, it.ended + scenario.lease_s / 3) for it in faults]
    threads = {name for name, call in scenario.calls.items() if "thread" in call.tool}
    total_s = -0.1 - 3 * scenario.latency_s * len({it.at for it in entries})
    root = root_of(entries[0].run)
    for tenure in world.store.tenures[root]:
        # A thread may go on after its Run has stopped waiting for it.
        own = [it for it in work if it.process is tenure.process and it.name not in threads]
        spans = [(it.began, it.ended) for it in own if it.began >= tenure.began]
        window = max(began, tenure.began), min(ended, tenure.ended, tenure.process.died_at)
        # An owner that meets a newer event cannot record the time since its last commit.
        if (unreadable_at := world.store.unreadable_since(tenure.process, root)) < window[1]:
            commits = [it.at for it in entries if it.tenure is tenure and it.at <= unreadable_at]
            window = window[0], max(commits, default=window[0])
        worked_s = _covered_s(spans + troubled, *window) - _covered_s(troubled, *window)
        total_s += max(0, worked_s - tenure.taken * scenario.lease_s / 2)
        if tenure.process.closed_at < window[1]:
            total_s -= window[1] - tenure.process.closed_at
    return total_s


def _covered_s(spans, began, ended):
    """How much of the time from `began` to `ended` lies in at least one span."""
    total_s = 0
    for start, end in sorted(spans):
        start, end = max(start, began), min(end, ended)
        if end > start:
            total_s, began = total_s + end - start, end
    return total_s
