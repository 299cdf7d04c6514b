"""With `asyncio.eager_task_factory`, a task starts to run before `create_task` returns."""

import subprocess
import sys

import pytest

from tests import ROOT
from tests.components import unavailable

REFUND = """
import asyncio, sys
from purra import Agent, Budgets, MemoryRepository, tool
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call

@tool(policy="read")
async def find():
    return "found"

@tool(policy="write")
async def pay():
    return "paid"

@tool(policy="confirm")
def mail():
    return "mailed"

async def main(location):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    model = ScriptedModel([call("find"), call("pay"), call("mail"), "Done."])
    async with (
        open_repository(location) if location else MemoryRepository() as runs,
        Agent(model, tools=[find, pay, mail], repository=runs) as agent,
    ):
        worker = asyncio.create_task(agent.work())
        run = await agent.submit("Go", budgets=Budgets(100), start=False)
        for item in (await run.wait()).pending:
            await run.approve(item.call_id)
        print(*[it.text for it in (await run.result()).messages if it.role == "tool"])
    await worker

asyncio.run(main(sys.argv[1]))
"""

WORKFLOW = """
import asyncio
from purra import Workflow, tool

@tool(policy="confirm")
async def pay(cents: int) -> int:
    return cents

async def double(n: int) -> int:
    return 2 * n

async def book(flow, _):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(flow.step(double, n)) for n in range(3)]
    return await asyncio.gather(*(flow.call(pay, it.result()) for it in tasks))

async def main():
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with Workflow(book, tools=[pay]) as workflow:
        run = await workflow.submit(None)
        while pending := (await run.wait()).pending:
            await run.approve(pending[0].call_id)
        print((await run.result()).output)

asyncio.run(main())
"""


@pytest.fixture
def python():
    if sys.version_info >= (3, 12):
        return sys.executable
    if not (newer := ROOT / ".cache/python/bin/python").exists():
        unavailable("eager tasks need Python 3.12; `make test` installs one with micromamba")
    return newer


def run(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
@pytest.mark.slow
def test_each_tool_runs_once(python, store, tmp_path, request):
    if store == "postgres":
        location = request.getfixturevalue("postgres_dsn")
    else:
        location = tmp_path / "runs.db" if store == "sqlite" else ""
    done = run(python, "-c", REFUND, location)
    assert (done.stdout, done.stderr) == ("found paid mailed\n", "")


@pytest.mark.slow
def test_a_workflow_replays(python):
    done = run(python, "-c", WORKFLOW)
    assert (done.stdout, done.stderr) == ("[0, 2, 4]\n", "")


@pytest.mark.slow
def test_the_simulation_passes(python):
    done = run(python, "-m", "tests.simulation", "--eager", "--seeds", "100")
    assert done.returncode == 0, done.stdout + done.stderr
