"""A small support desk, whose every part can be changed, and which notes each call to one.

`export-1.json` was written by `python -m tests.replay.desk PATH`. Never write it again.
"""

import asyncio
import sys

from purra import Agent, Ask, Budgets, Happened, Hooks, Image, Message, tool
from purra.operations.exports import export
from purra.testing import ScriptedModel, call
from purra.tools import ask_user

INSTRUCTIONS = "You work at a support desk. Be brief."
REPLIES = [
    [call("track", order_id="A17"), call("ask_user", question="Why?")],
    call("refund", order_id="A17", cents=700),
    "Refunded.",
]


def ask_above(most):
    return lambda ctx, order_id, cents: Ask("A large one.") if cents > most else None


def desk(called, replies=(), *, review=None, policy="write", track=None, **options):
    """`called` gains the name of each tool and hook that reaches the outside world."""

    async def track_order(order_id: str) -> str:
        """Find an order."""
        called.append("track")
        return f"{order_id} is in Tromsø \ud83c"

    async def refund(order_id: str, cents: int) -> str:
        """Pay back."""
        called.append("refund")
        if order_id == "lost":
            raise ConnectionError
        return f"paid {cents}"

    def reconcile(ctx, order_id, cents):
        called.append("reconcile")
        return Happened("found")

    tools = [
        tool(policy="read", name="track")(track or track_order),
        tool(policy=policy, review=review or ask_above(500), reconcile=reconcile)(refund),
        ask_user,
    ]
    hooks = {
        "on_pending": lambda ctx, item: called.append("on_pending"),
        **options.pop("hooks", {}),
    }
    model = replies if hasattr(replies, "capabilities") else ScriptedModel(replies, images=True)
    defaults = {"instructions": INSTRUCTIONS, "tools": tools, "budgets": Budgets(4096)}
    return Agent(model, hooks=Hooks(**hooks), **defaults | options)


async def finish(run, **approval):
    while (snapshot := await run.wait()).status == "waiting":
        item = snapshot.pending[0]
        if item.kind == "approval":
            await run.approve(item.call_id, by="ana", **approval)
        else:
            await run.answer(item.call_id, "It broke.")
    return run


async def recorded(replies=REPLIES, **options):
    async with desk([], replies, **options) as agent:
        return await finish(await agent.submit("Refund A17"))


async def write(path):
    """The second Run of a session, which has an image in its history."""
    async with desk([], ["Hello.", *REPLIES]) as agent:
        greeting = Message("user", ["Hi", Image(b"\x89PNG")])
        await finish(await agent.submit([greeting], session="s"))
        run = await agent.submit("Refund A17", session="s", run_id="refund")
        await finish(run, arguments={"order_id": "A17", "cents": 600})
        await export(agent.repository, run.id, path)


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
