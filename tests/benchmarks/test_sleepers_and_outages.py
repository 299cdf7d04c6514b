"""benchmarks/sleepers.py and outages.py still run, at a tiny size."""

import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow


def figures_of(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()]
    return {name: [float(it.replace(",", "")) for it in cells] for name, *cells in rows[2:]}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_sleepers_hold_no_task(request, database):
    if database == "postgres":
        request.getfixturevalue("postgres")  # skips where it is not installed
    figures = figures_of("sleepers", database, "--asleep=100", "--due=2", "--seconds=0.1")
    assert max(figures["worker's asyncio tasks"]) < 20
    assert min(figures["from due to the model's call, worst, s"]) > 0


def test_no_run_fails_in_an_outage():
    figures = figures_of("outages", "503", "refused", "--runs=100", "--seconds=0.3")
    assert figures["Runs that failed"] == figures["writes repeated"] == [0, 0]
    assert min(figures["calls"]) >= 200


def test_no_run_fails_under_a_rate_limit():
    figures = figures_of("outages", "limit", "--limited=3")
    assert figures["Runs that failed"] == [0] * 4 and figures["calls answered"] == [6] * 4
