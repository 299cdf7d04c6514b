"""Ended Runs that changed hands after a deploy or a crash, or whose write got away."""

import asyncio
import threading

from purra import Run, tool
from purra.testing import ScriptedModel, call
from tests.durability.faulty_link import FaultyLink
from tests.stored import workflows
from tests.stored.format2 import cast
from tests.support import agent_of, first, until, working


async def write(repository):
    await _deploy(repository)
    await _late_report(repository)
    await _detached_write(repository)
    await _replayed_workflow(repository)


async def _deploy(repository):
    async with agent_of(["Done."], name="deployed", repository=repository) as old:
        await old.submit("Go.", run_id="adopted", start=False)
    run = await Run.open(repository, "adopted")
    async with old.replace(model=ScriptedModel(["Done."], model="newer")) as new:
        async with working(new):
            await first(run, "run.blocked")
        async with new.replace(on_change="adopt", version=1) as adopter:
            await (await adopter.resume(run.id)).result()


async def _late_report(repository):
    link = FaultyLink(repository, hangs=True)
    link.fail_commit("tool.completed", made=False, cut=True)
    async with cast.desk(link, []).replace(lease_s=cast.LEASE_S) as old:
        await old.submit("book", run_id="reported late")
        await until(lambda: link.refused)
        async with cast.desk(repository, []) as new:
            await (run := await new.resume("reported late")).wait()
            link.restore()
            await first(run, "tool.reported")
            await run.result()


async def _detached_write(repository):
    over = threading.Event()

    @tool(policy="write", timeout_s=0.2)
    async def send() -> None:
        await asyncio.to_thread(over.wait, 60)

    async with agent_of([call("send"), "Done."], send, repository=repository) as agent:
        await (run := await agent.submit("Send.", run_id="detached")).wait()
        over.set()
        await cast.finish(run)


async def _replayed_workflow(repository):
    async with workflows.build(repository, []) as workflow:
        await (await workflow.submit("replayed", run_id="workflow replayed")).wait()
    async with workflows.build(repository, []) as workflow:
        await cast.finish(await workflow.resume("workflow replayed"))
