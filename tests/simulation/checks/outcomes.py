"""Checks that each Run ends, or waits, for a reason that is true."""

from itertools import pairwise

from tests.simulation.checks import exclusions, money, quotas
from tests.simulation.checks.journals import ENDINGS, stored_events
from tests.simulation.checks.lineages import (
    budgets_of,
    has_moved_on,
    has_rival,
    has_undo,
    lacks_usage,
    lost_a_race,
)
from tests.simulation.checks.models import outcome_of
from tests.simulation.deletions import read_snapshot
from tests.simulation.faults import STORE_FAULTS
from tests.simulation.scenario import is_within, root_of
from tests.simulation.services import Worker
from tests.simulation.store import finish

ASKS = {
    "approval.requested": "approval",
    "input.requested": "input",
    "tool.uncertain": "uncertain",
    "tool.deferred": "external",
}
SETTLES = (
    "approval.resolved",
    "approval.expired",
    "tool.completed",
    "tool.failed",
    "tool.reconciled",
    "tool.cleared",
)
_NOTABLE = (
    "tool.uncertain",
    "tool.cleared",
    "tool.reported",
    "child.completed",
    "context.compacted",
    "planning.completed",
    "output.retracted",
    "answer.extracted",
    "answer.requested",
    "run.reconfigured",
    "run.blocked",
    "run.unblocked",
    "run.sleeping",
    "run.continued",
    "model.paused",
    "model.switched",
    "model.deferred",
    "approval.expired",
    "setup.failed",
    "step.interrupted",
    "run.admitted",
)


# A worker looks for Runs this often, or while its gateway is failing, that often.
_CLAIMS_WITHIN_S, _PROBES_WITHIN_S = 1.5, 5.0


def _snapshot(world, root):
    deleted = world.store.deleted.get(root)
    return deleted.snapshot if deleted else finish(read_snapshot(world.store.repository, root))


def runs_end(world):
    """The hosts decide everything, so after the quiet period nothing is left."""
    for job in world.scenario.jobs:
        if code := world.refused.get(job.name):
            world.count("outcome", f"refused with {code}")
            taken_by = (it.run_id for it in world.store.messages.get(job.name, ()))
            is_deleted = any(it in world.store.deleted for it in taken_by)
            if not (_may_be_refused(world.scenario, job, code) or is_deleted):
                world.fail("runs end", f"{job.name} was refused with {code}")
        elif job.name not in world.store.messages:
            world.fail("runs end", f"{job.name} could never be submitted")
    for run_id in world.store.runs:
        if not (snapshot := _snapshot(world, run_id)).ended or snapshot.pending:
            name, pending = world.store.label(run_id), [item.kind for item in snapshot.pending]
            world.fail("runs end", f"{name} is {snapshot.status}, with {pending} pending")


def _may_be_refused(scenario, job, code):
    if code == "capability_missing":
        queues = job.session and (job.if_busy == "queue" or job.start_s is not None)
        return scenario.has("plain store") and (job.labels or job.priority or queues)
    if code == "input_refused":
        return job.is_forbidden
    return code == "usage_unavailable" and lacks_usage(scenario.helpers)


def free_runs_move(world):
    """An idle worker soon claims a Run that is due and has no owner, if only to mark it blocked."""
    store, earlier, world.claimable = world.store, world.claimable, {}
    for info in finish(store.repository.list_runs(status="running")):
        run_id, head = info.run_id, finish(store.repository.head(info.run_id))
        if not store.is_free(run_id):
            continue
        state = run_id, head.seq, len(store.tenures_of(run_id))
        since = world.claimable[state] = earlier.get(state, world.now)
        if world.now - since < _CLAIMS_WITHIN_S:
            continue
        is_marked, custody = _is_blocked(world, run_id), store.custody[store.names[run_id]]
        for worker in world.services:
            process = worker.process
            if type(worker) is not Worker or not process.open or process in store.too_old:
                continue
            is_wanted = not is_marked or custody.can_be_driven_by(process.release)
            if is_wanted and world.now - max(since, free_since(world, process)) > _CLAIMS_WITHIN_S:
                if exclusions.excuse(
                    world, exclusions.for_skipped_run(world, process, run_id), run_id
                ):
                    world.claimable[state] = world.now + 30  # so as not to count it each time
                else:
                    world.fail("free runs move", f"{process.name} left {store.label(run_id)} alone")


