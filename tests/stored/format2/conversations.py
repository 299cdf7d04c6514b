"""Ended Runs that were steered, queued, forked or undone, or that follow an erased one."""

import asyncio

from purra import ModelWorkPlanner, tool
from purra.testing import call
from tests.stored.format2 import cast
from tests.support import agent_of, until

SECRET = "My PIN is 0451."


async def write(repository):
    async with cast.desk(repository, []) as agent:
        await _busy_session(agent)
        await _lineage(agent)
        await _erasure(agent)
    await _steered_plan(repository)


async def _busy_session(agent):
    await (run := await agent.submit("refund", run_id="steered", session="chat")).wait()
    await agent.submit("It came broken.", run_id="message", session="chat", if_busy="steer")
    queued = await agent.submit("Thanks.", run_id="admitted", session="chat", if_busy="queue")
    await cast.finish(run)
    await queued.result()


async def _lineage(agent):
    await (await agent.submit("book", run_id="forked", session="trip")).result()
    await (fork := await agent.fork("forked")).result()
    await (await agent.undo(fork.id, by="ana")).result()
    await (await agent.fork(fork.id, input="Hello.", session="branch")).result()


async def _erasure(agent):
    await (await agent.submit(SECRET, run_id="erased", session="private")).result()
    await (await agent.submit("Hello.", run_id="follower", session="private")).result()
    await (await agent.fork("follower")).result()
    await agent.repository.delete("erased")


async def _steered_plan(repository):
    steered = asyncio.Event()
    plan = ['{"steps": [{"id": "1", ', '"goal": "Look.", "tools": ["look"]}]}']
    replies = [plan, [steered.wait, call("look")], '{"steps": [{"id": "2", "goal": "Tell."}]}']

    @tool(policy="read")
    async def look() -> str:
        return "seen"

    def reply(request):
        return replies.pop(0) if replies else "Done."

    options = {"planner_factory": ModelWorkPlanner, "repository": repository}
    async with agent_of(reply, look, name="strategist", **options) as agent:
        run = await agent.submit("Go.", run_id="steered plan", planning_mode="planned")
        await until(lambda: len(replies) == 1)
        await run.steer("Quickly.")
        steered.set()
        await run.result()
