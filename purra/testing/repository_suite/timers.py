"""Sleeping Runs: nobody owns or claims one until it is due, or until a decision wakes it.

Also waiting Runs whose items expire.
"""

import asyncio
import time
from datetime import UTC, datetime
from typing import Protocol

import pytest

from purra.core.values.snapshot import Status
from purra.repositories import Head, Lease, RunRepository, Summary, SupportsTimers
from purra.testing.repository_suite.leases import assert_fenced, next_ids
from purra.testing.repository_suite.steps import (
    BRIEF_S,
    LONG_S,
    decision,
    lapse,
    new_run,
    owned,
    refused,
    start,
    store,
    until,
)
from purra.testing.repository_suite.watching import listening


class Store(RunRepository, SupportsTimers, Protocol):
    pass


async def start_asleep(repository: Store, seconds: float = LONG_S) -> Lease:
    """Create a Run and put it to sleep. Return the lease that it had."""
    lease = await start(repository)
    assert await repository.put_to_sleep(lease, seq=1, until=time.time() + seconds)
    return lease


async def _come_due(repository: Store) -> None:
    async def is_due() -> bool:
        return (await repository.head("run")).wake_in_s == 0

    await until("the Run to be due", is_due)


async def _wake_at(repository: Store) -> datetime | None:
    [info] = await repository.list_runs()
    return info.wake_at


async def _assert_owned(repository: Store, lease: Lease) -> None:
    head = await repository.head("run")
    assert (head.lease_left_s > LONG_S / 2, head.wake_in_s) == (True, 0)
    assert await _wake_at(repository) is None
    assert await repository.claim("run", LONG_S) is None
    assert await repository.append(owned(lease, head.seq))


