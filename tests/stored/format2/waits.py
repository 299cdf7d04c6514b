"""Ended Runs that waited for a person, a result or a time."""

from tests.stored.format2 import cast
from tests.support import first


async def write(repository):
    async with cast.desk(repository, []) as agent:
        run = await agent.submit("refund", run_id="amended", labels={"tenant": "a"}, priority=3)
        [item] = (await run.wait()).pending
        await run.approve(item.call_id, arguments={"cents": 300}, by="ana")
        await run.result()

        await first(await agent.submit("refund now", run_id="expired"), "run.completed")
        await cast.finish(await agent.submit("export", run_id="resolved"))

        await first(run := await agent.submit("nap", run_id="woken"), "run.sleeping")
        await run.steer("Wake up.", key="alarm", by="ana")
        await run.result()
