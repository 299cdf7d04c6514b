"""A worker of the trial in `quotas.py`, which is killed in the middle of its work.

`python -m tests.chaos.quotas_worker FOLDER DB SEED CAP TOKENS MOST_CALLS`. Each call that the
provider bills is a line of FOLDER/ledger. FOLDER/ahead says how far the trial has put the clock on.

It works in a child, which it forks again after each kill, since that is far quicker than a start.
"""

import asyncio
import itertools
import logging
import os
import random
import signal
import sys
from pathlib import Path

from purra import Hooks, Limits, ModelError, Quota, Retries, Setup, tool
from purra.process import clock
from purra.repositories import open_repository
from purra.testing import call
from tests.chaos.chatter import die_within
from tests.chaos.worker import append_line
from tests.money.provider import Provider, Reply, Tariff, Tokenizer
from tests.support import agent_of

LEASE_S = 1.0
TARIFF = Tariff("3", "15")
# A call's bound is little above what it uses, so that a wrong count shows in the ledger.
LIMITS = Limits(overhead_tokens=0, reserved_tokens=100, tool_attempts=50, crashes=50)


def quotas(cap, tokens):
    return Quota("cap", per="month", cost=cap), Quota(
        "rate", per="minute", tokens=tokens, wait=True
    )


class Ledger(list):
    """The provider's bill, in a file. It dates a call by the clock of the worker that sent it."""

    def __init__(self, path):
        self._path = path

    def append(self, item):
        messages = item.request.messages
        run_id, turn = messages[0].text.split()[0], sum(it.role == "tool" for it in messages)
        tokens = item.usage.input_tokens + item.usage.generation_tokens
        append_line(self._path, f"{clock.now()} {run_id} {turn} {tokens} {item.amount}")
        super().append(item)


class SlowProvider(Provider):
    async def stream(self, request):
        async for part in super().stream(request):
            await asyncio.sleep(random.uniform(0, 0.01))
            yield part


def build(folder, repository, limits, rng=None, calls_left=0):
    """Half of its Runs call a tool, and so the model twice."""

    @tool(policy="read")
    async def look():
        return "found"

    async def think(request):
        nonlocal calls_left
        if (calls_left := calls_left - 1) == 0:
            die_within(rng, 0.03)
        if rng.random() < 0.02:
            return Reply(refusal=ModelError("rate_limited", "Busy.", retryable=True))
        calls = (call("look"),) * (len(request.messages) == 1 and rng.random() < 0.5)
        return Reply("Done.", calls, reasoning=rng.randint(50, 150))

    ledger, tokenizer = Ledger(folder / "ledger"), Tokenizer(hidden_prompt=0)
    return agent_of(
        SlowProvider("model", TARIFF, think, ledger, tokenizer=tokenizer),
        look,
        repository=repository,
        hooks=Hooks(setup=lambda ctx: Setup(quotas=limits)),
        response_presentation="direct",
        retries=Retries(max_retries=50, backoff_s=0.01),
        limits=LIMITS,
        lease_s=LEASE_S,
    )


async def follow_the_clock(folder):
    while True:
        clock.ahead_s = float((folder / "ahead").read_text())
        await asyncio.sleep(0.05)


async def live(folder, db, rng, limits, most_calls):
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 1)  # the trial itself has died
    async with asyncio.TaskGroup() as group:
        group.create_task(follow_the_clock(folder))
        await asyncio.sleep(0)
        async with (
            open_repository(db) as repository,
            build(folder, repository, limits, rng, rng.randint(1, most_calls)) as agent,
        ):
            await agent.work(concurrency=8)


def main(folder, db, seed, cap, tokens, most_calls):
    folder, limits = Path(folder), quotas(cap, int(tokens))
    logging.basicConfig(level=logging.WARNING, filename=folder / "log")
    open_repository(db)  # which opens nothing yet, but imports the store's code
    for life in itertools.count():
        if not (pid := os.fork()):
            rng = random.Random(f"{seed}/{life}")
            return asyncio.run(live(folder, db, rng, limits, int(most_calls)))
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            return code
        append_line(folder / "kills", "worker")
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
