"""A worker that a Run kills: `python -m tests.durability.crashing_worker DB WHERE`.

WHERE names the step that kills it. It is started many times, so it does not import pytest.
"""

import asyncio
import os
import signal
import sys

from purra import Budgets, Context, Limits, NotHappened, SqliteRepository, tool
from purra.testing import call
from tests.support import agent_of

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


if __name__ == "__main__":
    asyncio.run(work_until_done(*sys.argv[1:]))
