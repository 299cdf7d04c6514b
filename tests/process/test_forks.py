"""Whatever was made before a fork works in the child, and the parent goes on unharmed."""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE
from textwrap import dedent

import pytest

from tests import ROOT
from tests.models.provider import Provider, delta
from tests.tools.mcp.test_faults import script, web  # noqa: F401 (fixtures)

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, os, sqlite3, sys, threading, warnings
from purra import PurraError
from purra.repositories import open_repository
from purra.testing.repository_suite.steps import decision, new_run, until

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
place = sys.argv[1]

def in_child(main):
    if not (pid := os.fork()):
        try:
            asyncio.run(main())
        except PurraError as error:
            print(error.code)
        os._exit(0)
    os.waitpid(pid, 0)
"""


async def python(*arguments):
    """What a fresh process prints. Neither it nor its children may complain."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-uWerror", *map(str, arguments)),
        stdout=PIPE,
        stderr=PIPE,
        cwd=ROOT,
        start_new_session=True,
    )
    try:
        out, err = await asyncio.wait_for(process.communicate(), 100)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, err.decode()) == (0, "")
    return out.decode().split()


async def printed(source, place):
    return await python("-c", PRELUDE + dedent(source), place)


async def in_every_state(kind, argument):
    await python("-m", "tests.process.forking", kind, argument)


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_dsn")
    return tmp_path / "runs.db"


@pytest.mark.parametrize("kind", ["Store", "Handler", "StoredAgent"])
async def test_an_agent_on_a_store(kind, location):
    await in_every_state(kind, location)
    if isinstance(location, Path):
        with closing(sqlite3.connect(location)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_an_agent_in_memory():
    await in_every_state("Store", "")


async def test_a_gateway():
    async with Provider() as provider:
        await in_every_state("Gateway", provider.url)
        # Two children in each of four states, and the parent's five loops, each connect once.
        assert provider.accepted == 2 * 4 + 5


async def test_the_platforms_client():
    async with Provider() as provider:
        await in_every_state("Platform", provider.url)


async def test_mcp_tools(tmp_path):
    await in_every_state("Mcp", tmp_path)


async def test_mcp_tools_over_http(request):
    await in_every_state("McpOverHttp", request.getfixturevalue("web").url)


async def test_a_closed_repository_stays_closed(location):
    source = """
        runs = open_repository(place)
        asyncio.run(runs.list_runs())
        asyncio.run(runs.aclose())
        in_child(runs.list_runs)
        in_child(lambda: runs.create(new_run()))
    """
    assert await printed(source, location) == ["closed", "closed"]


async def test_a_child_follows_a_handle_whose_run_its_parent_drives(location):
    source = """
        from purra import Agent, Budgets
        from purra.testing import ScriptedModel

        async def cancel_and_follow():
            await run.cancel()
            print((await run.wait()).status)
            await agent.aclose()

        async def main():
            global agent, run
            model = ScriptedModel([asyncio.Event().wait])
            async with open_repository(place) as runs, Agent(model, repository=runs) as agent:
                run = await agent.submit("Go", budgets=Budgets(None))
                await until("the model call", lambda: bool(model.requests))
                await asyncio.to_thread(in_child, cancel_and_follow)

        asyncio.run(main())
    """
    assert await printed(source, location) == ["canceled"]


async def test_a_parent_hears_of_its_childs_commit(location):
    source = """
        async def main():
            async with open_repository(place) as runs:
                await runs.create(new_run())
                heard = []
                runs.watch("run", lambda seq, segment: heard.append(seq))
                await until("the first look", lambda: 1 in heard)
                in_child(lambda: runs.append(decision(1)))
                async with asyncio.timeout(4):  # sooner than PostgreSQL's catching up
                    await until("the notice", lambda: 2 in heard)

        asyncio.run(main())
    """
    assert await printed(source, location) == []


async def test_a_child_of_a_stuck_transaction_is_refused_that_file_alone(tmp_path):
    source = """
        import subprocess

        HOLD = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
        HOLD += "db.execute('BEGIN IMMEDIATE'); print(flush=True); sys.stdin.read()"
        statements = []

        def connect(*arguments, connect=sqlite3.connect, **options):
            db = connect(*arguments, **options)
            db.set_trace_callback(statements.append)
            return db

        async def main():
            async with open_repository(place) as runs:
                await runs.create(new_run())
                os.symlink(place, f"{place}.link")
                command = [sys.executable, "-c", HOLD, place]
                with subprocess.Popen(command, stdin=-1, stdout=-1) as holder:
                    holder.stdout.readline()
                    statements.clear()
                    append = asyncio.create_task(runs.append(decision(1)))
                    await until("the transaction", lambda: "BEGIN IMMEDIATE" in statements)
                    in_child(runs.list_runs)
                    in_child(open_repository(f"{place}.link").list_runs)
                    in_child(open_repository(f"{place}.other").list_runs)
                print(await append)
                in_child(runs.list_runs)

        sqlite3.connect = connect
        asyncio.run(main())
    """
    assert await printed(source, tmp_path / "runs.db") == ["closed", "closed", "True"]


async def test_a_child_does_not_keep_a_stream_open_that_its_parent_has_left():
    source = """
        import signal
        from purra.models import OpenAIChat
        from tests.models.provider import request

        async def main():
            async with OpenAIChat("demo", base_url=place, api_key="none") as gateway:
                await anext(stream := gateway.stream(request()))
                if not os.fork():
                    os.closerange(1, 3)
                    signal.pause()
                await stream.aclose()
            await asyncio.to_thread(sys.stdin.read)

        asyncio.run(main())
    """
    async with Provider() as provider:
        provider.send(delta(content="Hel"), then="hang")
        command = sys.executable, "-c", PRELUDE + dedent(source), provider.url
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, cwd=ROOT, start_new_session=True
        )
        try:
            await provider.until(lambda: provider.received)
            await provider.all_closed()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()


async def test_a_fork_while_a_gateway_loads_its_libraries():
    source = """
        from purra.models import OpenAIChat
        from tests.models.provider import ask

        gateway = OpenAIChat("demo", base_url=place, api_key="none")

        async def greet():
            print((await ask(gateway)).text)

        async def main():
            first = asyncio.create_task(greet())
            await until("the import", lambda: "purra.models.http.sse" in sys.modules)
            in_child(greet)
            await first

        asyncio.run(main())
    """
    async with Provider() as provider:
        assert await printed(source, provider.url) == ["Hello", "Hello"]
