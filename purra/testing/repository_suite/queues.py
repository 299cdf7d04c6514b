"""Sessions with a queue: who holds one, who is parked, and in what order they take their turns."""

import asyncio
from typing import Any, Protocol

import pytest

from purra.repositories import Head, Lease, RunRepository, Summary, SupportsQueues
from purra.testing.repository_suite.leases import assert_fenced, next_ids
from purra.testing.repository_suite.steps import (
    LONG_S,
    WAITING,
    decision,
    new_run,
    owned,
    refused,
    start,
    until,
)
from purra.testing.repository_suite.watching import listening


class Store(RunRepository, SupportsQueues, Protocol):
    pass


async def enter(repository: Store, run_id: str, entry: str = "queue", **more: Any) -> Lease:
    return await start(repository, new_run(run_id, session="chat", entry=entry, **more))


async def park(repository: Store, run_id: str) -> Lease:
    """Add a Run to the queue, and park it. Return the lease that it had."""
    lease = await enter(repository, run_id)
    assert not await repository.join_session(lease, seq=1)
    return lease


async def end(repository: Store, run_id: str, *, whole: bool = False) -> None:
    """End a Run by a host's decision, with its id as its transcript."""
    summary = Summary("completed", b"", run_id.encode(), whole)
    seq = (await repository.head(run_id)).seq
    assert await repository.append(decision(seq, summary, run_id=run_id))


async def holders(repository: Store, **page: Any) -> str:
    """The ids of the Runs that have held the session, the latest first."""
    return "".join(info.run_id for info in await repository.list_holders("chat", **page))


async def queued(repository: Store) -> str:
    """The ids of the Runs in its queue, the next first."""
    ids = [info.run_id for info in await repository.list_queued("chat")]
    assert set(ids) == {info.run_id for info in await repository.list_runs() if info.queued}
    return "".join(ids)


async def _claim(repository: Store, run_id: str) -> Lease:
    lease = await repository.claim(run_id, LONG_S)
    assert lease is not None
    return lease