def _is_blocked(world, run_id):
    """Whether it has been marked so. A stop lifts that, since any worker can end a Run."""
    root, marks = world.store.names[run_id], ("run.blocked", "run.unblocked")
    kinds = [it.kind for it in world.store.runs[run_id] if it.run == root]
    return "run.stopping" not in kinds and [it for it in kinds if it in marks][-1:] == [marks[0]]


def free_since(world, process):
    """The time from which a worker has had no Run, and no reason to hold back."""
    scenario, times = world.scenario, [process.began_at]
    for tenures in world.store.tenures.values():
        own = [it for it in tenures if it.process is process]
        times += [it.ended + it.taken * scenario.stop_grace_s for it in own]
    faults = world.faults.during(process, 0, world.now, (*STORE_FAULTS, "pause"))
    times += [it.ended + 2 * scenario.lease_s for it in faults]
    failed = [it for it in world.provider.bill if it.start.process is process and it.error]
    times += [max(it.at + (it.retry_after or 0), *times) + _PROBES_WITHIN_S for it in failed]
    return max(times)


def endings_have_causes(world, has_cause=None):
    for journal in world.store.journals.values():
        for entry in journal:
            if entry.kind in _NOTABLE:
                world.count("outcome", entry.kind)
            elif entry.data.get("code") in ("denied", "skipped"):
                world.count("outcome", entry.data["code"])
            if entry.kind in ENDINGS:
                cause = entry.data.get("code", entry.kind.removeprefix("run."))
                world.count("outcome", f"ended: {cause}")
                if not (has_cause or is_justified)(world, journal[: entry.seq], entry, cause):
                    found = f"{entry.run} ended with {cause}: {entry.data.get('message')}"
                    world.fail("endings have causes", found)


def is_justified(world, journal, ending, cause):
    run = ending.run
    charges = [it for it in world.provider.bill if it.run == run]
    if world.scenario.is_undo(run) and cause in ("completed", "undo_failed"):
        own = [it for it in journal if it.kind == "tool.failed" and is_within(it.call, run)]
        return bool(own) == (cause == "undo_failed")
    if cause == "completed":
        asked = {it.call for it in journal if it.kind == "tool.result"}
        calls = [call.name for turn in world.scenario.scripts[run] for call in turn]
        # A model that stays blank, or whose step does, never asks for the rest of its script.
        gave_up = any(it.kind == "step.failed" for it in journal) or _fell_silent(journal, run)
        return asked.issuperset(calls) or gave_up
    if cause == "canceled":
        return _was_canceled(world, journal, ending)
    if cause == "tool_changed":
        return any(not it.release.delegates for it in world.processes if it.release)
    if cause == "session_moved_on":
        origin = next(it for it in reversed(journal) if "origin" in it.data).data["origin"]
        return has_moved_on(world, origin, ending.at)
    is_fork = run in world.scenario.origins and ending.run_id == world.store.run_ids[run][0]
    if cause == "already_forked" and is_fork:
        return lost_a_race(world, ending.run_id)
    if cause in ("already_forked", "already_retried", "undo_overtaken"):
        return has_rival(world, ending.run_id, ending.at)
    if cause == "already_undone":
        return has_undo(world, ending.run_id, ending.at)
    if cause in ("hook_failed", "invalid_output"):
        hooks = [it.outcome for it in world.hooks.calls if it.run == run]
        return "raised" in hooks if cause == "hook_failed" else hooks.count("refused") >= 3
    if cause == "budget_exceeded":
        return _budget_is_tight(world, journal, ending) or money.is_short(world, journal, ending)
    if cause == "shared_quota_spent":
        return quotas.had_no_room(world, journal, ending)
    if cause == "capability_missing":
        return world.scenario.has("quotas") and world.scenario.has("plain store")
    if cause == "usage_unavailable":
        return any(it.omitted_usage for it in charges) or lacks_usage(world.scenario.helpers)
    if cause == "interrupted":
        # Another Run's poison is no cause, since each is driven apart after two crashes.
        kinds = {fault.kind for fault in world.faults.past}
        bystander = world.faults.poisoned not in (None, run) and kinds == {"poison", "crash"}
        lost = sum(
            it.taken
            or it.process.hurried_at < it.ended
            or exclusions.was_cut_off(world, it)
            or exclusions.was_too_old(world, it)
            for it in world.store.tenures[root_of(run)]
        )
        return lost >= 8 and not (bystander and "crash" not in world.faults.enabled)
    if cause in ("context_exceeded", "output_limit"):
        return world.scenario.context_window is not None
    # `deadlines_count_work` looks into that one.
    if cause == "deadline_exceeded":
        return True
    if any(it.data.get("code") == cause and it.data.get("finished") for it in journal):
        return "blank replies" in world.faults.enabled
    # A call that is held back fails with what other calls to its gateway have met.
    held_back = any(it.data.get("unsent") for it in journal if it.run == run)
    return any(it.error == cause for it in (world.provider.bill if held_back else charges))


