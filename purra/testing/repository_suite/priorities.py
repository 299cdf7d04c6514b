"""Priorities: `claim_next` takes the highest first, and among equals the longest without owner."""

import asyncio
from typing import Protocol

from purra.repositories import RunRepository, SupportsPriorities
from purra.testing.repository_suite.leases import next_ids
from purra.testing.repository_suite.steps import LONG_S, WAITING, decision, new_run, start, store

_EXTREME = 2**31 - 1


class Store(RunRepository, SupportsPriorities, Protocol):
    pass


async def _submit(repository: Store, **priorities: int) -> None:
    for run_id, priority in priorities.items():
        await start(repository, new_run(run_id, lease_s=None, priority=priority))
        await asyncio.sleep(0.002)  # so that even a coarse clock tells their ages apart


class Priorities:
    async def test_it_says_that_it_keeps_priorities(self, repository: Store) -> None:
        assert repository.supports_priorities is True

    async def test_a_listing_gives_each_priority(self, repository: Store, peer: Store) -> None:
        await _submit(repository, a=-_EXTREME, b=0, c=_EXTREME)
        assert [it.priority for it in await peer.list_runs()] == [_EXTREME, 0, -_EXTREME]

    async def test_the_highest_priority_comes_first_and_then_the_oldest(
        self, repository: Store, peer: Store
    ) -> None:
        await _submit(repository, g=-_EXTREME, f=-1, d=0, b=7, e=0, c=7, a=_EXTREME)
        assert [await next_ids(peer, 1) for _ in range(8)] == [*map(list, "abcdefg"), []]

    async def test_one_claim_takes_from_several_priorities(
        self, repository: Store, peer: Store
    ) -> None:
        await _submit(repository, e=-2, c=-1, d=-1, b=0, a=1)
        assert await next_ids(peer, 3) == ["a", "b", "c"]
        assert await next_ids(peer, 3) == ["d", "e"]

    async def test_a_higher_run_that_cannot_be_claimed_keeps_no_other_waiting(
        self, repository: Store, peer: Store
    ) -> None:
        await start(repository, new_run("owned", priority=4))
        await store(repository, new_run("waiting", priority=3), WAITING)
        await start(repository, new_run("skipped", config="new", lease_s=None, priority=2))
        await start(repository, new_run("foreign", agent="other", lease_s=None, priority=1))
        await _submit(repository, low=-1)
        assert await next_ids(peer, 1, "new") == ["low"]

    async def test_a_run_keeps_its_priority_through_a_wait_and_a_release(
        self, repository: Store, peer: Store
    ) -> None:
        await _submit(repository, older=0)
        await store(repository, new_run(priority=1), WAITING)
        assert await repository.append(decision(2))
        [lease] = await peer.claim_next("agent", LONG_S, limit=1, skip_configs=())
        assert lease.run_id == "run"
        await peer.release(lease)
        assert await next_ids(repository, 1) == ["run"]

    async def test_racing_workers_take_each_run_once(self, repository: Store, peer: Store) -> None:
        runs = [new_run(f"run {n:02}", lease_s=None, priority=n % 5 - 2) for n in range(20)]
        await asyncio.gather(*map(repository.create, runs))
        claims = await asyncio.gather(*(next_ids(it, 3) for it in [repository, peer] * 3))
        taken = [run_id for claim in (*claims, await next_ids(peer)) for run_id in claim]
        assert sorted(taken) == [run.run_id for run in runs]
