"""What holds for any script of replies, tool outcomes, decisions and cancel points."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from purra import (
    Budgets,
    Happened,
    Limits,
    MemoryRepository,
    ModelError,
    NotHappened,
    PurraError,
    ReasoningDelta,
    Retries,
    ToolCall,
    ToolContext,
    ToolError,
    tool,
)
from purra.engine import journals
from purra.testing import call
from tests.support import agent_of, check_history, journal, other_tasks

ENDINGS = {"run.completed", "run.failed", "run.canceled"}

outcomes = st.sampled_from(["ok", "ok", "refuse", "crash", "self-cancel"])
calls = st.one_of(
    st.builds(
        call,
        st.sampled_from(["read", "write", "confirm"]),
        outcome=outcomes,
        yields=st.integers(0, 4),
    ),
    st.sampled_from(
        [call("nonesuch"), call("read", outcome=3), ToolCall("same", "write", '{"outco')]
    ),
)
texts = st.text(st.characters(), min_size=1, max_size=4) | st.just("\ud83c\x00")
replies = st.one_of(
    st.lists(calls, min_size=1, max_size=4),
    st.lists(calls | texts | st.just(ReasoningDelta("hm")), min_size=1, max_size=4),
    st.tuples(texts, st.just(ModelError("provider_error", "busy", retryable=True))),
)
budgets = st.builds(
    Budgets,
    st.none() | st.integers(0, 60),
    max_model_calls=st.integers(0, 12),
    max_tool_calls=st.none() | st.integers(0, 12),
)


class SlowRepository(MemoryRepository):
    """Lets other tasks run around each commit, as a real store does, so that decisions race."""

    def __init__(self, yields):
        super().__init__()
        self.yields = yields

    async def append(self, commit):
        await yield_to_loop(self.yields)
        committed = await super().append(commit)
        await yield_to_loop(self.yields)
        return committed


async def yield_to_loop(times):
    for _ in range(times):
        await asyncio.sleep(0)


class World:
    def __init__(self):
        self.writes = []
        self.writing = 0
        self.overlapped = False

    def tools(self):
        async def act(ctx: ToolContext, outcome: str, yields: int):
            await ctx.progress("begun")
            await yield_to_loop(yields)
            if outcome == "refuse":
                raise ToolError("no")
            if outcome != "ok":
                raise RuntimeError("boom") if outcome == "crash" else asyncio.CancelledError()
            return outcome

        async def write(ctx: ToolContext, outcome: str, yields: int):
            self.writes.append(ctx.call_id)
            self.overlapped |= self.writing > 0
            self.writing += 1
            try:
                return await act(ctx, outcome, yields)
            finally:
                self.writing -= 1

        return [
            tool(policy="read", name="read")(act),
            tool(policy="write", name="write")(write),
            tool(policy="confirm", name="confirm")(write),
        ]


async def host(run, choices, cancel_at):
    """Decide each request as it is published, and perhaps cancel. Returns the events seen."""
    seen, reruns = [], set()
    async for event in run.events(private=True):
        seen.append(event)
        yes = choices[event.seq % len(choices)]
        try:
            if event.seq == cancel_at:
                await run.cancel()
            elif event.kind == "approval.requested":
                await (run.approve if yes else run.reject)(event.payload.call_id)
            elif event.kind == "tool.uncertain":
                again = not yes and event.payload.call_id not in reruns
                reruns.add(event.payload.call_id)
                await run.reconcile(event.payload.call_id, NotHappened() if again else Happened(1))
        except PurraError as error:
            assert error.code == "run_ended"
    return seen


async def play(script, budgets, presentation, choices, cancel_at, yields):
    world, repository = World(), SlowRepository(yields)
    agent = agent_of(
        [*script, *["done"] * 3],
        *world.tools(),
        repository=repository,
        response_presentation=presentation,
        retries=Retries(backoff_s=0),
        limits=Limits(stop_grace_s=5),
    )
    async with agent:
        run = await agent.submit("go", budgets=budgets)
        seen = await host(run, choices, cancel_at)
    assert not other_tasks()
    events = await journal(run)

    assert events[: len(seen)] == seen
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    public = [event.kind for event in events if event.visibility == "public"]
    assert [kind for kind in public if kind in ENDINGS] == public[-1:]

    stored = await journals.load(repository, run.id)
    if (live := run._root.final_state()) and live.seq == stored.seq:
        assert replace(live, driven_s=0) == replace(stored, driven_s=0)

    check_history(stored.root.program.messages)
    for request in agent.model.requests:
        check_history(request.messages)
    check_spending(await run.snapshot(), budgets, agent.model.requests)
    check_writes(world, events)


def check_spending(snapshot, budgets, requests):
    usage = snapshot.usage
    assert len(requests) <= usage.model_calls <= budgets.max_model_calls
    if budgets.max_tool_calls is not None:
        assert usage.tool_calls <= budgets.max_tool_calls
    if (cap := budgets.max_run_generation_tokens) is not None:
        assert usage.generation_tokens + usage.estimated_generation_tokens <= cap


def check_writes(world, events):
    def ids(kind, when=lambda payload: True):
        return Counter(e.payload.call_id for e in events if e.kind == kind and when(e.payload))

    assert not world.overlapped
    ran = Counter(world.writes)
    assert ran == ids("tool.started", lambda payload: payload.tool != "read")
    reruns = ids("tool.reconciled", lambda payload: not payload.happened)
    assert all(times <= 1 + reruns[call_id] for call_id, times in ran.items())
    confirmed = ids("tool.started", lambda payload: payload.tool == "confirm")
    assert set(confirmed) <= set(ids("approval.resolved", lambda payload: payload.approved))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    script=st.lists(replies, max_size=5),
    budgets=budgets | st.just(Budgets(None)),
    presentation=st.sampled_from(["model_live", "none", "direct"]),
    choices=st.lists(st.booleans(), min_size=1, max_size=5),
    cancel_at=st.none() | st.integers(1, 40),
    yields=st.integers(0, 3),
)
@pytest.mark.slow
def test_any_run_keeps_its_promises(script, budgets, presentation, choices, cancel_at, yields):
    async def main():
        async with asyncio.timeout(20):
            await play(script, budgets, presentation, choices, cancel_at, yields)

    asyncio.run(main())
