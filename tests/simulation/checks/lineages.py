"""Checks of retries, and of the sessions that they belong to."""

import re

from purra.core.values import prompts
from tests.simulation.checks.journals import ENDINGS


def sharing_budgets(world, root):
    """Each of the budgets that a lineage was given, with the ids of the Runs that spend it."""
    groups = []
    for entry in world.store.journals[root]:
        if entry.kind == "run.configured" and entry.run_id == root:
            groups.append((entry.data["order"]["budgets"], [root]))
        elif entry.kind == "run.continued" and entry.data.get("budgets"):
            groups.append((entry.data["budgets"], [entry.run_id]))
        elif entry.kind == "run.continued":
            groups[-1][1].append(entry.run_id)
    return groups


def budgets_of(world, run_id):
    groups = sharing_budgets(world, world.store.names[run_id])
    return next(budgets for budgets, run_ids in groups if run_id in run_ids)


def has_moved_on(world, run_id, time):
    """Whether another lineage had by then joined the session after this Run."""
    store = world.store
    root = store.names[run_id]
    since = store.runs[run_id][0].at
    others = [runs[0].at for id, runs in store.runs.items() if store.names[id] != root]
    return bool(world.scenario.session) and any(since < it <= time for it in others)


def retries_are_answered_truly(world):
    """A Run has one retry, which every host is given, and a refusal has a true reason."""
    store = world.store
    for run_ids in store.run_ids.values():
        origins = [
            it.data["origin"] for id in run_ids for it in store.runs[id] if "origin" in it.data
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


def _is_true(world, retried):
    store, origin = world.store, retried.origin
    root, journal = store.names[origin], store.runs[origin]
    completed = any(it.kind == "run.completed" and it.run == root for it in journal)
    if retried.code == "run_completed":
        return completed
    if retried.code == "session_moved_on":
        was_refused = any(it.data.get("code") == retried.code for it in journal)
        return was_refused or has_moved_on(world, origin, retried.answered_at)
    if retried.code == "config_mismatch":
        return len(world.releases) > 1
    if retried.code == "outcome_uncertain":
        return _doubted_between(journal, retried.asked_at, retried.answered_at)
    run_ids = store.run_ids[root]
    if completed or run_ids[run_ids.index(origin) + 1 :][:1] != [retried.run_id]:
        return False
    created_at = store.runs[retried.run_id][0].at
    return not _doubted_between(journal, created_at, created_at)


def _doubted_between(journal, began, ended):
    for entry in journal:
        if entry.kind == "tool.uncertain" and entry.at <= ended:
            later = [it for it in journal if it.call == entry.call and it.seq > entry.seq]
            if not any(it.kind == "tool.reconciled" and it.at <= began for it in later):
                return True
    return False


def settled_calls_stay_settled(world):
    """Nor does any Run of a lineage work before its origin has ended."""
    for root, journal in world.store.journals.items():
        settled, active = set(), root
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


_SETTLING = ("tool_error", "rejected", "tool_changed")


def histories_have_each_turn_once(world):
    """A request has the input of each earlier lineage, in order, unless it was compacted."""
    scenario, store = world.scenario, world.store
    for charge in world.provider.bill:
        if charge.run not in store.journals or "purpose" in charge.start.data:
            continue
        roots = list(store.journals) if scenario.session else [charge.run]
        expected = roots[: roots.index(charge.run) + 1]
        users = [it.text for it in charge.messages if it.role == "user"]
        inputs = [it for it in users if re.fullmatch(r"r\d+", it)]
        # A session that is repaired after a refusal loses the text of unanswered messages.
        if scenario.context_window or prompts.MESSAGE_LEFT_OUT in users:
            expected = [it for it in expected if it in inputs]
        calls = [call.id for it in charge.messages for call in it.tool_calls]
        results = [it.tool_call_id for it in charge.messages if it.role == "tool"]
        if inputs != expected or calls != results or len(set(calls)) != len(calls):
            found = f"{charge.run} sent {inputs} with the calls {calls}"
            world.fail("histories have each turn once", found)
