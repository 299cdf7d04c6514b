"""A commit that has to wait for the lock on a row."""

import asyncio

import pytest

from purra import PostgresRepository, Quota
from purra.testing.repository_suite.queues import end, enter, holders, park
from purra.testing.repository_suite.quotas import reserve, settle
from tests.stored.test_migration import somebody_waits_for_a_lock, transaction


async def test_the_session_passes_over_a_queued_run_that_ends_at_that_moment(postgres_store):
    cancel = "UPDATE purra.runs SET status = 'canceled' WHERE run_id = 'b'"
    async with PostgresRepository(postgres_store) as repository:
        await enter(repository, "a")
        for run_id in "bc":
            await park(repository, run_id)
        async with transaction(postgres_store, cancel) as other:
            ending = asyncio.create_task(end(repository, "a"))
            await somebody_waits_for_a_lock(other)
            await other.execute("COMMIT")
        await ending
        assert await holders(repository) == "ca"
        assert not (await repository.head("c")).parked


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
@pytest.mark.parametrize(("table", "key"), [("quotas", "name"), ("reservations", "run_id")])
async def test_the_rows_of_quotas_are_locked_in_order(repository, location, no_counts, table, key):
    names = "lkjihgfedcba"
    await repository.change_quotas(
        [reserve(1, 1, Quota(it, per="day", tokens=1), run_id=it) for it in names]
    )
    rows = f"SELECT {key} FROM purra.{table}"
    async with transaction(location, f"{rows} WHERE {key} = 'f' FOR UPDATE") as other:
        changes = [settle(1, 1, run_id=it) for it in names]
        settling = asyncio.create_task(repository.change_quotas(changes))
        await somebody_waits_for_a_lock(other)
        free = await other.fetch(f"{rows} ORDER BY 1 FOR UPDATE SKIP LOCKED")
        await other.execute("COMMIT")
    await settling
    assert "".join(name for (name,) in free) == "fghijkl"
