"""Measures Runs against a provider that is away for a while, and one that limits its rate.

    python -m benchmarks.outages [--runs 2000] [--seconds 120] [--limited 500] [CASE ...]

Each Run calls `OpenAIChat`, makes a write, and calls it again. The store is SQLite, the provider is
on loopback, and each worker is a process. An outage begins after a quarter of the calls.
"""

import argparse
import asyncio
import logging
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.flaky_provider import Provider
from benchmarks.scale import show
from purra import Agent, Budgets, Retries, Run, RunRepository, SqliteRepository, tool
from purra.models import OpenAIChat

PATIENT = Retries(patience_s=3600)
CALLS_A_RUN, CALLS_A_SECOND = 2, 50
# The headers of each outage's 503. With None, connections are refused instead.
OUTAGES = {"503": {}, "retry-after": {"retry-after": "1"}, "refused": None}
CASES = ["none", *OUTAGES, "limit"]


@dataclass(frozen=True)
class Fleet:
    """What each process needs to know. Unless the Runs are `queued`, one submits them all."""

    folder: Path
    base_url: str
    retries: Retries
    runs: int
    queued: bool

    @asynccontextmanager
    async def agent(self) -> AsyncIterator[Agent[str]]:
        @tool(policy="write")
        async def pay(order: str) -> str:
            with (self.folder / "ledger").open("a") as ledger:
                ledger.write(f"{order}\n")
            return "paid"

        async with (
            SqliteRepository(self.folder / "runs.db") as repository,
            OpenAIChat("scripted", base_url=self.base_url, api_key="none") as model,
            Agent(
                model,
                tools=[pay],
                repository=repository,
                budgets=Budgets(None),
                retries=self.retries,
                response_presentation="direct",
            ) as agent,
        ):
            yield agent

    async def submit(self, agent: Agent[str]) -> None:
        orders = map(str, range(self.runs))
        await asyncio.gather(*(agent.submit(it, run_id=it, start=not self.queued) for it in orders))

    def serve(self) -> None:
        async def until_killed() -> None:
            async with self.agent() as agent:
                if self.queued:
                    await agent.work()
                else:
                    await self.submit(agent)
                    await asyncio.Event().wait()

        logging.getLogger("purra").setLevel(logging.ERROR)  # failures are counted instead
        asyncio.run(until_killed())

    @contextmanager
    def processes(self) -> Iterator[list[BaseProcess]]:
        context = multiprocessing.get_context("spawn")
        processes = [context.Process(target=self.serve) for _ in range(2 if self.queued else 1)]
        for process in processes:
            process.start()
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()


async def pause(processes: list[BaseProcess], seconds: float) -> None:
    assert all(process.is_alive() for process in processes), "a worker has died"
    await asyncio.sleep(seconds)


async def until_ended(fleet: Fleet, store: RunRepository, processes: list[BaseProcess]) -> None:
    while len(await store.list_runs(limit=fleet.runs)) < fleet.runs:
        await pause(processes, 0.1)
    while await store.list_runs(status="running", limit=1):
        await pause(processes, 0.1)


async def outcome(fleet: Fleet, store: RunRepository) -> dict[str, float]:
    (ledger := fleet.folder / "ledger").touch()
    payments = Counter(ledger.read_text().split())
    completed = await store.list_runs(status="completed", limit=fleet.runs)
    assert all(payments[info.run_id] for info in completed)
    return {
        "Runs that failed": fleet.runs - len(completed),
        "writes repeated": payments.total() - len(payments),
    }


async def failed_calls(fleet: Fleet, store: RunRepository) -> int:
    """From the journals, since a provider cannot count the connections that it never had."""
    total = 0
    for number in range(fleet.runs):
        async for event in (await Run.open(store, str(number))).events(private=True, follow=False):
            total += event.kind == "model.failed" and not event.payload.unsent
    return total


async def through_outage(folder: Path, case: str, runs: int, seconds: float) -> dict[str, float]:
    with closing(Provider()) as provider:
        fleet = Fleet(folder, provider.base_url, PATIENT, runs, queued=True)
        async with fleet.agent() as agent:
            await fleet.submit(agent)
            with fleet.processes() as processes:
                began = time.perf_counter()
                async with provider.listening():
                    while provider.answered < runs * CALLS_A_RUN / 4:
                        await pause(processes, 0.01)
                    if (headers := OUTAGES.get(case)) is not None:
                        provider.outage = headers
                        await asyncio.sleep(seconds)
                        provider.outage = None
                    back = time.perf_counter()
                    if case != "refused":
                        await until_ended(fleet, agent.repository, processes)
                if case == "refused":
                    await asyncio.sleep(seconds)
                    async with provider.listening():
                        back = time.perf_counter()
                        await until_ended(fleet, agent.repository, processes)
                ended = time.perf_counter()
            calls = provider.answered + await failed_calls(fleet, agent.repository)
            assert calls >= provider.answered + provider.refused
            return await outcome(fleet, agent.repository) | {
                "calls": calls,
                "extra calls, %": 100 * (calls / (runs * CALLS_A_RUN) - 1),
                "from the outage's end to the last Run's, s": ended - back,
                "in all, s": ended - began,
            }


async def under_limit(folder: Path, runs: int, retries: Retries, queued: bool) -> dict[str, float]:
    with closing(Provider(CALLS_A_SECOND)) as provider:
        fleet = Fleet(folder, provider.base_url, retries, runs, queued)
        async with fleet.agent() as agent, provider.listening():
            if queued:
                await fleet.submit(agent)
            with fleet.processes() as processes:
                while not provider.answered:
                    await pause(processes, 0.01)
                began = time.perf_counter()
                await until_ended(fleet, agent.repository, processes)
                took_s = time.perf_counter() - began
            return await outcome(fleet, agent.repository) | {
                "calls answered": provider.answered,
                "calls refused": provider.refused,
                "in all, s": took_s,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure Runs whose provider is away, or limited.")
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES), default=CASES)
    parser.add_argument("--runs", type=int, default=2000, help="for each outage")
    parser.add_argument("--seconds", type=float, default=120, help="the length of an outage")
    parser.add_argument("--limited", type=int, default=500, help="the Runs under the rate limit")
    options = parser.parse_args()
    if set(options.cases) - set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    if min(options.runs, options.limited) < 1 or not options.seconds > 0:
        parser.error("--runs and --limited must be at least 1, and --seconds above 0")
    outages, limits = {}, {}
    for case in [case for case in options.cases if case != "limit"]:
        with tempfile.TemporaryDirectory() as folder:
            measure = through_outage(Path(folder), case, options.runs, options.seconds)
            outages[case] = asyncio.run(measure)
    if outages:
        show(f"{options.runs:,} Runs, by outage", outages, 1)
    if "limit" in options.cases:
        for manner, queued in ("at once", False), ("two workers", True):
            for name, retries in ("default", Retries()), ("patience", PATIENT):
                with tempfile.TemporaryDirectory() as folder:
                    measure = under_limit(Path(folder), options.limited, retries, queued)
                    limits[f"{manner}, {name}"] = asyncio.run(measure)
        show(f"{options.limited:,} Runs, {CALLS_A_SECOND} calls a second", limits, 1)


if __name__ == "__main__":
    main()
