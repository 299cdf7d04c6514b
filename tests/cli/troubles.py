"""Agents whose models or tools go wrong, for the command under test to load.

A file in the current folder says how: see `model`.
"""

import asyncio
from pathlib import Path

from purra import Agent, Budgets, ModelError, Retries, tool
from purra.models import Fallback
from purra.testing import ScriptedModel, call
from tests.cli.agents import HOSTILE, calling, pay, send, wire
from tests.support import by_turn


def target(name):
    return f"{__file__}:{name}"


def weather_is(word):
    Path("weather").write_text(word)


@tool(policy="write")
def book() -> str:
    """Make an entry in the ledger."""
    with open("ledger", "a") as ledger:
        ledger.write('"booked"\n')
    return "booked"


def model(name="main"):
    """Books, and then fails while the weather is bad. In fine weather it calls the tool that the
    user named, if any, and answers. It records in `peak` the most calls that it had at once."""
    busy = peak = 0

    async def reply(request):
        nonlocal busy, peak
        results = [message.text for message in request.messages if message.role == "tool"]
        if not results:
            return call("book")
        if (busy := busy + 1) > peak:
            Path("peak").write_text(str(peak := busy))
        await asyncio.sleep(0.005)
        busy -= 1
        match Path("weather").read_text(), request.messages[0].text:
            case "down", _:
                return ModelError("quota_exceeded", f"No credit. {HOSTILE}")
            case "busy", _:
                return ModelError("rate_limited", HOSTILE, retryable=True, retry_after=3600)
            case _, "pay" if len(results) == 1:
                return call("pay", to="Ann")
            case _, "wire" | "send" as name if len(results) == 1:
                return call(name)
        return "Done."

    return ScriptedModel(reply, model=name)


clerk = Agent(
    model(),
    name="clerk",
    tools=[book, pay, wire, send],
    retries=Retries(patience_s=7200),
    response_presentation="direct",
    budgets=Budgets(None),
)
adopter = clerk.replace(model=model("newer"), on_change="adopt", version=2)
stranger = clerk.replace(model=model("newer"))
penniless = clerk.replace(budgets=None)
boss = calling(call("clerk", task="Go")).replace(tools=[clerk.as_tool()])
paying_boss = Agent(
    ScriptedModel(by_turn(call("clerk", task="Go"), call("pay", to="Bob"), "Done.")),
    tools=[clerk.as_tool(), pay],
)


@tool(policy="read")
async def dawdle() -> str:
    """Return a little after the clerk has been refused."""
    while not Path("peak").exists():
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    return ""


busy_boss = calling(call("clerk", task="Go"), call("dawdle")).replace(
    tools=[clerk.as_tool(), dawdle]
)


split_boss = calling(call("clerk", task="Go"), call("pay", to="Bob")).replace(
    tools=[clerk.as_tool(), pay]
)


def flaky(failures, name):
    errors = [ModelError("provider_error", "Oops.", retryable=True)] * failures
    return ScriptedModel([*errors, "Done."], model=name)


def persistent():
    retries = Retries(max_retries=1, backoff_s=0.01, patience_s=60)
    gateway = Fallback(flaky(3, "first"), flaky(2, "second"))
    return Agent(gateway, retries=retries, response_presentation="direct")


survivor = persistent()


class Unprintable(Exception):
    def __repr__(self):
        raise ValueError


@tool(policy="read")
def crash(plainly: bool) -> str:
    """Raise."""
    raise (RuntimeError if plainly else Unprintable)(f"{HOSTILE}\nwarning: forged")


crasher = calling(call("crash", plainly=True), call("crash", plainly=False)).replace(tools=[crash])
