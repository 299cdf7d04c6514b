"""Pruning a store that release 0.1 wrote."""

from purra.repositories import open_repository
from tests.stored.test_formats import location  # noqa: F401 (a fixture)
from tests.stored.test_migration import db, sql, version  # noqa: F401 (fixtures)


async def test_a_dry_run_migrates_nothing_and_counts_what_then_goes(location, version):  # noqa: F811
    async with open_repository(location, create=False) as repository:
        before = await repository.list_runs()
        count = await repository.prune(older_than_s=0, dry_run=True)
        assert await repository.prune(older_than_s=0, labels={"a": "b"}, dry_run=True) == 0
        assert (version(), await repository.list_runs()) == (1, before)
        assert await repository.prune(older_than_s=0) == count > 0
        after = await repository.list_runs()
    assert (version(), len(after)) == (2, len(before) - count)
    unended = [it for it in before if it.status in ("running", "waiting")]
    assert {it.run_id for it in unended} <= {it.run_id for it in after} != set()
