"""A worker: `python -m tests.workflows.worker_host STORE FOLDER VERSION MOMENT COUNT`.

It sends itself SIGKILL when it has come to that moment, such as "after a write", so many times.
With 0 it works until it is ended. The folder has a file for each kind of thing that it notes.
"""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

from purra import Happened, Limits, NotHappened, ToolError, Workflow, tool
from purra.repositories import open_repository
from purra.testing import call
from tests.support import UNLIMITED, agent_of, by_turn

# The kills come far faster than real ones, and must not use up a Run's attempts.
LIMITS = Limits(tool_attempts=100, crashes=100)


def note(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def noted(path):
    return path.read_text().splitlines() if path.exists() else []


def is_declined(order):
    return order % 3 == 0


def build(repository, folder, version="old", moment=lambda name: None):
    """The "new" version takes another first step. "new tools" has one more tool as well."""

    def write(line):
        moment("before a write")
        note(folder / "writes", line)
        moment("after a write")
        return line

    def find_reservation(ctx, order):
        line = f"reserved {order}"
        return Happened(line) if line in noted(folder / "writes") else NotHappened()

    async def release(ctx, result, order):
        write(f"released {order}")

    @tool(policy="write", reconcile=find_reservation, undo=release)
    async def reserve(order: int) -> str:
        return write(f"reserved {order}")

    @tool(policy="confirm")
    async def charge(order: int) -> str:
        if is_declined(order):
            raise ToolError("declined")
        return write(f"charged {order}")

    @tool(policy="write")
    async def mail(order: int) -> str:
        return write(f"mailed {order}")

    @tool(policy="read")
    async def track() -> str:
        return "unused"

    async def price(order: int, part: int) -> int:
        moment("in a step")
        return order * part

    def reply(request):
        task = next(it.text for it in request.messages if it.role == "user")
        return by_turn(call("mail", order=int(task)), f"told {task}")(request)

    clerk = agent_of(reply, mail, name="clerk", limits=LIMITS)

    async def fulfil(flow, order: int) -> list[str | int]:
        note(folder / "replays", f"{version}: {flow.run_id}")
        parts = (1, 2) if version == "old" else (3, 4)
        total = sum(await asyncio.gather(*(flow.step(price, order, it) for it in parts)))
        reserved = await flow.call(reserve, order=order)
        try:
            charged = await flow.call(charge, order=order)
        except ToolError:
            return [total, reserved, len((await flow.undo()).undone)]
        await flow.sleep(0.05)
        return [total, reserved, charged, await flow.run(clerk, str(order))]

    return Workflow(
        fulfil,
        tools=[reserve, charge, *[track] * (version == "new tools")],
        agents=[clerk],
        repository=repository,
        budgets=UNLIMITED,
        limits=LIMITS,
        lease_s=1,
    )


async def main(location, folder, version, fatal_moment, fatal_count):
    counts = itertools.count(1)

    def moment(name):
        if name == fatal_moment and next(counts) == fatal_count:
            note(folder / "kills", name)
            os.kill(os.getpid(), signal.SIGKILL)

    async with open_repository(location) as store:
        append, claim_next = store.append, store.claim_next

        async def counted_append(commit):
            moment("before a commit")
            is_committed = await append(commit)
            moment("after a commit")
            return is_committed

        async def noted_claims(*arguments, **options):
            note(folder / "polls", version)
            for lease in (leases := await claim_next(*arguments, **options)):
                note(folder / "claims", f"{version}: {lease.run_id}")
            return leases

        store.append, store.claim_next = counted_append, noted_claims
        await build(store, folder, version, moment).work(concurrency=2)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:5], int(sys.argv[5])))
