import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from purra import Budgets, Quota
from tests.simulation.faults import FAULTS, Faults
from tests.simulation.quotas import QuotaPlan
from tests.simulation.scenario import Scenario
from tests.simulation.simulate import simulate
from tests.simulation.store import Store

CHUNKS = [range(first, first + 80) for first in range(0, 240, 80)]
# The first are known to reach the rarest paths. If they stop doing so, the search takes longer.
SPARE_CHUNKS = [(250, 411, 413), *(range(first, first + 20) for first in range(240, 1200, 20))]
# These tests share the results that `play` caches, so xdist must give them to one process.
shares_results = pytest.mark.xdist_group("simulation")
may_play_spares = pytest.mark.timeout(400)

OUTCOMES = [
    "deltas waited",
    "state reused",
    "ended: completed",
    "ended: canceled",
    "ended: budget_exceeded",
    "ended: deadline_exceeded",
    "ended: usage_unavailable",
    "ended: provider_error",
    "ended: interrupted",
    "host's approve",
    "host's reject",
    "host's answer",
    "host's reconcile",
    "host's cancel",
    "decision came too late",
    "takeover",
    "second cancel",
    "reported to a newer Run",
    "tool.uncertain",
    "tool.cleared",
    "child.completed",
    "context.compacted",
    "planning.completed",
    "output.retracted",
    "answer.extracted",
    "answer.requested",
    "ended: tool_changed",
    "run.reconfigured",
    "run.blocked",
    "run.unblocked",
    "rescued",
    "model.paused",
    "model.switched",
    "model.deferred",
    "provider_state sent back",
    "work request read back",
    "planning request read back",
    "compaction request read back",
    "presentation request read back",
    "request read back less erased text",
    "searched for deleted text",
    "outlived an outage",
    "ran out of patience",
    "retry of a retry",
    "host's retry: accepted",
    "host's retry: outcome_uncertain",
    "host's retry: session_moved_on",
    "host's retry: already_forked",
    "host's resolve",
    "decision needed the hook",
    "ran as amended",
    "approval.expired",
    "denied",
    "skipped",
    "got an earlier write's result",
    "Later ended with timeout",
    "Later ended with tool.uncertain",
    "sleep ended early",
    "began after its start_at",
    "left for a higher priority",
    "setup.failed",
    "ended: hook_failed",
    "ended: already_forked",
    "refused with input_refused",
    "refused with capability_missing",
    "step.interrupted",
    "run.steer: joined a Run, repeated",
    "steer: joined a Run, repeated",
    "steer: began a Run, repeated",
    "queue: began a Run, repeated",
    "interrupt: began a Run, repeated",
    "fork: regenerate",
    "fork: edit",
    "fork: branch",
    "fork of a fork",
    "fork's write was approved",
]
OUTCOMES += ["ended: undo_failed", "ended: undo_overtaken", "host's retry: already_undone"]
PATHS = {
    "money": [
        "cost was the whole bill",
        "cost unknown",
        "dead attempt was billed",
        "call in the higher tier",
        "price changed during a Run",
        "retry spent what was left",
        "sub-agent had its own ceiling",
        "ran out",
    ],
    "quota": [
        "shared by processes",
        "settled by its usage",
        "settled at its bound",
        "settled as a refusal",
        "settled as unsent",
        "slept for calls in flight",
        "slept for the next period",
        "failed a Run that does not wait",
        "too small for a call",
        "invoke: completed",
        "invoke: cut off",
        "invoke: storage_failed",
    ],
    "undo": [
        "completed",
        "had nothing to do",
        "kept a write",
        "ran again",
        "after that of a later write",
        "of a sub-agent's write",
        "of an amended write",
        "of a write that a fork had taken",
        "listed what an earlier one undid",
        "session was told",
        "write was made again",
        "deleted a Run",
        "deleted an undo",
        "host's undo: repeated",
        "host's undo: already_retried",
        "host's undo: config_mismatch",
        "host's undo: outcome_uncertain",
        "host's retry: accepted",
    ],
}
RACES = [("approve", "expiry"), ("resolve", "timeout"), ("steer", "the end"), ("fork", "retry")]
RACES += [("undo", "fork"), ("undo", "retry"), ("undo", "message")]
HOOKS = ["setup", "on_input", "review", "on_result", "on_output", "on_pending"]


@cache
def play(seeds):
    """The failures of some seeds, their totals, and the digest of each."""
    failures, totals, digests = {}, Counter(), []
    for seed in seeds:
        history = simulate(seed)
        totals += history.totals
        digests.append(history.digest)
        if history.failures:
            failures[seed] = history.failures
    return failures, totals, digests


def unreached(group, names):
    """The names that no seed counts. More seeds are played only while one is missing.

    Any change to the engine shifts every history, so a rare path may drop out of the first seeds.
    """
    for seeds in CHUNKS + SPARE_CHUNKS:
        failures, totals, _ = play(seeds)
        assert failures == {}
        if not (names := [name for name in names if not totals[group, name]]):
            break
    return names


@shares_results
@pytest.mark.parametrize(
    "seeds", [CHUNKS[0], *(pytest.param(it, marks=pytest.mark.slow) for it in CHUNKS[1:])], ids=str
)
def test_every_check_holds(seeds):
    assert play(seeds)[0] == {}, "See one with: python -m tests.simulation --seed N"


