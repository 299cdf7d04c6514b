"""Writes every scene into one store."""

import asyncio
import sys

from purra.repositories import open_repository
from tests.stored import scenes, workflows
from tests.stored.format2 import conversations, crash, hooks, outages, takeovers, unfinished, waits
from tests.support import agent_of


async def write(location):
    async with open_repository(location) as repository:
        await _approach_a_milestone(repository)
    await scenes.write(location)
    async with open_repository(location) as repository:
        for part in workflows, waits, conversations, hooks, outages, takeovers, unfinished:
            await part.write(repository)
        await _crash(repository, location)


async def _crash(repository, location):
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", crash.__name__, location)
    assert await process.wait() == 0
    while (await repository.head("crashed")).lease_left_s:
        await asyncio.sleep(0.05)


async def _approach_a_milestone(repository):
    """Use up a thousand Runs' numbers. The last Run stays, or SQLite would use them again."""

    async def add(**options):
        await (await agent.submit("Go.", start=False, **options)).cancel()

    async with agent_of([], name="filler", repository=repository) as agent:
        for _ in range(20):
            await asyncio.gather(*(add(labels={"keep": "no"}) for _ in range(50)))
        await add(run_id="never started")
    await repository.prune(older_than_s=0, labels={"keep": "no"})
