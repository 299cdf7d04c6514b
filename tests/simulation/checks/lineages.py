"""Checks of retries, and of the sessions that they belong to."""

import math

from tests.simulation.checks.journals import ENDINGS
from tests.simulation.releases import MISMATCHES
from tests.simulation.scenario import root_of


def sharing_budgets(world, root):
    """Each of the budgets that a lineage was given, with the ids of the Runs that spend it."""
    groups = []
    for entry in world.store.journals[root]:
        if entry.kind == "run.configured" and not groups:
            groups.append((entry.data["order"]["budgets"], [entry.run_id]))
        elif entry.kind == "run.continued" and entry.data.get("budgets"):
            groups.append((entry.data["budgets"], [entry.run_id]))
        elif entry.kind == "run.continued":
            groups[-1][1].append(entry.run_id)
    return groups


def budgets_of(world, run_id):
    groups = sharing_budgets(world, world.store.names[run_id])
    return next(budgets for budgets, run_ids in groups if run_id in run_ids)


def lacks_usage(helpers):
    return any(it.usage == "absent" or lacks_usage(it.helpers) for it in helpers)


def has_moved_on(world, run_id, time):
    """Whether another lineage had by then joined the session after this Run."""
    store = world.store
    root = store.names[run_id]
    created = store.runs[run_id][0]
    others = [it for id, it in store.runs.items() if store.names[id] != root]
    others = [it for it in others if it[0].data["session"] == created.data["session"]]
    # A Run that was scheduled or queued may have been created long before it took its place.
    return created.data["session"] is not None and any(
        it[0].at <= time and (it[0].at > created.at or _waited_until(store, it) > created.at)
        for it in others
    )


def _waited_until(store, journal):
    if not any(it.kind == "run.queued" for it in store.journals[journal[0].run]):
        return 0
    return next((it.at for it in journal if it.kind in ("run.admitted", *ENDINGS)), math.inf)


def kin_of(world, run_id):
    """The ids of the Runs that go back to the same Job, in the order of their creation."""
    store, job_of = world.store, world.scenario.job_of
    return [id for id in store.runs if job_of(store.names[id]) is job_of(store.names[run_id])]


def has_rival(world, run_id, time):
    """Whether its lineage had by then another fork, retry or undo, or had lost a Run."""
    store, (first, *others) = world.store, kin_of(world, run_id)
    is_followed = any(store.runs[id][0].at <= time for id in others if id != run_id)
    # The fork of an earlier turn abandons this one too, and copies its writes.
    forks = [id for id in store.runs if store.names[id] in world.scenario.origins]
    is_abandoned = world.scenario.session and any(store.runs[id][0].at <= time for id in forks)
    is_undo = world.scenario.is_undo(store.names[run_id])
    return is_followed or (is_undo and is_abandoned) or store.deleted_by(first, time)


def _undos_of_known_writes(world, run_id):
    """Those of its lineage. A fork also knows the writes of the later turns that it abandoned."""
    store, scenario = world.store, world.scenario
    knows_more = scenario.session and store.names[run_id] in scenario.origins
    run_ids = store.runs if knows_more else kin_of(world, run_id)
    return [id for id in run_ids if store.undo_plans.get(store.names[id], {}).get("writes")]


def has_undo(world, run_id, time):
    return any(world.store.runs[it][0].at <= time for it in _undos_of_known_writes(world, run_id))


def _undid_a_write(world, root):
    """Whether it is a workflow whose own `flow.undo` has taken one back."""
    undos = (it.call.name for it in world.ledger.attempts if it.call.undoes and it.wrote_at)
    return root in map(root_of, undos)


def lost_a_race(world, fork):
    """Whether, from when a fork was asked for to its end, a rival was active or one was gone."""
    store, journal = world.store, world.store.runs[fork]
    # If no host was given it, it may come from any request that failed.
    failed = [it for it in world.forked if not it.run_id]
    asked_at = min(it.asked_at for it in [it for it in world.forked if it.run_id == fork] or failed)
    ended_at = next(it.at for it in journal if it.kind in ENDINGS)
    rivals = [it for it in kin_of(world, fork) + _undos_of_known_writes(world, fork) if it != fork]
    # It also follows the last Run of its session, which may be of another lineage.
    is_cut_off = any(asked_at <= it.at <= ended_at for it in store.deleted.values())
    return is_cut_off or any(
        was_active(world, it, asked_at, ended_at) or store.deleted_by(it, ended_at) for it in rivals
    )