@pytest.fixture
def plain_model(monkeypatch):
    """Only what there was when a named seed was found, so that its history stays the same."""

    async def nothing_is_due(*_, **__):
        return []

    monkeypatch.setattr("tests.simulation.faults.MODEL_HABITS", {})
    monkeypatch.setattr("tests.simulation.scenario.FEATURES", {})
    monkeypatch.setattr("tests.simulation.busy.SHARE", 0)
    monkeypatch.setattr("tests.simulation.features.SHARE", 0)
    monkeypatch.setattr("tests.simulation.features.MONEY_SHARE", 0)
    monkeypatch.setattr("tests.simulation.features.UNDO_SHARE", 0)
    monkeypatch.setattr("tests.simulation.features.ERASURE_SHARE", 0)
    monkeypatch.setattr("tests.simulation.link.FullLink.list_due", nothing_is_due)


def test_no_deadline_counts_work_that_outlives_its_cancelled_tool(plain_model):
    assert play((47551, 50756))[0] == {}


def test_work_left_by_an_owner_that_is_too_old_counts_as_one_crash(plain_model):
    failures, totals, _ = play((15171, 88218))
    assert (failures, totals["outcome", "ended: interrupted"]) == ({}, 2)
    assert (totals["fault", "upgrade"], totals["fault", "crash"]) == (2, 14)


def test_children_that_omit_their_usage_can_use_up_a_large_budget(plain_model, monkeypatch):
    def with_large_budget(*args, make=Scenario._job):
        return replace(make(*args), budgets=Budgets(5000))

    monkeypatch.setattr(Scenario, "_job", with_large_budget)
    history = simulate(1542)  # whose Run delegates again and again
    assert history.failures == []
    assert any("run.failed(budget_exceeded)" in line for line in history.lines)


@pytest.fixture
def waiting_quota(plain_model, monkeypatch):
    """Four calls to a minute, and no other new feature."""
    plan = QuotaPlan(None, Quota("provider", per="minute", requests=4, wait=True))
    monkeypatch.setattr("tests.simulation.features.MONEY_SHARE", 1)
    monkeypatch.setattr("tests.simulation.features._MONEY_FEATURES", {"quotas": 1})
    monkeypatch.setattr("tests.simulation.features.draw_quotas", lambda _: plan)


def test_sleeping_for_a_quota_does_not_hide_a_run_that_kills_its_process(
    waiting_quota, monkeypatch
):
    def poisoned_from_the_start(world):
        faults = Faults(world)
        faults.poisoned = "r0"
        return faults

    monkeypatch.setattr("tests.simulation.world.Faults", poisoned_from_the_start)
    history = simulate(3)
    assert (history.failures, history.totals["outcome", "ended: interrupted"]) == ([], 1)
    assert history.totals["quota", "slept for the next period"] > 0


def test_a_run_sleeps_for_a_quota_though_the_clock_of_the_store_is_behind(
    waiting_quota, monkeypatch
):
    def with_a_slow_clock(world):
        world.outside.clock_error_s = -60
        return Store(world)

    monkeypatch.setattr("tests.simulation.world.Store", with_a_slow_clock)
    history = simulate(1)
    assert (history.failures, history.totals["quota", "slept for the next period"] > 0) == (
        [],
        True,
    )


@shares_results
@may_play_spares
@pytest.mark.slow
def test_each_fault_and_outcome_occurs():
    faults = [name for name in FAULTS if "jump" not in name]
    faults += ["clock forward", "clock back", "store clock forward", "store clock back"]
    faults += ["provider errors", "racing decisions", "blank replies", "overflows"]
    assert unreached("fault", faults) == []
    assert unreached("outcome", OUTCOMES) == []
    calls = [f"{hook} {outcome}" for hook in HOOKS for outcome in ("returned", "raised")]
    assert unreached("hook", calls) == []


@shares_results
@may_play_spares
@pytest.mark.slow
@pytest.mark.parametrize("group", PATHS)
def test_each_path_of_money_and_undo_is_reached(group):
    assert unreached(group, PATHS[group]) == []


@shares_results
@may_play_spares
@pytest.mark.slow
@pytest.mark.parametrize(("one", "other"), RACES)
def test_each_side_of_a_race_wins(one, other):
    wins = [f"{one} against {other}: {it} won" for it in (one, other)]
    assert unreached("race", wins) == []


def run_python(*arguments, hash_seed):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
    ).stdout


@pytest.mark.slow
def test_a_seed_prints_the_same_history_in_any_process():
    history = simulate(7)
    for hash_seed in "1", "2":
        printed = run_python("-m", "tests.simulation", "--seed", "7", hash_seed=hash_seed)
        assert printed.splitlines() == [*history.lines, f"digest {history.digest}"]


@shares_results
@pytest.mark.slow
def test_a_history_does_not_depend_on_those_before_it():
    code = "from tests.simulation.simulate import simulate\n"
    code += "for seed in reversed(range(20)): print(simulate(seed).digest)"
    digests = play(CHUNKS[0])[2][:20]
    assert run_python("-c", code, hash_seed="3").split() == digests[::-1]


def test_the_standard_library_is_put_back():
    def state():
        return time.time, time.monotonic, os.urandom, os.getpid, threading.Thread, random.getstate()

    before = state()
    simulate(7)
    assert state() == before
