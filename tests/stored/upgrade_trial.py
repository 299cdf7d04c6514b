"""Upgrades from the real release 0.1, on SQLite and on PostgreSQL.

    mkdir OLD && git archive caa73b4 | tar -x -C OLD
    python -m venv OLD/venv && OLD/venv/bin/pip install './OLD[postgres]'
    python -m tests.stored.upgrade_trial OLD/venv/bin/python

First 0.1 is killed with Runs in every state, and today's code adopts them. Then a 0.1 process is
left running across the migration. What it does is printed, and a wrong payment fails the trial.
"""

import argparse
import asyncio
import logging
import re
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing
from pathlib import Path

from purra import ModelError, Retries, Run
from purra.repositories import open_repository
from tests.servers import Postgres
from tests.stored import states
from tests.stored.adopting import finish, finish_every_state
from tests.support import journal, until, working

HERE = Path(__file__).parent
# Long enough for an idle 0.1 worker to look for Runs several times, and for a lease to lapse.
WATCH_S = 3 * states.LEASE_S
CROWD = 120


class Rollout:
    """A 0.1 process that is both worker and host, and today's code on the same store."""

    def __init__(self, process, repository, ledger):
        self.process, self.repository, self.ledger = process, repository, ledger
        self.owed, self._slept = Counter(), set()
        patient = {
            "at": self._fail_once,
            "retries": Retries(max_retries=0, backoff_s=1, patience_s=600),
        }
        self.unchanged = states.build(repository, ledger, **patient)
        self.service = self.unchanged.replace()  # which only queues Runs
        self.unwilling = states.build(repository, ledger, "other")
        # It asks before a payment that 0.1 would simply make.
        self.adopter = states.build(
            repository, ledger, "new", policy="confirm", on_change="adopt", **patient
        )

    async def _fail_once(self, order, point):
        if "sleepy" in order and (order, point) not in self._slept and point.endswith("call"):
            self._slept.add((order, point))
            raise ModelError("provider_error", "busy", retryable=True)

    async def tell_old(self, verb, run_id):
        return await tell(self.process, verb, run_id)

    async def end(self, run_id, *, approves=True):
        run = await Run.open(self.repository, run_id)
        snapshot, _ = await finish(run, self.ledger, approves=approves)
        assert snapshot.status == "completed", snapshot
        return snapshot

    async def with_only_the_old_worker(self):
        self.ledger.add("let go", "", "")
        await self.end("queued#held")
        await self.end("approval#yes")
        await self.end("approval#no", approves=False)
        assert await self.tell_old("approve", "approval#old yes") == "ok"
        assert await self.tell_old("reject", "approval#old no") == "ok"
        assert await self.tell_old("submit", "queued#by old") == "ok"
        paid = ["queued#held", "approval#yes", "approval#old yes", "queued#by old"]
        for run_id in [*paid, "approval#old no"]:
            await self.end(run_id)
        self.owed.update(["let go", *paid])
        print(
            "- It finished its write, took the decisions of both releases, and drove its own Runs."
        )

    async def with_runs_that_it_cannot_read(self):
        """Each has a payment to get wrong. Only the old worker is there to try."""
        async with self._old_paused(), working(self.unwilling):
            run = await self.service.submit("queued#blocked", run_id="queued#blocked", start=False)
            await _poll(run, lambda it: it.blocked)
        async with self.unchanged as agent:
            run = await agent.submit("queued#sleepy", run_id="queued#sleepy")
            await _poll(run, lambda it: it.wake_at)
        long_pause = Retries(max_retries=0, backoff_s=100, patience_s=600)
        async with self.unchanged.replace(retries=long_pause) as agent:
            asleep = await agent.submit("queued#sleepy for long", run_id="queued#sleepy for long")
            await _poll(asleep, lambda it: it.wake_at)
        async with self._old_paused(), self.adopter as agent:
            await self.service.submit("queued#adopted", run_id="queued#adopted", start=False)
            run = await agent.resume("queued#adopted")
            assert [item.kind for item in (await run.wait()).pending] == ["approval"]
        print(f"- Its host's approval in an adopted Run: {await self.tell_old('approve', run.id)}")
        run = await Run.open(self.repository, run.id)
        await run.reject((await run.wait()).pending[0].call_id, "not owed")
        async with self.unchanged as agent:
            retry = await agent.retry("queued#failing")
        await self.service.submit("queued#by new", run_id="queued#by new", start=False)
        run_ids = {"new": "queued#by new", "blocked": "queued#blocked", "due": "queued#sleepy"}
        run_ids |= {"adopted": run.id, "retry": retry.id}
        await self._watch(run_ids | {"not yet due": asleep.id})
        await asleep.cancel()
        began = time.monotonic()
        async with self.adopter as agent, working(agent):
            await asyncio.gather(*map(self.end, run_ids.values()))
        print(f"- A new worker then ended those in {time.monotonic() - began:.1f} s.")
        self.owed.update(["queued#by new", "queued#blocked", "queued#sleepy", "queued#failing"])

    @asynccontextmanager
    async def _old_paused(self):
        """Or it might be first to a Run that is still its own to drive, and rightly pay."""
        await asyncio.sleep(states.LEASE_S)  # so that it is idle, and holds no lock
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    async def _watch(self, run_ids):
        before = [(await self.repository.head(it)).seq for it in run_ids.values()]
        paid, leased, samples = self.ledger.payments, Counter(), 60
        for _ in range(samples):
            await asyncio.sleep(2 * WATCH_S / samples)
            for name, run_id in run_ids.items():
                leased[name] += bool((await self.repository.head(run_id)).lease_left_s)
        assert before == [(await self.repository.head(it)).seq for it in run_ids.values()]
        assert paid == self.ledger.payments
        shares = ", ".join(f"{name} {times / samples:.0%}" for name, times in leased.items())
        print(f"- It wrote nothing to Runs with newer events, but held their leases: {shares}.")

    async def with_every_worker_at_once(self):
        scenes = ["approval", "question", "queued", "child approval", "mid read"]

        async def one(number):
            await asyncio.sleep(number * 0.02)
            order = f"{scenes[number % 5]}#{number}{' sleepy' * (number % 3 == 0)}"
            approves = number % 4 > 0
            await self.service.submit(order, run_id=order, start=False)
            run = await Run.open(self.repository, order)
            snapshot, kinds = await finish(run, self.ledger, approves=approves)
            assert snapshot.status == "completed", snapshot
            self.owed[order] += approves or "approval" not in kinds
            return {event.kind for event in await journal(run)}

        began = time.monotonic()
        async with self.unchanged, self.adopter as agent, working(agent), working(self.unwilling):
            seen = Counter(
                it for kinds in await asyncio.gather(*map(one, range(CROWD))) for it in kinds
            )
        by_old = sum(
            payer == "old" and bool(re.search(r"#\d", it)) for it, payer, _ in self.ledger.lines
        )
        print(
            f"- Of {CROWD} Runs among three workers, it paid {by_old}; {seen['run.reconfigured']} "
            f"were adopted, {seen['run.sleeping']} slept and {seen['run.blocked']} were blocked. "
            f"All ended in {time.monotonic() - began:.1f} s."
        )


