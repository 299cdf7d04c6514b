"""benchmarks/listings.py still runs on today's tables. It checks each page that it times."""

import pytest

from benchmarks import fleet, listings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("database", "columns"), [("sqlite", 1), ("postgres", 4)])
def test_a_tiny_run_gives_every_figure(request, capsys, monkeypatch, database, columns):
    if database == "postgres":
        request.getfixturevalue("postgres")  # skips where it is not installed
    # tests/repositories/test_paging.py asks the other questions.
    monkeypatch.setattr(fleet, "questions", lambda members: {"all": fleet.Question("pending", {})})
    listings.main([database, "--small=2000", "--large=2000", "--repeats=1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows] == ["all", *fleet.SEARCHES]
    assert {len(row) for row in rows} == {2 + columns}


def test_only_a_ratio_above_the_target_is_a_miss():
    assert listings.cell(0.5, 1.0) == "0.50, 1.00: 2.00"
    assert listings.cell(0.5, 1.1) == "0.50, 1.10: 2.20 **missed**"
