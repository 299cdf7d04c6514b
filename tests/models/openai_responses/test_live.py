"""The Responses gateway on a real server. Its wording varies, so these check what it does."""

import pytest

from examples import local_model as llama
from purra import Agent, Budgets, Message, ModelRequest, tool
from purra.models import OpenAIResponses
from tests.models.provider import ask

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
async def model(local_model):
    options = {"base_url": local_model, "api_key": "unused", "temperature": 0}
    async with OpenAIResponses(llama.MODEL, **options) as model:
        yield model


async def test_a_run_calls_a_tool_and_answers(model):
    looked_up = []

    @tool(policy="read")
    def lookup_order(order_id: str) -> str:
        """Look up an order's status."""
        looked_up.append(order_id)
        return f"Order {order_id} has shipped."

    instructions = "You are a support agent. Use the tools to look up or refund orders."
    budgets = Budgets(max_run_generation_tokens=300)
    async with Agent(model, instructions=instructions, tools=[lookup_order], budgets=budgets) as a:
        result = await a.invoke("Where is my order A1001?")
    assert looked_up == ["A1001"]
    assert "shipped" in result.output.lower()


async def test_a_reply_cut_at_the_limit_is_not_passed_off_as_whole(model):
    history = [
        Message("user", "Hi"),
        Message("assistant", "Hello."),
        Message("user", "Tell a story."),
    ]
    outcome = await ask(model, ModelRequest(history, max_generation_tokens=3))
    assert outcome.text
    assert (outcome.finish.reason, outcome.finish.usage.generation_tokens) == ("length", 3)
