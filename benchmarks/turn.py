"""What a read-tool turn costs, early and late in a long Run.

python benchmarks/turn.py [TURNS]
"""

import asyncio
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from purra import Agent, Budgets, MemoryRepository, RunRepository, SqliteRepository, tool
from purra.testing import ScriptedModel, call


async def look(order_id: str) -> str:
    """Look an order up."""
    return "shipped"


async def turn_times(repository: RunRepository, turns: int) -> list[float]:
    marks: list[float] = []

    def reply(request: object) -> object:
        marks.append(time.perf_counter())
        return call("look", order_id="A17") if len(marks) <= turns else "done"

    tools = [tool(policy="read")(look)]
    agent = Agent(
        ScriptedModel(reply), tools=tools, repository=repository, response_presentation="direct"
    )
    async with repository, agent:
        run = await agent.submit("go", budgets=Budgets(None, max_model_calls=None))
        assert (await run.result()).usage.tool_calls == turns
    return [later - earlier for earlier, later in pairwise(marks)]


async def main(turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, repository in [
            ("memory", MemoryRepository()),
            ("sqlite", SqliteRepository(Path(folder, "runs.db"))),
        ]:
            times = await turn_times(repository, turns)
            early, late = median(times[:50]), median(times[-50:])
            print(f"{name}: {median(times) * 1e3:.3f} ms a turn; late / early: {late / early:.2f}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 500))
