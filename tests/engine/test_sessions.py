"""Conversations that span Runs, and Runs that are submitted twice."""

import asyncio

import pytest

from purra import (
    Agent,
    Budgets,
    Finish,
    Happened,
    MemoryRepository,
    Message,
    ModelError,
    PurraError,
    SqliteRepository,
    tool,
)
from purra.testing import ScriptedModel, call

TOOLS = [
    tool(policy="read", name="look")(lambda: "seen"),
    tool(policy="confirm", name="pay")(lambda: "paid"),
    tool(policy="write", name="send")(lambda: 1 / 0),
]


@pytest.fixture(params=["memory", "sqlite"])
async def make(request, tmp_path):
    """Makes agents that share one repository."""
    memory = request.param == "memory"
    agents = []

    def make(*replies, **options):
        options = {"tools": TOOLS, "budgets": Budgets(None), **options}
        agents.append(Agent(ScriptedModel(replies), repository=repository, **options))
        return agents[-1]

    async with MemoryRepository() if memory else SqliteRepository(tmp_path / "db") as repository:
        yield make
        for agent in agents:
            await agent.aclose()


async def say(agent, text, session="chat", **options):
    run = await agent.submit(text, session=session, **options)
    await run.wait()
    return run


async def history(make, **options):
    """What the next Run of the session starts from."""
    agent = make("ok")
    await say(agent, "next", **options)
    return agent.model.requests[0].messages[:-1]


async def refusal(submission):
    with pytest.raises(PurraError) as caught:
        await submission
    return caught.value.code


async def test_a_run_starts_from_the_earlier_runs_of_its_session(make):
    signed = Finish("tool_calls", provider_state={"signature": "s"})
    agent = make([call("look"), signed], "one", "two", "other", instructions="Be brief.")
    first = await (await say(agent, "1")).result()
    second = await (await say(agent, "2")).result()
    await say(agent, "3", session="elsewhere")
    assert second.messages == [Message("user", "2"), Message("assistant", "two")]
    assert second.usage.model_calls == 2
    messages = await history(make)
    assert messages == first.messages + second.messages
    assert [message.text for message in messages] == ["1", "", "seen", "one", "2", "two"]
    assert messages[1].provider_state == {"signature": "s"}


async def test_one_run_is_active_in_a_session(make):
    agent = make(call("pay"))
    attempts = [agent.submit("go", session="chat") for _ in range(3)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    [run] = [outcome for outcome in outcomes if not isinstance(outcome, PurraError)]
    assert [outcome.code for outcome in outcomes if outcome is not run] == ["session_busy"] * 2
    assert (await run.wait()).status == "waiting"
    assert await refusal(say(agent, "again")) == "session_busy"
    await run.cancel()
    _, asked, result, _ = await history(make)
    assert result.is_error and result.tool_call_id == asked.tool_calls[0].id


async def test_a_session_keeps_its_agent_scope_and_presentation(make):
    scope = {"tenant": "acme", "user": 1}
    await say(make("one"), "1", scope=scope)
    for agent, other in [
        (make(name="other"), scope),
        (make(response_presentation="direct"), scope),
        (make(), {**scope, "user": 2}),
        (make(), None),
    ]:
        assert await refusal(say(agent, "2", scope=other)) == "session_conflict"
    assert len(await history(make, scope={"user": 1, "tenant": "acme"})) == 2


async def test_a_failed_run_leaves_no_half_answer(make):
    await say(make(["half", ModelError("down", "Down.")]), "1")
    messages = await history(make)
    assert [message.role for message in messages] == ["user", "assistant"]
    assert "half" not in messages[1].text


async def test_an_uncertain_write_reads_as_unknown_until_it_is_reconciled(make):
    run = await say(make(call("send")), "1")
    await run.cancel()
    [pending] = (await run.wait()).pending
    assert "outcome unknown" in (await history(make))[2].text
    await run.reconcile(pending.call_id, Happened("sent"))
    assert (await history(make))[2].text == "sent"
    assert (await run.snapshot()).pending == []


@pytest.mark.parametrize("session", [None, "chat"])
async def test_submitting_a_run_id_again_gives_the_same_run(make, session):
    agent = make(call("pay"), "done")
    same = {"session": session, "run_id": "r1", "scope": "acme"}
    [pending] = (await (await say(agent, "go", **same)).snapshot()).pending
    again = await say(agent, [{"role": "user", "content": "go"}], **same)
    await again.approve(pending.call_id)
    assert (await again.result()).output == "done"
    assert await refusal(say(agent, "stop", **same)) == "run_conflict"
    assert await refusal(say(make(name="other"), "go", **same)) == "run_conflict"
    assert await refusal(say(agent, "go", **same | {"scope": "other"})) == "run_conflict"
    assert [info.run_id for info in await agent.repository.list_runs()] == ["r1"]
