"""benchmarks/pruning.py still runs, at a tiny size. It checks each count."""

from benchmarks import pruning


async def test_it_measures_each_step(tmp_path):
    columns = await pruning.measure(str(tmp_path / "runs.db"), runs=10, megabytes=1)
    assert [len(it) for it in columns.values()] == [5, 5]