async def _poll(run, condition):
    while not condition(await run.snapshot()):
        await asyncio.sleep(0.02)


async def tell(process, verb, run_id):
    process.stdin.write(f"{verb} {run_id}\n".encode())
    return (await process.stdout.readline()).decode().strip()


async def roll_out(command, location, ledger, restart):
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        process = await asyncio.create_subprocess_exec(*command, **pipes)
        try:
            async with asyncio.timeout(180):
                await _across_the_migration(process, location, ledger)
                if restart:
                    await asyncio.to_thread(restart)
                    await asyncio.sleep(WATCH_S)
                    answer = await tell(process, "submit", "queued#late")
                    print(f"- Its submit after the database has restarted: {answer}")
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
            log.seek(0)
            lines = Counter(re.sub(r"Run [^:]+?(?=:| is| has)|\d+", "_", it.strip()) for it in log)
            print("- It logged:", *(f"{n:5} x {it:.220}" for it, n in lines.items()), sep="\n")
    again = subprocess.run(command, input="", capture_output=True, text=True)
    assert again.returncode, "0.1 opened a store in a newer format"
    print(f"- Started again, it says: {again.stderr.splitlines()[-1]}")


async def _across_the_migration(process, location, ledger):
    early = [f"approval#{it}" for it in ("yes", "no", "old yes", "old no")]
    for run_id in [*early, "queued#failing", "queued#held"]:
        assert await tell(process, "submit", run_id) == "ok"
    await until(lambda: ledger.payments["queued#held"])
    async with open_repository(location) as repository:
        rollout = Rollout(process, repository, ledger)
        assert (await (await Run.open(repository, "queued#failing")).wait()).status == "failed"
        for run_id in early:
            await (await Run.open(repository, run_id)).wait()
        await rollout.with_only_the_old_worker()
        await rollout.with_runs_that_it_cannot_read()
        await rollout.with_every_worker_at_once()
    assert ledger.payments == +rollout.owed, (
        ledger.payments - rollout.owed,
        rollout.owed - ledger.payments,
    )


async def adopt(location, ledger):
    async with open_repository(location) as repository, asyncio.timeout(60):
        await finish_every_state(repository, ledger)


def keep_as_fixture(location, ledger, server):
    """Only if there is none, since a fixture never changes."""
    path = HERE / f"states-0.1.{'sql' if server else 'db'}"
    if path.exists():
        return
    if server:
        path.write_text(server.dump(location), "utf-8")
    else:
        with closing(sqlite3.connect(location)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copy(location, path)
    shutil.copy(ledger.path, f"{path}.ledger")


def trial(old_python, folder, server=None):
    def prepare(job):
        location = server.new_database() if server else f"{folder}/{job}.db"
        ledger = states.Ledger(f"{folder}/{job}-{bool(server)}.ledger")
        # With -I, it cannot import today's code by way of the folder or the environment.
        return [old_python, "-I", states.__file__, job, location, ledger.path], location, ledger

    print("PostgreSQL" if server else "SQLite")
    command, location, ledger = prepare("leave")
    left = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert left.returncode == -signal.SIGKILL, left.stderr
    keep_as_fixture(location, ledger, server)
    asyncio.run(adopt(location, ledger))
    print(f"Runs in {len(states.SCENES)} states were adopted, and each paid once.")
    print("A 0.1 process across the migration:")
    asyncio.run(roll_out(*prepare("serve"), server and server.restart))
    print("It paid nothing wrongly.\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old_python", help="a Python that has release 0.1, with [postgres]")
    old_python = parser.parse_args().old_python
    if not shutil.which(old_python):
        parser.error(f"{old_python} is not a program")
    logging.getLogger("purra").setLevel(logging.ERROR)  # workers pass Runs over on purpose
    with tempfile.TemporaryDirectory() as folder:
        trial(old_python, folder)
        with Postgres() as server:
            trial(old_python, folder, server)


if __name__ == "__main__":
    main()
