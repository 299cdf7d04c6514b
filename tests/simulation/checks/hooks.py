"""Checks that each hook had its say, and that tenants are kept apart."""

from tests.simulation.checks.journals import ENDINGS
from tests.simulation.checks.outcomes import ASKS, SETTLES
from tests.simulation.hooks import CHECKED, FORBIDDEN, SECRET
from tests.simulation.scenario import root_of
from tests.simulation.services import Worker
from tests.simulation.store import finish


def secrets_are_not_stored(world):
    """Neither what a hook took out or refused, nor the text of an exception that it raised."""
    for text in SECRET, FORBIDDEN:
        for data in world.store.kept:
            if (place := data.find(text.encode())) >= 0:
                world.fail("secrets are not stored", str(data[max(0, place - 150) : place + 20]))


def tasks_are_checked(world):
    if not (world.scenario.has("on_input") and world.scenario.has("sub-agent hooks")):
        return
    for charge in world.provider.bill:
        is_retold = charge.request.purpose == "compaction"
        if (
            "/" in charge.run
            and not is_retold
            and [it.text for it in charge.messages].count(CHECKED) != 1
        ):
            world.fail("tasks are checked", f"{charge.run} was not sent what its on_input gave")


def outputs_are_checked(world):
    """No text is shown, and no Run has an answer, but what `on_output` has passed."""
    scenario = world.scenario
    if not scenario.has("on_output"):
        return
    for journal in world.store.journals.values():
        for entry in journal:
            has_hook = "/" not in entry.run or scenario.has("sub-agent hooks")
            is_answer = entry.kind in ("output.delta", "output.final")
            if not (is_answer and has_hook) or scenario.is_undo(entry.run) or "undo" in entry.run:
                continue
            calls = [it for it in world.hooks.named("on_output") if it.run == entry.run]
            passed = [it.said for it in calls if it.outcome == "returned" and it.ended < entry.at]
            if (output := entry.data.get("text", entry.data.get("output"))) not in passed:
                world.fail("outputs are checked", f"{entry.run} gave {output!r}, not {passed}")


def tenants_are_kept_apart(world):
    """A Run has its tenant's gateway, instructions and `deps`. A sub-agent gets only the `deps`."""
    job_of = world.scenario.job_of
    for charge in world.provider.bill:
        tenant = None if "/" in charge.run else job_of(charge.run).tenant
        if charge.gateway.tenant != tenant:
            world.fail("tenants are kept apart", f"{charge.run} called {charge.gateway.tenant}'s")
        text = " ".join(it.text for it in charge.messages)
        counts = {it: text.count(f"Tenant {it}.") for it in "ab"}
        if "purpose" not in charge.start.data and counts != {it: it == tenant for it in "ab"}:
            world.fail("tenants are kept apart", f"{charge.run} had the instructions {counts}")
    uses = [(it.name, it.tenant) for it in world.ledger.given]
    # These two run before `setup` has.
    calls = [it for it in world.hooks.calls if it.hook not in ("setup", "on_input")]
    for name, tenant in uses + [(it.run, it.context.deps.tenant) for it in calls]:
        if tenant != job_of(name).tenant:
            world.fail("tenants are kept apart", f"{name} had the deps of {tenant}")


def labels_are_kept(world):
    """Hooks, pending items and listings have them, for a Run's retries and forks too."""
    job_of, store = world.scenario.job_of, world.store
    calls = [it for it in world.hooks.calls if it.run and it.hook != "on_input"]
    found = [(it.run, it.context.labels) for it in calls]
    found += [(it.run, it.given.labels) for it in world.hooks.named("on_pending")]
    for run, labels in found:
        if labels != job_of(run).labels:
            world.fail("labels are kept", f"a hook of {run} got {labels}")
    if world.scenario.has("labels") and not world.scenario.has("plain store"):
        listed = finish(store.repository.list_runs(labels=(labels := {"team": "x"})))
        kept = [id for id in store.runs if id not in store.deleted]
        true = [id for id in kept if job_of(store.names[id]).labels == labels]
        if [it.run_id for it in reversed(listed)] != true:
            world.fail("labels are kept", f"{labels} lists {len(listed)} Runs, not {len(true)}")


def pending_items_are_notified(world):
    """A Run does not wait, or end, before `on_pending` has been called for each of its items."""
    if not world.scenario.has("on_pending"):
        return
    for journal in world.store.runs.values():
        asked = {}
        for entry in journal:
            if entry.kind in ASKS:
                asked[entry.call] = entry
            elif entry.kind in SETTLES:
                asked.pop(entry.call, None)
            elif entry.kind == "run.waiting":
                _check_notified(world, asked.values(), entry)
            elif entry.kind in ENDINGS and "/" not in entry.run and _could_notify(world, entry):
                doubts = [it for it in asked.values() if it.kind == "tool.uncertain"]
                _check_notified(world, doubts, entry)


def _could_notify(world, ending):
    """Not if a handle with no Agent had a part in the stop, or if its code may not be trusted."""
    journal = world.store.runs[ending.run_id]
    stop = next((it for it in journal if it.kind == "run.stopping"), ending)
    workers = [it.process for it in world.services if type(it) is Worker]
    owners = [it.process for it in journal if it.seq > stop.seq and it.tenure]
    has_setup_failed = any(it.outcome != "returned" for it in world.hooks.named("setup"))
    keeps_crashing = sum(it.kind == "run.recovered" for it in journal) >= 8
    is_troubled = has_setup_failed or keeps_crashing or len(world.releases) > 1
    return all(it in workers for it in owners) and not is_troubled


def _check_notified(world, asks, until):
    for ask in asks:
        item = until.run_id, ask.data["call_id"], ASKS[ask.kind]
        if not any(
            (it.given.run_id, it.given.call_id, it.given.kind) == item
            and ask.at <= it.began <= until.at
            for it in world.hooks.named("on_pending")
        ):
            found = f"{ask.call}'s {ask.kind} was not, by {until.kind} of {root_of(ask.run)}"
            world.fail("pending items are notified", found)
