"""A rare prefix is looked for by id, and a common one Run by Run. Both give the same pages."""

import asyncio
from itertools import product

import pytest

from purra.repositories import open_repository
from tests.support import agent_of


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_pages_by_prefix_hold_each_match_once_however_far_back(request, tmp_path, database):
    db = request.getfixturevalue("postgres_dsn") if database == "postgres" else tmp_path / "runs.db"
    ids = [f"{'old' if n < 5 else 'rare' if n % 70 == 0 else 'new'}-{n}" for n in range(300)]
    async with open_repository(db) as runs:
        agents = [agent_of([], name=name, repository=runs) for name in "ab"]
        await asyncio.gather(
            *(agents[n % 2].submit("go", run_id=id, start=False) for n, id in enumerate(ids))
        )
        everything = await runs.list_runs(limit=len(ids))
        for prefix, agent, limit in product(["old", "rare", "new", "no"], [None, "a"], [2, 70]):
            found, after = [], None
            while page := await runs.list_runs(
                prefix=prefix, agent=agent, limit=limit, after=after
            ):
                found, after = found + page, page[-1].run_id
            assert found == [
                info
                for info in everything
                if info.run_id.startswith(prefix) and agent in (None, info.agent)
            ]
