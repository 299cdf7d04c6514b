"""The benchmark still runs on Purra and the floor. Each workload checks its own result."""

import subprocess
import sys

import pytest

from benchmarks.report import verdict
from benchmarks.workloads import WORKLOADS, Target
from tests import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads its memory from /proc")
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.slow
def test_a_small_workload_gives_right_results_and_a_row_for_each_system(name):
    command = [sys.executable, "-m", "benchmarks", "--purra-only", "--small", "--only", name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    rows = {line.strip("| ").split(" | ")[0] for line in done.stdout.splitlines()}
    cells = {cell.name for cell in WORKLOADS[name].cells}
    assert rows & cells == {it for it in cells if it.startswith(("Purra", "Floor"))}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Target("", "s", ("slow", "quick"), "ours", at_least=3), ["3.00", "met"]),
        (Target("", "s", ("slow", "quick"), "ours", at_least=4), ["3.00", "missed"]),
        (Target("", "s", ("ours",), None, at_most=1.3), ["2.00", "missed"]),
        (Target("", "s", ("slow", "absent"), "ours", at_least=3), ["", "not measured"]),
    ],
)
def test_a_target_sets_the_best_peer_against_our_median(target, expected):
    samples = {"ours": [{"s": 1}, {"s": 9}, {"s": 2}], "quick": [{"s": 6}], "slow": [{"s": 60}]}
    assert verdict(target, samples)[2:] == expected


@pytest.mark.slow
def test_the_other_costs_are_measured():
    command = [sys.executable, "-m", "benchmarks.costs", "--small"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert "| 1 x 5 turns, commits slowed by 0.0 ms | 2.600 transactions a turn" in printed


@pytest.mark.slow
def test_the_costs_that_grow_are_measured():
    command = [sys.executable, "-m", "benchmarks.growth", "--small"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert len(printed.splitlines()) == 2 + 7
