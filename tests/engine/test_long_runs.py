"""A decision on a long Run reads only the end of its journal, and sees what a full read would."""

import asyncio

import pytest

from purra import Budgets, MemoryRepository, PurraError, Run, tool
from purra.testing import ScriptedModel, call
from tests.support import agent_of, by_turn, last_work_request

TURNS = 30


class Counting(MemoryRepository):
    segments_read = 0

    async def read(self, run_id, after):
        page = await super().read(run_id, after)
        self.segments_read += len(page)
        return page


@tool(policy="confirm")
async def pay(cents: int) -> str:
    """Pay."""
    return f"paid {cents}"


def payer(repository, first_cents=0):
    calls = [call("pay", cents=first_cents + number) for number in range(TURNS)]
    script = by_turn(*calls, "done")

    def reply(request):
        return script(request) if request.messages[-1].text != "my secret" else "noted"

    budgets = Budgets(None, max_model_calls=None, max_tool_calls=None)
    return agent_of(ScriptedModel(reply), pay, repository=repository, budgets=budgets)


async def approve(run, times):
    for _ in range(times):
        await run.approve((await run.wait()).pending[0].call_id)
    return await run.wait()


@pytest.mark.parametrize("session", [None, "chat"])
async def test_a_late_approval_reads_no_more_than_an_earlier_one(session):
    async with payer(repository := Counting()) as agent:
        await (await agent.submit("my secret", session=session)).result()
        run, read = await agent.submit("go", session=session), []
        for _ in range(TURNS - 1):
            before = repository.segments_read
            await approve(await agent.resume(run.id), 1)
            read.append(repository.segments_read - before)
        assert read[-1] == read[TURNS // 2] < TURNS
        assert (await approve(run, 1)).final_output == "done"


async def test_decisions_from_elsewhere_are_seen():
    async with payer(repository := MemoryRepository()) as agent, payer(repository) as other:
        run = await agent.submit("go")
        await approve(run, 20)
        await approve(await other.resume(run.id), 5)
        assert await run.snapshot() == await (await Run.open(repository, run.id)).snapshot()
        await approve(run, 5)
        results = [it.text for it in (await run.result()).messages if it.role == "tool"]
    assert results == [f"paid {cents}" for cents in range(TURNS)]


async def test_changing_a_snapshot_changes_no_later_one():
    async with payer(MemoryRepository()) as agent:
        run = await agent.submit("go")
        (await approve(run, 20)).pending[0].arguments["cents"] = 999
        assert (await run.snapshot()).pending[0].arguments == {"cents": 20}


async def test_a_deleted_run_of_the_session_is_not_sent_to_the_model_again():
    async with payer(repository := MemoryRepository()) as agent:
        await (earlier := await agent.submit("my secret", session="chat")).result()
        run = await agent.submit("go", session="chat")
        await approve(run, 20)
        assert last_work_request(agent).messages[0].text == "my secret"
        await repository.delete(earlier.id)
        await approve(run, 1)
        assert last_work_request(agent).messages[0].text == "go"


async def test_a_run_that_takes_the_id_of_a_deleted_one_is_read_afresh():
    async with payer(repository := MemoryRepository()) as agent, payer(repository, 500) as other:
        run = await agent.submit("go", run_id="same")
        await approve(run, 20)
        await (await other.resume("same")).cancel()
        await repository.delete("same")
        await approve(await other.submit("go", run_id="same"), 25)
        snapshot = await run.snapshot()
        assert snapshot == await (await Run.open(repository, "same")).snapshot()
        await (await other.resume("same")).cancel()
        await repository.delete("same")
        with pytest.raises(PurraError, match="no Run"):
            await run.snapshot()


async def test_a_summary_of_the_only_earlier_run_is_not_sent_once_that_is_deleted():
    numbers = iter(range(100))

    def reply(request):
        if request.purpose == "compaction":
            return "They said: my secret" if "my secret" in repr(request.messages) else "Nothing."
        if request.messages[-1].text == "my secret":
            return "noted"
        return ["thinking aloud " * 100, call("pay", cents=next(numbers))]

    model = ScriptedModel(reply, context_window=4000, max_generation_tokens=500)
    async with agent_of(model, pay, repository=(repository := MemoryRepository())) as agent:
        await (earlier := await agent.submit("my secret", session="chat")).result()
        run = await agent.submit("go", session="chat")
        await approve(run, 14)
        await asyncio.gather(run.wait(), run.snapshot(), agent.resume(run.id))
        assert "They said: my secret" in repr(last_work_request(agent))
        await repository.delete(earlier.id)
        await approve(run, 1)
        assert "my secret" not in repr(last_work_request(agent))
