"""The cases that the docs exclude from the guarantees.

Each function looks at one write or one model call, and gives the name of the case that it falls
under, or None. A check asks only when it would otherwise fail, and `excuse` counts the answer.
"""

import math

from tests.simulation.faults import STORE_FAULTS
from tests.simulation.hooks import SECRET
from tests.simulation.scenario import is_within, root_of

_ENDINGS = ("run.failed", "run.canceled")


def excuse(world, case, subject):
    """Whether `case` names an exclusion. If so, it goes in the history and the totals."""
    if case:
        world.count("excluded", case)
        world.log(f"excluded: {subject}: {case}", world.outside)
    return bool(case)


def for_late_write(world, attempt):
    """Why a write could take effect after someone had found that it did not."""
    if case := _for_stale_verdict(world, attempt):
        return case
    tenure, style = attempt.claim.tenure, attempt.call.write.style
    if not tenure.taken or attempt.wrote_at < tenure.ended or _was_flagged(world, attempt):
        return None
    if lease_cut_short(world, tenure):
        return "store clock jumped forward"
    # The engine can hold a tool's own coroutine after a pause, but not its subtasks or its thread.
    paused = world.faults.during(attempt.process, attempt.began, attempt.wrote_at, ["pause"])
    if paused and style != "async":
        return "paused inside a tool"
    if attempt.call.write.cannot_be_stopped and was_cut_off(world, tenure):
        return "thread outlives its lease"
    return None


def _was_flagged(world, attempt):
    """Whether its own owner stored that it may go on. No later owner then has an excuse."""
    return any(
        (entry.kind, entry.call, entry.tenure)
        == ("tool.detached", attempt.call.name, attempt.claim.tenure)
        for entry in world.store.journals[root_of(attempt.call.name)][attempt.claim.seq :]
    )


def _for_stale_verdict(world, attempt):
    """A host looked before this attempt was claimed, and its verdict arrived after that."""
    for entry in world.store.journals[root_of(attempt.call.name)][attempt.claim.seq :]:
        if entry.call != attempt.call.name or entry.kind != "tool.reconciled":
            continue
        stale = any(
            (it.verb, it.name, it.host) == ("reconcile", entry.call, entry.process)
            and it.asked_at < attempt.claim.at
            and entry.at <= (it.acknowledged_at or entry.at)
            for it in world.decisions
        )
        return "verdict delayed past the next attempt" if stale else None
    return None


def for_unbegun_write(world, claim, uncertain):
    """Why the owner of a claim could not say that its write never began."""
    process, tenure = claim.process, claim.tenure
    if uncertain.tenure is tenure:
        return None
    crashed = crashed_by(world, process, uncertain.at)
    if crashed or (process.closed_at < uncertain.at and was_cut_off(world, tenure)):
        return "died between claim and start"
    # It must then say so later: see `known_outcomes_are_reported`.
    if tenure.taken and (was_cut_off(world, tenure) or lease_cut_short(world, tenure)):
        return "replaced between claim and start"
    return None


def for_late_result(world, attempt):
    """Why a write that returned was left for the host to reconcile."""
    if attempt.call.write.style == "thread" and was_given_up(world, attempt):
        return "thread outlives its timeout or grace"
    if returned_at(world, attempt) > attempt.ended and was_given_up(world, attempt):
        return "on_result outlasts the grace of a stop"
    if attempt.detached:
        return "work goes on after its tool is cancelled"
    if world.store.unreadable_since(attempt.process, attempt.claim.run_id) < math.inf:
        return "reported by a version that cannot read the Run"
    return None


def for_unrecorded_tokens(world, start, end):
    """Why an owner could not record what a model call generated. `end` closed the attempt."""
    tenure = start.tenure
    if end is not None and end.tenure is tenure:
        return None
    crashed = crashed_by(world, tenure.process, tenure.ended)
    too_old = was_too_old(world, tenure)
    if crashed or too_old or was_cut_off(world, tenure) or lease_cut_short(world, tenure):
        return "tokens of an attempt lost with its owner"
    return None


def for_call_in_other_period(world, call):
    """Why a call could be sent in an earlier period of a quota than it was reserved in."""
    if call.reservation.at // 60 <= call.unix_time // 60:
        return None
    jumps = world.faults.during(call.process, 0, world.now, ["clock back"])
    return "clock set back between a reservation and its call" if jumps else None


def for_cut_lineage(world, one, other, time):
    """Why two Runs of a lineage could know nothing of each other: one between them is gone."""
    store, job = world.store, world.scenario.job_of(one)
    deleted = [store.names[it] for it in store.deleted if store.deleted_by(it, time)]
    is_cut = any(world.scenario.job_of(it) is job for it in deleted)
    is_kin = world.scenario.job_of(other) is job
    return "lineage cut in two by a deletion" if is_cut and is_kin else None


def for_stalled_repeat(world, tries, entries):
    """Why a message may be stored twice: a store with no keys cannot look and store at once."""
    first, last = entries[0], entries[-1]
    ends = [
        it.at for it in world.store.runs[first.run_id] if it.kind in (*_ENDINGS, "run.completed")
    ]
    # A try that was cancelled has neither a Run nor a code, and its commit may land later.
    unanswered = [it for it in tries if it.answered_at >= last.at or not (it.run_id or it.code)]
    stalled = [it for it in unanswered if it.asked_at < first.at]
    is_so = world.scenario.has("plain store") and stalled and ends and ends[0] < last.at
    return "repeat that outlasted its Run, on a store of 0.1" if is_so else None


def for_overtaken(world, job):
    """Why a steering message may be read before its sender's last: an undo had that one queued."""
    earlier, later = (world.store.messages[it][0] for it in (job.after, job.name))
    was_queued = any(it.kind == "run.queued" for it in world.store.runs[earlier.run_id])
    is_so = world.scenario.has("undo") and was_queued and later.kind == "message.stored"
    return "steering message that overtook one queued behind an undo" if is_so else None


