"""benchmarks/workflows.py still runs on Purra, at a tiny size. Each workload checks its result."""

import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.measure_steps import Connections
from benchmarks.workflows import COLUMNS, FORMS, STEPS, Samples, targets
from tests import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads its hardware from /proc")
@pytest.mark.slow
def test_a_read_takes_one_commit_and_a_write_two() -> None:
    command = [sys.executable, "-m", "benchmarks.workflows", "--purra-only", "--small"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| Purra, ")]
    assert [float(row[2]) for row in rows] == [1, 1, 2]


def test_a_target_is_set_against_the_fastest_form_of_the_peer() -> None:
    times: list[list[float]] = [[1, 9, 2], [3], [50], [60], [7], [8], []]
    samples: Samples = {
        form: defaultdict(list, dict.fromkeys(COLUMNS, values))
        for form, values in zip(FORMS, times, strict=True)
    }
    assert targets(samples, STEPS)[0][1:] == ["3.50, met", "2.33, **missed**"]


@pytest.mark.parametrize("setting", ["synchronous = NORMAL", "journal_mode = DELETE"])
def test_a_connection_with_another_setting_is_refused(tmp_path: Path, setting: str) -> None:
    connect = Connections()
    with closing(connect(tmp_path / "runs.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        connect.check_settings()
        db.execute(f"PRAGMA {setting}")
        with pytest.raises(AssertionError, match="synchronous=FULL"):
            connect.check_settings()
