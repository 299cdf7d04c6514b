"""Agents that plan, delegate and compact, for the command under test to load."""

import json

from purra import Agent, ModelWorkPlanner, tool
from purra.testing import ScriptedModel, call
from tests.cli.agents import HOSTILE, calling, weather, wire

LONG = "Pay Ann " + "很长" * 60


def plan(**goals: str) -> str:
    tools = ["weather", "billing", "wire"]
    steps = [{"id": id, "goal": goal, "tools": tools} for id, goal in goals.items()]
    return json.dumps({"notes": [f"Thinking {HOSTILE}"], "steps": steps})


def lead(request):
    last = request.messages[-1]
    if request.purpose == "planning":
        if "failed" in last.text:
            return plan(b=LONG, d="Wire it")
        return plan(a="Look outside", b=f"Stumble {HOSTILE}", c="Never")
    if last.role == "user":
        for word, reply in [
            ("Look", call("weather", city="Oslo")),
            ("Stumble", call("missing")),
            ("Pay", call("billing", task="Settle up")),
            ("Wire", call("wire")),
        ]:
            if word in last.text:
                return reply
    return "All settled."


clerk = calling(call("pay", to="Ann")).replace(name="clerk")
billing = calling(call("clerk", task="Pay")).replace(name="billing", tools=[clerk.as_tool()])
team = Agent(
    ScriptedModel(lead),
    tools=[weather, wire, billing.as_tool()],
    planner_factory=ModelWorkPlanner,
)
direct_team = team.replace(response_presentation="direct")


@tool(policy="read")
def page(n: int) -> str:
    """Read a page."""
    return "word " * 600


reader = Agent(
    ScriptedModel([*(call("page", n=n) for n in range(8)), "Read."], context_window=4000),
    tools=[page],
)
