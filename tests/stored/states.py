"""Runs in every state that release 0.1 can leave, each of which must end with one payment.

It uses only what 0.1 has, since `upgrade_trial` runs it as a script under that release:

    python states.py leave STORE LEDGER   brings each Run to its state, and kills itself
    python states.py serve STORE LEDGER   is a worker, and a host that takes commands on stdin
"""

import asyncio
import logging
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from purra import (
    Agent,
    Budgets,
    Happened,
    ModelError,
    NotHappened,
    Plan,
    PlanStep,
    PurraError,
    Run,
    ToolContext,
    tool,
)
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call
from purra.tools import ask_user

LEASE_S = 1.0
# The tools that each scene calls, in order. A Run's id, input and order are all one text: a scene's
# name, and perhaps "#" and more.
SCENES = {
    "queued": ["pay"],
    "mid call": ["pay"],
    "mid call, paid": ["pay"],
    "retry pause": ["pay"],
    "approval": ["refund"],
    "approved": ["refund"],
    "question": ["ask_user", "pay"],
    "mid read": ["look", "pay"],
    "plain, unpaid": ["pay"],
    "plain, paid": ["pay"],
    "idempotent, unpaid": ["pay_by_key"],
    "idempotent, paid": ["pay_by_key"],
    "reconcile, unpaid": ["pay_and_check"],
    "reconcile, paid": ["pay_and_check"],
    "uncertain": ["pay"],
    "child approval": ["clerk"],
    "child write": ["clerk"],
    "mid plan": ["pay"],
    "session": ["refund"],
    "failed": ["pay"],
    "failed, paid": ["pay"],
    "canceled": ["refund"],
    "canceled, paid": ["pay", "ask_user"],
}
CHILD_SCENES = {"child approval": ["refund"], "child write": ["pay_and_check"]}
ENDED = [name for name in SCENES if name.startswith(("failed", "canceled"))]
# Where `leave` stops a scene for good.
HANGS = {
    "mid call": "first call",
    "mid call, paid": "last call",
    "mid read": "read",
    "child write": "paid",
    "mid plan": "second step",
    **{f"{a}, {b}": b for a in ("plain", "idempotent", "reconcile") for b in ("unpaid", "paid")},
}
FAULTS = {
    ("retry pause", "first call"): ModelError("rate_limited", "", retryable=True, retry_after=100),
    ("uncertain", "paid"): ConnectionError(),
    ("failed", "first call"): ModelError("authentication_failed", "The key has expired."),
    ("failed, paid", "last call"): ModelError("authentication_failed", "The key has expired."),
}


