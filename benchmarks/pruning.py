"""Measures how long pruning and deleting take, and how long they hold up another process.

    python -m benchmarks.pruning [--runs 50000] [--megabytes 100] [sqlite] [postgres]

The store has that many ended Runs of 8 KB, in sessions of five. Another process commits every 2 ms
throughout, and reports its slowest commit. PostgreSQL is a throwaway server on loopback.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from benchmarks.scale import show
from purra.repositories import Commit, NewRun, RunRepository, Summary, open_repository
from purra.repositories.abilities import supports_pruning
from tests.servers import Postgres

AT_ONCE = 250
TURNS = 5


def new_run(run_id: str, session: str | None, data: bytes, kind: str) -> NewRun:
    return NewRun(
        run_id=run_id,
        agent="desk",
        config="config",
        session=session,
        binding=session and "binding",
        count=1,
        data=data,
        lease_s=3600,
        labels={"kind": kind},
    )


async def store(repository: RunRepository, run: NewRun, commits: int) -> None:
    """Store an ended Run, with that many more commits as large as its first."""
    lease = await repository.create(run)
    assert lease
    for after in range(1, commits + 1):
        summary = Summary("completed", b"", run.data[:500]) if after == commits else None
        await repository.append(Commit(run.run_id, after, 1, run.data, lease.token, summary))


async def fill(repository: RunRepository, runs: int) -> None:
    async def lane(first: int) -> None:
        for session in range(first, runs // TURNS, AT_ONCE):
            for turn in range(TURNS):
                run = new_run(f"{session}-{turn}", str(session), b"word " * 400, "small")
                await store(repository, run, 3)

    await asyncio.gather(*map(lane, range(AT_ONCE)))


def commit_steadily(location: str, pipe: Connection) -> None:
    """Answer each request with the seconds of the slowest commit since the last."""

    async def main() -> None:
        async with open_repository(location) as repository:
            lease = await repository.create(new_run("busy", None, b"first", "busy"))
            assert lease
            after, slowest_s = 1, 0.0
            while True:
                began = time.perf_counter()
                await repository.append(Commit("busy", after, 1, b"delta", lease.token, None))
                after, slowest_s = after + 1, max(slowest_s, time.perf_counter() - began)
                if pipe.poll():
                    if not pipe.recv():
                        return
                    pipe.send(slowest_s)
                    slowest_s = 0.0
                await asyncio.sleep(0.002)

    asyncio.run(main())


async def measure(location: str, runs: int, megabytes: int) -> dict[str, dict[str, float]]:
    seconds, slowest_ms = dict[str, float](), dict[str, float]()
    pipe, other_end = multiprocessing.Pipe()

    async def timed(name: str, work: Awaitable[object], expected: object = None) -> None:
        pipe.send(True)
        pipe.recv()
        began = time.perf_counter()
        assert await work == expected, name
        seconds[name] = time.perf_counter() - began
        pipe.send(True)
        slowest_ms[name] = pipe.recv() * 1000

    async with open_repository(location) as repository:
        assert supports_pruning(repository)
        await fill(repository, runs)
        await store(repository, new_run("large", None, b"w" * 100_000, "large"), megabytes * 10)
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=commit_steadily, args=(location, other_end), daemon=True)
        worker.start()
        other_end.close()
        large, left = {"kind": "large"}, runs // TURNS * TURNS - 1
        await timed("nothing", asyncio.sleep(runs / 10_000))
        await timed("delete one Run", repository.delete("0-0"))
        await timed("prune one large Run", repository.prune(older_than_s=0, labels=large), 1)
        await timed("count the rest", repository.prune(older_than_s=0, dry_run=True), left)
        await timed("prune the rest", repository.prune(older_than_s=0), left)
        pipe.send(False)
        worker.join()
    return {"seconds": seconds, "slowest commit, ms": slowest_ms}


@contextmanager
def empty_store(database: str) -> Iterator[str]:
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/runs.db"
    else:
        with Postgres() as server:
            yield server.dsn


def main() -> None:
    databases = ["sqlite", "postgres"]
    parser = argparse.ArgumentParser(description="Measure pruning and deleting beside a worker.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=databases)
    parser.add_argument("--runs", type=int, default=50_000)
    parser.add_argument("--megabytes", type=int, default=100, help="the size of the large Run")
    options = parser.parse_args()
    if set(options.databases) - set(databases):
        parser.error("the databases are sqlite and postgres")
    if options.runs < TURNS or options.megabytes < 1:
        parser.error(f"--runs must be at least {TURNS}, and --megabytes at least 1")
    for database in options.databases:
        with empty_store(database) as location:
            show(database, asyncio.run(measure(location, options.runs, options.megabytes)), 2)


if __name__ == "__main__":
    main()
