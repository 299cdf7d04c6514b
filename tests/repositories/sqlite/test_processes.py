"""One file, several processes."""

from contextlib import AsyncExitStack

import pytest

from purra import Agent, Budgets, Run, SqliteRepository
from purra.testing import ScriptedModel
from tests.repositories.processes import output, python

_OPEN_EACH = """
async def main(path):
    async with SqliteRepository(path) as store, Agent(ScriptedModel([]), repository=store) as agent:
        await agent.submit("Go.", budgets=Budgets(None), start=False)

print("ready", flush=True)
while name := sys.stdin.readline().strip():
    asyncio.run(main(f"{path}/{name}"))
    print("ready", flush=True)
"""


@pytest.mark.slow
async def test_many_processes_open_one_new_file_at_once(tmp_path):
    names = [f"{n}.db" for n in range(8)]
    async with AsyncExitStack() as stack:
        crowd = [await stack.enter_async_context(python(_OPEN_EACH, tmp_path)) for _ in range(6)]
        for name in *names, "":
            for process in crowd:
                assert await process.stdout.readline() or await output(process)
            for process in crowd:
                process.stdin.write(f"{name}\n".encode())
        for process in crowd:
            await output(process)
    for name in names:
        async with SqliteRepository(tmp_path / name) as repository:
            assert len(await repository.list_runs()) == len(crowd)


_SPEAK_WHEN_ASKED = """
async def asked():
    await asyncio.to_thread(sys.stdin.readline)

async def main():
    model = ScriptedModel([[asked, "One. ", asked, "Two."]])
    async with SqliteRepository(path) as store, Agent(model, repository=store) as agent:
        await (await agent.resume("run")).result()

asyncio.run(main())
"""


async def test_a_reader_follows_a_run_that_another_process_drives(path):
    async with SqliteRepository(path) as repository, AsyncExitStack() as stack:
        agent = Agent(ScriptedModel([]), repository=repository)
        run = await agent.submit("Count.", run_id="run", budgets=Budgets(None), start=False)
        process = await stack.enter_async_context(python(_SPEAK_WHEN_ASKED, path))
        texts = []
        async for event in run.events():
            if event.kind == "output.delta":
                texts.append(event.payload.text)
            if event.kind == "run.started" or texts == ["One. "]:
                process.stdin.write(b"\n")
        assert (texts, event.kind) == (["One. ", "Two."], "run.completed")
        await output(process)


_NEVER_CLOSE = """
import os

store = SqliteRepository(path)

async def main():
    agent = Agent(ScriptedModel(["Kept."]), repository=store, budgets=Budgets(None))
    await (await agent.submit("Go.", run_id="run")).result()
    store.watch("run", lambda seq, segment: None)
    if sys.argv[2] == "dies":
        os._exit(0)
    stuck = agent.replace(model=ScriptedModel([asyncio.Event().wait]))
    await stuck.submit("Go.")

asyncio.run(main())
"""


@pytest.mark.parametrize("how", ["returns", "dies"])
async def test_an_unclosed_repository_neither_hangs_the_exit_nor_loses_an_event(path, how):
    async with python(_NEVER_CLOSE, path, how) as process:
        await output(process)
    async with SqliteRepository(path) as repository:
        assert (await (await Run.open(repository, "run")).snapshot()).final_output == "Kept."
