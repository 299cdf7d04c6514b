"""Pruning: which Runs have expired, and which must go together."""

import asyncio
import time
from typing import Any, Protocol

import pytest
from msgspec.structs import replace

from purra import Agent, Budgets, ModelError, tool
from purra.repositories import RunRepository, Summary, SupportsPruning
from purra.testing.repository_suite.steps import (
    COMPLETED,
    PATIENCE_S,
    RUNNING,
    WAITING,
    decision,
    journal,
    new_run,
    owned,
    refused,
    start,
)
from purra.testing.scripted import ScriptedModel, call

DAY_S = 86400.0


class Store(RunRepository, SupportsPruning, Protocol):
    pass


async def store_old(
    repository: RunRepository,
    run_id: str,
    summary: Summary = COMPLETED,
    *,
    days: float = 2,
    **fields: Any,
) -> None:
    """Store a Run that began long ago, and whose last commit is so many days old."""
    now = time.time()
    lease = await start(repository, new_run(run_id, at=now - 100 * DAY_S, **fields))
    commit = owned(lease, 1, summary=summary)
    assert await repository.append(replace(commit, at=now - days * DAY_S))


async def stored_ids(repository: RunRepository) -> set[str]:
    return {it.run_id for it in await repository.list_runs(limit=100_000)}


async def _cancel_order(context: object, result: str) -> None:
    pass


@tool(policy="write", undo=_cancel_order)
async def order() -> str:
    """Place an order."""
    return "ordered"


def _agent(repository: RunRepository) -> Agent[str]:
    """It orders, fails once, and from then on only answers."""
    down = ModelError("authentication_failed", "The key has expired.")
    model = ScriptedModel([call("order"), down, *["Done."] * 9])
    return Agent(model, tools=[order], repository=repository, budgets=Budgets(None))


class Ages:
    async def test_it_says_that_it_can_prune(self, repository: Store) -> None:
        assert repository.supports_pruning is True

    async def test_age_counts_from_the_last_commit(self, repository: Store, peer: Store) -> None:
        for days in 1, 3, 5:
            await store_old(repository, f"{days} days", days=days)
        assert await peer.prune(older_than_s=6 * DAY_S) == 0
        assert await peer.prune(older_than_s=2 * DAY_S) == 2
        assert await stored_ids(repository) == {"1 days"}
        assert await journal(repository, "3 days") == []
        assert await peer.prune(older_than_s=0) == 1

    async def test_only_ended_runs_with_nothing_pending_go(self, repository: Store) -> None:
        kept = {"running": RUNNING, "waiting": WAITING, "unsure": Summary("failed", b"[]")}
        ended = {"a": COMPLETED, "b": Summary("failed"), "c": Summary("canceled")}
        for run_id, summary in (kept | ended).items():
            await store_old(repository, run_id, summary)
        assert await repository.prune(older_than_s=DAY_S) == 3
        assert await stored_ids(repository) == set(kept)

    async def test_a_run_must_have_all_of_the_labels(self, repository: Store) -> None:
        if getattr(repository, "supports_labels", False) is not True:
            pytest.skip("The store keeps no labels.")
        both = {"tenant": "ä", "plan": "free"}
        await store_old(repository, "all", labels=both | {"more": "yes"})
        await store_old(repository, "one", labels={"tenant": "ä", "plan": "paid"})
        await store_old(repository, "none")
        await store_old(repository, "first", labels=both, session="mixed")
        await store_old(repository, "second", session="mixed")
        assert await repository.prune(older_than_s=DAY_S, labels=both) == 1
        assert await stored_ids(repository) == {"one", "none", "first", "second"}

    async def test_a_dry_run_counts_the_same_and_progress_is_reported(
        self, repository: Store
    ) -> None:
        for run_id, session in zip("abcd", [None, "s", "s", "t"], strict=True):
            await store_old(repository, run_id, session=session)
        await start(repository, new_run("active", session="t"))
        for dry_run, left in (True, 5), (False, 2):
            counts: list[int] = []
            count = await repository.prune(
                older_than_s=DAY_S, dry_run=dry_run, on_progress=counts.append
            )
            assert (count, counts[-1], sorted(counts)) == (3, 3, counts)
            assert len(await stored_ids(repository)) == left

    async def test_a_bad_age_is_refused(self, repository: Store) -> None:
        await store_old(repository, "run")
        ages: list[Any] = [-1, float("nan"), None, "30d", True]
        for age in ages:
            with refused("invalid_argument"):
                await repository.prune(older_than_s=age)
        assert await stored_ids(repository) == {"run"}

    async def test_two_pruners_count_each_run_once(self, repository: Store, peer: Store) -> None:
        await asyncio.gather(*(store_old(repository, str(n), session=str(n)) for n in range(20)))
        counts = await asyncio.gather(*(it.prune(older_than_s=DAY_S) for it in (repository, peer)))
        assert (sum(counts), await stored_ids(repository)) == (20, set())


class Units:
    async def test_a_session_goes_only_as_a_whole(self, repository: Store) -> None:
        lasts = {"old": COMPLETED, "busy": WAITING, "unsure": Summary("failed", b"[]")}
        for session, last in lasts.items():
            await store_old(repository, f"{session} 1", session=session)
            await store_old(repository, f"{session} 2", last, session=session)
        await store_old(repository, "young 1", session="young")
        await store_old(repository, "young 2", session="young", days=0)
        assert await repository.prune(older_than_s=DAY_S) == 2
        assert await stored_ids(repository) == {
            f"{session} {n}" for session in ("busy", "unsure", "young") for n in (1, 2)
        }

    async def test_a_pruned_session_starts_afresh(self, repository: Store) -> None:
        await store_old(repository, "run", Summary("completed", b"", b"said"), session="chat")
        assert await repository.prune(older_than_s=DAY_S) == 1
        await start(repository, new_run(session="chat", binding="another"))
        assert await repository.history("run") == []

    async def test_a_run_that_joins_meanwhile_has_all_of_its_history_or_none(
        self, repository: Store, peer: Store
    ) -> None:
        async def fill(session: str) -> None:
            for turn in "ab":
                said = Summary("completed", b"", turn.encode())
                await store_old(repository, f"{session}{turn}", said, session=session)

        async def join() -> None:
            for session in sessions:
                await start(peer, new_run(session, session=session))

        sessions = [str(n) for n in range(12)]
        await asyncio.gather(*map(fill, sessions))
        count, _ = await asyncio.gather(repository.prune(older_than_s=DAY_S), join())
        histories = [await peer.history(it) for it in sessions]
        assert all(it in ([], [b"a", b"b"]) for it in histories)
        assert count == 2 * histories.count([])

    @pytest.mark.parametrize("kind", ["retry", "fork", "branch", "undo"])
    async def test_a_lineage_goes_only_as_a_whole(self, repository: Store, kind: str) -> None:
        async with asyncio.timeout(PATIENCE_S), _agent(repository) as agent:
            first = await agent.submit("Order.", session="trunk" if kind == "branch" else None)
            await first.wait()
            if kind == "branch":
                last = await agent.fork(first.id, session="branch")
            else:
                last = await getattr(agent, kind)(first.id)
            await last.result()
        for run_id in first.id, last.id:  # each in turn is the one that must be kept
            seq = (await repository.head(run_id)).seq
            assert await repository.append(decision(seq, Summary("failed", b"[]"), run_id=run_id))
            assert await repository.prune(older_than_s=0) == 0
            assert await repository.append(decision(seq + 1, COMPLETED, run_id=run_id))
        assert await repository.prune(older_than_s=0) == 2
