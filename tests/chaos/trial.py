"""The host: it submits and decides, ends workers, and at last audits the ledger and the store."""

import asyncio
import os
import random
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle, islice

from purra import PurraError, Run
from purra.repositories import open_repository
from tests.chaos import worker
from tests.chaos.processes import Parent, Spawned
from tests.support import journal, until

# The share of workers that are stopped with SIGTERM rather than killed.
GRACEFUL = 0.25


class Trial:
    """Goes on until there have been `kills` kills and `runs` Runs, and each Run has ended.

    A worker must also have stopped gracefully, a write have outlasted a stop, and each kind of
    parent have forked twice. Until then, the host keeps `backlog` Runs unended.
    """

    def __init__(
        self, folder, *, kills, runs=0, backlog=60, workers=3, seed=1, postgres=None, temporal=None
    ):
        self.folder, self.db = (
            folder,
            postgres.new_database() if postgres else str(folder / "runs.db"),
        )
        self.postgres, self.temporal = postgres, [temporal.address] if temporal else []
        # Workers that first connect to servers need longer to get anything done.
        self.longest_life_s = 6 if temporal else 2 if postgres else 0.4
        self.wanted_kills, self.wanted_runs, self.workers = kills, runs, workers
        self.backlog, self.seed, self.lease_s = backlog, seed, 2.0
        self.kills = self.stops = self.restarts = 0
        self.parents, self.forks = [], Counter()
        self.settled = not postgres
        self.run_ids = []
        self.arguments = folder, self.db, self.lease_s, *self.temporal
        (folder / "ledger").touch()
        (folder / "acknowledged").touch()
        (folder / "locks").mkdir()

    @property
    def enough(self):
        return (
            self.kills >= self.wanted_kills
            and len(self.run_ids) >= self.wanted_runs
            and self.stops > 0
            and (self.folder / "outlasted").exists()
            and all(self.forks[parent] >= 2 for parent in self.parents)
        )

    @property
    def needs_a_stop_while_paying(self):
        return self.kills >= self.wanted_kills and not (self.folder / "outlasted").exists()

    async def run(self):
        async with open_repository(self.db) as repository, AsyncExitStack() as stack:
            worker.record_commits(self.folder, repository)
            for run_id in "", "preloaded":  # one parent leaves its Agent unused
                started = Parent.started(run_id, *self.arguments)
                self.parents.append(await stack.enter_async_context(started))
            self.run_ids.append("preloaded")
            async with asyncio.TaskGroup() as group:
                supervisors = [
                    group.create_task(self.keep_worker_running(number))
                    for number in range(self.workers)
                ]
                if self.postgres:
                    supervisors.append(group.create_task(self.restart_database()))
                await self.host(repository)
                for task in supervisors:
                    task.cancel()
            return await self.audit(repository)

    async def restart_database(self):
        """Restart it with no checkpoint, as a power cut would, until the trial has had enough."""
        rng = random.Random(self.seed)
        while not (self.enough and self.restarts):
            await asyncio.sleep(2)
            # Once there has been enough, the last restart need not wait for its random time.
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, 18 if self.restarts else 2)):
                    await until(lambda: self.enough, every_s=0.05)
            await asyncio.to_thread(self.postgres.restart, immediate=True)
            self.restarts += 1
        self.settled = True

    async def keep_worker_running(self, number):
        """Keep one worker going, and kill or stop it at a random instant."""
        rng = random.Random(f"{self.seed}/{number}")
        for parent in islice(cycle([None, *self.parents]), number, None):
            seed = rng.getrandbits(32)
            process = await (parent.fork(seed) if parent else Spawned.start(seed, *self.arguments))
            self.forks[parent] += 1
            stopped = False
            try:
                await process.ready()
                await self.let_live(process, rng)
                if stopped := rng.random() < GRACEFUL:
                    send(process, signal.SIGTERM)
                    await asyncio.wait_for(process.wait(), 60)
            finally:
                send(process, signal.SIGKILL)
                await process.wait()
            if self.postgres and process.returncode == worker.UNREACHABLE:
                continue  # it started while the database was away
            if process.returncode == 0 and (stopped or self.kills >= self.wanted_kills):
                self.stops += 1
                continue
            assert process.returncode == -signal.SIGKILL, f"a worker ended: {process.returncode}"
            self.kills += 1

    async def let_live(self, process, rng):
        """Wait for a random time, and again while nothing is committed or a write must be hit.

        On a busy machine, every worker would otherwise be ended before it had done anything.
        """
        size = (acknowledged := self.folder / "acknowledged").stat().st_size
        while process.returncode is None:
            if self.needs_a_stop_while_paying:
                (self.folder / worker.STOP_WHILE_PAYING).touch()
            with suppress(TimeoutError):
                life_s = None if self.enough else rng.uniform(0.01, self.longest_life_s)
                await asyncio.wait_for(process.wait(), life_s)
            if acknowledged.stat().st_size > size and not self.needs_a_stop_while_paying:
                return

    async def host(self, repository):
        agent = worker.build(self.folder, repository, random.Random(0), self.lease_s)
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
            for _ in range(0 if self.enough else self.backlog - len(dict(unended))):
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
                continue
            payment = self.folder, item.run_id, item.arguments["part"]
            if worker.is_being_paid(*payment):
                continue  # "not happened" means "and never will"
            try:
                await run.reconcile(item.call_id, worker.outcome(*payment))
            except PurraError as error:  # the owner of the thread may have settled it first
                if error.code not in ("already_decided", "not_pending", "run_ended"):
                    raise

    async def audit(self, repository):
        stored, kinds, stranded = set(), Counter(), 0
        for run_id in self.run_ids:
            after = 0
            while segments := await repository.read(run_id, after):
                stored.update(worker.fingerprint(run_id, segment.data) for segment in segments)
                after = segments[-1].last
            run = await Run.open(repository, run_id)
            kinds.update(event.kind for event in await journal(run))
            snapshot = await run.snapshot()
            if snapshot.final_output != "All paid.":
                stranded += 1
                print("Stranded:", snapshot, await repository.head(run_id), file=sys.stderr)
        ledger = Counter(worker.lines(self.folder / "ledger"))
        owed = {f"{run_id} {part}" for run_id in self.run_ids for part in worker.PARTS}
        missing = owed - set(ledger)
        for write in missing:
            run = await Run.open(repository, write.split()[0])
            events = [event.payload for event in await journal(run)]
            print(f"Missing: {write}", *events, sep="\n  ", file=sys.stderr)
        acknowledged = set(worker.lines(self.folder / "acknowledged"))
        figures = {
            "kills": self.kills,
            "graceful stops": self.stops,
            "writes that outlasted a stop": len(worker.lines(self.folder / "outlasted")),
            "forked workers": sum(self.forks[parent] for parent in self.parents),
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
            "missing writes": len(missing),
            "lost commits": len(acknowledged - stored),
            "stranded Runs": stranded,
        }
        return figures, faults


def send(process, number):
    if process.returncode is None:
        with suppress(ProcessLookupError):  # asyncio may have just reaped it
            os.kill(process.pid, number)
