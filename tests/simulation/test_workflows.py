from collections import Counter
from functools import cache

import pytest

from purra.core.journal import workflow_events
from purra.core.journal.events import KINDS
from tests.simulation.faults import FAULTS
from tests.simulation.simulate import simulate
from tests.simulation.test_simulation import run_python

# The last seed reaches the rarest path.
CHUNKS = [range(50), (*range(50, 200), 218)]
# These tests share the results that `play` caches, so xdist must give them to one process.
shares_results = pytest.mark.xdist_group("simulation of workflows")

CODES = "tool_error tool_crashed timeout rejected denied interrupted child_failed undo_failed"
PATHS = {
    "workflow": [
        *(kind for it, kind in KINDS.items() if it.__module__ == workflow_events.__name__),
        *(f"given {code}" for code in CODES.split()),
        "step.started",
        "step.completed",
        "step.failed",
        "run.woken",
        "given a read early",
        "given a read that was lost",
        "canceled call was withdrawn",
        "canceled call went on",
        "wrote at a later try",
        "a fallback wrote",
        "a step failed again in a retry",
        "completed after it was blocked",
        "went on under a change that fits",
        "flow.undo: undid writes",
        "flow.undo: undo_failed",
    ],
    "outcome": [
        *(
            f"host's {it}"
            for it in ("approve", "reject", "answer", "resolve", "reconcile", "cancel")
        ),
        *(f"host's retry: {it}" for it in ("accepted", "already_undone", "workflow_changed")),
        *(f"ended: {it}" for it in ("workflow_failed", "budget_exceeded", "deadline_exceeded")),
        "host's retry: retry_unsafe",
        "retry of a retry",
        "takeover",
        "rescued",
        "ran as amended",
        "got an earlier write's result",
    ],
    "undo": ["completed", "of a sub-agent's write", "listed what an earlier one undid"],
    "fault": [*(it for it in FAULTS if "jump" not in it), "clock forward", "store clock forward"],
}


@cache
def play(seeds):
    return [simulate(seed, workflows=True) for seed in seeds]


@shares_results
@pytest.mark.parametrize(
    "seeds", [CHUNKS[0], pytest.param(CHUNKS[1], marks=pytest.mark.slow)], ids=len
)
def test_every_check_holds(seeds):
    failures = {it.seed: it.failures for it in play(seeds) if it.failures}
    assert failures == {}, "See one with: python -m tests.simulation --workflows --seed N"


@shares_results
@pytest.mark.slow
@pytest.mark.parametrize("group", PATHS)
def test_each_event_path_and_fault_is_reached(group):
    totals = sum((it.totals for seeds in CHUNKS for it in play(seeds)), Counter())
    assert [name for name in PATHS[group] if not totals[group, name]] == []


@shares_results
@pytest.mark.slow
def test_a_history_is_the_same_in_any_process():
    """A set of tasks, as in a `TaskGroup`, must have the same order in each."""
    code = "from tests.simulation.simulate import simulate\n"
    code += "for seed in reversed(range(20)): print(simulate(seed, workflows=True).digest)"
    digests = [it.digest for it in play(CHUNKS[0])[:20]]
    assert run_python("-c", code, hash_seed="3").split() == digests[::-1]
