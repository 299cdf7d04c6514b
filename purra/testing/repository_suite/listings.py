"""The methods for hosts: `list_runs`, `pending` and `delete`."""

import asyncio
from datetime import timedelta
from typing import Any

import pytest

from purra.core.values.jsontext import encode
from purra.core.values.pending import Pending
from purra.core.values.snapshot import Status
from purra.repositories import RunRepository, Segment, Summary
from purra.testing.repository_suite.steps import (
    COMPLETED,
    WAITING,
    decision,
    journal,
    new_run,
    owned,
    refused,
    start,
    store,
)


async def _ids(repository: RunRepository, **filters: Any) -> list[str]:
    return [info.run_id for info in await repository.list_runs(**filters)]


def _pending_items(run_id: str, *call_ids: str) -> list[Pending]:
    return [
        Pending(
            run_id=run_id, kind="approval", call_id=id, tool="pay", arguments={"to": "\0\ud800"}
        )
        for id in call_ids
    ]


class Listings:
    async def test_a_new_store_is_empty(self, repository: RunRepository) -> None:
        assert await repository.list_runs() == []
        assert await repository.pending() == []

    async def test_a_listing_describes_the_run(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        lease = await start(repository, new_run(session="chat"))
        (before,) = await peer.list_runs()
        assert await repository.append(owned(lease, 1, count=2, summary=WAITING))
        (info,) = await peer.list_runs()
        assert (info.run_id, info.agent, info.session) == ("run", "agent", "chat")
        assert (info.status, info.last_seq) == ("waiting", 3)
        assert before.created_at == info.created_at <= before.updated_at <= info.updated_at
        assert info.created_at.utcoffset() == info.updated_at.utcoffset() == timedelta(0)

    async def test_filters_combine(self, repository: RunRepository, peer: RunRepository) -> None:
        await store(repository, new_run("a1", session="chat"), COMPLETED)
        await store(repository, new_run("b1", agent="other"), COMPLETED)
        await store(repository, new_run("a2", session="chat"), WAITING)
        await start(repository, new_run("b2"))
        assert await _ids(peer) == ["b2", "a2", "b1", "a1"]
        assert await _ids(peer, status="completed") == ["b1", "a1"]
        assert await _ids(peer, agent="agent") == ["b2", "a2", "a1"]
        assert await _ids(peer, session="chat") == ["a2", "a1"]
        assert await _ids(peer, prefix="b") == ["b2", "b1"]
        assert await _ids(peer, session="chat", status="completed", limit=1) == ["a1"]
        assert await _ids(peer, prefix="b", agent="other", after="a2") == ["b1"]
        for name in "agent", "session", "prefix":
            for value in "absent", "\0", "\ud800":
                assert await _ids(peer, **{name: value}) == []

    async def test_a_prefix_is_taken_literally(self, repository: RunRepository) -> None:
        for run_id in "a%b", "a_b", "axb", "Axb", "a🧾":
            await start(repository, new_run(run_id))
        assert await _ids(repository, prefix="a%") == ["a%b"]
        assert await _ids(repository, prefix="a_") == ["a_b"]
        assert await _ids(repository, prefix="a") == ["a🧾", "axb", "a_b", "a%b"]
        assert len(await _ids(repository, prefix="")) == 5

    async def test_pages_hold_still_while_runs_come_and_move(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        leases = {run_id: await start(repository, new_run(run_id)) for run_id in "caebd"}
        assert await _ids(peer, limit=2) == ["d", "b"]
        await start(repository, new_run("new"))
        assert await repository.append(owned(leases["c"], 1))
        assert await _ids(peer, limit=2, after="b") == ["e", "a"]
        assert await _ids(peer, limit=2**70, after="a") == ["c"]
        assert await _ids(peer, after="c") == []

    async def test_a_page_holds_a_hundred_by_default(self, repository: RunRepository) -> None:
        await asyncio.gather(*(start(repository, new_run(str(n))) for n in range(101)))
        assert len(await repository.list_runs()) == 100

    async def test_a_bad_listing_is_refused(self, repository: RunRepository) -> None:
        for name, value in ("status", "done"), ("limit", 0), ("limit", -1), ("limit", "5"):
            with refused("invalid_argument"):
                await _ids(repository, **{name: value})
        with refused("unknown_run"):
            await repository.list_runs(after="absent")

    async def test_pending_follows_the_last_summary_oldest_run_first(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        old, young = _pending_items("old", "1", "2"), _pending_items("new", "1")
        lease = await start(repository, new_run("old"))
        await store(repository, new_run("new"), Summary("waiting", encode(young)))
        assert await repository.append(owned(lease, 1, summary=Summary("running", encode(old))))
        assert await repository.append(owned(lease, 2))
        assert await peer.pending() == old + young
        assert await peer.append(decision(3, run_id="old"))
        assert await repository.pending() == young

    async def test_an_unreadable_run_hides_nothing_pending(self, repository: RunRepository) -> None:
        await store(repository, new_run("damaged"), Summary("waiting", b"\xff"))
        await store(repository, new_run(), Summary("waiting", encode(_pending_items("run", "1"))))
        assert await repository.pending() == _pending_items("run", "1")

    async def test_delete_removes_one_run_entirely(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        for run_id in "before", "run", "after":
            await store(repository, new_run(run_id), COMPLETED)
        await repository.delete("run")
        assert await _ids(peer) == ["after", "before"]
        assert await peer.read("run", 0) == []
        with refused("unknown_run"):
            await peer.head("run")
        assert [len(await journal(peer, run_id)) for run_id in ("before", "after")] == [2, 2]

    async def test_a_deleted_id_starts_afresh(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await store(repository, new_run(), COMPLETED)
        await repository.delete("run")
        await start(peer, new_run(data=b"again"))
        assert await journal(repository) == [Segment(1, 1, b"again")]

    @pytest.mark.parametrize("status", ["running", "waiting"])
    async def test_delete_refuses_an_active_run(
        self, repository: RunRepository, status: Status
    ) -> None:
        await store(repository, new_run(), Summary(status))
        with refused("run_active"):
            await repository.delete("run")
        assert len(await journal(repository)) == 2

    async def test_what_is_pending_outlives_its_run_and_blocks_delete(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await store(repository, new_run(), Summary("canceled", encode(_pending_items("run", "1"))))
        assert await peer.pending() == _pending_items("run", "1")
        with refused("outcome_uncertain"):
            await peer.delete("run")
        assert await repository.append(decision(2, Summary("canceled")))
        await peer.delete("run")
        assert await _ids(repository) == []
