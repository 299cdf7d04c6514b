"""Real processes that one Run kills again and again, as a segfault or the OOM killer would."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from purra import Budgets, Context, Limits, NotHappened, Run, SqliteRepository, tool
from purra.testing import call
from tests.support import agent_of, forever, journal

ROOT = Path(__file__).parents[2]
LIMITS = Limits(tool_attempts=3, crashes=5)


async def die():
    await asyncio.sleep(0.03)  # so that the Runs beside it have work in flight
    os.kill(os.getpid(), signal.SIGKILL)


async def die_after(seconds):
    await asyncio.sleep(seconds)
    await die()


def build(repository, where):
    async def die_if_at(place, poisoned=True):
        if poisoned and where == place:
            await die()

    async def material(request):
        await die_if_at("provider", request.input == "poison")

    async def look_up(ctx):
        await die_if_at("reconcile")
        return NotHappened()

    class Planner:
        def __init__(self, tasks): ...

        async def plan(self, request):
            await die()

    async def reply(request):
        asked = request.messages[0].text
        if asked == "healthy":
            return [lambda: asyncio.sleep(0.15), "Fine."]
        if asked == "silent":
            return [lambda: die_after(0.6)]
        if asked == "wordy":
            return [*["word"] * (request.max_generation_tokens * 3 // 4), die]
        await die_if_at("model")
        return call({"read": "parse", "planner": "make_plan"}.get(where, "pay"))

    return agent_of(
        reply,
        tool(policy="read", name="parse")(die),
        tool(policy="write", name="pay", reconcile=look_up)(die),
        repository=repository,
        context=Context(providers=[material]),
        planner_factory=Planner,
        response_presentation="none",
        budgets=Budgets(None, max_model_calls=None),
        limits=LIMITS,
        lease_s=0.3,
    )


async def work_until_done(path, where):
    async with SqliteRepository(path) as repository, build(repository, where) as agent:
        workers = [asyncio.create_task(it.work()) for it in (agent, agent.replace(name="other"))]
        while await repository.list_runs(status="running"):
            await asyncio.sleep(0.02)
        for worker in workers:
            worker.cancel()


async def count_deaths(repository, path, where=""):
    """Start a worker again each time that it dies, as a supervisor would."""
    for deaths in range(12):
        for info in await repository.list_runs(status="running"):
            while (await repository.head(info.run_id)).lease_left_s:
                await asyncio.sleep(0.02)
        command = sys.executable, "-m", __name__, path, where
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


async def test_a_crash_does_not_reset_the_deadline(store):
    budgets = Budgets(None, deadline_s=1)
    run = await build(store[0], "").submit("silent", start=False, budgets=budgets)
    assert await count_deaths(*store) <= 2
    assert (await run.snapshot()).error.code == "deadline_exceeded"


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


if __name__ == "__main__":
    asyncio.run(work_until_done(*sys.argv[1:]))
