"""A callback may be a plain or an async function. Tools' and Agents' are tested elsewhere."""

import asyncio

import httpx

from purra import Message, Plan, PlanStep, tool
from purra.faas.server import serve
from purra.testing import call, crash_points
from tests.support import agent_of


async def test_an_async_on_ready_can_call_the_server(tmp_path):
    status = asyncio.get_running_loop().create_future()

    async def on_ready(address):
        async with httpx.AsyncClient(trust_env=False) as http:
            reply = await http.get(f"http://{address}/serverless/v1/functions")
        status.set_result(reply.status_code)

    serving = asyncio.create_task(serve(tmp_path, port=0, on_ready=on_ready))
    try:
        assert await asyncio.wait_for(status, 20) == 200
    finally:
        serving.cancel()
        await asyncio.wait([serving])


async def test_an_async_on_text_hears_each_fragment():
    heard = []

    class Planner:
        def __init__(self, tasks):
            self.tasks = tasks

        async def hear(self, text, attempt):
            heard.append(text)

        async def plan(self, request):
            goal = await self.tasks.call([Message("user", "Plan.")], on_text=self.hear)
            return Plan([PlanStep("only", goal)])

    agent = agent_of(lambda request: ["Look", " up"], planner_factory=Planner)
    await agent.invoke("go", planning_mode="planned")
    assert heard == ["Look", " up"]


async def test_the_crash_kit_takes_a_plain_decide():
    @tool(policy="confirm")
    async def pay(): ...

    asked = []
    crashes = crash_points(
        agent_of([call("pay")], pay), "go", decide=lambda run, item: asked.append(item.tool)
    )
    assert {crash.snapshot.status async for crash in crashes} == {"waiting"}
    assert set(asked) == {"pay"}
