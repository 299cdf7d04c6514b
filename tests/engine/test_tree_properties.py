"""What holds for any tree of greedy, concurrent children."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from purra import Budgets, Limits, ModelError, Retries, tool
from purra.engine import journals
from purra.testing import ScriptedModel, call
from tests.engine.test_properties import SlowRepository, host, yield_to_loop
from tests.support import agent_of, check_history, other_tasks

LEAVES = ["read", "write", "confirm"]
NAMES = [*LEAVES, "upper", "lower"]
subsets = st.none() | st.lists(st.sampled_from(NAMES), unique=True, min_size=2)


class MeteredModel(ScriptedModel):
    """Counts what was really generated, independently of the engine's accounting."""

    generated = 0

    async def stream(self, request):
        async for part in super().stream(request):
            self.generated += not hasattr(part, "reason")
            yield part


async def play(seed, budgets, root_allows, upper_allows, cancel_at):
    rng, used = random.Random(seed), []

    async def reply(request):
        await yield_to_loop(rng.randrange(4))
        words = ["x"] * rng.choice([1, 1, 2, 5, 30])
        if rng.random() < 0.05:
            return ModelError("rate_limited", "", retryable=True)
        if request.purpose != "work" or rng.random() < 0.3:
            return words
        names = rng.choices(NAMES, [1, 1, 1, 3, 3], k=rng.randint(1, 3))
        return [*words, *(call(name, task="t") for name in names)]

    def leaf(name):
        async def act(task: str):
            used.append(name)
            await yield_to_loop(rng.randrange(3))

        return tool(policy=name, name=name)(act)

    model, repository = MeteredModel(reply), SlowRepository(rng.randrange(3))
    options = {"retries": Retries(backoff_s=0), "limits": Limits(tree_depth=4)}
    lower = agent_of(model, *map(leaf, LEAVES), name="lower", **options)
    upper = lower.replace(name="upper")
    children = lower.as_tool(), upper.as_tool(allowed_tools=None)
    upper.add_tools(*children)
    children = lower.as_tool(), upper.as_tool(allowed_tools=upper_allows)
    presentation = rng.choice(["direct", "model_live"])
    root = upper.replace(
        tools=[*map(leaf, LEAVES), *children],
        repository=repository,
        response_presentation=presentation,
    )
    async with root:
        run = await root.submit("go", budgets=budgets, allowed_tools=root_allows)
        await host(run, [True, True, False], cancel_at)
    assert not other_tasks()

    usage = (await run.snapshot()).usage
    assert usage.generation_tokens <= model.generated <= budgets.max_run_generation_tokens
    assert len(model.requests) <= usage.model_calls <= budgets.max_model_calls
    assert len(used) <= usage.tool_calls <= budgets.max_tool_calls
    assert set(used) <= set(root_allows or NAMES)
    stored = await journals.load(repository, run.id)
    assert not stored.active
    for state in stored.runs.values():
        check_history(state.program.messages)
    if (live := run._root.final_state()) and live.seq == stored.seq:
        assert replace(live, driven_s=0) == replace(stored, driven_s=0)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    budgets=st.builds(
        Budgets,
        st.integers(20, 800),
        max_model_calls=st.integers(4, 80),
        max_tool_calls=st.integers(2, 80),
    ),
    root_allows=subsets,
    upper_allows=subsets,
    cancel_at=st.none() | st.integers(1, 150),
)
@pytest.mark.slow
def test_a_tree_keeps_within_its_roots_budget_and_tools(
    seed, budgets, root_allows, upper_allows, cancel_at
):
    asyncio.run(play(seed, budgets, root_allows, upper_allows, cancel_at))
