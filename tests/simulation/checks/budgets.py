"""Checks of the provider's bill, and of the time that Runs really worked."""

from tests.simulation.checks import exclusions
from tests.simulation.checks.exclusions import excuse
from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.lineages import sharing_budgets
from tests.simulation.checks.models import changes_models, is_outage_sleep, outcome_of
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.scenario import is_within, root_of

_STOPS = ("run.stopping", *ENDINGS)
# The event that begins each kind of pause, and those that can end it.
_PAUSES = {
    "model.paused": ("model.resumed", "model.started"),
    "model.deferred": ("model.admitted", "model.failed", "run.interrupted"),
    "pending.notifying": ("pending.notified", "run.interrupted"),
    "tool.checking": ("tool.cleared", "tool.uncertain", "tool.result", "run.interrupted"),
}


def bill_within_budget(world):
    """A retry with no budgets of its own shares those of its origin."""
    for root in world.store.journals:
        for budgets, run_ids in sharing_budgets(world, root):
            charges = [it for it in world.provider.bill if it.start.run_id in run_ids]
            _check_tokens(world, root, charges, budgets["max_run_generation_tokens"])
            calls, _ = _paid_calls(world, charges)
            if calls > (most := budgets["max_model_calls"] or 0):  # an undo may make none
                world.fail("bill within budget", f"{root} made {calls} model calls of {most}")


def _check_tokens(world, root, charges, budget):
    billed = sum(charge.tokens for charge in charges)
    if budget is None or billed <= budget:
        return
    if billed - sum(_excused_tokens(world, charge) for charge in charges) > budget:
        world.fail("bill within budget", f"{root} generated {billed} tokens of {budget}")


def usage_matches_the_bill(world):
    """A Run counts each call that it must pay for, and any that was cut off before it was sent."""
    for run_id, journal in world.store.runs.items():
        root = world.store.names[run_id]
        ending = next((it for it in journal if it.run == root and it.kind in ENDINGS), None)
        if ending is None:
            continue
        charges = [it for it in world.provider.bill if it.start.run_id == run_id]
        (least, most), sent = _paid_calls(world, charges), [it.start for it in charges]
        unsent = [it for it in journal if it.kind == "model.started" and it not in sent]
        cut_off = sum(outcome_of(world, it).get("code") == "interrupted" for it in unsent)
        counted = ending.data["usage"]["model_calls"]
        if not least <= counted - cut_off <= most:
            found = f"{world.store.label(run_id)} counts {counted} calls, not {least} + {cut_off}"
            world.fail("usage matches the bill", found)


def _paid_calls(world, charges):
    """The fewest and the most of these calls that count toward `max_model_calls`."""
    verdicts = [_is_free(world, charge) for charge in charges]
    return verdicts.count(False), len(verdicts) - verdicts.count(True)


def _is_free(world, charge):
    """Whether it was refused outright, in a Run that had slept since its last reply.

    None if a compaction came between, which may or may not begin the tries anew.
    """
    start, outcome = charge.start, outcome_of(world, charge.start)
    if not outcome.get("retryable", charge.refused) or "estimate" in outcome or charge.tokens:
        return False
    own = [
        it for it in world.store.runs[start.run_id] if it.run == start.run and it.seq < start.seq
    ]
    sleep = next((it for it in reversed(own) if is_outage_sleep(it)), None)
    if sleep is None or changes_models(world, sleep, start):
        return False
    since = [it for it in own if it.seq > sleep.seq]
    has_reply = any(it.kind in ("model.completed", "task.failed") for it in since)
    compacts = [it for it in since if it.kind == "context.compacting"]
    if compacts and (has_reply or any(it.data.get("forced") for it in compacts)):
        return None
    return not has_reply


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
    for root, journal in world.store.journals.items():
        for budgets, run_ids in sharing_budgets(world, root):
            # New budgets set every clock of the tree back to zero.
            entries = [it for it in journal if it.run_id in run_ids]
            deadlines = {root: budgets.get("deadline_s")} | {
                it.run: it.data["order"]["budgets"].get("deadline_s")
                for it in journal
                if it.kind == "child.configured"
            }
            reopened = [it.call.partition("+")[0] for it in journal if it.kind == "child.reopened"]
            for run, deadline_s in deadlines.items():
                if deadline_s and not any(is_within(run, it) for it in reopened):  # with new time
                    _check_deadline(world, entries, run, deadline_s)


def _check_deadline(world, journal, run, deadline_s):
    """`journal` may span several retries, whose time adds up."""
    least_s = most_s = 0
    for run_id in dict.fromkeys(it.run_id for it in journal):
        entries, stop = _until_stop([it for it in journal if it.run_id == run_id], run)
        if stop is None:
            continue
        work = [it for it in world.work if is_within(it.name, run) and it.began < stop.at]
        most_s += _most_worked_s(world, run, entries, work)
        if stop.data.get("code") == "deadline_exceeded" and most_s < deadline_s:
            found = f"{run} failed after at most {most_s:.2f} s of {deadline_s:.2f}"
            world.fail("deadlines count work", found)
        if (least_s := least_s + max(0, _least_worked_s(world, entries, work))) > deadline_s:
            found = f"{run} went on for {least_s:.2f} s of {deadline_s:.2f}"
            world.fail("deadlines count work", found)
        if stop.data.get("code") == "canceled":  # which is dated by the owner's last heartbeat
            least_s = max(0, least_s - deadline_s / 20)


def _until_stop(journal, run):
    """The entries from the start of a Run, root or child, to its stop, and that stop."""
    starts = (n for n, it in enumerate(journal) if run in (it.run, it.call))
    stops = (n for n, it in enumerate(journal) if it.run == run and it.kind in _STOPS)
    if (last := next(stops, None)) is None:
        return [], None
    return journal[next(starts) : last + 1], journal[last]


def _pauses(run, entries):
    """The spans in which it paused before another try, or queued at a gateway, but not slept."""
    for index, entry in enumerate(entries):
        if entry.kind in _PAUSES and is_within(entry.run, run):
            later = (it for it in entries[index + 1 :] if it.run == entry.run)
            own = (it for it in later if it.call in (None, entry.call))
            ends = (it for it in own if it.kind in (*_PAUSES[entry.kind], *_STOPS))
            yield entry.at, next(ends, entries[-1]).at


def _most_worked_s(world, run, entries, work):
    """The work, with the commits and backoffs between, and the pauses that its owner can't see."""
    began, ended = entries[0].at, entries[-1].at
    spans = [(it.began, min(it.ended, it.process.died_at)) for it in work]
    spans += [(it.began, it.ended) for it in world.faults.past if it.kind == "pause"]
    spans += _pauses(run, entries)
    spans += [
        (it.began, it.ended) for it in world.hooks.calls if root_of(it.run or "") == root_of(run)
    ]
    commits = len({it.at for it in entries})
    slack_s = 0.05 + 3 * world.scenario.latency_s * commits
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
    run_id = entries[0].run_id
    for tenure in world.store.tenures_of(run_id):
        # A thread may go on after its Run has stopped waiting for it.
        own = [it for it in work if it.process is tenure.process and it.name not in threads]
        spans = [(it.began, it.ended) for it in own if it.began >= tenure.began]
        window = max(began, tenure.began), min(ended, tenure.ended, tenure.process.died_at)
        # An owner that meets a newer event cannot record the time since its last commit.
        if (unreadable_at := world.store.unreadable_since(tenure.process, run_id)) < window[1]:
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
