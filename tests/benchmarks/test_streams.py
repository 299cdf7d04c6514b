"""benchmarks/streams.py still runs, and a stream holds no database connection."""

import asyncio

import pytest

from benchmarks import streams

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("database", "most"), [("sqlite", 3), ("postgres", 6)])
def test_sixty_streams_share_a_few_connections(request, tmp_path, database, most):
    location = str(tmp_path / "db")
    if database == "postgres":
        location = request.getfixturevalue("postgres_dsn")
    figures = asyncio.run(streams.measure(location, 60, 0.01))
    assert 0 < figures["database connections"] <= most
