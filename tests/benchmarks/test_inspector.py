"""benchmarks/inspector.py still runs on today's pages. It checks each page that it times."""

import pytest

from benchmarks import inspector

pytestmark = pytest.mark.slow


def test_a_tiny_run_gives_every_figure(capsys, monkeypatch):
    monkeypatch.setattr(inspector.shutil, "which", lambda name: None)  # tests/inspector draws them
    inspector.main(["sqlite", "--runs=4000", "--events=50", "--repeats=1"])
    *table, _, totals = capsys.readouterr().out.splitlines()
    assert len(table[4:]) == 12 and all(row.count(" | ") == 1 for row in table[4:])
    assert "the totals of all Runs take" in totals
