"""Measures what sleeping Runs cost a worker, and how late they start when they are due.

    python -m benchmarks.sleepers [--asleep 100000] [--due 200] [--seconds 20] [sqlite] [postgres]

Every Run is submitted, meets a provider that is away, and goes to sleep. The worker is another
process, whose provider is well. PostgreSQL is a throwaway server on loopback.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.scale import show
from purra import Agent, Budgets, ModelError, ModelRequest, Retries, Run, RunRepository
from purra.repositories import open_repository
from purra.testing import ScriptedModel
from tests.servers import Postgres

AT_ONCE = 256
DAY_S = 86_400.0


def desk(repository: RunRepository, reply: Callable[..., Any], sleep_s: float) -> Agent[str]:
    """After a failed call, its Run sleeps for between half of `sleep_s` and all of it."""
    retries = Retries(max_retries=0, backoff_s=sleep_s, max_wait_s=sleep_s, patience_s=7 * DAY_S)
    model = ScriptedModel(reply)
    return Agent(model, name="desk", repository=repository, budgets=Budgets(None), retries=retries)


def away(request: ModelRequest) -> ModelError:
    return ModelError("provider_error", "The provider is away.", retryable=True)


async def put_to_sleep(agent: Agent[str], run_ids: list[str]) -> None:
    """They are not queued, since a worker claims only a few Runs while its gateway is failing."""
    left = iter(run_ids)

    async def lane() -> None:
        for run_id in left:
            run = await agent.submit(run_id, run_id=run_id)
            async with aclosing(run.events()) as events:
                await anext(event async for event in events if event.kind == "run.sleeping")

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))


async def count_asleep(repository: RunRepository) -> int:
    asleep, after = 0, None
    while page := await repository.list_runs(status="running", limit=1000, after=after):
        asleep += sum(info.wake_at is not None for info in page)
        after = page[-1].run_id
    return asleep


def resident_mib(pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def cpu_s(pids: list[str]) -> dict[str, float]:
    times = {}
    for pid in pids:
        with suppress(OSError):  # it has ended
            times[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return times


async def server_pids(location: str, condition: str = "true") -> list[str]:
    import asyncpg

    connection = await asyncpg.connect(location)
    try:
        rows = await connection.fetch(f"SELECT pid FROM pg_stat_activity WHERE {condition}")
        return [str(pid) for (pid,) in rows]
    finally:
        await connection.close()


async def fill(location: str, asleep: int) -> dict[str, float]:
    began = time.perf_counter()
    async with open_repository(location) as repository:
        async with desk(repository, away, DAY_S) as agent:
            await put_to_sleep(agent, [f"asleep-{number}" for number in range(asleep)])
            figures = {
                "putting them to sleep, s": time.perf_counter() - began,
                "memory of the process that did, MiB": resident_mib(),
            }
        assert await count_asleep(repository) == asleep
    return figures


async def idle(location: str, seconds: float) -> dict[str, float]:
    await asyncio.sleep(seconds / 10)
    pids = await server_pids(location) if location.startswith("postgresql:") else []
    server, cpu, wall = cpu_s(pids), time.process_time(), time.perf_counter()
    await asyncio.sleep(seconds)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    figures = {
        "worker's asyncio tasks": len(asyncio.all_tasks()) - 1,
        "worker's memory, MiB": resident_mib(),
        "idle worker, % of a core": 100 * cpu / wall,
    }
    if pids:
        used_s = sum(now - server[pid] for pid, now in cpu_s(list(server)).items())
        figures["database server meanwhile, % of a core"] = 100 * used_s / wall
    return figures


async def work(location: str, due: int, seconds: float) -> dict[str, float]:
    called_at, late_s = dict[str, float](), []

    def answer(request: ModelRequest) -> str:
        called_at[request.messages[-1].text] = time.time()
        return "Done."

    async with open_repository(location) as repository:
        async with desk(repository, answer, DAY_S) as agent:
            worker = asyncio.create_task(agent.work())
            figures = await idle(location, seconds)
            run_ids = [f"due-{number}" for number in range(due)]
            # It is closed at once, so that only the worker can wake them.
            async with desk(repository, away, seconds) as service:
                await put_to_sleep(service, run_ids)
            while len(called_at) < due:
                await asyncio.sleep(0.1)
            for run_id in run_ids:
                await (run := await Run.open(repository, run_id)).result()
                sleeps = [it.payload async for it in run.events() if it.kind == "run.sleeping"]
                late_s.append(called_at[run_id] - sleeps[-1].until.timestamp())
        await worker
    assert len(called_at) == due and min(late_s) >= 0, "a Run was woken before its time"
    return figures | {
        "from due to the model's call, median, s": median(late_s),
        "from due to the model's call, worst, s": max(late_s),
    }


def _run(job: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
    return asyncio.run(job(*arguments))


def in_new_process(job: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, job, *arguments).result()


@contextmanager
def filled(database: str, asleep: int) -> Iterator[tuple[str, dict[str, float]]]:
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield (path := f"{folder}/runs.db"), in_new_process(fill, path, asleep)
        return
    with Postgres() as server:
        figures = in_new_process(fill, server.dsn, asleep)
        # As the server would have by itself, had they gone to sleep over some minutes.
        server.sql("VACUUM ANALYZE")
        server.sql("CHECKPOINT")
        yield server.dsn, figures


def main() -> None:
    databases = ["sqlite", "postgres"]
    parser = argparse.ArgumentParser(description="Measure a worker among sleeping Runs.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=databases)
    parser.add_argument("--asleep", type=int, default=100_000)
    parser.add_argument("--due", type=int, default=200, help="how many more Runs wake up")
    parser.add_argument("--seconds", type=float, default=20, help="of idling, and for those")
    options = parser.parse_args()
    if set(options.databases) - set(databases):
        parser.error("the databases are sqlite and postgres")
    if min(options.asleep, options.due) < 1 or not 0 < options.seconds < 3600:
        parser.error("--asleep and --due must be at least 1, and --seconds between 0 and 3,600")
    for database in options.databases:
        columns = {}
        for asleep in 0, options.asleep:
            with filled(database, asleep) as (location, filling):
                figures = in_new_process(work, location, options.due, options.seconds)
                columns[f"{asleep:,} asleep"] = figures | filling
        show(database, columns, 2)


if __name__ == "__main__":
    main()
