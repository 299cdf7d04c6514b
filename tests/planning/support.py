"""A planning agent with three tools, and helpers to write its plans and read its journal."""

import json

from purra import ModelWorkPlanner, ToolError, tool
from tests.support import agent_of, journal


def step(id, *tools, after=()):
    return {"id": id, "goal": f"Do {id}", "tools": list(tools), "depends_on": list(after)}


def plan(*steps, notes=(), **options):
    return json.dumps({"notes": list(notes), "steps": steps}, **options)


def planner_of(make_plan):
    """A planner factory whose planner returns `make_plan(request)`."""
    return lambda tasks: type("Fixed", (), {"plan": staticmethod(make_plan)})()


def planning_agent(replies, **options):
    """An agent that plans, and the list of the tools that have run."""
    ran = []

    @tool(policy="read")
    async def look() -> str:
        """Look at the order."""
        ran.append("look")
        return "secret-result"

    @tool(policy="write", idempotent=True, requires_planning=True)
    async def pay() -> str:
        ran.append("pay")
        return "paid"

    @tool(policy="read")
    async def broken() -> str:
        raise ToolError("out of order")

    options = {"planner_factory": ModelWorkPlanner} | options
    return agent_of(replies, look, pay, broken, **options), ran


async def run_planned(agent, **options):
    run = await agent.submit("Help me", planning_mode="planned", **options)
    return run, await run.wait()


async def payloads(run, kind):
    return [event.payload for event in await journal(run) if event.kind == kind]


async def plan_history(run):
    """The reason for each plan, and `+id` or `-id` for each step that completed or failed."""
    describe = {
        "planning.started": lambda it: it.reason,
        "step.completed": lambda it: f"+{it.step_id}",
        "step.failed": lambda it: f"-{it.step_id}",
    }
    return [
        describe[event.kind](event.payload)
        for event in await journal(run)
        if event.kind in describe
    ]


def offered_tools(agent):
    return [[it.name for it in r.tools] for r in agent.model.requests if r.purpose == "work"]


def planner_prompts(agent):
    return [r.messages[-1].text for r in agent.model.requests if r.purpose == "planning"]
