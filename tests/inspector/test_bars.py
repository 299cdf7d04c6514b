"""The layout of a timeline keeps its order and its proportions, whatever the steps are."""

import random
from datetime import UTC, datetime
from itertools import combinations

import pytest

from purra.inspector.bars import Row, lay_out
from purra.operations.timeline import Entry


def row(step, start, took):
    at, outcome = datetime.fromtimestamp(start, UTC), None if took is None else "done"
    entry = Entry(seq=1, at=at, step=step, text="", outcome=outcome, duration_s=took)
    return Row(entry, "r", 0, None, 0, None, False)


@pytest.mark.parametrize("seed", range(40))
def test_bars_fit_keep_their_order_and_draw_all_work_to_one_scale(seed):
    rng = random.Random(seed)
    steps, lengths = ["model", "tool", "approval", "child", "answer"], [0, 1, 7, 90_000, None]
    rows = [
        row(rng.choice(steps), rng.randrange(10 ** rng.randrange(6)), rng.choice(lengths))
        for _ in range(rng.randrange(1, 12))
    ]
    bars = lay_out(rows, now=50_000).bars
    assert all(0 <= it.left <= it.left + it.width <= 100.001 for it in bars)
    for one, other in combinations(bars, 2):
        assert (one.left < other.left) == (one.start_s < other.start_s)
    scales = [it.width / it.took_s for it in bars if it.row.lane in ("model", "tool") and it.took_s]
    assert scales == pytest.approx(scales[:1] * len(scales))


def test_a_day_of_waiting_leaves_room_for_a_second_of_work():
    chart = lay_out([row("model", 0, 1), row("approval", 1, 86_400)], now=0)
    assert chart.bars[0].width > 50 and chart.has_shortened_waits and chart.total_s == 86_401
