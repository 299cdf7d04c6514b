"""Deltas are stored compactly, and share commits when many Runs stream. Readers lose nothing."""

import asyncio
import json

import pytest

from purra import Finish, MemoryRepository, ModelCapabilities, ReasoningDelta, Run, TextDelta
from purra.engine import pacing
from purra.testing.repository_suite.steps import journal as segments_of
from tests.support import agent_of, first, journal


class Piped:
    """Streams the parts that a test puts in the queue named by the Run's input."""

    capabilities = ModelCapabilities("piped")

    def __init__(self, *names):
        self.parts = {name: asyncio.Queue() for name in names}

    async def stream(self, request):
        queue, part = self.parts[request.messages[0].text], None
        while type(part) is not Finish:
            yield (part := await queue.get())
            queue.task_done()

    async def send(self, name, *parts):
        for part in parts:
            self.parts[name].put_nowait(TextDelta(part) if type(part) is str else part)
        await self.parts[name].join()


async def texts(run):
    return [it.payload.text for it in await journal(run) if it.kind == "output.delta"]


async def test_each_delta_of_one_commit_keeps_its_number_kind_and_text():
    parts = [ReasoningDelta("hm"), ReasoningDelta('"'), "a", "\ud83d", "[1]", ReasoningDelta("so")]
    async with agent_of(model := Piped("go")) as agent:
        run = await agent.submit("go")
        await model.send("go", *parts, "b", Finish("stop"))
        await run.result()
        events = await journal(await Run.open(agent.repository, run.id))
        stored = await segments_of(agent.repository, run.id)
    deltas = [it for it in events if it.kind.endswith(".delta")]
    assert [it.seq for it in events] == list(range(1, len(events) + 1))
    assert [(it.kind[0], it.payload.attempt, it.payload.text) for it in deltas] == [
        (kind, 1, text)
        for kind, text in zip("rroooro", ["hm", '"', "a", "\ud83d", "[1]", "so", "b"], strict=True)
    ]
    assert json.loads(stored[-1].data)[2][:4] == [
        ["r", 1, ["hm", '"']],
        ["o", 1, ["a", "\ud83d", "[1]"]],
        ["r", 1, ["so"]],
        ["o", 1, ["b"]],
    ]


async def test_a_reader_can_start_in_the_middle_of_a_commit():
    async with agent_of(model := Piped("go")) as agent:
        run = await agent.submit("go")
        await model.send("go", *"abc", Finish("stop"))
        await run.result()
        after = (await first(run, "output.delta")).seq
        rest = [it.payload.text async for it in run.events(after=after) if "delta" in it.kind]
    assert rest == ["b", "c"]


@pytest.fixture
async def crowded(monkeypatch):
    """An Agent whose other Run has just streamed so much that deltas now wait for an hour."""
    monkeypatch.setattr(pacing, "SPACING_S", 3600)
    monkeypatch.setattr(pacing, "LONGEST_DELAY_S", 3600)
    async with agent_of(Piped("other", "go"), repository=MemoryRepository()) as agent:
        other = await agent.submit("other")
        for count, text in enumerate("ab", 1):
            await agent.model.send("other", text)
            await shown(other, count)
        run = await agent.submit("go")
        await agent.model.send("go", "first")
        await shown(run, 1)
        for text in "second", "third":
            await agent.model.send("go", text)
            for _ in range(20):  # ample for a driver that had been woken
                await asyncio.sleep(0)
        yield agent, run


async def shown(run, count):
    while len(await texts(run)) < count:
        await asyncio.sleep(0)


async def test_among_many_streams_only_the_first_delta_is_committed_at_once(crowded):
    agent, run = crowded
    assert await texts(run) == ["first"]
    await agent.model.send("go", Finish("stop"))
    assert (await run.result()).output == "firstsecondthird"
    assert await texts(run) == ["first", "second", "third"]


@pytest.mark.parametrize("stop", [lambda _, run: run.cancel(), lambda agent, _: agent.aclose()])
async def test_a_stop_commits_the_deltas_that_were_waiting(crowded, stop):
    await stop(*crowded)
    assert await texts(crowded[1]) == ["first", "second", "third"]


async def check_each_is_shown(deltas, lease_s):
    """The model sends each one only when the one before it has been committed."""
    async with agent_of(model := Piped("go"), lease_s=lease_s) as agent:
        run = await agent.submit("go")
        for count, text in enumerate(deltas, 1):
            await model.send("go", text)
            await shown(run, count)
        assert await texts(run) == list(deltas)


async def test_a_delta_that_waits_is_committed_though_its_model_falls_silent(monkeypatch):
    monkeypatch.setattr(pacing, "SPACING_S", 3600)
    await check_each_is_shown("abcd", lease_s=3600)


async def test_no_delta_is_left_waiting_by_a_timer_that_rings_early(monkeypatch):
    """uvloop's timers do that."""
    loop = asyncio.get_running_loop()
    call_later = loop.call_later
    monkeypatch.setattr(pacing, "SPACING_S", 3600)
    monkeypatch.setattr(pacing, "LONGEST_DELAY_S", 600)
    monkeypatch.setattr(
        loop, "call_later", lambda s, *rest, **more: call_later(s * (s > 600), *rest, **more)
    )
    await check_each_is_shown("abcde", lease_s=36_000)
