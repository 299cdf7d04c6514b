"""Checks of `Later`, `Sleep` and `start_at`, and that a due time needs nobody to ask."""

import math

from purra import Later, Sleep
from tests.simulation.checks.models import clocks_jumped
from tests.simulation.checks.outcomes import free_since
from tests.simulation.loop import START_S, UNIX_START_S
from tests.simulation.scenario import is_within, root_of
from tests.simulation.services import Worker
from tests.simulation.store import finish

_MOMENT_S = 0.002
_NOTICED_WITHIN_S = 1.5


def _delayed(world, kind):
    for call in world.scenario.calls.values():
        if isinstance(call.delay, kind):
            journal = world.store.journals.get(root_of(call.name), ())
            yield call, journal, [it for it in journal if it.call == call.name]


def deferred_writes_are_not_rerun(world):
    """After its `Later`, a write runs again only if the host asks, and never after its result."""
    for call, _, entries in _delayed(world, Later):
        decisions = [it for it in world.decisions if it.name == call.name]
        claims = [it.claim for it in world.ledger.attempts_at(call.name)]
        for claim in claims:
            deferrals = [it for it in entries if it.kind == "tool.deferred" and it.seq < claim.seq]
            asked = [it for it in decisions if it.verb == "reconcile" and it.asked_at < claim.at]
            is_unasked = deferrals and not any(it.answered_at > deferrals[-1].at for it in asked)
            resolves = [it.acknowledged_at or math.inf for it in decisions if it.verb == "resolve"]
            if is_unasked or min(resolves, default=math.inf) < claim.at:
                world.fail("deferred writes are not rerun", f"{call.name} at event {claim.seq}")


def results_time_out_on_time(world):
    """A timeout counts from somewhere between the tool's return and the commit that says so."""
    for call, journal, entries in _delayed(world, Later):
        timeout_s = call.delay.timeout_s or math.inf
        for deferred in (it for it in entries if it.kind == "tool.deferred"):
            later = [it for it in entries if it.seq > deferred.seq and it.kind in _ENDS_A_DEFERRAL]
            if not later or clocks_jumped(world, (end := later[0]).at):
                continue
            if end.kind == "tool.resolved":
                tries = [it for it in world.decisions if it.name == call.name]
                is_right = any(it.asked_at < deferred.at + timeout_s for it in tries)
                is_right = is_right or _was_stopped(journal[: end.seq], end)  # with its timer
            else:
                due_at = world.ledger.delayed_at[call.name][0] + timeout_s - _MOMENT_S
                is_right = end.at >= due_at or _was_stopped(journal[: end.seq], end)
                world.count("outcome", f"Later ended with {end.data.get('code', end.kind)}")
            if not is_right:
                world.fail("results time out on time", f"{call.name} had {end.kind} at {end.seq}")


_ENDS_A_DEFERRAL = ("tool.resolved", "tool.uncertain", "tool.failed")


def _was_stopped(journal, entry):
    stops = (it for it in journal if it.kind == "run.stopping" and it.run_id == entry.run_id)
    return any(is_within(entry.call, it.run) for it in stops) or has_withdrawn_a_step(journal)


def has_withdrawn_a_step(journal):
    """Whether a workflow's function has canceled one, or has ended."""
    ends = ("workflow.returned", "workflow.raised")
    return any(it.data.get("canceled") or it.kind in ends for it in journal)


def sleeps_last(world):
    """A sleep ends early for a message or a stop, and for nothing else."""
    for call, journal, entries in _delayed(world, Sleep):
        returns = world.ledger.delayed_at.get(call.name)
        # What `reconcile` or the host says of a write is its result, with no sleep.
        if not returns or any(it.kind in ("tool.checking", "tool.uncertain") for it in entries):
            continue
        due_at = returns[0] + call.delay.seconds - _MOMENT_S
        for end in (it for it in entries if it.kind == "tool.completed"):
            if clocks_jumped(world, end.at) or _was_stopped(journal[: end.seq], end):
                continue
            if end.at < due_at:
                world.count("outcome", "sleep ended early")
                if not _unread(journal[: end.seq], call.name):
                    world.fail("sleeps last", f"{call.name} woke {due_at - end.at:.2f} s early")


def _unread(journal, name):
    """The messages for a call's Run, or one above it, since that last called its model."""
    unread = []
    for entry in (it for it in journal if is_within(name, it.run)):
        if entry.kind == "message.stored":
            unread.append(entry)
        elif entry.kind == "model.started" and "purpose" not in entry.data:
            unread = [it for it in unread if it.run != entry.run]
    return unread


def messages_end_sleeps(world):
    """No call is left asleep while its Run has a message unread. It holds at any time."""
    store = world.store
    for call, journal, entries in _delayed(world, Sleep):
        if not entries or (last := entries[-1]).kind != "run.sleeping":
            continue
        is_unread = any(it.run == last.run for it in _unread(journal, call.name))
        setups = [it.kind for it in journal if it.kind in ("setup.failed", "setup.completed")]
        is_asleep = finish(store.repository.head(last.run_id)).wake_in_s
        if is_unread and is_asleep and setups[-1:] != ["setup.failed"]:
            world.fail("messages end sleeps", f"{call.name} sleeps on")


def nothing_starts_early(world):
    for job in world.scenario.jobs:
        if job.start_s is None or job.name not in world.store.journals:
            continue
        times = [it.began for it in world.work if root_of(it.name) == job.name]
        if not world.scenario.has("workflows"):  # whose code is checked early, with its `deps`
            times += [it.began for it in world.hooks.named("setup") if it.run == job.name]
        if times and not clocks_jumped(world, min(times)):
            world.count("outcome", "began after its start_at")
            if (early_s := START_S + job.start_s - min(times)) > _MOMENT_S:
                world.fail("nothing starts early", f"{job.name} began {early_s:.2f} s early")


def expiries_are_noticed(world):
    """An idle worker soon ends a waiting Run's item that is due. It holds at any time."""
    store = world.store
    if world.scenario.has("plain store") or clocks_jumped(world, world.now):
        return
    for item in finish(store.repository.pending()):
        last = store.runs[item.run_id][-1]
        if not item.expires_at or last.kind != "run.waiting":
            continue
        since = max(item.expires_at.timestamp() - UNIX_START_S, last.at)
        for process in (it.process for it in world.services if type(it) is Worker):
            is_late = world.now - max(since, free_since(world, process)) > _NOTICED_WITHIN_S
            if is_late and process.open and process not in store.too_old:
                found = f"{process.name} left {store.names[item.call_id]} pending"
                world.fail("expiries are noticed", found)