class Timers:
    async def test_it_says_that_it_keeps_timers(self, repository: Store) -> None:
        assert repository.supports_timers is True

    async def test_a_sleeping_run_has_no_owner_and_cannot_be_claimed(
        self, repository: Store, peer: Store
    ) -> None:
        await start_asleep(repository)
        head = await peer.head("run")
        assert (head.seq, head.status, head.lease_left_s) == (1, "running", 0)
        assert LONG_S / 2 < head.wake_in_s < LONG_S * 2
        assert await peer.claim("run", LONG_S) is None
        assert await next_ids(peer) == []

    async def test_a_listing_has_the_due_time_as_it_was_given(
        self, repository: Store, peer: Store
    ) -> None:
        due = datetime(2200, 1, 2, 3, 4, 5, 250_000, UTC)
        lease = await start(repository)
        assert await _wake_at(peer) is None
        assert await repository.put_to_sleep(lease, seq=1, until=due.timestamp())
        for page in await peer.list_runs(status="running"), await peer.list_runs(prefix="r"):
            assert [info.wake_at for info in page] == [due]

    async def test_its_former_owner_is_fenced_and_cannot_wake_it(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start_asleep(repository)
        await assert_fenced(repository, lease)
        with refused("lease_lost"):
            await repository.put_to_sleep(lease, seq=1, until=time.time())
        assert await peer.claim("run", LONG_S) is None

    @pytest.mark.parametrize("seconds", [-LONG_S, BRIEF_S])
    @pytest.mark.parametrize("method", ["claim", "claim_next"])
    async def test_once_due_it_is_claimed_and_sleeps_no_more(
        self, repository: Store, peer: Store, seconds: float, method: str
    ) -> None:
        await start_asleep(repository, seconds)
        await _come_due(peer)
        assert await peer.head("run") == Head(1, "running", 0)
        assert await _wake_at(peer) is not None
        if method == "claim":
            lease = await peer.claim("run", LONG_S)
        else:
            [lease] = await peer.claim_next("agent", LONG_S, limit=10, skip_configs=())
        assert lease is not None
        await _assert_owned(repository, lease)

    async def test_a_decision_wakes_it_and_workers_hear(
        self, repository: Store, peer: Store
    ) -> None:
        await start_asleep(repository)
        with listening(repository, None) as worker:
            assert await peer.append(decision(1))
            await worker.wait_for()
        assert await repository.head("run") == Head(2, "running", 0)
        assert await _wake_at(repository) is None
        assert await next_ids(repository) == ["run"]

    async def test_a_stale_decision_does_not_wake_it(self, repository: Store, peer: Store) -> None:
        lease = await start(repository)
        assert await peer.append(decision(1))
        assert await repository.put_to_sleep(lease, seq=2, until=time.time() + LONG_S)
        assert not await peer.append(decision(1))
        assert await peer.claim("run", LONG_S) is None

    @pytest.mark.parametrize("status", ["waiting", "canceled"])
    async def test_a_decision_that_stops_it_leaves_no_due_time(
        self, repository: Store, peer: Store, status: Status
    ) -> None:
        await start_asleep(repository)
        assert await peer.append(decision(1, Summary(status)))
        assert await repository.head("run") == Head(2, status, 0)
        assert await _wake_at(repository) is None

    async def test_a_decision_leaves_the_lease_of_a_run_that_has_woken(
        self, repository: Store, peer: Store
    ) -> None:
        await start_asleep(repository, -1)
        lease = await repository.claim("run", LONG_S)
        assert lease is not None
        assert await peer.append(decision(1))
        await _assert_owned(peer, lease)

    async def test_it_does_not_sleep_through_an_event_that_its_owner_has_not_seen(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await start(repository)
        assert await peer.append(decision(1))
        assert not await repository.put_to_sleep(lease, seq=1, until=time.time() + LONG_S)
        await _assert_owned(peer, lease)

    async def test_a_decision_that_races_it_is_never_slept_through(
        self, repository: Store, peer: Store
    ) -> None:
        async def race(run_id: str, order: int) -> None:
            lease = await start(repository, new_run(run_id))
            calls = [
                repository.put_to_sleep(lease, seq=1, until=time.time() + LONG_S),
                peer.append(decision(1, run_id=run_id)),
            ]
            asleep, decided = (await asyncio.gather(*calls[::order]))[::order]
            head = await peer.head(run_id)
            assert (decided, head.wake_in_s, head.lease_left_s == 0) == (True, 0, asleep)

        await asyncio.gather(*(race(f"run {n}", (-1) ** n) for n in range(20)))

    async def test_only_the_latest_lease_puts_it_to_sleep(
        self, repository: Store, peer: Store
    ) -> None:
        old = await start(repository, new_run(lease_s=BRIEF_S))
        await lapse(peer)
        new = await peer.claim("run", LONG_S)
        assert new is not None
        # With a stale `seq` too: the caller must learn that the lease is lost, not try again.
        for lease, seq in (old, 1), (old, 0), (Lease("no such Run", new.token, "config"), 1):
            with refused("lease_lost"):
                await repository.put_to_sleep(lease, seq=seq, until=time.time() + LONG_S)
        await _assert_owned(peer, new)

    async def test_it_can_sleep_again(self, repository: Store, peer: Store) -> None:
        await start_asleep(repository, -1)
        lease = await peer.claim("run", LONG_S)
        assert lease is not None
        assert await peer.put_to_sleep(lease, seq=1, until=time.time() + LONG_S)
        assert (await repository.head("run")).wake_in_s > LONG_S / 2
        assert await next_ids(repository) == []

    async def test_waiting_runs_are_listed_when_due_the_earliest_first(
        self, repository: Store, peer: Store
    ) -> None:
        for run_id, due_at in ("c", 3.0), ("a", 1.0), ("d", 3.5), ("b", 2.0), ("never", None):
            await store(repository, new_run(run_id), Summary("waiting", due_at=due_at))
        await store(repository, new_run("foreign", agent="other"), Summary("waiting", due_at=1.0))
        assert await peer.list_due("agent", until=3.0, limit=10) == ["a", "b", "c"]
        assert await peer.list_due("agent", until=9.0, limit=2, skip={"a"}) == ["b", "c"]
        assert await peer.list_due("agent", until=0.5, limit=10) == []
        assert await peer.head("d") == Head(2, "waiting", 0, due_at=3.5)
        assert await next_ids(peer) == []

    @pytest.mark.parametrize(
        "summary", [Summary("waiting", due_at=5.0), Summary("waiting"), Summary("running")]
    )
    async def test_each_summary_replaces_the_due_time(
        self, repository: Store, peer: Store, summary: Summary
    ) -> None:
        await store(repository, new_run(), Summary("waiting", due_at=1.0))
        assert await repository.append(decision(2, summary))
        assert (await peer.head("run")).due_at == summary.due_at
        assert await peer.list_due("agent", until=4.0, limit=10) == []

    async def test_it_still_holds_its_session(self, repository: Store, peer: Store) -> None:
        lease = await start(repository, new_run(session="chat"))
        assert await repository.put_to_sleep(lease, seq=1, until=time.time() + LONG_S)
        with refused("session_busy"):
            await peer.create(new_run("next", session="chat"))
        with refused("run_active"):
            await peer.delete("run")
