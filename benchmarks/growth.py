"""The costs that grow with many streams, many tools or many approvals, on SQLite.

python -m benchmarks.growth [--small]
"""

import asyncio
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.report import number, table
from benchmarks.scene import Scene
from benchmarks.systems.purra_runtime import BUDGETS, Model
from purra import Agent, Finish, SqliteRepository, TextDelta, tool

ROUNDS = 3
DELTA_EVERY_S = 0.02


@asynccontextmanager
async def agent_in(folder: Path, model, **options):
    async with (
        SqliteRepository(folder / "runs.db") as store,
        Agent(
            model, repository=store, budgets=BUDGETS, response_presentation="direct", **options
        ) as agent,
    ):
        yield agent


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


class Typist(Model):
    """A model that streams 50 four-letter deltas a second."""

    async def stream(self, request):
        for _ in range(self.scene.deltas):
            await asyncio.sleep(DELTA_EVERY_S)
            yield TextDelta("word")
        yield Finish("stop")


async def cpu_s_of(reader, runs: int, deltas: int) -> float:
    began = time.process_time()
    counts = await asyncio.gather(*(reader() for _ in range(runs)))
    assert counts == [deltas] * runs
    return time.process_time() - began


async def streaming(folder: Path, runs: int, deltas: int) -> dict[str, float]:
    """The bytes include each Run's other events, and the final text that they repeat."""
    model = Typist(Scene(folder, deltas=deltas))

    async def read_bare() -> int:
        return sum([type(part) is TextDelta async for part in model.stream(None)])

    async def read_run() -> int:
        run = await agent.submit("go")
        return sum([event.kind == "output.delta" async for event in run.events()])

    bare_s = await cpu_s_of(read_bare, runs, deltas)
    async with agent_in(folder, model):
        pass
    empty = size_of(folder)
    async with agent_in(folder, model) as agent:
        own_s = await cpu_s_of(read_run, runs, deltas)
    streams = f"{runs} streaming Runs" if runs > 1 else "One streaming Run"
    return {
        f"{streams}: CPU, over that of the bare generators": own_s / bare_s,
        f"{streams}: bytes stored for each delta": (size_of(folder) - empty) / (runs * deltas),
    }


def numbered_tool(index: int):
    async def search(customer: str, text: str, limit: int = 10, archived: bool = False) -> str:
        return ""

    search.__name__ = f"search_{index}"
    search.__doc__ = f"Search collection {index} for the records of one customer. " * 5
    return tool(policy="read")(search)


async def many_tools(folder: Path, runs: int) -> dict[str, float]:
    """The bytes include the one copy of the schemas, and the empty store."""
    tools = [numbered_tool(index) for index in range(100)]
    async with agent_in(folder, Model(Scene(folder)), tools=tools) as agent:
        for _ in range(runs):
            assert (await (await agent.submit("go")).result()).output == "word "
    return {"Bytes for a one-line Run of an Agent with 100 tools": size_of(folder) / runs}


async def approvals(folder: Path, count: int, session: str | None) -> dict[str, float]:
    scene, decided_at = Scene(folder, turns=count), []

    @tool(policy="confirm")
    async def look(number: int) -> str:
        """Look an order up by its number."""
        return scene.look(number)

    async with agent_in(folder, model := Model(Scene(folder)), tools=[look]) as agent:
        await (await agent.submit("hello", session=session)).result()
        model.scene = scene
        run = await agent.submit("go", session=session)
        while pending := (await run.wait()).pending:
            decided_at.append(time.perf_counter())
            await run.approve(pending[0].call_id)
    assert scene.looks == count
    gaps, part = [later - earlier for earlier, later in pairwise(decided_at)], count // 8
    name = f"The last {part} of {count} approvals over the first {part}"
    return {name + ", in a session" * bool(session): fmean(gaps[-part:]) / fmean(gaps[:part])}


def main(shrink: int) -> None:
    measures = [
        (streaming, 500 // shrink, 250 // shrink),
        (streaming, 1, 1000 // shrink),
        (many_tools, 200 // shrink),
        (approvals, 400 // shrink, None),
        (approvals, 400 // shrink, "chat"),
    ]
    found: dict[str, list[float]] = {}
    for measure, *sizes in measures * (ROUNDS if shrink == 1 else 1):
        with tempfile.TemporaryDirectory() as folder:
            for name, figure in asyncio.run(measure(Path(folder), *sizes)).items():
                found.setdefault(name, []).append(figure)
    rows = [[name, *map(number, (median(it), min(it), max(it)))] for name, it in found.items()]
    print(table(["On SQLite", "Median", "Lowest", "Highest"], rows), end="")


if __name__ == "__main__":
    main(50 if "--small" in sys.argv else 1)
