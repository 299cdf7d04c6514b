"""Real processes that one Run kills again and again, as a segfault or the OOM killer would."""

import asyncio
import signal
import sys

import pytest

from purra import Budgets, Limits, Run, SqliteRepository
from tests import ROOT
from tests.durability.crashing_worker import build
from tests.support import agent_of, forever, journal


async def count_deaths(repository, path, where=""):
    """Start a worker again each time that it dies, as a supervisor would."""
    for deaths in range(12):
        for info in await repository.list_runs(status="running"):
            while (await repository.head(info.run_id)).lease_left_s:
                await asyncio.sleep(0.02)
        command = sys.executable, "-m", "tests.durability.crashing_worker", path, where
        process = await asyncio.create_subprocess_exec(*command, cwd=ROOT)
        if await process.wait() != -signal.SIGKILL:
            assert process.returncode == 0
            return deaths
    pytest.fail("It kills its worker for ever.")


@pytest.fixture
async def store(tmp_path):
    async with SqliteRepository(tmp_path / "runs.db") as repository:
        yield repository, tmp_path / "runs.db"


@pytest.mark.parametrize("where", ["provider", "model", "planner", "read", "write", "reconcile"])
@pytest.mark.slow
async def test_a_run_that_kills_its_process_is_given_up_and_harms_no_other(store, where):
    agent = build(store[0], where)
    poison = await agent.submit("poison", start=False)
    budgets = Budgets(None, max_model_calls=3)
    agents = agent, agent, agent.replace(name="other")
    healthy = [await it.submit("healthy", start=False, budgets=budgets) for it in agents]
    deaths = await count_deaths(*store, where)
    assert [(await run.snapshot()).status for run in healthy] == ["completed"] * 3
    snapshot = await poison.snapshot()
    if where in ("write", "reconcile"):
        assert (deaths, [item.kind for item in snapshot.pending]) == (4, ["uncertain"])
    else:
        assert (deaths, snapshot.error.code) == (5, "interrupted")


@pytest.mark.slow
async def test_a_crash_does_not_reset_the_deadline(store):
    budgets = Budgets(None, deadline_s=1)
    run = await build(store[0], "").submit("silent", start=False, budgets=budgets)
    assert await count_deaths(*store) <= 2
    assert (await run.snapshot()).error.code == "deadline_exceeded"


@pytest.mark.slow
async def test_a_crash_does_not_forget_text_that_was_never_journalled(store):
    run = await build(store[0], "").submit("wordy", start=False, budgets=Budgets(1000))
    await count_deaths(*store)
    limits = [it.payload.limit for it in await journal(run) if it.kind == "model.started"]
    assert 750 <= sum(limit * 3 // 4 for limit in limits) <= 1000


async def test_graceful_stops_are_not_crashes():
    agent = agent_of(lambda request: [forever], limits=Limits(crashes=1))
    run_id = (await agent.submit("go", start=False)).id
    for calls in 1, 2, 3:
        async with agent:
            await agent.resume(run_id)
            while len(agent.model.requests) < calls:
                await asyncio.sleep(0.002)
    assert (await (await Run.open(agent.repository, run_id)).snapshot()).status == "running"