def _was_canceled(world, journal, ending):
    """A retry keeps a child's own stop, but never that of the root."""
    root = root_of(ending.run)
    stops = [(it.run, it.run_id) for it in journal if it.kind == "run.stopping"]
    stops = [it for it in stops if it[0] != ending.run]
    stops += [(it.name, it.run_id) for it in world.decisions if it.verb == "cancel"]
    if any(it.how == "interrupt" and it.asked_at < ending.at for it in world.sent):
        stops += [(it.run, it.run_id) for it in journal if it.data.get("by") == "a new message"]
    removed = any(it.data.get("outdated") for it in journal) and ending.run.count("/") > 1
    return removed or any(
        is_within(ending.run, name) and (name != root or run_id == ending.run_id)
        for name, run_id in stops
    )


def _fell_silent(journal, run):
    """Whether a blank reply ended the Run, or a step of its plan."""
    own = [it for it in journal if it.run == run and not it.kind.startswith(("setup.", "run."))]
    return any(
        reply.kind == "model.completed"
        and not (reply.data.get("text", "").strip() or reply.data.get("calls"))
        and after.kind in ("output.final", "output.checking", "step.completed")
        for reply, after in pairwise(own)
    )


def _budget_is_tight(world, journal, ending):
    """No Run of any scenario comes near to a thousand tokens of its own, or to fifty calls."""
    run = ending.run
    start = next(it for it in journal if it.run == run and "order" in it.data)
    budgets = start.data["order"]["budgets"] if "/" in run else budgets_of(world, ending.run_id)
    if "/" in run and any(it.data.get("budgets") for it in journal[start.seq :]):
        return True  # it has a new share, which no event shows
    tokens, calls = budgets["max_run_generation_tokens"], budgets.get("max_model_calls")
    if tokens is not None:
        charges = [it for it in world.provider.bill if is_within(it.run, run)]
        tokens -= sum(it.limit or 0 for it in charges if _costs_its_limit(world, it))
    return (tokens is not None and tokens < 1000) or (calls is not None and calls < 50)


def _costs_its_limit(world, charge):
    """A reply with no usage does, and so does a child's call that is stopped before any text."""
    was_stopped = outcome_of(world, charge.start).get("code") == "interrupted"
    return charge.omitted_usage or ("/" in charge.run and was_stopped and not charge.tokens)


def waits_are_true(world):
    """Each `run.waiting` lists exactly what had been asked for, and not yet settled."""
    for root, journal in world.store.runs.items():
        if not any(entry.kind == "run.waiting" for entry in journal):
            continue
        undecided = {}
        for entry, event in zip(journal, stored_events(world, root), strict=True):
            if entry.kind in ASKS:
                undecided[entry.data["call_id"]] = ASKS[entry.kind]
            elif entry.kind in SETTLES:
                undecided.pop(entry.data["call_id"], None)
            elif entry.kind == "run.waiting":
                listed = sorted((item.call_id, item.kind) for item in event.payload.pending)
                if not listed or listed != sorted(undecided.items()):
                    world.fail("waits are true", f"{root} #{entry.seq} lists {listed}")


def pending_agrees(world):
    """The repository's list of what is pending is what the snapshots say. It holds at any time."""
    listed = finish(world.store.repository.pending())
    for root, journal in world.store.runs.items():
        news = journal[world.audited.get(root, 0) :]
        world.audited[root] = len(journal)
        if not any(it.kind in (*ASKS, "tool.reconciled", *ENDINGS) for it in news):
            continue
        if _snapshot(world, root).pending != [it for it in listed if it.run_id == root]:
            world.fail("pending agrees", f"{root} at event {len(journal)}")
