"""The Responses and Messages gateways on a real server, whose wording varies."""

import pytest

from examples import local_model as llama
from purra import Agent, Budgets, Message, ModelRequest, tool
from purra.models import Anthropic, OpenAIResponses
from tests.models.provider import ask

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(
    ("gateway", "options"),
    [(OpenAIResponses, {"budgets": Budgets(max_run_generation_tokens=300)}), (Anthropic, {})],
    ids=["responses", "anthropic"],
)
async def test_a_run_calls_a_tool_and_answers(local_model, gateway, options):
    looked_up = []

    @tool(policy="read")
    def lookup_order(order_id: str) -> str:
        """Look up the status of an order."""
        looked_up.append(order_id)
        return f"Order {order_id} has shipped."

    instructions = "You are a support agent. Use the tools to look up or refund orders."
    async with (
        gateway(llama.MODEL, base_url=local_model, temperature=0) as model,
        Agent(model, instructions=instructions, tools=[lookup_order], **options) as agent,
    ):
        result = await agent.invoke("Where is my order A1001?")
    assert looked_up == ["A1001"]
    assert "shipped" in result.output.lower()


async def test_a_reply_cut_at_the_limit_is_not_reported_as_complete(local_model):
    history = [
        Message("user", "Hi"),
        Message("assistant", "Hello."),
        Message("user", "Tell a story."),
    ]
    async with OpenAIResponses(llama.MODEL, base_url=local_model, temperature=0) as model:
        outcome = await ask(model, ModelRequest(history, max_generation_tokens=3))
    assert outcome.text
    assert (outcome.finish.reason, outcome.finish.usage.generation_tokens) == ("length", 3)
