"""The journal, as its readers see it."""

import asyncio
import json
from contextlib import aclosing
from datetime import timedelta

import pytest

from purra import (
    Agent,
    Budgets,
    Event,
    MemoryRepository,
    ModelError,
    ReasoningDelta,
    Run,
    SqliteRepository,
    ToolError,
    tool,
)
from purra.testing import ScriptedModel, call

ENDINGS = {"run.completed", "run.failed", "run.canceled"}


@tool(policy="confirm")
async def pay(cents: int) -> str:
    return "secret receipt"


@tool(policy="read")
async def look() -> str:
    raise ToolError("secret fault")


@pytest.fixture(params=["memory", "sqlite"])
async def submit(request, tmp_path):
    """Starts a Run, and gives its handle and that of a reader who has no Agent."""
    memory = request.param == "memory"
    agents = []

    async def submit(*replies):
        agent = Agent(
            ScriptedModel(replies),
            instructions="secret prompt",
            tools=[pay, look],
            repository=repository,
            response_presentation="direct",
        )
        agents.append(agent)
        run = await agent.submit("secret input", budgets=Budgets(None), scope="secret scope")
        return run, await Run.open(repository, run.id)

    async with MemoryRepository() if memory else SqliteRepository(tmp_path / "db") as repository:
        yield submit
        for agent in agents:
            await agent.aclose()


async def read(run, **options):
    return [event async for event in run.events(**options)]


async def test_the_events_of_a_whole_run(submit):
    run, reader = await submit(
        [ReasoningDelta("secret thought"), call("look")], call("pay", cents=5), ["Pa", "id"]
    )
    following = asyncio.gather(read(run), read(reader, private=True))
    [pending] = (await run.wait()).pending
    assert (await read(reader, follow=False))[-1].payload.pending == [pending]
    await run.approve(pending.call_id, by="ana")
    public, everything = await following
    assert [event.kind for event in public] == [
        "run.started",
        *("tool.started", "tool.failed"),
        *("approval.requested", "run.waiting", "approval.resolved"),
        *("tool.started", "tool.completed"),
        *("output.delta", "output.delta", "output.final", "run.completed"),
    ]
    asked, resolved = public[3].payload, public[5].payload
    assert (asked.call_id, asked.tool, asked.arguments) == (pending.call_id, "pay", {"cents": 5})
    assert (resolved.approved, resolved.by) == (True, "ana")
    assert "secret" not in "".join(event.to_json() for event in public)
    assert public == [event for event in everything if event.visibility == "public"]
    last_seq = (await run.snapshot()).last_seq
    assert [event.seq for event in everything] == list(range(1, last_seq + 1))
    assert "reasoning.delta" in {event.kind for event in everything}
    for event in everything:
        assert isinstance(event, Event) and event.run_id == run.id
        assert event.at.utcoffset() == timedelta(0)
    for after in range(last_seq + 2):
        assert await read(reader, after=after, private=True) == everything[after:]


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        ("hi", "run.completed"),
        (ModelError("down", "Down."), "run.failed"),
        (call("pay", cents=5), "run.canceled"),
    ],
)
async def test_there_is_one_ending_and_it_is_last(submit, reply, ending):
    run, reader = await submit(reply)
    beyond = asyncio.gather(read(run, after=999), read(reader, after=999))
    await run.wait()
    await reader.cancel()
    await run.cancel()
    kinds = [event.kind for event in await read(run)]
    assert [kind for kind in kinds if kind in ENDINGS] == [ending] == kinds[-1:]
    assert await beyond == [[], []]


async def test_a_stalled_reader_holds_nothing_up_and_misses_nothing(submit):
    chunks = [f"{n:1000}" for n in range(3000)]
    run, _ = await submit(chunks)
    async with aclosing(run.events()) as events:
        await anext(events)
        await run.result()
        assert [e.payload.text async for e in events if e.kind == "output.delta"] == chunks


@pytest.mark.parametrize("text", ["a\nb\r", "\u2028\x85\x0b", "\0", "\ud800", "é😀"], ids=ascii)
async def test_any_text_makes_one_line_of_json(submit, text):
    _, reader = await submit(text)
    for event in await read(reader, private=True):
        [line] = event.to_json().splitlines()
        fields = json.loads(line.encode())
        assert list(fields) == ["run_id", "seq", "at", "kind", "visibility", "payload"]
        assert (fields["seq"], fields["kind"]) == (event.seq, event.kind)
        if event.kind == "output.final":
            assert fields["payload"]["output"] == text
    assert (await reader.result()).output == text
