"""One owner at a time: claims, renewals, and fencing."""

import asyncio

import pytest

from purra.core.values.snapshot import Status
from purra.repositories import Head, Lease, RunRepository, Summary
from purra.testing.repository_suite.steps import (
    BRIEF_S,
    LONG_S,
    WAITING,
    decision,
    lapse,
    new_run,
    owned,
    refused,
    start,
    store,
)


async def assert_fenced(repository: RunRepository, lease: Lease) -> None:
    before = await repository.head(lease.run_id)
    # A stale commit too: its owner must learn that the lease is lost, not try again.
    for after in before.seq, before.seq - 1:
        with refused("lease_lost"):
            await repository.append(owned(lease, after))
    with refused("lease_lost"):
        await repository.renew(lease, LONG_S)
    await repository.release(lease)
    head = await repository.head(lease.run_id)
    assert (head.seq, head.lease_left_s > 0) == (before.seq, before.lease_left_s > 0)


async def next_ids(repository: RunRepository, limit: int = 100, *skip_configs: str) -> list[str]:
    leases = await repository.claim_next("agent", LONG_S, limit=limit, skip_configs=skip_configs)
    return sorted(lease.run_id for lease in leases)


class Leases:
    async def test_a_live_lease_keeps_others_out(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await start(repository)
        assert LONG_S / 2 < (await peer.head("run")).lease_left_s < LONG_S * 2
        assert await peer.claim("run", LONG_S) is None
        assert await next_ids(peer) == []

    async def test_a_run_created_without_a_lease_is_free(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await start(repository, new_run(lease_s=None))
        assert await peer.head("run") == Head(1, "running", 0)
        lease = await peer.claim("run", LONG_S)
        assert lease is not None
        assert (lease.run_id, lease.config) == ("run", "config")
        assert await repository.claim("run", LONG_S) is None
        assert await peer.append(owned(lease, 1))

    async def test_a_takeover_fences_the_old_owner(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        old = await start(repository, new_run(lease_s=BRIEF_S))
        await lapse(peer)
        new = await peer.claim("run", LONG_S)
        assert new is not None
        await assert_fenced(repository, old)
        assert await peer.append(owned(new, 1))

    async def test_a_lapsed_lease_holds_until_another_claims(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository, new_run(lease_s=BRIEF_S))
        await lapse(peer)
        assert await repository.append(owned(lease, 1))
        await repository.renew(lease, LONG_S)
        assert await peer.claim("run", LONG_S) is None

    async def test_renew_counts_from_now(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await repository.renew(await start(repository), BRIEF_S)
        await lapse(peer)
        assert await next_ids(peer) == ["run"]

    async def test_release_frees_the_run_and_fences_its_owner(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        await repository.release(lease)
        assert await peer.head("run") == Head(1, "running", 0)
        await assert_fenced(repository, lease)
        assert await peer.claim("run", LONG_S)

    @pytest.mark.parametrize("status", ["waiting", "completed", "failed", "canceled"])
    @pytest.mark.parametrize("by", ["owner", "host"])
    async def test_a_run_that_stops_running_has_no_owner(
        self, repository: RunRepository, peer: RunRepository, status: Status, by: str
    ) -> None:
        lease, summary = await start(repository), Summary(status)
        commit = owned(lease, 1, summary=summary) if by == "owner" else decision(1, summary)
        assert await repository.append(commit)
        assert await peer.head("run") == Head(2, status, 0)
        await assert_fenced(repository, lease)
        assert await peer.claim("run", LONG_S) is None
        assert await next_ids(peer) == []

    async def test_a_decision_frees_a_waiting_run(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        old = await store(repository, new_run(), WAITING)
        assert await peer.append(decision(2))
        await assert_fenced(repository, old)
        assert await next_ids(repository) == ["run"]

    async def test_no_token_comes_twice(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        leases = [await start(repository)]
        for handle in [peer, repository] * 3:
            await handle.release(leases[-1])
            lease = await handle.claim("run", LONG_S)
            assert lease is not None
            leases.append(lease)
        assert len({lease.token for lease in leases}) == len(leases)

    async def test_an_owner_of_a_deleted_run_has_no_hold_on_its_namesake(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        old = await start(repository)
        assert await peer.append(decision(1, Summary("canceled")))
        await peer.delete("run")
        with refused("lease_lost"):
            await repository.renew(old, LONG_S)
        await repository.release(old)
        await start(peer)
        await assert_fenced(repository, old)

    async def test_one_of_racing_claims_wins(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await start(repository, new_run(lease_s=None))
        leases = await asyncio.gather(*(h.claim("run", LONG_S) for h in [repository, peer] * 4))
        winners = [lease for lease in leases if lease]
        assert len(winners) == 1
        assert await repository.append(owned(winners[0], 1))

    async def test_claim_next_takes_only_what_this_agent_can_drive(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await start(repository, new_run("free", lease_s=None))
        await start(repository, new_run("owned"))
        await start(repository, new_run("foreign", agent="other", lease_s=None))
        await start(repository, new_run("older", config="old", lease_s=None))
        (lease,) = await peer.claim_next("agent", LONG_S, limit=9, skip_configs={"old", "x"})
        assert (lease.run_id, lease.config) == ("free", "config")
        assert await peer.append(owned(lease, 1))
        assert await next_ids(repository) == ["older"]

    async def test_skipped_runs_do_not_use_up_the_limit(self, repository: RunRepository) -> None:
        await start(repository, new_run("skipped", config="old", lease_s=None))
        await start(repository, new_run("wanted", lease_s=None))
        assert await next_ids(repository, 1, "old") == ["wanted"]

    async def test_claim_next_takes_those_left_longest(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        leases = {run_id: await start(repository, new_run(run_id)) for run_id in "abc"}
        for run_id in "cab":
            await repository.renew(leases[run_id], BRIEF_S)
            await lapse(repository, run_id)
        assert await next_ids(peer, 1) == ["c"]
        assert await next_ids(peer, 1) == ["a"]
        assert await next_ids(peer, 2) == ["b"]

    async def test_racing_workers_share_the_runs_out(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        run_ids = [f"run-{n:02}" for n in range(20)]
        await asyncio.gather(*(start(repository, new_run(id, lease_s=None)) for id in run_ids))

        async def work(handle: RunRepository) -> list[str]:
            taken: list[str] = []
            while len(taken) <= len(run_ids) and (batch := await next_ids(handle, 3)):
                assert len(batch) <= 3
                taken += batch
            return taken

        shares = await asyncio.gather(*map(work, [repository, peer] * 2))
        assert sorted(run_id for share in shares for run_id in share) == run_ids
