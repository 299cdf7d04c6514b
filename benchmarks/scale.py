"""Compares a full store's speed with that of one a tenth its size, and measures commits a second.

    python -m benchmarks.scale [--ended 100000] [--seconds 10] [sqlite] [postgres]

PostgreSQL is a throwaway server on loopback, with its default settings.
"""

import argparse
import asyncio
import sqlite3
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median

import purra
from purra import Agent, Budgets, ModelRequest, RunRepository, ToolCall, tool
from purra.repositories import Commit, NewRun
from purra.testing import ScriptedModel, call
from tests.servers import Postgres

REPEATS = 51
SAME = (
    "config, status, seq, summarised_at, token, lease_until, created_at, updated_at, pending, "
    "transcript, whole, spec"
)

# Copies of two real Runs, "look" (ended) and "refund" (waiting). Ten ended Runs make a session, and
# a waiting Run follows each. Ids are in no order.
COPY_RUNS = f"""
WITH RECURSIVE copies(n) AS (
    SELECT CAST(11 AS BIGINT) UNION ALL SELECT n + 1 FROM copies WHERE n < {{total}} + 10
)
INSERT INTO runs (number, run_id, agent, session, {SAME}) {{overriding}}
SELECT n, 'copy-' || (1000000007 + n * 387420489 % 999999937), agent,
    CASE WHEN n % 11 < 10 THEN 'session-' || (n / 11) END,
    {SAME}
FROM copies JOIN runs ON run_id = CASE WHEN n % 11 < 10 THEN 'look' ELSE 'refund' END
"""


@dataclass
class Store:
    repository: RunRepository
    copy_samples: Callable[[int], None]


@contextmanager
def sqlite() -> Iterator[Store]:
    def copy_samples(total: int) -> None:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(COPY_RUNS.format(total=total, overriding=""))
            db.execute(
                "INSERT INTO segments SELECT number << 32 | (place & 0xFFFFFFFF), first, data "
                "FROM runs CROSS JOIN (SELECT * FROM segments LIMIT 1000) "
                "ON place >> 32 = 1 + (status = 'waiting') WHERE number > 2"
            )

    with tempfile.TemporaryDirectory() as folder:
        yield Store(purra.SqliteRepository(path := f"{folder}/runs.db"), copy_samples)


@contextmanager
def postgres() -> Iterator[Store]:
    def copy_samples(total: int) -> None:
        server.sql(
            "SET search_path = purra;"
            + COPY_RUNS.format(total=total, overriding="OVERRIDING SYSTEM VALUE")
            + "; SELECT setval(pg_get_serial_sequence('runs', 'number'), max(number)) FROM runs;"
            "INSERT INTO segments SELECT copy.run_id, first, last, data "
            "FROM segments JOIN runs AS sample USING (run_id) JOIN runs AS copy USING (status) "
            "WHERE copy.run_id <> sample.run_id"
        )
        # As autovacuum would have, while the store grew; and so that no flush is timed.
        server.sql("VACUUM ANALYZE")
        server.sql("CHECKPOINT")

    with Postgres() as server:
        yield Store(purra.PostgresRepository(server.dsn), copy_samples)


@tool(policy="read")
async def look(order_id: str) -> str:
    return "shipped"


@tool(policy="confirm")
async def refund(order_id: str) -> str:
    return "refunded"


def reply(request: ModelRequest) -> ToolCall | str:
    """Calls the tool that the user names, and then answers."""
    last = request.messages[-1]
    return call(str(last.content), order_id="A17") if last.role == "user" else "It has shipped."


def desk(repository: RunRepository) -> Agent[str]:
    return Agent(
        ScriptedModel(reply),
        name="desk",
        tools=[look, refund],
        repository=repository,
        budgets=Budgets(None),
        response_presentation="direct",
    )


