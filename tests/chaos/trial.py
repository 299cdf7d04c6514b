"""The host: it submits and decides, kills workers, and at last audits the ledger and the store."""

import asyncio
import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from purra import Run
from purra.repositories import open_repository
from tests.chaos import worker

ROOT = Path(__file__).parents[2]
BACKLOG = 60


class Trial:
    """Goes on until there have been `kills` kills and `runs` Runs, and each Run has ended."""

    def __init__(self, folder, *, kills, runs=0, workers=3, seed=1, postgres=None, temporal=None):
        self.folder, self.db = (
            folder,
            postgres.new_database() if postgres else str(folder / "runs.db"),
        )
        self.postgres, self.temporal = postgres, [temporal.address] if temporal else []
        # Workers that first connect to servers need longer to get anything done.
        self.longest_life_s = 6 if temporal else 2 if postgres else 0.4
        self.wanted_kills, self.wanted_runs, self.workers = kills, runs, workers
        self.seed, self.lease_s = seed, 2.0
        self.kills = self.restarts = 0
        self.settled = not postgres
        self.run_ids = []
        (folder / "ledger").touch()

    @property
    def enough(self):
        return self.kills >= self.wanted_kills and len(self.run_ids) >= self.wanted_runs

    async def run(self):
        async with open_repository(self.db) as repository:
            worker.witness(self.folder, repository)
            async with asyncio.TaskGroup() as group:
                seats = [group.create_task(self.seat(number)) for number in range(self.workers)]
                if self.postgres:
                    seats.append(group.create_task(self.restart_database()))
                await self.host(repository)
                for seat in seats:
                    seat.cancel()
            return await self.audit(repository)

    async def restart_database(self):
        """With no checkpoint, as a power cut would."""
        dice = random.Random(self.seed)
        while not (self.enough and self.restarts):
            await asyncio.sleep(dice.uniform(2, 20 if self.restarts else 4))
            await asyncio.to_thread(self.postgres.restart, immediate=True)
            self.restarts += 1
        self.settled = True

    async def seat(self, number):
        """Keep one worker going, and kill it at a random instant."""
        dice = random.Random(f"{self.seed}/{number}")
        while True:
            arguments = self.folder, self.db, dice.getrandbits(32), self.lease_s, *self.temporal
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "tests.chaos.worker", *map(str, arguments)),
                stdout=asyncio.subprocess.PIPE,
                cwd=ROOT,
            )
            try:
                ready = await process.stdout.readline()
                with suppress(TimeoutError):
                    life_s = None if self.enough else dice.uniform(0.01, self.longest_life_s)
                    await asyncio.wait_for(process.wait(), life_s)
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):  # `process.kill` races asyncio to reap it
                        os.kill(process.pid, signal.SIGKILL)
                await process.communicate()
            if self.postgres and not ready and process.returncode == worker.UNREACHABLE:
                continue  # it started while the database was away
            assert process.returncode == -signal.SIGKILL, "a worker died of its own accord"
            self.kills += 1

    async def host(self, repository):
        agent = worker.build(self.folder, repository, 0, self.lease_s)
        clock = asyncio.get_running_loop().time
        last_state, moved_at = None, clock()
        while clock() - moved_at < 30 + 10 * self.lease_s:  # past that, the rest are stranded
            await self.decide(repository)
            unended = [
                (info.run_id, info.last_seq)
                for status in ("running", "waiting", "running")
                for info in await repository.list_runs(status=status, limit=1000)
            ]
            if self.enough and self.settled and not unended and not await repository.pending():
                return
            for _ in range(0 if self.enough else BACKLOG - len(dict(unended))):
                run_id = f"run-{len(self.run_ids)}"
                self.run_ids.append((await agent.submit("Pay.", run_id=run_id, start=False)).id)
            if unended != last_state:
                last_state, moved_at = unended, clock()
            await asyncio.sleep(0.05)

    async def decide(self, repository):
        for item in await repository.pending():
            run = await Run.open(repository, item.run_id)
            if item.kind == "approval":
                await run.approve(item.call_id)
            else:
                found = worker.outcome(self.folder, item.run_id, item.arguments["part"])
                await run.reconcile(item.call_id, found)

    async def audit(self, repository):
        stored, kinds, stranded = set(), Counter(), 0
        for run_id in self.run_ids:
            after = 0
            while segments := await repository.read(run_id, after):
                stored.update(worker.fingerprint(run_id, segment.data) for segment in segments)
                after = segments[-1].last
            run = await Run.open(repository, run_id)
            kinds.update([event.kind async for event in run.events(private=True, follow=False)])
            snapshot = await run.snapshot()
            if snapshot.final_output != "All paid.":
                stranded += 1
                print("Stranded:", snapshot, await repository.head(run_id), file=sys.stderr)
        ledger = Counter(worker.lines(self.folder / "ledger"))
        owed = {f"{run_id} {part}" for run_id in self.run_ids for part in worker.PARTS}
        acknowledged = set(worker.lines(self.folder / "acknowledged"))
        figures = {
            "kills": self.kills,
            "database restarts": self.restarts,
            "Runs": len(self.run_ids),
            "takeovers with work in flight": kinds["run.interrupted"],
            "writes": ledger.total(),
            "writes in doubt": kinds["tool.checking"],
            "acknowledged commits": len(acknowledged),
        }
        if self.temporal:
            log = worker.lines(self.folder / "log")
            figures["Runs that Temporal did not place"] = sum("not placed" in it for it in log)
        faults = {
            "repeated writes": ledger.total() - len(ledger),
            "missing writes": len(owed - set(ledger)),
            "lost commits": len(acknowledged - stored),
            "stranded Runs": stranded,
        }
        return figures, faults
