"""DBOS's workflows on SQLite. Forms: sync, async, and async-N, which has at most N threads.

Unlike Purra:
- DBOS means SQLite for development, and recommends PostgreSQL for production. It leaves SQLite on
  its rollback journal; here it gets the faster WAL, with `synchronous=FULL`, as Purra has.
- It records a step when that has ended, so a crash in a step repeats it, as with Purra's reads.
- Each async step has a thread record it. With many at once those threads fight over SQLite's lock,
  so a limit on them can be faster.
- It recovers a workflow through a queue, which it polls. That wait is in the time to resume.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.measure_steps import Probe, System

# DBOS has no admin server, and reaches its Conductor only in its cloud or when given a key.
os.environ.update(OTEL_SDK_DISABLED="true", DBOS__CLOUD="false")

from dbos import DBOS, SetWorkflowID  # type: ignore[import-not-found, unused-ignore]


def set_pragmas(connection: sqlite3.Connection, record: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


class Dbos:
    def __init__(self, form: str, probe: Probe) -> None:
        def add_one(number: int) -> int:
            return probe.add_one(number)

        async def add_one_async(number: int) -> int:
            return probe.add_one(number)

        step, async_step = DBOS.step()(add_one), DBOS.step()(add_one_async)

        def chain(steps: int) -> int:
            probe.function_began, number = time.perf_counter(), 0
            for _ in range(steps):
                number = step(number)
            return number

        async def async_chain(steps: int) -> int:
            probe.function_began, number = time.perf_counter(), 0
            for _ in range(steps):
                number = await async_step(number)
            return number

        async def fan(steps: int) -> list[int]:
            return list(await asyncio.gather(*map(async_step, range(steps))))

        self._is_sync, self._is_launched = form == "sync", False
        self._chain = DBOS.workflow()(chain if self._is_sync else async_chain)
        self._fan = DBOS.workflow()(fan)

    async def chain(self, run_id: str, steps: int) -> int:
        def call_sync() -> int:
            with SetWorkflowID(run_id):
                return int(self._chain(steps))

        self._launch()
        if self._is_sync:
            with ThreadPoolExecutor(1) as thread:  # DBOS refuses that where an event loop runs
                return thread.submit(call_sync).result()
        with SetWorkflowID(run_id):
            return int(await self._chain(steps))

    async def fan(self, run_id: str, steps: int) -> list[int]:
        with SetWorkflowID(run_id):
            return list(await self._fan(steps))

    async def resume(self, run_id: str) -> tuple[float, int]:
        began = time.perf_counter()
        self._launch()  # this is what recovers it
        return began, await (await DBOS.retrieve_workflow_async(run_id)).get_result()

    def _launch(self) -> None:
        if not self._is_launched:
            DBOS.launch()
        self._is_launched = True


@asynccontextmanager
async def start(path: Path, form: str, probe: Probe) -> AsyncIterator[System]:
    _, _, threads = form.partition("-")
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": f"sqlite:///{path}",
            "db_engine_kwargs": {"pool_events": [(set_pragmas, "connect")], "pool_pre_ping": False},
            "max_executor_threads": int(threads) if threads else None,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    try:
        yield Dbos(form, probe)
    finally:
        DBOS.destroy()
