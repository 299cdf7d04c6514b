"""benchmarks/streams.py still runs, and a stream holds no database connection."""

import pytest

from benchmarks import streams

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("database", "most"), [("sqlite", 3), ("postgres", 12)])
async def test_sixty_streams_share_a_few_connections(request, tmp_path, database, most):
    location = str(tmp_path / "db")
    if database == "postgres":
        location = request.getfixturevalue("postgres_store")
    figures = await streams.measure(location, 60, 0.01)
    assert 0 < figures["database connections"] <= most