class Ledger:
    """The bank: a file with a line for each payment, which says for what, by whom and its key."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    @property
    def lines(self):
        return [line.split("\t") for line in self.path.read_text().splitlines()]

    @property
    def payments(self):
        return Counter(order for order, _, _ in self.lines)

    def add(self, order, payer, key):
        with self.path.open("a") as file:
            file.write(f"{order}\t{payer}\t{key}\n")

    def outcome(self, order):
        return Happened("paid") if self.payments[order] else NotHappened()


class Planner:
    def __init__(self, tasks):
        pass

    async def plan(self, request):
        return Plan([PlanStep("1", "Pay it.", tools=["pay"]), PlanStep("2", "Sum it up.")])


def _script(scenes, at):
    """Like a real model, it asks again for a tool whose success it cannot see, unless rejected."""

    async def reply(request):
        messages = list(request.messages)
        places = [n for n, it in enumerate(messages) if it.role == "user" and _scene(it.text)]
        if request.purpose != "work" or not places:
            return "Done."
        order, turn = messages[places[-1]].text, messages[places[-1] :]
        results = [it for it in turn if it.role == "tool"]
        left = scenes[_scene(order)][sum(not it.is_error for it in results) :]
        if not left and "Sum it up." in turn[-1].text:
            await at(order, "second step")
        await at(order, "last call" if not left else "later call" if results else "first call")
        if not left or any("not owed" in it.text for it in results):
            return "Done."
        argument = {"clerk": "task", "ask_user": "question"}.get(left[0], "order")
        return call(left[0], **{argument: order})

    return reply


def _scene(order):
    name = order.partition("#")[0]
    return name if name in SCENES else None


async def _go_on(order, point):
    pass


def _tools(ledger, payer, at, is_wider, policy):
    async def send(ctx, order):
        await at(order, "unpaid")
        is_repeat = any(key == ctx.idempotency_key for _, _, key in ledger.lines)
        # Only this tool passes its key on, so the bank would let any other pay twice.
        if not (is_repeat and SCENES[_scene(order)] == ["pay_by_key"]):
            ledger.add(order, payer, ctx.idempotency_key)
        await at(order, "paid")
        return "paid"

    async def narrow(ctx: ToolContext, order: str) -> str:
        return await send(ctx, order)

    async def wider(ctx: ToolContext, order: str, note: str = "") -> str:
        return await send(ctx, order)

    @tool(policy="read")
    async def look(order: str) -> str:
        await at(order, "read")
        return "owed"

    def check(ctx, order, note=""):
        return ledger.outcome(order)

    pay = wider if is_wider else narrow
    return [
        look,
        ask_user,
        tool(policy=policy, name="pay")(pay),
        tool(policy="confirm", name="refund")(pay),
        tool(policy="write", name="pay_by_key", idempotent=True)(pay),
        tool(policy="write", name="pay_and_check", reconcile=check)(pay),
    ]


def build(repository, ledger, model="old", *, at=_go_on, policy="write", **options):
    """Any model but "old" has wider tools. `at(order, point)` is awaited as each Run goes by."""
    tools = _tools(ledger, model, at, model != "old", policy)
    child = Agent(ScriptedModel(_script(CHILD_SCENES, at), model=model), name="clerk", tools=tools)
    return Agent(
        ScriptedModel(_script(SCENES, at), model=model),
        name="desk",
        tools=[*tools, child.as_tool()],
        repository=repository,
        budgets=Budgets(None),
        planner_factory=Planner,
        lease_s=LEASE_S,
        **options,
    )


async def leave(repository, ledger):
    hanging = {name: asyncio.Event() for name in HANGS}

    async def at(order, point):
        if fault := FAULTS.get((order, point)):
            raise fault
        if HANGS.get(order) == point:
            hanging[order].set()
            await asyncio.Event().wait()

    agent = build(repository, ledger, at=at)
    await (await agent.submit("Hello.", run_id="greeting", session="chat")).result()
    for name in SCENES:
        run = await agent.submit(
            name,
            run_id=name,
            session="chat" if name == "session" else None,
            planning_mode="planned" if name == "mid plan" else "auto",
            start=name != "queued",
        )
        if name in hanging:
            await hanging[name].wait()
        elif name == "retry pause":
            await anext(it async for it in run.events(private=True) if it.kind == "model.failed")
        elif name != "queued":
            pending = (await run.wait()).pending
            if name == "approved":
                await (await Run.open(repository, name)).approve(pending[0].call_id)
            elif name.startswith("canceled"):
                await run.cancel()
                await run.wait()
    os.kill(os.getpid(), signal.SIGKILL)


async def serve(repository, ledger):
    """Each line is "submit", "approve" or "reject", and a Run's id. It answers "ok" or a code."""

    async def at(order, point):
        if order.endswith("#failing") and point == "last call":
            raise FAULTS["failed", "first call"]
        # Its write stays in flight until the trial says so.
        while order.endswith("#held") and point == "paid" and not ledger.payments["let go"]:
            await asyncio.sleep(0.02)

    async def work():
        try:
            await agent.work()
        except PurraError as error:
            print(f"work() raised {error.code}: {error}", file=sys.stderr)

    logging.basicConfig()
    agent = build(repository, ledger, at=at)
    worker = asyncio.create_task(work())
    while line := await asyncio.to_thread(sys.stdin.readline):
        verb, _, run_id = line.strip().partition(" ")
        try:
            if verb == "submit":
                await agent.submit(run_id, run_id=run_id, start=False)
            else:
                run = await Run.open(repository, run_id)
                call_id = (await run.snapshot()).pending[0].call_id
                await (
                    run.approve(call_id) if verb == "approve" else run.reject(call_id, "not owed")
                )
            print("ok", flush=True)
        except PurraError as error:
            print(error.code, flush=True)
    await agent.aclose()
    await worker


async def main(job, location, ledger):
    async with open_repository(location) as repository:
        await {"leave": leave, "serve": serve}[job](repository, Ledger(ledger))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
