"""Processes send messages into shared sessions while they and the workers are killed.

Each message must reach its conversation exactly once, in its sender's order. Run it at any size
with `python -m tests.chaos.messages --help`.
"""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from purra import Run, Session
from purra.repositories import open_repository
from tests.chaos import chatter
from tests.chaos.command_line import run_trial
from tests.chaos.processes import python
from tests.chaos.worker import lines
from tests.support import journal

# If nothing has moved for this long, the rest are stranded.
PATIENCE_S = 30


class MessageTrial:
    def __init__(self, folder, db, *, messages, if_busy, senders=4, sessions=4, workers=2, seed=1):
        self.folder, self.db, self.if_busy, self.seed = folder, db, if_busy, seed
        self.sessions, self.workers = sessions, workers
        self.shares = [len(range(sender, messages, senders)) for sender in range(senders)]

    async def run(self):
        began = time.monotonic()
        async with open_repository(self.db) as repository:
            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(self.take_part(it)) for it in range(self.workers)]
                senders = [
                    group.create_task(self.take_part(sender, sender, share, self.sessions))
                    for sender, share in enumerate(self.shares)
                ]
                await self.wait_for_the_end(repository, senders)
                for task in workers + senders:
                    task.cancel()
            seconds = round(time.monotonic() - began, 1)
            figures, faults = await self.audit(repository)
        return figures | {"seconds": seconds}, faults

    async def take_part(self, number, *as_sender):
        seed = f"{self.seed}/{number}/{bool(as_sender)}"
        arguments = self.folder, self.db, seed, self.if_busy, *as_sender
        process = await python("chatter", *arguments, start_new_session=True)
        try:
            assert await process.wait() == 0, "a process died of its own accord"
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):  # asyncio may have just reaped it
                    os.killpg(process.pid, signal.SIGKILL)
            await process.communicate(b"")

    async def wait_for_the_end(self, repository, senders):
        last_state, moved_at = None, time.monotonic()
        while time.monotonic() - moved_at < PATIENCE_S:
            is_all_sent = all(task.done() for task in senders)
            unended = await repository.list_runs(status="running", limit=sys.maxsize)
            if is_all_sent and not unended:
                return
            state = [(it.run_id, it.last_seq) for it in unended]
            if state != last_state:
                last_state, moved_at = state, time.monotonic()
            await asyncio.sleep(0.25)

    async def audit(self, repository):
        owed = {}
        for sender, share in enumerate(self.shares):
            for number in range(share):
                session, text = chatter.message(sender, number, self.sessions)
                owed.setdefault(session, set()).add(text)
        requests = {name: said for name, *said in map(str.split, lines(self.folder / "requests"))}
        faults = Counter()
        for session, texts in owed.items():
            messages = await Session(repository, session).messages()
            shown = [it.content for it in messages if it.role == "user"]
            # The last answer names the request that it came of. No later one has counted.
            sent = requests.get(messages[-1].content, []) if messages else []
            for where, said in ("to the model", sent), ("in Session.messages", shown):
                faults.update({f"{it} {where}": n for it, n in compare(said, texts).items()})
            faults["sessions that are shown in another order than was sent"] += shown != sent
        faults["requests with a repeated message"] = sum(
            len(set(said)) < len(said) for said in requests.values()
        )
        infos, kinds = await repository.list_runs(limit=sys.maxsize), Counter()
        faults["Runs that did not complete"] = sum(it.status != "completed" for it in infos)
        for info in infos:
            kinds.update(it.kind for it in await journal(await Run.open(repository, info.run_id)))
        kills = Counter(lines(self.folder / "kills"))
        figures = {
            "messages": sum(self.shares),
            "Runs": len(infos),
            "steered": kinds["message.received"],
            "workers killed": kills["worker"],
            "senders killed": kills["sender"],
            "takeovers with work in flight": kinds["run.recovered"],
            "resent though stored": len(lines(self.folder / "resent")),
        }
        return figures, dict(faults)


def compare(said, owed):
    """How a conversation differs from the set of messages that were sent to it."""
    numbers = {}
    for text in said:
        if text in owed:
            _, sender, number = text.split("-")
            numbers.setdefault(sender, []).append(int(number))
    return {
        "missing": len(owed - set(said)),
        "repeated": len(said) - len(set(said)),
        "foreign": len(set(said) - owed),
        "out of order": sum(a > b for it in numbers.values() for a, b in pairwise(it)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"messages": 1000, "senders": 4, "sessions": 4, "workers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--if-busy", choices=["steer", "queue"], default="steer")
    run_trial(MessageTrial, parser)


if __name__ == "__main__":
    main()
