"""Measures what open event streams cost a replica of `purra.web`, above all in connections.

    python -m benchmarks.streams [--streams 2000] [--seconds 30] [sqlite] [postgres]

Each stream follows a Run of its own, which waits for approval. The replica is a uvicorn process.
At the end, this process approves every Run and drives it, and each stream must bring its ending.
"""

import argparse
import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from starlette.applications import Starlette

from benchmarks.scale import show
from benchmarks.sleepers import cpu_s, resident_mib, server_pids
from purra import Agent, Budgets, ModelRequest, RunRepository, tool, web
from purra.repositories import open_repository
from purra.serving.listening import listen
from purra.testing import ScriptedModel, call
from tests.servers import Postgres

CALLER = web.Caller("ada", labels={"tenant": "a"})
FEW = 20

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@tool(policy="confirm")
async def refund() -> str:
    return "refunded"


def desk(repository: RunRepository) -> Agent[str]:
    def reply(request: ModelRequest) -> object:
        return call("refund") if len(request.messages) == 1 else "Done."

    return Agent(ScriptedModel(reply), tools=[refund], repository=repository, budgets=Budgets(None))


def replica_app() -> Starlette:
    return web.app(desk(open_repository(os.environ["PURRA_DB"])), authorize=lambda _: CALLER)


@contextmanager
def replica(location: str) -> Iterator[tuple[int, int]]:
    """Gives its process id and its port."""
    with listen("127.0.0.1", 0) as listener:
        command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.streams:replica_app"]
        command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        env = os.environ | {"PURRA_DB": location}
        with subprocess.Popen(command, pass_fds=[listener.fileno()], env=env) as process:
            try:
                yield process.pid, listener.getsockname()[1]
            finally:
                process.kill()


async def fill(location: str, count: int) -> list[str]:
    async with open_repository(location) as repository, desk(repository) as agent:

        async def start() -> str:
            run = await agent.submit("Refund it.", labels=CALLER.labels)
            return (await run.wait()).run_id

        return await asyncio.gather(*(start() for _ in range(count)))


@asynccontextmanager
async def streams(port: int, run_ids: list[str]) -> AsyncIterator[list[Connection]]:
    """Bare sockets, since an HTTP client's own work would hide the replica's."""

    async def follow(run_id: str) -> Connection:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET /runs/{run_id}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await reader.readuntil(b"event: run.waiting")
        return reader, writer

    opened = await asyncio.gather(*map(follow, run_ids))
    try:
        yield opened
    finally:
        for _, writer in opened:
            writer.close()


async def connections(location: str, pid: int) -> int:
    """The replica's. This process has none open, but for the one that asks."""
    if not location.startswith("postgresql:"):
        files = []
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):  # it has been closed
                files.append(str(link.readlink()))
        return files.count(location)
    return len(await server_pids(location, "backend_type = 'client backend'")) - 1


async def approve_all(location: str, opened: list[Connection]) -> None:
    async with open_repository(location) as repository, desk(repository) as agent:

        async def approve(run_id: str, call_id: str) -> None:
            await (await agent.resume(run_id)).approve(call_id)

        await asyncio.gather(*(approve(it.run_id, it.call_id) for it in await repository.pending()))
        await asyncio.gather(*(reader.readuntil(b"event: run.completed") for reader, _ in opened))


async def measure(location: str, count: int, seconds: float) -> dict[str, float]:
    run_ids = await fill(location, count)
    with replica(location) as (pid, port):
        async with streams(port, run_ids[:1]):  # so that its start is not timed
            began = time.perf_counter()
        async with streams(port, run_ids) as opened:
            figures = {
                "opening them all at once, s": time.perf_counter() - began,
                "database connections": await connections(location, pid),
                "replica's memory, MiB": resident_mib(pid),
            }
            [before] = cpu_s([str(pid)]).values()
            await asyncio.sleep(seconds)
            [after] = cpu_s([str(pid)]).values()
            figures["idle replica, % of a core"] = 100 * (after - before) / seconds
            began = time.perf_counter()
            await approve_all(location, opened)
            figures["approving all, until each stream has ended, s"] = time.perf_counter() - began
    return figures


@contextmanager
def empty_stores(database: str) -> Iterator[list[str]]:
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield [str(Path(folder, name).resolve()) for name in ("few.db", "many.db")]
    else:
        with Postgres() as server:
            yield [server.new_database(), server.new_database()]


def main(arguments: list[str] | None = None) -> None:
    databases = ["sqlite", "postgres"]
    parser = argparse.ArgumentParser(description="Measure a web replica with many open streams.")
    parser.add_argument("databases", nargs="*", metavar="sqlite|postgres", default=databases)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=30, help="of idling")
    options = parser.parse_args(arguments)
    if set(options.databases) - set(databases):
        parser.error("the databases are sqlite and postgres")
    if options.streams <= FEW or not 0 < options.seconds < 3600:
        parser.error(f"--streams must be above {FEW}, and --seconds between 0 and 3,600")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for database in options.databases:
        with empty_stores(database) as locations:
            columns = {
                f"{count:,} streams": asyncio.run(measure(location, count, options.seconds))
                for location, count in zip(locations, (FEW, options.streams), strict=True)
            }
        show(database, columns, 2)


if __name__ == "__main__":
    main()
