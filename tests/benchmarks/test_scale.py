"""benchmarks/scale.py still runs on today's tables. It checks its own copies of Runs."""

import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_tiny_run_gives_every_figure(request, database):
    if database == "postgres":
        request.getfixturevalue("postgres")  # skips where it is not installed
    # No step fits in this time, as can happen with any short time on a busy machine.
    command = [sys.executable, "-m", "benchmarks.scale", database, "--ended=1000", "--seconds=1e-9"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()]
    figures = {name: cells for name, *cells in rows}
    for name in "claim a Run, ms", "`pending()`, all of it, ms", "bare commits a second":
        assert min(float(cell.replace(",", "")) for cell in figures[name]) > 0
