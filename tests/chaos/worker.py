"""A worker process: `python -m tests.chaos.worker SEED FOLDER DB LEASE_S [TEMPORAL]`.

It appends each payment to FOLDER/ledger, which deduplicates nothing, and each commit that the store
acknowledges to FOLDER/acknowledged. Now and then it kills itself on either side of a payment.
At SIGTERM it closes its Agent, and lingers for as long as a thread is still paying.
"""

import asyncio
import fcntl
import logging
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path

from purra import Agent, Budgets, Happened, Limits, NotHappened, PurraError, ToolContext, tool
from purra.repositories import open_repository
from purra.testing import ScriptedModel, call
from tests.support import until

TURNS = [
    [call("look"), call("look")],
    [call("pay", part="a"), call("wire", part="b")],
    [call("refund", part="c")],
]
PARTS = "abc"
UNREACHABLE = 75
BUDGETS = Budgets(5000, max_model_calls=200)
# The audit expects every write. At this rate of kills, a few would reach the default bounds.
LIMITS = Limits(stop_grace_s=0.2, tool_attempts=50, crashes=50)
# Well within a lease: a thread that outlasts its lease too is a documented limit.
SLOW_WRITE_S = 1.0
# If no random stop has yet hit a write, the host makes this file. The worker that takes it stops.
STOP_WHILE_PAYING = "stop while paying"

stopping = threading.Event()
running_wires = set()


def append_line(path, line):
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def fingerprint(run_id, data):
    return f"{run_id} {sha256(data).hexdigest()[:16]}"


def outcome(folder, run_id, part):
    paid = f"{run_id} {part}\n".encode() in (folder / "ledger").read_bytes()
    return Happened("paid") if paid else NotHappened()


def lock(folder, run_id, part):
    """The file that a thread keeps locked while it makes this payment."""
    return open(folder / "locks" / f"{run_id} {part}", "w")


def is_being_paid(folder, run_id, part):
    with lock(folder, run_id, part) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def build(folder, repository, rng, lease_s, risk=0.01):
    async def random_pause():
        await asyncio.sleep(rng.uniform(0, 0.01))

    async def maybe_die():
        await random_pause()
        if rng.random() < risk:
            os.kill(os.getpid(), signal.SIGKILL)

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        return (
            [random_pause, *TURNS[turn]] if turn < len(TURNS) else ["All ", random_pause, "paid."]
        )

    @tool(policy="read")
    async def look():
        await random_pause()

    async def pay(ctx: ToolContext, part: str):
        await maybe_die()
        append_line(folder / "ledger", f"{ctx.run_id} {part}")
        await maybe_die()
        return "paid"

    def wire(ctx: ToolContext, part: str):
        running_wires.add(ctx.run_id)
        with lock(folder, ctx.run_id, part) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            time.sleep(rng.uniform(0, 0.03))
            with suppress(FileNotFoundError):
                (folder / STOP_WHILE_PAYING).unlink()
                os.kill(os.getpid(), signal.SIGTERM)
                stopping.wait()
            if slow := stopping.is_set():
                time.sleep(SLOW_WRITE_S)
            append_line(folder / "ledger", f"{ctx.run_id} {part}")
        if slow:
            append_line(folder / "outlasted", ctx.run_id)
        running_wires.discard(ctx.run_id)
        return "paid"

    async def look_up(ctx, part):
        return outcome(folder, ctx.run_id, part)

    # Two writes have a reconcile function. The host reconciles the third.
    tools = [
        look,
        tool(policy="write", reconcile=look_up)(pay),
        tool(policy="write", reconcile=look_up)(wire),
        tool(policy="confirm", name="refund")(pay),
    ]
    return Agent(
        ScriptedModel(reply),
        tools=tools,
        repository=repository,
        budgets=BUDGETS,
        limits=LIMITS,
        lease_s=lease_s,
    )


def record_commits(folder, repository):
    append = repository.append

    async def recording_append(commit):
        if committed := await append(commit):
            append_line(folder / "acknowledged", fingerprint(commit.run_id, commit.data))
        return committed

    repository.append = recording_append


class Worker:
    """Making one opens nothing, so it may be made before a fork."""

    def __init__(self, folder, db, lease_s, temporal=None):
        folder, self._rng = Path(folder), random.Random()
        logging.basicConfig(level=logging.WARNING, filename=folder / "log")
        record_commits(folder, repository := open_repository(db))
        risk = 0.003 if temporal else 0.01
        self.agent = build(folder, repository, self._rng, float(lease_s), risk)
        if temporal:
            work = import_module("purra.integrations.temporal").work
            self._work = partial(work, self.agent, temporal, concurrency=8)
        else:
            self._work = partial(self.agent.work, concurrency=4)

    def run(self, seed):
        self._rng.seed(seed)
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        asyncio.run(self._serve())
        # Python drops its handlers as it exits, and the host may stop one that has stopped itself.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    async def _serve(self):
        try:
            await self.agent.repository.__aenter__()
        except PurraError as error:
            if error.code == "storage_failed":
                os._exit(UNREACHABLE)
            raise
        print("ready", flush=True)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._work())
            await asyncio.sleep(0)  # it must begin before the Agent is closed
            while not stopping.is_set():
                await asyncio.sleep(0.02)
            await self.agent.aclose()
        await until(lambda: not running_wires)
        await self.agent.repository.aclose()


if __name__ == "__main__":
    Worker(*sys.argv[2:]).run(sys.argv[1])
