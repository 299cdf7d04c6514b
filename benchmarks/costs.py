"""Purra's other costs: delay to a reader, resuming, stalls, memory, and commits.

python -m benchmarks.costs [--small]
"""

import asyncio
import gc
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

from benchmarks.scene import Scene
from benchmarks.systems.purra_runtime import Model, build
from purra import Finish, Run, SqliteRepository, TextDelta


@asynccontextmanager
async def agent_on_sqlite(make_model=Model, **scene_options):
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder), **scene_options)
        async with (
            SqliteRepository(scene.folder / "runs.db") as store,
            build(scene, store, make_model(scene)) as agent,
        ):
            yield agent, scene


async def finish(agent) -> None:
    assert (await (await agent.submit("go")).result()).output.startswith("word")


class Clock(Model):
    """A model that streams the current time every 10 ms."""

    async def stream(self, request):
        await asyncio.sleep(0.3)
        for _ in range(self.scene.deltas):
            await asyncio.sleep(0.01)
            yield TextDelta(f"{time.monotonic()} ")
        yield Finish("stop")


async def delays(run: Run) -> list[float]:
    deltas = (event async for event in run.events() if event.kind == "output.delta")
    return [time.monotonic() - float(event.payload.text) async for event in deltas]


def delays_elsewhere(path: Path, run_id: str) -> list[float]:
    async def read() -> list[float]:
        async with SqliteRepository(path) as store:
            return await delays(await Run.open(store, run_id))

    return asyncio.run(read())


async def delay(chunks: int) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        other.submit(time.time).result()
        async with agent_on_sqlite(Clock, deltas=chunks) as (agent, scene):
            run = await agent.submit("go")
            there = other.submit(delays_elsewhere, scene.folder / "runs.db", run.id)
            found = {"this": await delays(run), "another": await asyncio.wrap_future(there)}
    for where, seconds in found.items():
        assert len(seconds) == chunks
        p99 = quantiles(seconds, n=100, method="inclusive")[-1]
        row(f"Chunk to a reader in {where} process", f"{ms(median(seconds))}; 99th: {ms(p99)}")


@asynccontextmanager
async def stalls():
    """Yield a list that fills with the gaps between iterations of the event loop."""
    gaps: list[float] = []

    async def tick() -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - began - 0.001)

    ticking = asyncio.create_task(tick())
    yield gaps
    ticking.cancel()


class Pausing(Model):
    """A model that blocks once, just before its answer, until it is cancelled."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.paused = asyncio.Event()

    async def stream(self, request):
        if self.scene.looks == self.scene.turns and not self.paused.is_set():
            self.paused.set()
            await asyncio.Event().wait()
        async for part in super().stream(request):
            yield part


async def resuming(turns: int) -> None:
    async with agent_on_sqlite(Pausing, turns=turns) as (agent, scene):
        async with stalls() as driving:
            run = await agent.submit("go")
            await agent.model.paused.wait()
        await agent.aclose()
        async with agent, stalls() as folding:
            began = time.perf_counter()
            result = await (await agent.resume(run.id)).result()
    assert result.usage.tool_calls == scene.looks == turns
    row(f"Resuming {turns:,} turns, up to the next model call", ms(scene.marks[-1] - began))
    row("Longest stall of the loop in that Run", ms(max(driving, default=0)))
    row("Longest stall as it resumes", ms(max(folding, default=0)))


async def crowd(runs: int) -> None:
    async with agent_on_sqlite(turns=3, latency_s=0.02) as (agent, _), stalls() as gaps:
        await asyncio.gather(*(finish(agent) for _ in range(runs)))
    row(f"Longest stall with {runs} Runs begun at once", ms(max(gaps)))


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


async def memory(runs: int) -> None:
    sizes = []
    async with agent_on_sqlite(turns=1) as (agent, scene):
        for _ in range(10):
            for _ in range(runs // 1000):
                await asyncio.gather(*(finish(agent) for _ in range(100)))
            scene.marks.clear()
            sizes.append(resident_mib())
    figure = "; ".join(f"{sizes[place]:.1f} MiB" for place in (0, 4, 9))
    row(f"Memory after {runs // 10:,}, {runs // 2:,} and {runs:,} Runs", figure)


@contextmanager
def slow_disk(extra_s: float):
    """Slow down each write transaction, and yield a list that gets an item for each."""
    transactions, connect = [], sqlite3.connect

    def slowed(*arguments, **options):
        def hear(statement: str) -> None:
            if statement == "BEGIN IMMEDIATE":
                transactions.append(time.sleep(extra_s))

        db = connect(*arguments, **options)
        db.set_trace_callback(hear)
        return db

    with patch("sqlite3.connect", slowed):
        yield transactions


async def commits(runs: int, turns: int, extra_s: float) -> None:
    with slow_disk(extra_s) as transactions:
        async with agent_on_sqlite(turns=turns, latency_s=0.02 * (runs > 1)) as (agent, _):
            transactions.clear()
            began = time.perf_counter()
            await asyncio.gather(*(finish(agent) for _ in range(runs)))
            took = time.perf_counter() - began
    each = f"{len(transactions) / (runs * turns):.3f} transactions a turn"
    row(f"{runs} x {turns} turns, commits slowed by {ms(extra_s)}", f"{each}; {took:.2f} s")


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def row(name: str, figure: str) -> None:
    print(f"| {name} | {figure} |", flush=True)


async def main(shrink: int) -> None:
    print("| On SQLite | |\n|---|---|")
    await memory(100_000 // shrink)
    await delay(1000 // shrink)
    await resuming(5000 // shrink)
    await crowd(500 // shrink)
    await commits(1, 500 // shrink, 0)
    for extra_s in 0, 0.005:
        await commits(500 // shrink, 3, extra_s)


if __name__ == "__main__":
    asyncio.run(main(100 if "--small" in sys.argv else 1))