class Queues:
    async def test_it_says_that_it_keeps_queues(self, repository: Store) -> None:
        assert repository.supports_queues is True

    @pytest.mark.parametrize("entry", ["now", "queue", "later"])
    async def test_a_run_holds_a_free_session(
        self, repository: Store, peer: Store, entry: str
    ) -> None:
        lease = await enter(repository, "a", entry, max_queued=0)
        assert await holders(peer) == ("" if entry == "later" else "a")
        for _ in range(2):
            assert await peer.join_session(lease, seq=1)
        assert (await holders(peer), await queued(peer)) == ("a", "")
        assert await repository.append(owned(lease, 1))

    async def test_a_run_with_no_session_never_waits(self, repository: Store) -> None:
        lease = await start(repository, new_run(entry="later"))
        assert await repository.join_session(lease, seq=1)

    async def test_a_queued_run_keeps_its_lease_until_it_is_parked(
        self, repository: Store, peer: Store
    ) -> None:
        await enter(repository, "a")
        lease = await enter(repository, "b")
        assert ((await peer.head("b")).parked, await queued(peer)) == (False, "b")
        assert await repository.append(owned(lease, 1))
        assert not await repository.join_session(lease, seq=2)
        await assert_fenced(repository, lease)
        with refused("lease_lost"):
            await repository.join_session(lease, seq=2)
        assert await peer.head("b") == Head(2, "running", 0, parked=True)
        assert (await peer.claim("b", LONG_S), await next_ids(peer)) == (None, [])
        assert (await peer.list_runs())[0].wake_at is None
        assert (await holders(peer), await queued(peer)) == ("a", "b")

    async def test_the_end_of_the_holder_frees_only_the_first_in_the_queue(
        self, repository: Store, peer: Store
    ) -> None:
        lease = await enter(repository, "a", "now")
        for run_id in "bc":
            await park(peer, run_id)
        assert await repository.append(owned(lease, 1, summary=WAITING))
        assert await holders(peer) == "a"
        for _ in range(2):  # an ended Run gets another summary when a write is reconciled
            await end(repository, "a")
            assert (await holders(peer), await queued(peer)) == ("ba", "c")
        assert await peer.head("b") == Head(1, "running", 0)
        [lease] = await peer.claim_next("agent", LONG_S, limit=10, skip_configs=())
        assert await peer.join_session(lease, seq=1)
        assert await peer.history("b") == [b"a"]

    @pytest.mark.parametrize("handle", ["repository", "peer"])
    async def test_workers_and_its_listeners_hear_that_a_run_holds_its_session(
        self, repository: Store, peer: Store, handle: str
    ) -> None:
        lease = await enter(repository, "a")
        second = await enter(repository, "b")
        watcher = peer if handle == "peer" else repository
        with listening(watcher, "b") as listener, listening(watcher, None) as worker:
            assert await repository.append(owned(second, 1))
            assert not await repository.join_session(second, seq=2)
            await listener.wait_for(2)
            listener.notices.clear()
            worker.notices.clear()
            assert await repository.append(owned(lease, 1, summary=Summary("failed")))
            await listener.wait_for()
            await worker.wait_for()

    async def test_a_run_that_is_not_parked_keeps_its_lease_as_it_gets_the_session(
        self, repository: Store, peer: Store
    ) -> None:
        await enter(repository, "a")
        lease = await enter(repository, "b")
        await end(peer, "a")
        assert await peer.claim("b", LONG_S) is None
        assert await repository.join_session(lease, seq=1)

    async def test_a_decision_wakes_a_parked_run_which_keeps_its_place(
        self, repository: Store, peer: Store
    ) -> None:
        await enter(repository, "a")
        for run_id in "bc":
            await park(repository, run_id)
        assert await peer.append(decision(1, run_id="b"))
        assert not await repository.join_session(await _claim(repository, "b"), seq=2)
        await end(peer, "a")
        assert await next_ids(repository) == ["b"]

    async def test_it_is_not_parked_past_an_event_that_its_owner_has_not_seen(
        self, repository: Store, peer: Store
    ) -> None:
        await enter(repository, "a")
        lease = await enter(repository, "b")
        assert await peer.append(decision(1, run_id="b"))
        assert not await repository.join_session(lease, seq=1)
        assert await peer.head("b") == Head(2, "running", 0)
        assert (await queued(peer), await next_ids(peer)) == ("b", ["b"])

    @pytest.mark.parametrize("entry", ["queue", "later"])
    async def test_a_run_that_ends_before_its_turn_leaves_no_trace_in_the_session(
        self, repository: Store, peer: Store, entry: str
    ) -> None:
        await enter(repository, "a")
        await enter(repository, "b", entry)
        await end(peer, "b", whole=True)
        with refused("session_busy"):
            await enter(peer, "c", "now")
        await enter(repository, "c", max_queued=1)
        assert (await holders(peer), await queued(peer)) == ("a", "c")
        await end(repository, "a", whole=True)
        await repository.delete("b")
        assert (await holders(peer), await peer.history("c")) == ("ca", [b"a"])

    async def test_a_full_queue_refuses_a_run(self, repository: Store, peer: Store) -> None:
        for run_id in "abc":
            await enter(repository, run_id, max_queued=2)
        with refused("limit_exceeded"):
            await enter(peer, "d", max_queued=2, key="hello")
        assert (await queued(peer), await peer.find_message("chat", "hello")) == ("bc", None)
        await end(repository, "a")
        await enter(peer, "d", max_queued=2)

    async def test_a_run_that_is_outside_keeps_nobody_waiting_and_joins_at_the_back(
        self, repository: Store, peer: Store
    ) -> None:
        late = await enter(repository, "c", "later", max_queued=0)
        await enter(peer, "a", "now")
        await enter(peer, "b")
        assert await queued(peer) == "b"
        assert not await repository.join_session(late, seq=1)
        await enter(peer, "d")
        for run_id in "abc":
            await end(peer, run_id)
        assert await holders(peer) == "dcba"
        assert await peer.history("c") == [b"a", b"b"]
        assert await peer.history("d") == [b"a", b"b", b"c"]
        assert await holders(peer, limit=2, after="d") == "cb"
        with refused("unknown_run"):
            await holders(peer, after="nobody")

    @pytest.mark.parametrize("first", ["now", "queue", "later"])
    @pytest.mark.parametrize("second", ["now", "queue", "later"])
    async def test_every_entry_must_have_the_binding(
        self, repository: Store, peer: Store, first: str, second: str
    ) -> None:
        await enter(repository, "a", first, key="hello")
        for key in None, "hello":  # another tenant must not learn which keys the session has seen
            with refused("session_conflict"):
                await enter(peer, "b", second, binding="other", key=key)

    async def test_a_deleted_run_stays_out_of_the_history_of_those_that_held_it_later(
        self, repository: Store, peer: Store
    ) -> None:
        late = await enter(repository, "b", "later")
        await enter(repository, "a")
        await end(repository, "a")
        assert await repository.join_session(late, seq=1)
        await end(repository, "b", whole=True)
        await repository.delete("a")
        await enter(peer, "c", "now")
        assert await holders(peer) == "cb"
        assert await peer.history("c") == [b""]

    async def test_racing_runs_hold_the_session_one_at_a_time(
        self, repository: Store, peer: Store
    ) -> None:
        async def take_turn(handle: Store, run_id: str, entry: str) -> None:
            lease = await enter(handle, run_id, entry)
            if not await handle.join_session(lease, seq=1):
                lease = await claim_when_free(handle, run_id)
                assert await handle.join_session(lease, seq=1)
            seen[run_id] = b"".join(await handle.history(run_id)).decode()
            summary = Summary("completed", b"", run_id.encode())
            assert await handle.append(owned(lease, 1, summary=summary))

        async def claim_when_free(handle: Store, run_id: str) -> Lease:
            async def is_free() -> bool:
                return not (await handle.head(run_id)).parked

            await until("its turn", is_free)
            return await _claim(handle, run_id)

        seen: dict[str, str] = {}
        handles, entries = [repository, peer] * 6, ["queue", "queue", "later"] * 4
        await asyncio.gather(*map(take_turn, handles, "abcdefghijkl", entries))
        order = (await holders(peer))[::-1]
        assert seen == {run_id: order[:n] for n, run_id in enumerate(order)}

    async def test_a_run_that_races_the_end_of_the_holder_is_not_left_parked(
        self, repository: Store, peer: Store
    ) -> None:
        async def race(session: str, order: int) -> None:
            await start(repository, new_run(f"{session} 1", session=session))
            lease = await start(peer, new_run(f"{session} 2", session=session, entry="later"))
            ending = decision(1, Summary("completed"), run_id=f"{session} 1")
            await asyncio.gather(
                *[repository.append(ending), peer.join_session(lease, seq=1)][::order]
            )
            [info] = await peer.list_holders(session, limit=1)
            assert (info.run_id, (await peer.head(info.run_id)).parked) == (lease.run_id, False)

        await asyncio.gather(*(race(f"chat {n}", (-1) ** n) for n in range(20)))