def for_misdated_result(world):
    """Why a request may show a result that came later: after a deletion, only times can tell."""
    late_results = [
        it
        for journal in world.store.runs.values()
        for place, it in enumerate(journal)
        if it.kind == "tool.result" and any(earlier.kind in _ENDINGS for earlier in journal[:place])
    ]
    clocks_differ = len({it.clock_error_s for it in world.processes}) > 1
    # A new owner dates the history when the store's answer arrives, not when it was read.
    taken_at = [it.began for tenures in world.store.tenures.values() for it in tenures]
    is_close = any(abs(it.at - at) < 0.1 for it in late_results for at in taken_at)
    is_so = world.store.deleted and late_results and (clocks_differ or is_close)
    return "late result and deletion, at times that cannot be told apart" if is_so else None


def for_unmarked_fork(world, deleted_ids):
    """Why a fork may keep deleted text: only our stores can mark one that was on its way."""
    store = world.store
    times = [store.deleted[it].at for it in deleted_ids]
    has_raced = any(it.asked_at <= at <= it.answered_at for it in world.forked for at in times)
    is_so = has_raced and world.scenario.has("plain store")
    return "fork made during a deletion, on a store of 0.1" if is_so else None


def for_replaced_turn(world):
    """Why a request may show a turn that it lacked: nothing is left to say what had replaced it."""
    kinds = {it.kind for journal in world.store.runs.values() for it in journal}
    is_so = len(world.store.deleted) > 1 and {"run.rewound", "context.compacted"} & kinds
    return "several deletions, around a fork or a compaction" if is_so else None


def for_skipped_run(world, worker, run_id):
    """Why an idle worker may leave a Run alone: the store lists it with one that it passed over."""
    is_recent = world.now < world.passed_over_at.get(worker, -math.inf) + 302
    if is_recent and world.scenario.has("workflows"):
        return "skipped for five minutes after its function had changed"
    if is_recent and world.scenario.is_undo(world.store.names[run_id]):
        kinds = [it.kind for it in reversed(world.store.runs[run_id])]
        if "run.blocked" in kinds and "tool.result" in kinds[: kinds.index("run.blocked")]:
            return "skipped for five minutes after the host settled the undo that had blocked it"
    is_plain = "plain store" in world.scenario.features
    return "skipped for five minutes on a store of 0.1" if is_plain and is_recent else None


def for_second_result(world, decision):
    """Why `resolve` could take another result for a repeat: the first one's own text is gone."""
    journal = world.store.runs[decision.run_id]
    first = next(
        (it for it in journal if (it.kind, it.call) == ("tool.delivered", decision.name)), None
    )
    # A host has two results only for a write that was made twice, which has its own exclusion.
    writes = sum(bool(it.wrote_at) for it in world.ledger.attempts if it.call.name == decision.name)
    is_another = first and (first.process is not decision.host or writes > 1)
    is_later = is_another and first.at < decision.acknowledged_at
    is_filtered = decision.verb == "resolve" and world.scenario.has("on_result")
    return "second result after one that on_result changed" if is_later and is_filtered else None


def was_given_up(world, attempt):
    """Whether it outlasted its timeout, or the grace that a stop of its Run or process gave it."""
    name, timeout_s = attempt.call.name, attempt.call.write.timeout_s
    if timeout_s and attempt.ended - attempt.began >= timeout_s - 0.01:
        return True
    journal = world.store.runs[attempt.claim.run_id]
    stops = [it.at for it in journal if it.kind == "run.stopping" and is_within(name, it.run)]
    stops.append(world.store.unreadable_since(attempt.process, attempt.claim.run_id))
    stopped_at = min([attempt.process.closed_at, *stops])
    grace_ended = min(stopped_at + world.scenario.stop_grace_s, attempt.process.hurried_at)
    return returned_at(world, attempt) >= grace_ended - 0.01


def returned_at(world, attempt):
    """When its outcome could be stored, which is once `on_result` has seen that."""
    calls = [it for it in world.hooks.named("on_result") if it.process is attempt.process]
    ends = [
        it.ended
        for it in calls
        if 0 <= it.began - attempt.ended < 0.01 or it.given.replace(SECRET, "") == attempt.receipt
    ]
    return max([attempt.ended, *ends])


def crashed_by(world, process, time):
    return bool(world.faults.during(process, 0, time, ["crash"]))


def was_too_old(world, tenure):
    """Whether the owner could not read the journal, and so could not record a hand-back."""
    return world.store.unreadable_since(tenure.process, tenure.run_id) < tenure.ended


def was_cut_off(world, tenure, until=None):
    """Whether the owner had trouble that no retry is bound to outlast.

    That is pauses and store faults that span half a lease. Or it is any of them close to a forward
    jump of the owner's clock, which it cannot tell from a suspend that used up its lease.
    """
    lease_s, until = world.scenario.lease_s, min(until or world.now, tenure.ended)
    # The lease counts from when it was asked for, which may be well before it was granted.
    since = tenure.began - lease_s
    faults = world.faults.during(tenure.process, since, until, (*STORE_FAULTS, "pause"))
    for first in faults:
        near = [it for it in faults if first.began <= it.began <= first.began + lease_s]
        if max(it.ended for it in near) - first.began >= lease_s / 2:
            return True
        window = first.began - lease_s / 3, first.ended
        if world.faults.during(tenure.process, *window, ["clock forward"]):
            return True
    return False


def lease_cut_short(world, tenure):
    jumps = world.faults.during(None, tenure.began, tenure.ended, ["store clock forward"])
    return tenure.taken and bool(jumps)
