"""Checks of what each model was sent, and when."""

from datetime import datetime
from itertools import zip_longest

from tests.simulation.releases import MODELS
from tests.simulation.scenario import root_of

# The engine hears of an error a few steps after the gateway has raised it.
_MOMENT_S = 0.002


def outcome_of(world, start):
    """The event that settled a `model.started`."""
    kinds = ("model.completed", "model.failed", "model.deferred", "quota.refused")
    later = world.store.journals[root_of(start.run)][start.seq :]
    return next((it.data for it in later if it.run == start.run and it.kind in kinds), {})


def is_quota_sleep(entry):
    return entry.kind == "run.sleeping" and entry.data.get("reason") == "shared_quota_spent"


def is_outage_sleep(entry):
    return entry.kind == "run.sleeping" and not entry.call and not is_quota_sleep(entry)


def requests_fit_their_model(world):
    for charge in world.provider.bill:
        model, most = charge.gateway.model, MODELS[charge.gateway.model][0]
        states = [it.provider_state for it in charge.messages if it.role == "assistant"]
        if foreign := [it for it in states if it not in (None, {"by": model})]:
            world.fail("requests fit their model", f"{model} got {foreign} from {charge.run}")
        if any(states):
            world.count("outcome", "provider_state sent back")
        if most and not (charge.limit and charge.limit <= most):
            world.fail("requests fit their model", f"{model} got a limit of {charge.limit}")
        size, window = sum(len(it.text) for it in charge.messages) // 4, charge.gateway.window
        if window and size + charge.limit > window:
            world.fail("requests fit their model", f"{model} got {size} + {charge.limit} tokens")
        if (named := charge.start.data["model"]) != model:
            world.fail("requests fit their model", f"{model} got a call meant for {named}")


def closed_gateways_are_spared(world):
    """No Run calls a gateway object inside a `retry_after` that it gave."""
    for refusal in world.provider.bill:
        if not refusal.retry_after:
            continue
        began, ended = refusal.failed_at + _MOMENT_S, refusal.failed_at + refusal.retry_after
        for charge in world.provider.bill:
            if charge.gateway is refusal.gateway and began < charge.at < ended - _MOMENT_S:
                found = f"{charge.run} called {ended - charge.at:.2f} s early"
                world.fail("closed gateways are spared", found)


def pauses_are_kept(world):
    """No Run calls inside its own journalled pause or sleep, whichever process has it by then."""
    for charge in world.provider.bill:
        start, journal = charge.start, world.store.runs[charge.start.run_id]
        own = [it for it in journal if it.run == start.run and it.seq < start.seq]
        wait = next((it for it in reversed(own) if "until" in it.data and not it.call), None)
        if wait is None or changes_models(world, wait, start) or clocks_jumped(world, charge.at):
            continue
        until = wait.data["until"]
        until = datetime.fromisoformat(until).timestamp() if type(until) is str else until
        failures = [it for it in own if it.kind == "model.failed" and it.seq < wait.seq]
        # Under a Fallback, the pause is that of the model which can be asked again soonest.
        if len(start.process.release.models) == 1 and not is_quota_sleep(wait):
            failure = failures[-1]
            asked_s = failure.data.get("retry_after") or 0
            until = max(until, charge.unix_time - charge.at + _decided_at(world, failure) + asked_s)
        if (early_s := until - charge.unix_time) > _MOMENT_S:
            world.fail("pauses are kept", f"{charge.run} called {early_s:.2f} s early")


def _decided_at(world, failure):
    """When the provider failed the call, which is before the commit that says so."""
    for charge in world.provider.bill:
        start = charge.start
        if (start.run_id, start.data["attempt"]) == (failure.run_id, failure.data["attempt"]):
            return charge.failed_at if charge.error else 0  # the engine refused a blank reply
    return 0


def clocks_jumped(world, time):
    return any(
        it.kind in ("clock back", "clock forward") and it.began <= time for it in world.faults.past
    )


def changes_models(world, earlier, later):
    """Whether the Run got other models between two entries. They begin with a clean slate."""
    journal = world.store.journals[root_of(later.run)]
    changes = [
        it for it in journal[: later.seq] if it.kind in ("run.configured", "run.reconfigured")
    ]
    changes = changes[:1] + [it for it in changes if it.kind == "run.reconfigured"]
    # Models that `setup` chose stay until it runs again, so a change may never take effect.
    setups = [it.seq for it in journal if it.kind == "setup.completed" and it.data.get("models")]
    changes = [
        change
        for change, following in zip_longest(changes, changes[1:])
        if not (following and setups and setups[0] < change.seq)
        or any(change.seq < it < following.seq for it in setups)
    ]
    before = [it for it in changes if it.seq < earlier.seq]
    return len({_model_names(it) for it in changes[len(before) - 1 :]}) > 1


def _model_names(entry):
    agent = entry.data["agents"][0]
    return tuple(it["model"] for it in (agent["model"], *agent.get("fallbacks", ())))


def patience_lasts(world):
    """A patient Run gives up on a retryable error only if it would outlast that patience."""
    if not (patience_s := world.scenario.retries.patience_s):
        return
    for journal in world.store.runs.values():
        streaks = {}
        for entry in journal:
            code, streak = entry.data.get("code"), streaks.setdefault(entry.run, [])
            if entry.kind == "model.failed" and code != "interrupted":
                streak.append(entry)
            elif entry.kind in ("run.stopping", "task.failed") and streak:
                last = streak[-1].data
                if last.get("retryable") and last["code"] == code:
                    _check_patience(world, streak, entry, patience_s)
            if entry.kind == "model.completed" and streak[1:]:
                slept = any(
                    is_outage_sleep(it) for it in journal if streak[0].seq < it.seq < entry.seq
                )
                if slept:
                    world.count("outcome", "outlived an outage")
            # A compaction that an outage has failed leaves its Run in that same outage.
            is_outage = streak and streak[-1].data.get("retryable")
            if entry.kind == "model.completed" or (entry.kind == "task.failed" and not is_outage):
                streak.clear()


def _check_patience(world, streak, stop, patience_s):
    starts = world.store.journals[root_of(stop.run)][: streak[0].seq]
    began = next(
        it.at for it in reversed(starts) if (it.run, it.kind) == (stop.run, "model.started")
    )
    waited_s = stop.at + (streak[-1].data.get("retry_after") or 0) - began
    world.count("outcome", "ran out of patience")
    if waited_s < patience_s - _MOMENT_S and not clocks_jumped(world, stop.at):
        world.fail("patience lasts", f"{stop.run} gave up after {waited_s:.2f} s of {patience_s}")
