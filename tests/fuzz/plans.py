"""Damaged plans, typed answers and tool arguments, through a whole Run."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel

from purra import Limits, ToolCall, tool
from tests.fuzz.mutate import reshape, scramble, split
from tests.planning.support import plan, planning_agent, step
from tests.support import agent_of, journal

PLAN = plan(step("1", "look"), step("2", "pay", after="13"), step("3"), notes=["I look.", 'é"\\'])
ORDER = {"id": 1, "size": 0.5, "kind": "a", "at": "2024-01-01T00:00:00Z", "sum": "1.5", "more": {}}


@dataclass
class Order:
    id: int
    size: float
    kind: Literal["a", "b"]
    at: datetime
    sum: Decimal
    more: dict[str, Any]


class OrderModel(BaseModel):
    id: int
    size: float
    at: datetime
    more: Any


@tool(policy="read")
async def place(order: Order) -> Order:
    return order


def damage(random, value):
    data = reshape(random, value) if random.random() < 0.7 else json.dumps(value).encode()
    data = random.choice([b"%b", b"%b", b"Here {it} is:\n```json\n%b\n```"]) % data
    data = scramble(random, data) if random.random() < 0.3 else data
    return data.decode(errors="surrogateescape")


async def attempt(random):
    mode, limits = random.choice(["plan", "plan", "output", "arguments"]), Limits(repairs=1)
    if mode == "plan":
        text = split(random, damage(random, json.loads(PLAN))) or ""
        agent, _ = planning_agent(
            lambda it: text if it.purpose == "planning" else "Done.", limits=limits
        )
    elif mode == "output":
        output_type = random.choice([Order, OrderModel])
        agent = agent_of([damage(random, ORDER)] * 2, output_type=output_type, limits=limits)
    else:
        agent = agent_of([ToolCall("", "place", damage(random, {"order": ORDER})), "Done."], place)
    async with agent:
        run = await agent.submit("Help", planning_mode="planned" if mode == "plan" else "auto")
        error = (await run.wait()).error
        # Any other code means that an exception got out of a parser and was caught further up.
        assert error is None or error.code in ("invalid_plan", "invalid_output"), error
        assert (await run.snapshot()).ended
        for event in await journal(run):
            event.to_json().encode()
        return error and error.code


@asynccontextmanager
async def target():
    yield attempt
