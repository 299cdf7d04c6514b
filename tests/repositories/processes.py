"""Running a script in another Python process."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from subprocess import PIPE
from textwrap import dedent

_PRELUDE = """
import asyncio, sys
from purra import Agent, Budgets, PurraError, Run, SqliteRepository
from purra.testing import ScriptedModel
path = sys.argv[1]
"""


@asynccontextmanager
async def python(script: str, *arguments: object) -> AsyncIterator[asyncio.subprocess.Process]:
    command = sys.executable, "-c", _PRELUDE + dedent(script), *map(str, arguments)
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def output(process: asyncio.subprocess.Process) -> str:
    """What it printed. It must exit well, and complain of nothing."""
    out, err = await asyncio.wait_for(process.communicate(), 60)
    assert (process.returncode, err.decode()) == (0, "")
    return out.decode()


async def race(script: str, location: object, count: int) -> list[str]:
    """Start that many, let them go together once each has printed a line, and give their output."""
    async with AsyncExitStack() as stack:
        processes = [
            await stack.enter_async_context(python(script, location, n)) for n in range(count)
        ]
        for process in processes:
            await process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
        return await asyncio.gather(*map(output, processes))  # a deadlock would log its retry
