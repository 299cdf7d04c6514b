"""Sessions: one active Run, one binding, and the history that a Run starts from."""

import asyncio

import pytest

from purra.core.values.errors import PurraError
from purra.core.values.snapshot import Status
from purra.repositories import Lease, RunRepository, Summary
from purra.testing.repository_suite.steps import (
    COMPLETED,
    decision,
    new_run,
    refused,
    start,
    store,
)


async def _store_turn(repository: RunRepository, run_id: str, *, whole: bool = False) -> None:
    ending = Summary("completed", transcript=run_id.encode(), whole=whole)
    await store(repository, new_run(run_id, session="chat"), ending)


class Sessions:
    @pytest.mark.parametrize("status", ["running", "waiting"])
    async def test_a_session_has_one_active_run(
        self, repository: RunRepository, peer: RunRepository, status: Status
    ) -> None:
        await store(repository, new_run(session="chat"), Summary(status))
        with refused("session_busy"):
            await peer.create(new_run("second", session="chat"))
        with refused("unknown_run"):
            await peer.head("second")
        assert await peer.create(new_run("second", session="another"))

    @pytest.mark.parametrize("status", ["completed", "failed", "canceled"])
    async def test_any_ending_frees_the_session(
        self, repository: RunRepository, peer: RunRepository, status: Status
    ) -> None:
        await store(repository, new_run(session="chat"), Summary(status))
        assert await peer.create(new_run("second", session="chat"))

    @pytest.mark.parametrize("status", ["running", "completed"])
    async def test_a_session_keeps_its_binding(
        self, repository: RunRepository, peer: RunRepository, status: Status
    ) -> None:
        await store(repository, new_run(session="chat"), Summary(status))
        with refused("session_conflict"):
            await peer.create(new_run("second", session="chat", binding="another tenant"))
        assert [info.run_id for info in await peer.list_runs()] == ["run"]

    async def test_a_taken_id_comes_before_a_busy_session(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await start(repository, new_run(session="chat"))
        assert await peer.create(new_run(session="chat")) is None

    @pytest.mark.parametrize("begun", [False, True])
    async def test_one_of_racing_runs_gets_the_session(
        self, repository: RunRepository, peer: RunRepository, begun: bool
    ) -> None:
        if begun:
            await _store_turn(repository, "earlier")
        handles = [repository, peer] * 4
        results = await asyncio.gather(
            *(h.create(new_run(f"run-{n}", session="chat")) for n, h in enumerate(handles)),
            return_exceptions=True,
        )
        assert sum(isinstance(result, Lease) for result in results) == 1
        assert [r.code for r in results if isinstance(r, PurraError)] == ["session_busy"] * 7

    async def test_history_is_the_earlier_transcripts_in_order(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await _store_turn(repository, "c")
        await store(repository, new_run("x", session="other"), Summary("failed", transcript=b"x"))
        await store(repository, new_run("silent", session="chat"), COMPLETED)
        await _store_turn(repository, "a")
        await _store_turn(repository, "b")
        assert await peer.history("c") == []
        assert await peer.history("a") == [b"c"]
        assert await peer.history("b") == [b"c", b"a"]

    async def test_history_begins_at_the_last_whole_transcript(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        for run_id in "abcdef":
            await _store_turn(repository, run_id, whole=run_id in "bd")
        assert await peer.history("d") == [b"b", b"c"]
        assert await peer.history("f") == [b"d", b"e"]

    async def test_a_run_with_no_session_has_no_history(self, repository: RunRepository) -> None:
        await store(repository, new_run("earlier"), Summary("completed", transcript=b"earlier"))
        await start(repository)
        assert await repository.history("run") == []

    async def test_a_late_decision_rewrites_the_transcript(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        await _store_turn(repository, "run")
        await start(repository, new_run("next", session="chat"))
        assert await peer.append(decision(2, Summary("completed", transcript=b"reconciled")))
        assert await repository.history("next") == [b"reconciled"]
        with refused("session_busy"):
            await repository.create(new_run("third", session="chat"))

    async def test_a_deleted_run_leaves_its_session(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        for run_id in "abc":
            await _store_turn(repository, run_id)
        await repository.delete("b")
        assert await peer.history("c") == [b"a"]
        for run_id in "ac":
            await repository.delete(run_id)
        await start(peer, new_run(session="chat", binding="another tenant"))
        assert await peer.history("run") == []