def was_active(world, run_id, began, ended):
    journal = world.store.runs[run_id]
    ends = [it.at for it in journal if it.kind in ENDINGS and "/" not in it.run]
    return journal[0].at <= ended and min(ends, default=ended) >= began


def retries_are_answered_truly(world):
    """A Run has one retry, which every host is given, and a refusal has a true reason."""
    store = world.store
    for run_ids in store.run_ids.values():
        origins = [
            it.data["origin"]
            for id in run_ids
            for it in store.runs[id]
            if it.kind == "run.continued"
        ]
        if origins != run_ids[:-1]:
            world.fail("retries are answered truly", f"{run_ids} have the origins {origins}")
        if run_ids[2:]:
            world.count("outcome", "retry of a retry")
    for retried in world.retried:
        world.count("outcome", f"host's retry: {retried.code or 'accepted'}")
        if not _is_true(world, retried):
            found = f"{store.label(retried.origin)} gave {retried.code or retried.run_id}"
            world.fail("retries are answered truly", found)


def _wrote_after_its_failure(world, root):
    results = (it for each in world.executions if each.root == root for it in each.results)
    failed_at = min((it.at for it in results if it.code), default=math.inf)
    return any(it.began >= failed_at for it in world.ledger.attempts)


def _is_true(world, retried):
    store, origin = world.store, retried.origin
    root, journal = store.names[origin], store.runs[origin]
    completed = any(it.kind == "run.completed" and it.run == root for it in journal)
    span, undos = (retried.asked_at, retried.answered_at), _undos_of_known_writes(world, origin)
    if retried.code == "run_completed":
        return completed
    if retried.code == "run_active":
        return any(was_active(world, it, *span) for it in (origin, *undos))
    was_refused = any(it.data.get("code") == retried.code for it in journal)
    if retried.code == "session_moved_on":
        lost_its_retry = any(store.deleted_by(it, span[1]) for it in store.run_ids[root])
        return was_refused or lost_its_retry or has_moved_on(world, origin, retried.answered_at)
    if retried.code == "already_forked":
        return was_refused or has_rival(world, origin, retried.answered_at)
    if retried.code == "already_undone":
        return has_undo(world, origin, retried.answered_at) or _undid_a_write(world, root)
    if retried.code == "retry_unsafe":
        return _wrote_after_its_failure(world, root)
    if retried.code == "already_retried":
        return any(store.deleted_by(it, retried.answered_at) for it in store.run_ids[root])
    if retried.code in MISMATCHES:
        return len(world.releases) > 1
    if retried.code == "usage_unavailable":
        return world.scenario.has("ceilings") and lacks_usage(world.scenario.helpers)
    if retried.code == "outcome_uncertain":
        return any(doubted_between(store.runs[it], *span) for it in (origin, *undos))
    run_ids = store.run_ids[root]
    if completed or run_ids[run_ids.index(origin) + 1 :][:1] != [retried.run_id]:
        return False
    created_at = store.runs[retried.run_id][0].at
    return not doubted_between(journal, created_at, created_at)


def doubted_between(journal, began, ended):
    for entry in journal:
        if entry.kind == "tool.uncertain" and entry.at <= ended:
            later = [it for it in journal if it.call == entry.call and it.seq > entry.seq]
            if not any(it.kind == "tool.reconciled" and it.at <= began for it in later):
                return True
    return False


def settled_calls_stay_settled(world):
    """Nor does any Run of a lineage work before its origin has ended."""
    for root, journal in world.store.journals.items():
        settled, active = set(), journal[0].run_id
        for entry in journal:
            if entry.kind == "tool.completed" or entry.data.get("code") in _SETTLING:
                settled.add(entry.call)
            elif entry.kind == "tool.started" and entry.call in settled:
                world.fail("settled calls stay settled", f"{entry.call} began again")
            elif entry.kind in ENDINGS and entry.run == root:
                active = None
            elif entry.kind == "run.continued":
                active = active or entry.run_id
            if entry.kind in ("tool.started", "model.started") and entry.run_id != active:
                world.fail("settled calls stay settled", f"{root} has two active Runs")


_SETTLING = ("tool_error", "rejected", "tool_changed", "denied", "skipped", "timeout")
