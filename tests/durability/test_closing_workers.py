"""A host may close the store as soon as its Agent is closed, wherever the worker has got to."""

import asyncio

import pytest

from purra import PurraError, SqliteRepository
from tests.support import agent_of, hold_call, until


@pytest.mark.parametrize("answered", [False, True])
@pytest.mark.parametrize("method", ["list_runs", "list_due", "claim_next"])
async def test_a_worker_ends_quietly_in_any_call(repository, caplog, method, answered):
    agent = agent_of([], repository=repository, lease_s=0.2)
    held, release = hold_call(repository, method, answered=answered)
    worker = asyncio.create_task(agent.work())
    await held.wait()
    await agent.aclose()
    await repository.aclose()
    release.set()
    assert await worker is None
    assert not caplog.records


async def test_a_worker_claims_nothing_once_its_agent_is_closed(repository):
    agent, claims = agent_of(["Done."], repository=repository), []
    await agent.submit("Go", start=False)
    claim_next = repository.claim_next
    repository.claim_next = lambda *args, **more: claims.append(args) or claim_next(*args, **more)
    held, release = hold_call(repository, "list_due", answered=True)
    worker = asyncio.create_task(agent.work())
    await held.wait()
    await agent.aclose()
    release.set()
    await worker
    assert claims == []


async def test_a_worker_whose_agent_is_open_reports_a_closed_store(tmp_path):
    repository = SqliteRepository(tmp_path / "runs.db")
    async with agent_of(["Done."], repository=repository) as agent:
        await agent.submit("Go", start=False)
        worker = asyncio.create_task(agent.work())
        await until(lambda: agent.model.requests)
        await repository.aclose()
        with pytest.raises(PurraError, match="The repository is closed"):
            await worker
