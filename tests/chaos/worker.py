"""A worker process: `python -m tests.chaos.worker FOLDER DB SEED LEASE_S [TEMPORAL]`.

It appends each payment to FOLDER/ledger, which deduplicates nothing, and each commit that the store
acknowledges to FOLDER/acknowledged. Now and then it kills itself on either side of a payment.
"""

import asyncio
import logging
import os
import random
import signal
import sys
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path

from purra import Agent, Budgets, Happened, NotHappened, PurraError, ToolContext, tool
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call

TURNS = [
    [call("look"), call("look")],
    [call("pay", part="a"), call("pay", part="b")],
    [call("refund", part="c")],
]
PARTS = "abc"
UNREACHABLE = 75
BUDGETS = Budgets(5000, max_model_calls=200)


def note(path, line):
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def fingerprint(run_id, data):
    return f"{run_id} {sha256(data).hexdigest()[:16]}"


def outcome(folder, run_id, part):
    paid = f"{run_id} {part}\n".encode() in (folder / "ledger").read_bytes()
    return Happened("paid") if paid else NotHappened()


def build(folder, repository, seed, lease_s, risk=0.01):
    dice = random.Random(seed)

    async def dawdle():
        await asyncio.sleep(dice.uniform(0, 0.01))

    async def live_dangerously():
        await dawdle()
        if dice.random() < risk:
            os.kill(os.getpid(), signal.SIGKILL)

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        return [dawdle, *TURNS[turn]] if turn < len(TURNS) else ["All ", dawdle, "paid."]

    @tool(policy="read")
    async def look():
        await dawdle()

    async def pay(ctx: ToolContext, part: str):
        await live_dangerously()
        note(folder / "ledger", f"{ctx.run_id} {part}")
        await live_dangerously()
        return "paid"

    async def look_up(ctx, part):
        return outcome(folder, ctx.run_id, part)

    # One write settles its own doubts, and the other leaves them to the host.
    tools = [
        look,
        tool(policy="write", reconcile=look_up)(pay),
        tool(policy="confirm", name="refund")(pay),
    ]
    return Agent(
        ScriptedModel(reply), tools=tools, repository=repository, budgets=BUDGETS, lease_s=lease_s
    )


def witness(folder, repository):
    append = repository.append

    async def witnessed(commit):
        if committed := await append(commit):
            note(folder / "acknowledged", fingerprint(commit.run_id, commit.data))
        return committed

    repository.append = witnessed


async def main(folder, db, seed, lease_s, temporal=None):
    async with open_repository(db) as repository:
        witness(Path(folder), repository)
        agent = build(Path(folder), repository, seed, float(lease_s), 0.003 if temporal else 0.01)
        work = (
            partial(import_module("purra.integrations.temporal").work, agent, temporal)
            if temporal
            else agent.work
        )
        print("ready", flush=True)
        await work(concurrency=8 if temporal else 4)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, filename=Path(sys.argv[1], "log"))
    try:
        asyncio.run(main(*sys.argv[1:]))
    except PurraError as error:
        sys.exit(UNREACHABLE if error.code == "storage_failed" else error)
