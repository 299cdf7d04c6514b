"""Whole Runs, through Agent."""

import asyncio

from purra import Agent, Budgets, Run, Tool, tool
from purra.repositories import RunRepository
from purra.testing.repository_suite.steps import (
    PATIENCE_S,
    until,
)
from purra.testing.scripted import ScriptedModel, call

_TEXT = "nul \0, half a pair \ud83d, a line\u2028break, 🧾"


def _agent(repository: RunRepository, model: ScriptedModel, *tools: Tool) -> Agent[str]:
    return Agent(model, tools=tools, repository=repository, budgets=Budgets(None))


def _pay_tool(paid: list[int]) -> Tool:
    @tool(policy="confirm")
    async def pay(cents: int) -> str:
        """Make a payment."""
        paid.append(cents)
        return "paid"

    return pay


async def _lines(run: Run[str]) -> list[str]:
    return [event.to_json() async for event in run.events(private=True)]


class Runs:
    async def test_a_follower_sees_what_a_replay_sees(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        following = asyncio.Event()
        model = ScriptedModel([["Any text: ", following.wait, _TEXT]])
        async with asyncio.timeout(PATIENCE_S), _agent(repository, model) as agent:
            run = await agent.submit(_TEXT)
            followed = []
            async for event in (await Run.open(peer, run.id)).events(private=True):
                followed.append(event)
                following.set()
            assert [event.seq for event in followed] == list(range(1, len(followed) + 1))
            assert [event.to_json() for event in followed] == await _lines(run)
            result = await (await Run.open(peer, run.id)).result()
        assert (result.messages[0].content, result.output) == (_TEXT, f"Any text: {_TEXT}")

    async def test_an_approval_from_elsewhere_lets_the_run_go_on(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        paid: list[int] = []
        model = ScriptedModel([call("pay", cents=5), "Paid."])
        async with asyncio.timeout(PATIENCE_S), _agent(repository, model, _pay_tool(paid)) as agent:
            run = await agent.submit("Pay.")
            assert (await run.wait()).status == "waiting"
            (item,) = await peer.pending()
            assert (item.run_id, item.arguments, paid) == (run.id, {"cents": 5}, [])
            elsewhere = await Run.open(peer, run.id)
            result, _ = await asyncio.gather(run.result(), elsewhere.approve(item.call_id))
        assert (result.output, paid, await peer.pending()) == ("Paid.", [5], [])

    async def test_a_cancel_from_elsewhere_stops_the_owner(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        model = ScriptedModel([["Thinking", asyncio.Event().wait]])
        async with asyncio.timeout(PATIENCE_S), _agent(repository, model) as agent:
            run = await agent.submit("Think.")
            await until("the model call", lambda: bool(model.requests))
            await (await Run.open(peer, run.id)).cancel()
            assert (await run.wait()).status == "canceled"
        await peer.delete(run.id)
        assert await repository.list_runs() == []

    async def test_another_agent_resumes_what_one_handed_back(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        stuck = ScriptedModel([["Half", asyncio.Event().wait]])
        async with asyncio.timeout(PATIENCE_S):
            async with _agent(repository, stuck) as agent:
                await agent.submit("Answer.", run_id="run")
                await until("the model call", lambda: bool(stuck.requests))
            assert (await peer.head("run")).lease_left_s == 0
            async with _agent(peer, ScriptedModel(["Whole."])) as agent:
                assert (await (await agent.resume("run")).result()).output == "Whole."

    async def test_a_session_goes_on_elsewhere(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        model = ScriptedModel([_TEXT, "Again."])
        for handle, text in (repository, "One."), (peer, "Two."):
            async with asyncio.timeout(PATIENCE_S), _agent(handle, model) as agent:
                await (await agent.submit(text, session="chat")).result()
        said = [message.content for message in model.requests[-1].messages]
        assert said[-3:] == ["One.", _TEXT, "Two."]

    async def test_two_workers_drive_each_queued_run_once(
        self, repository: RunRepository, peer: RunRepository
    ) -> None:
        model = ScriptedModel(lambda request: f"Heard {request.messages[-1].content}")
        async with (
            asyncio.timeout(PATIENCE_S),
            _agent(repository, model) as here,
            _agent(peer, model) as there,
            asyncio.TaskGroup() as group,
        ):
            workers = [group.create_task(agent.work(concurrency=3)) for agent in (here, there)]
            runs = [await here.submit(str(n), start=False) for n in range(12)]
            outputs = [(await run.result()).output for run in runs]
            for worker in workers:
                worker.cancel()
        assert outputs == [f"Heard {n}" for n in range(12)]
        assert len(model.requests) == 12
