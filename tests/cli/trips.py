"""Agents with prices, quotas and undos, for the command under test to load.

The user's words say which calls the model makes. Their effects go to the file `ledger`, and the
file `desk` says how the undo of the booking in Rome goes.
"""

import asyncio
from pathlib import Path

from purra import (
    Agent,
    Budgets,
    Finish,
    Hooks,
    ModelError,
    Price,
    Quota,
    Retries,
    Setup,
    SqliteRepository,
    ToolError,
    Usage,
    tool,
)
from purra.models import Fallback
from purra.testing import ScriptedModel, call
from tests.cli.agents import HOSTILE, pay
from tests.cli.billing import record

USAGE = Usage(input_tokens=1000, generation_tokens=100)
# With that usage, a call costs 0.0045 at the first of these, and 0.0000005 at the second.
DEAR, TINY = Price("3", "15"), Price("0.0004", "0.001")


def target(name):
    return f"{__file__}:{name}"


def desk_is(word):
    Path("desk").write_text(word)


async def cancel(ctx, result, city: str) -> None:
    desk = Path("desk").read_text() if city == "Rome" and Path("desk").exists() else "open"
    if desk == "closed":
        raise ToolError(f"Closed. {HOSTILE}")
    if desk == "cut off":
        raise ConnectionResetError
    record(f"cancel {city}")
    while desk == "slow" and not Path("go").exists():
        await asyncio.sleep(0.01)


@tool(policy="write", undo=cancel)
async def book(city: str) -> str:
    """Book a room."""
    return "a private reference"


@tool(policy="write")
async def email() -> str:
    """Send an email."""
    return "sent"


def reply(request):
    start = max(n for n, message in enumerate(request.messages) if message.role == "user")
    turn = sum(message.role == "assistant" for message in request.messages[start:])
    match request.messages[start].text.split()[turn:]:
        case []:
            return ["Done.", Finish("stop", usage=USAGE)]
        case ["fail", *_] if not Path("mended").exists():
            return ModelError("quota_exceeded", "No credit.")
        case ["die", *_]:
            return ["Half", ModelError("truncated_stream", "Cut off.")]
        case ["email" | "fail", *_]:
            asked = call("email")
        case ["pay", *_]:
            asked = call("pay", to="Ann")
        case ["scout" | "intern" as name, *_]:
            asked = call(name, task="Paris email")
        case [city, *_]:
            asked = call("book", city=city)
    return [asked, Finish("tool_calls", usage=USAGE)]


def make(name, model, *sub_agents):
    return Agent(
        model,
        name=name,
        tools=[book, email, pay, *(it.as_tool() for it in sub_agents)],
        response_presentation="direct",
        retries=Retries(max_retries=0),
        budgets=Budgets(None),
    )


large = ScriptedModel(reply, model="large", price=DEAR)
small = ScriptedModel(reply, model="small", price=TINY)
scout = make("scout", small)
intern = make("intern", ScriptedModel(reply, model="unpriced"))
travel = make("travel", large, scout)
mixed = make("mixed", large, intern)
down = ScriptedModel(
    lambda request: ModelError("provider_error", "Down.", retryable=True), model="down", price=DEAR
)
spare = make("spare", Fallback(down, small))

MONTHLY = Quota("acme", per="month", requests=1, wait=True)
capped = scout.replace(hooks=Hooks(setup=lambda ctx: Setup(quotas=[MONTHLY])))


def store(agent, run_id, message, **options):
    """Put a Run in runs.db, driven until it ends or waits."""

    async def drive():
        async with SqliteRepository("runs.db") as runs, agent.replace(repository=runs) as stored:
            await (await stored.submit(message, run_id=run_id, **options)).wait()

    asyncio.run(drive())
