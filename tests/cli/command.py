"""Runs `ar` with piped input and output, and reads what it stored.

Use `ar`, which calls the entry point in this process. Starting Python takes far longer than most
commands, so `ar_process`, `started` and `terminal.Terminal` are for tests that need a process.
"""

import asyncio
import json
import os
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from purra import Agent, Budgets, Run, RunSnapshot, SqliteRepository
from tests.cli.in_process import run_main

# Not from PATH, where `ar` is usually the archiver.
AR = str(Path(sysconfig.get_path("scripts"), "ar"))
PATIENCE_S = 60


def agent(name: str) -> str:
    return f"{Path(__file__).with_name('agents.py')}:{name}"


def ar(*arguments: str, stdin: str | bytes = "", **env: str) -> subprocess.CompletedProcess[str]:
    """Run `ar` in this process, which must have no event loop running."""
    piped = stdin.encode() if isinstance(stdin, str) else stdin
    return _result(arguments, *run_main(list(arguments), piped, env))


def ar_process(*arguments: str, stdin: str = "", **env: str) -> subprocess.CompletedProcess[str]:
    """Run the installed `ar` in a subprocess."""
    done = subprocess.run(
        [AR, *arguments],
        input=stdin.encode(),
        capture_output=True,
        env=os.environ | env,
        timeout=PATIENCE_S,
    )
    return _result(arguments, done.returncode, done.stdout, done.stderr)


def _result(
    arguments: tuple[str, ...], code: int, out: bytes, err: bytes
) -> subprocess.CompletedProcess[str]:
    # Decoded here, as text mode would turn a stray carriage return into a newline.
    assert b"Traceback" not in err, err.decode()
    return subprocess.CompletedProcess(arguments, code, out.decode(), err.decode())


def stored_runs(path: str = "runs.db") -> list[RunSnapshot[str]]:
    async def read() -> list[RunSnapshot[str]]:
        async with SqliteRepository(path) as runs:
            handles = [await Run.open(runs, info.run_id) for info in await runs.list_runs()]
            return [await handle.snapshot() for handle in handles]

    return asyncio.run(read())


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Run `ar` in the background, and kill it at the end of the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen([AR, *arguments], stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def submit(agent: Agent[str], *run_ids: str, message: str = "Go", start: bool = True) -> None:
    """Put Runs in runs.db, each driven until it ends or waits, or else left to a worker."""

    async def store() -> None:
        async with SqliteRepository("runs.db") as runs, agent.replace(repository=runs) as stored:
            for run_id in run_ids:
                run = await stored.submit(
                    message, budgets=Budgets(None), run_id=run_id, start=start
                )
                if start:
                    await run.wait()

    asyncio.run(store())


def paid() -> list[str]:
    ledger = Path("ledger")
    return [json.loads(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []
