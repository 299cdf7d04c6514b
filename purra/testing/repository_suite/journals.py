"""Creating a journal, conditional appends, and reading it back."""

import asyncio

import pytest

from purra.core.values.errors import PurraError
from purra.repositories import RunRepository, Segment, Summary
from purra.testing.repository_suite.steps import (
    COMPLETED,
    LONG_S,
    PATIENCE_S,
    RUNNING,
    WAITING,
    decision,
    journal,
    new_run,
    owned,
    refused,
    start,
    store,
)

_BYTES = {
    "empty": b"",
    "nul": b"\0a\0",
    "every byte": bytes(range(256)),
    "not utf-8": b"\xff\xfe\xed\xa0\x80",
    "large": bytes(range(251)) * 12_000,
}


class Journals:
    async def test_create_stores_the_first_events(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository, new_run(count=2))
        assert (lease.run_id, lease.config) == ("run", "config")
        assert await peer.read("run", 0) == [Segment(1, 2, b"first")]
        head = await peer.head("run")
        assert (head.seq, head.status) == (2, "running")

    async def test_create_leaves_a_taken_id_alone(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        assert await peer.create(new_run(agent="other", data=b"second")) is None
        assert await journal(peer) == [Segment(1, 1, b"first")]
        assert await repository.append(owned(lease, 1))

    async def test_one_of_racing_creates_wins(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        handles = [repository, peer] * 4
        leases = await asyncio.gather(
            *(h.create(new_run(data=b"%d" % n)) for n, h in enumerate(handles))
        )
        winners = [b"%d" % n for n, lease in enumerate(leases) if lease]
        assert [segment.data for segment in await journal(peer)] == winners

    @pytest.mark.parametrize("run_id", ["absent", "RUN", "run ", "", "run\0", "\ud800"], ids=ascii)
    async def test_an_unknown_run_is_named_as_such(
        self, repository: RunRepository, run_id: str
    ) -> None:
        await start(repository, new_run(lease_s=None))
        for method in repository.head, repository.history, repository.delete:
            with refused("unknown_run"):
                await method(run_id)
        with refused("unknown_run"):
            await repository.append(decision(1, run_id=run_id))
        assert await repository.read(run_id, 0) == []
        assert await repository.claim(run_id, LONG_S) is None

    async def test_appends_are_numbered_without_gaps(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        assert await repository.append(owned(lease, 1, b"a", count=3)) is True
        assert await repository.append(owned(lease, 4, b"b")) is True
        assert (await journal(peer))[1:] == [Segment(2, 4, b"a"), Segment(5, 5, b"b")]
        assert (await peer.head("run")).seq == 5

    @pytest.mark.parametrize("after", [0, 1, 3])
    async def test_an_owner_appends_only_at_the_end(
        self, repository: RunRepository, after: int
    ) -> None:
        lease = await start(repository, new_run(count=2))
        assert await repository.append(owned(lease, after, summary=COMPLETED)) is False
        assert await journal(repository) == [Segment(1, 2, b"first")]
        assert (await repository.head("run")).status == "running"
        assert await repository.append(owned(lease, 2))

    async def test_one_of_racing_appends_wins(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        handles = [repository, peer] * 4
        done = await asyncio.gather(
            *(h.append(owned(lease, 1, b"%d" % n)) for n, h in enumerate(handles))
        )
        assert sum(done) == 1
        assert (await journal(peer))[1:] == [Segment(2, 2, b"%d" % done.index(True))]

    async def test_a_decision_goes_after_commits_without_a_summary(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        assert await repository.append(owned(lease, 1, count=3))
        assert await peer.append(decision(1))
        assert (await journal(repository))[-1] == Segment(5, 5, b"decided")

    async def test_a_summary_makes_an_earlier_decision_stale(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await store(repository, new_run(), RUNNING)
        assert await repository.append(owned(lease, 2))
        assert await peer.append(decision(1, COMPLETED)) is False
        assert (await peer.head("run")).status == "running"
        assert await peer.append(decision(2))

    async def test_a_decision_from_past_the_end_is_stale(self, repository: RunRepository) -> None:
        await start(repository)
        assert await repository.append(decision(2)) is False

    async def test_a_decision_makes_the_owner_stale_but_leaves_its_lease(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        assert await peer.append(decision(1))
        assert await repository.append(owned(lease, 1, summary=WAITING)) is False
        assert await peer.claim("run", LONG_S) is None
        assert await repository.append(owned(lease, 2))

    async def test_one_of_racing_decisions_wins(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await store(repository, new_run(), WAITING)
        done = await asyncio.gather(*(h.append(decision(2)) for h in [repository, peer] * 4))
        assert sum(done) == 1
        assert (await peer.head("run")).seq == 3

    async def test_a_refusal_spares_the_commits_beside_it(self, repository: RunRepository) -> None:
        a, b = await start(repository, new_run("a")), await start(repository, new_run("b"))
        commits = owned(a, 1), decision(1, run_id="absent"), owned(a, 9), owned(b, 1)
        first, unknown, stale, last = await asyncio.gather(
            *map(repository.append, commits), return_exceptions=True
        )
        assert (first, stale, last) == (True, False, True)
        assert isinstance(unknown, PurraError)
        assert [(await repository.head(run_id)).seq for run_id in "ab"] == [2, 2]

    async def test_journals_written_side_by_side_stay_apart(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        async def write(handle: RunRepository, run_id: str) -> None:
            lease = await start(handle, new_run(run_id, data=f"{run_id}0".encode()))
            for n in range(1, 6):
                assert await handle.append(owned(lease, n, f"{run_id}{n}".encode()))

        await asyncio.gather(*map(write, [repository, peer] * 4, "abcdefgh"))
        for run_id in "abcdefgh":
            stored = [segment.data.decode() for segment in await journal(peer, run_id)]
            assert stored == [f"{run_id}{n}" for n in range(6)]

    async def test_read_starts_with_the_whole_segment_past_the_cursor(
        self, repository: RunRepository
    ) -> None:
        lease = await start(repository)
        assert await repository.append(owned(lease, 1, count=3))
        for after in 1, 2, 3:
            assert await repository.read("run", after) == [Segment(2, 4, b"owned")]
        for after in 4, 5, 2**70:
            assert await repository.read("run", after) == []

    async def test_a_long_journal_comes_in_pages(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository)
        written = [bytes([n]) * 2**20 for n in range(12)]
        for after, data in enumerate(written, 1):
            assert await repository.append(owned(lease, after, data))
        assert 0 < len(await peer.read("run", 1)) < len(written)
        intact = [segment.data for segment in (await journal(peer))[1:]] == written
        assert intact

    @pytest.mark.parametrize("data", _BYTES.values(), ids=list(_BYTES))
    async def test_any_bytes_make_the_round_trip(
        self, repository: RunRepository, peer: RunRepository, data: bytes
    ) -> None:
        lease = await start(repository, new_run(session="chat", data=data))
        ending = Summary("completed", transcript=data)
        assert await repository.append(owned(lease, 1, data, summary=ending))
        await start(repository, new_run("next", session="chat"))
        stored = [segment.data for segment in await journal(peer)] + await peer.history("next")
        assert stored == [data] * 3
        assert {type(item) for item in stored} == {bytes}

    @pytest.mark.parametrize(
        "name", ["007", "a'b\"c;--", "%_\\", " 订单 🧾 ", "🧾" * 200], ids=range(5)
    )
    async def test_any_name_makes_the_round_trip(
        self, repository: RunRepository, peer: RunRepository, name: str
    ) -> None:
        await start(repository, new_run(name, agent=name, config=name, session=name, lease_s=None))
        (info,) = await peer.list_runs(agent=name, session=name, prefix=name)
        assert (info.run_id, info.agent, info.session) == (name, name, name)
        assert await peer.claim_next(name, LONG_S, limit=1, skip_configs=[name]) == []
        (lease,) = await peer.claim_next(name, LONG_S, limit=1, skip_configs=[])
        assert (lease.run_id, lease.config) == (name, name)

    @pytest.mark.parametrize("steps", [0, 1, 2, 3, 5, 20])
    async def test_a_cancelled_append_is_whole_or_absent(
        self, repository: RunRepository, peer: RunRepository, steps: int
    ) -> None:
        lease, other = await start(repository), await start(repository, new_run("other"))
        commit = owned(lease, 1, count=2, summary=COMPLETED)
        cancelled = asyncio.create_task(repository.append(commit))
        beside = asyncio.create_task(repository.append(owned(other, 1)))
        for _ in range(steps):
            await asyncio.sleep(0)
        pending = cancelled.cancel()
        async with asyncio.timeout(PATIENCE_S):
            await asyncio.wait([cancelled])
            assert cancelled.cancelled() == pending
            assert await beside
            # Whichever of the two comes first makes the other stale. No lock is left held.
            undone = await peer.append(decision(1))
        head = await peer.head("run")
        assert (head.seq, head.status) == ((2, "running") if undone else (3, "completed"))
        assert (await journal(peer))[-1].last == head.seq

    async def test_cancelled_reads_leave_the_repository_usable(
        self, repository: RunRepository
    ) -> None:
        await start(repository)
        for steps in range(6):
            reading = asyncio.create_task(repository.read("run", 0))
            for _ in range(steps):
                await asyncio.sleep(0)
            reading.cancel()
            async with asyncio.timeout(PATIENCE_S):
                await asyncio.wait([reading])
                assert await repository.append(decision(steps + 1))
                assert (await repository.head("run")).seq == steps + 2