async def milliseconds(action: Callable[[], Awaitable[object]], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        await action()
        times.append(time.perf_counter() - began)
    return median(times) * 1000


async def claiming(agent: Agent[str]) -> dict[str, float]:
    claim = partial(agent.repository.claim_next, "desk", 600, limit=1, skip_configs=())

    for _ in range(REPEATS):
        await agent.submit("look", start=False)
    claims, renewals = [], []
    for _ in range(REPEATS):  # in turn, since each waits for a disk whose speed drifts
        began = time.perf_counter()
        (lease,) = await claim()
        claimed = time.perf_counter()
        await agent.repository.renew(lease, 600)
        claims.append(claimed - began)
        renewals.append(time.perf_counter() - claimed)
    return {
        "claim a Run, ms": median(claims) * 1000,
        "for comparison, renew its lease, ms": median(renewals) * 1000,
        "find none to claim, ms": await milliseconds(claim),
    }


async def idle_share(agent: Agent[str], seconds: float) -> float:
    """An idle worker's CPU use, as a percentage. It excludes a PostgreSQL server's."""
    worker = asyncio.create_task(agent.work())
    await asyncio.sleep(seconds / 10)
    cpu, wall = time.process_time(), time.perf_counter()
    await asyncio.sleep(seconds)
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    await agent.aclose()
    await worker
    return share * 100


async def costs(store: Store, ended: int, seconds: float) -> dict[str, float]:
    total = ended + ended // 10
    async with store.repository as runs, desk(runs) as agent:
        for task in "look", "refund":
            await (await agent.submit(task, run_id=task)).wait()
        store.copy_samples(total)
        assert len(await runs.pending()) == ended // 10 + 1
        (copy,) = await runs.list_runs(status="completed", limit=1)
        assert (await (await purra.Run.open(runs, copy.run_id)).result()).usage.tool_calls == 1

        figures = {"`pending()`, all of it, ms": await milliseconds(runs.pending, 5)}
        figures |= await claiming(agent)
        return figures | {"idle worker, % of a core": await idle_share(agent, seconds)}


async def rate(step: Callable[[int], Awaitable[object]], at_once: int, seconds: float) -> float:
    """Measure steps a second, with `at_once` tasks that each run one step after another."""

    async def lane(number: int) -> int:
        steps = 0
        while steps == 0 or time.perf_counter() < began + seconds:
            await step(number)
            steps += 1
        return steps

    began = time.perf_counter()
    return sum(await asyncio.gather(*map(lane, range(at_once)))) / (time.perf_counter() - began)


async def throughput(store: Store, at_once: int, seconds: float) -> dict[str, float]:
    async with store.repository as runs, desk(runs) as agent:

        async def whole_run(lane: int) -> str:
            await (run := await agent.submit("look")).result()
            return run.id

        segments = await runs.read(await whole_run(0), 0)
        data, seqs = segments[-1].data, [1] * at_once
        blank = partial(NewRun, agent="bare", config="", session=None, binding=None, lease_s=600)
        leases = [
            await runs.create(blank(run_id=str(n), count=1, data=data)) for n in range(at_once)
        ]

        async def commit(lane: int) -> None:
            lease = leases[lane]
            assert lease
            stored = await runs.append(Commit(lease.run_id, seqs[lane], 1, data, lease.token, None))
            assert stored
            seqs[lane] += 1

        bare, whole = await rate(commit, at_once, seconds), await rate(whole_run, at_once, seconds)
        return {
            "bare commits a second": bare,
            "Runs a second, through an Agent": whole,
            "commits a second, through an Agent": whole * len(segments),
        }


def show(title: str, columns: dict[str, dict[str, float]], digits: int) -> None:
    print(f"| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in next(iter(columns.values())):
        cells = [f"{figures[name]:,.{digits}f}" for figures in columns.values()]
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def main() -> None:
    stores = {"sqlite": sqlite, "postgres": postgres}
    parser = argparse.ArgumentParser(description="Measure stores that are full, and busy.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=list(stores))
    parser.add_argument("--ended", type=int, default=100_000, help="a multiple of 1,000")
    parser.add_argument("--seconds", type=float, default=10, help="for the idle worker")
    options = parser.parse_args()
    if set(options.databases) - set(stores):
        parser.error("the databases are sqlite and postgres")
    if options.ended < 1000 or options.ended % 1000 or not options.seconds > 0:
        parser.error("--ended must be a multiple of 1,000, and --seconds above 0")
    for name in options.databases:
        sizes, loads = {}, {}
        for ended in options.ended // 10, options.ended:
            with stores[name]() as store:
                sizes[f"{ended:,} ended"] = asyncio.run(costs(store, ended, options.seconds))
        show(name, sizes, 2)
        for at_once in 1, 32, 256:
            with stores[name]() as store:
                figures = asyncio.run(throughput(store, at_once, options.seconds / 5))
                loads[f"{at_once} at once"] = figures
        show(name, loads, 0)


if __name__ == "__main__":
    main()
