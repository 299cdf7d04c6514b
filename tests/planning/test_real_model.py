"""A planned Run on a real model."""

import pytest

from examples import local_model as llama
from examples.planning import planning_desk
from examples.shop import Shop
from purra.models import OpenAIChat
from tests.planning.support import payloads, plan_history


@pytest.mark.timeout(600)
async def test_a_real_model_plans_a_look_up_and_carries_it_out(local_model, tmp_path):
    options = {"base_url": local_model, "api_key": "unused", "structured_output": True}
    async with (
        OpenAIChat(llama.MODEL, **options) as model,
        planning_desk(model, Shop(tmp_path / "shop.db")) as agent,
    ):
        run = await agent.submit("Where is my order A1001?", planning_mode="planned")
        assert "shipped" in (await run.result()).output
    assert await plan_history(run) == ["start", "+1"]
    assert len(await payloads(run, "planning.delta")) > 1
    assert await payloads(run, "planning.progress")
    assert {it.tool for it in await payloads(run, "tool.completed")} == {"lookup_order"}
