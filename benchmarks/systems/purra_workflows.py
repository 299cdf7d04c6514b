"""Purra's workflows. Forms: step for `flow.step`, and read or write for `flow.call` of such a tool.

The lease is 3 s, not 15, so that a killed process's Run is free sooner. That wait is not timed.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.measure_steps import Probe, System
from purra import Flow, SqliteRepository, Workflow, tool


class Purra:
    def __init__(self, store: SqliteRepository, form: str, probe: Probe) -> None:
        async def add_one(number: int) -> int:
            return probe.add_one(number)

        add_one_tool = tool(policy="write" if form == "write" else "read")(add_one)

        def take(flow: Flow, number: int) -> Awaitable[int]:
            if form == "step":
                return flow.step(add_one, number)
            return flow.call(add_one_tool, number=number)

        async def chain(flow: Flow, steps: int) -> int:
            probe.function_began, number = time.perf_counter(), 0
            for _ in range(steps):
                number = await take(flow, number)
            return number

        async def fan(flow: Flow, steps: int) -> list[int]:
            return await asyncio.gather(*(take(flow, number) for number in range(steps)))

        self.chains = Workflow(chain, tools=[add_one_tool], repository=store, lease_s=3)
        self.fans = Workflow(fan, tools=[add_one_tool], repository=store)

    async def chain(self, run_id: str, steps: int) -> int:
        return (await (await self.chains.submit(steps, run_id=run_id)).result()).output

    async def fan(self, run_id: str, steps: int) -> list[int]:
        return (await (await self.fans.submit(steps, run_id=run_id)).result()).output

    async def resume(self, run_id: str) -> tuple[float, int]:
        while left_s := (await self.chains.repository.head(run_id)).lease_left_s:
            await asyncio.sleep(left_s)
        began = time.perf_counter()
        return began, (await (await self.chains.resume(run_id)).result()).output


@asynccontextmanager
async def start(path: Path, form: str, probe: Probe) -> AsyncIterator[System]:
    async with SqliteRepository(path) as store:
        system = Purra(store, form, probe)
        async with system.chains, system.fans:
            yield system
