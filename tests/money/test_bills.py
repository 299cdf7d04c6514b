"""The provider's own bill judges `max_cost`: see `trees.py` and `english.py`."""

from fractions import Fraction

import pytest

from tests.money import english, trees

pytestmark = pytest.mark.slow


def test_no_bill_passes_max_cost_and_an_undisturbed_one_is_the_runs_cost():
    summary = trees.play(range(200))
    assert not summary.faults, [(seed, trace) for seed, _, trace in summary.faults[:3]]
    wanted = [
        *trees.FEATURES.values(),
        *("stopped for money", "that crashed", "canceled", "after a deletion"),
        *("that crossed a tier", "that read a cache", "within 1% of the ceiling"),
        *("with nested sub-agents", "whose bill had to equal usage.cost"),
    ]
    assert [name for name in wanted if not summary.counts[f"Runs {name}"]] == []


@pytest.mark.parametrize(
    ("tariff", "max_cost", "least_turns"),
    [("one price", "0.25", 10), ("a tier", "3", 40), ("caching and a tier", "2.50", 100)],
)
async def test_a_long_run_in_english_spends_most_of_its_ceiling(tariff, max_cost, least_turns):
    bill = await english.spend(english.TARIFFS[tariff], max_cost, seed=1)
    assert len(bill) >= least_turns
    assert english.total(bill) >= Fraction(max_cost) * 4 / 5
