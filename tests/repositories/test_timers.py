"""What our stores do for sleeping and blocked Runs, beyond what the suites ask of any store."""

import time
from types import SimpleNamespace

import pytest

from purra import PostgresRepository
from purra.repositories import Commit, Head, Summary, open_repository
from purra.testing.repository_suite.leases import next_ids
from purra.testing.repository_suite.steps import LONG_S, decision, new_run, owned, start
from purra.testing.repository_suite.timers import start_asleep
from purra.testing.repository_suite.watching import listening


async def test_a_late_report_with_no_summary_wakes_a_run(repository):
    await start_asleep(repository)
    assert await repository.append(Commit("run", 1, 1, b"reported", None, None))
    assert await repository.head("run") == Head(2, "running", 0)


async def test_a_runs_watchers_hear_that_it_sleeps(repository):
    lease = await start(repository)
    with listening(repository) as watcher:
        assert await repository.put_to_sleep(lease, seq=1, until=time.time() + LONG_S)
        await watcher.wait_for(2)


async def test_other_processes_workers_are_not_woken_for_a_sleep(postgres_store):
    async with open_repository(postgres_store) as one, open_repository(postgres_store) as other:
        lease = await start(one)
        with listening(other, None) as worker, listening(other) as watcher:
            await worker.wait_for()  # it has caught up, and listens
            worker.notices.clear()
            assert await one.put_to_sleep(lease, seq=1, until=time.time() + LONG_S)
            await watcher.wait_for(2)
            assert worker.notices == []


async def test_a_due_time_past_the_calendar_breaks_no_listing(repository):
    await start_asleep(repository, 1e18)
    assert (await repository.list_runs())[0].wake_at.year == 9999


async def test_a_sleep_is_as_long_when_the_databases_clock_differs(postgres_store, monkeypatch):
    ours = time.time() - 86400
    clock = SimpleNamespace(time=lambda: ours)
    monkeypatch.setattr("purra.repositories.postgres.writer.time", clock)
    async with PostgresRepository(postgres_store) as repository:
        await repository.put_to_sleep(await start(repository), seq=1, until=ours + LONG_S)
        assert LONG_S / 2 < (await repository.head("run")).wake_in_s <= LONG_S
        assert (await repository.list_runs())[0].wake_at.timestamp() == pytest.approx(
            ours + LONG_S, abs=1e-5
        )


@pytest.mark.parametrize("reason", ["The model changed.", "", "\0 \ud83c 已"])
async def test_a_run_is_listed_as_blocked_until_a_summary_says_otherwise(repository, reason):
    lease = await start(repository)
    listed = []
    for after, summary in enumerate(
        [Summary("running", blocked=reason), None, Summary("running")], 1
    ):
        assert await repository.append(owned(lease, after, summary=summary))
        listed += [info.blocked for info in await repository.list_runs()]
    assert listed == [reason, reason, None]


async def test_a_summary_replaces_the_config_for_good(repository):
    await start(repository, new_run(config="old", lease_s=None))
    assert await repository.append(decision(1, Summary("running", config="new")))
    assert not await repository.append(decision(1, Summary("running", config="stale")))
    assert await repository.append(decision(2))
    assert await next_ids(repository, 1, "new") == []
    [lease] = await repository.claim_next("agent", LONG_S, limit=1, skip_configs=["old"])
    await repository.release(lease)
    assert (lease.config, (await repository.claim("run", LONG_S)).config) == ("new", "new")
