"""Workflows for the command under test to load.

An order's `steps` say what the function does. Its effects go to the file `ledger`. The file `desk`
is as in `trips.py`, and the file `changed` stands for a deploy that changes the first step.
"""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from purra import Flow, Hooks, Later, ToolError, Workflow, tool
from purra.tools import ask_user
from tests.cli.agents import HOSTILE, pay
from tests.cli.command import ar
from tests.cli.trips import book, email, scout

DAY_S = 86400


def target(name):
    return f"{__file__}:{name}"


BOOKING, GREETING = target("booking"), target("greeting")


def order(*steps):
    return json.dumps({"steps": steps})


def run(*steps):
    return ar("run", BOOKING, order(*steps))


def data(*arguments):
    return json.loads(ar("runs", *arguments, "--json").stdout)


def last_run():
    return data("list")[0]["run_id"]


@dataclass
class Order:
    steps: list[str]
    city: str = "Oslo"


@dataclass
class Receipt:
    city: str
    results: list[str]


@dataclass
class Quote:
    cents: int


@tool(policy="read")
async def quote() -> Quote | Later:
    """Ask for a price, which comes later."""
    return Later()


async def forecast(city: str) -> str:
    return "a private forecast"


async def check_stock() -> None:
    if not Path("mended").exists():
        raise ToolError(f"Sold out. {HOSTILE}")


async def linger() -> None:
    while not Path("go").exists():
        await asyncio.sleep(0.01)


async def take_step(flow: Flow, name: str, city: str) -> object:
    match name:
        case "forecast":
            return await flow.step(forecast, city)
        case "stock":
            return await flow.step(check_stock)
        case "linger":
            return await flow.step(linger)
        case "book":
            return await flow.call(book, city=city)
        case "email":
            return await flow.call(email)
        case "pay":
            return await flow.call(pay, to="Ann")
        case "quote":
            return (await flow.call(quote)).cents
        case "ask":
            return await flow.call(ask_user, question="Which seat?")
        case "scout":
            return await flow.run(scout, "Paris")
        case "nap" | "sleep":
            return await flow.sleep(0.01 if name == "nap" else DAY_S)
        case "undo":
            return len((await flow.undo()).undone)
        case "race":
            return await pay_before(flow, flow.sleep(DAY_S))
        case "rush":
            return await pay_before(flow, flow.step(linger))
    raise ValueError(f"No such step. {HOSTILE}")


async def pay_before(flow: Flow, other_step) -> str:
    paying = asyncio.create_task(flow.call(pay, to="Ann"))
    rival = asyncio.create_task(other_step)
    done, late = await asyncio.wait([paying, rival], return_when=asyncio.FIRST_COMPLETED)
    late.pop().cancel()
    return "in time" if paying in done else "too late"


async def trip(flow: Flow, order: Order) -> Receipt:
    steps = ["email", *order.steps] if Path("changed").exists() else order.steps
    return Receipt(order.city, [str(await take_step(flow, it, order.city)) for it in steps])


async def greet(flow: Flow, name: str) -> str:
    return f"Hello, {name}."


booking = Workflow(trip, tools=[book, email, pay, quote, ask_user], agents=[scout], lease_s=1)
filtered = booking.replace(hooks=Hooks(on_result=lambda ctx, call, result: result))
greeting = Workflow(greet)
