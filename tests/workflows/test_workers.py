"""`workflow.work()` in real processes: through SIGKILLs, and through a rolling deploy."""

import asyncio
import random
import signal
import subprocess
import sys
from collections import Counter

import pytest

from purra import Happened, NotHappened, Run
from purra.repositories import open_repository
from tests import ROOT
from tests.support import journal, until
from tests.workflows.worker_host import build, is_declined, noted

pytestmark = pytest.mark.slow

# The moments at which a worker is killed, each with the most times that it may get there first.
MOMENTS = {
    "in a step": 6,
    "before a commit": 20,
    "after a commit": 20,
    "before a write": 5,
    "after a write": 5,
}


class Fleet:
    def __init__(self, store, location, folder):
        self.store, self.location, self.folder = store, location, folder
        self.processes = []

    def start(self, version="old", dies_at=("never", 0)):
        command = sys.executable, "-m", "tests.workflows.worker_host"
        arguments = map(str, (self.location, self.folder, version, *dies_at))
        self.processes.append(subprocess.Popen([*command, *arguments], cwd=ROOT))
        return self.processes[-1]

    def noted(self, name):
        return noted(self.folder / name)

    async def decide(self):
        """Approve each charge, and settle each uncertain write by looking at what was written."""
        for item in await self.store.pending():
            run = await Run.open(self.store, item.run_id)
            if item.kind == "approval":
                await run.approve(item.call_id)
                continue
            # `reserve` settles its own writes, so this is its undo.
            verb = {"reserve": "released", "charge": "charged", "mail": "mailed"}[item.tool]
            line = f"{verb} {item.arguments['order']}"
            outcome = Happened(line) if line in self.noted("writes") else NotHappened()
            await run.reconcile(item.call_id, outcome)

    async def has_ended(self):
        return all(it.status not in ("running", "waiting") for it in await self.store.list_runs())

    async def check(self, versions):
        """Each Run has the output of its own version, and each write was made once."""
        writes = []
        for order, version in versions.items():
            total, reserved = order * (3 if version == "old" else 7), f"reserved {order}"
            output = (await (await Run.open(self.store, str(order))).result()).output
            if is_declined(order):
                assert output == [total, reserved, 1]
                writes += [reserved, f"released {order}"]
            else:
                assert output == [total, reserved, f"charged {order}", f"told {order}"]
                writes += [reserved, f"charged {order}", f"mailed {order}"]
        assert sorted(self.noted("writes")) == sorted(writes)


@pytest.fixture
def location(store, request, tmp_path):
    return tmp_path / "runs.db" if store == "sqlite" else request.getfixturevalue("postgres_store")


@pytest.fixture
async def fleet(location, tmp_path):
    async with open_repository(location) as store:
        fleet = Fleet(store, location, tmp_path)
        yield fleet
        for process in fleet.processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(("store", "seed"), [("sqlite", 1), ("postgres", 2)])
async def test_killed_workers_finish_each_run_and_repeat_no_write(fleet, seed):
    chance, orders = random.Random(seed), range(1, 16)
    async with build(fleet.store, fleet.folder) as workflow:
        for order in orders:
            await workflow.submit(order, run_id=str(order), start=False)
    kills = [(name, chance.randint(1, most)) for name, most in MOMENTS.items()]
    workers = []
    while not await fleet.has_ended():
        workers = [it for it in workers if it.poll() != -signal.SIGKILL]
        assert all(it.returncode is None for it in workers)
        # The last worker that is to die works alone, so that it is sure to reach its moment.
        while len(workers) < (2 if kills else 1):
            workers.append(fleet.start(dies_at=kills.pop(0)) if kills else fleet.start())
        await fleet.decide()
        await asyncio.sleep(0.02)
    await fleet.check(dict.fromkeys(orders, "old"))
    assert sorted(fleet.noted("kills")) == sorted(MOMENTS)
    runs = [await Run.open(fleet.store, str(order)) for order in orders]
    assert "run.recovered" in {it.kind for run in runs for it in await journal(run)}


@pytest.mark.parametrize(("store", "new"), [("sqlite", "new tools"), ("postgres", "new")])
async def test_in_a_rolling_deploy_each_worker_finishes_its_own_runs(fleet, new):
    versions = {order: "old" if order % 2 else new for order in range(1, 9)}
    runs = {}
    for order, version in versions.items():
        async with build(fleet.store, fleet.folder, version) as workflow:
            runs[order] = await workflow.submit(order, run_id=str(order))
            await runs[order].wait()

    async def approve(*orders):
        for order in orders:
            run = await Run.open(fleet.store, str(order))
            await run.approve((await run.wait()).pending[0].call_id)

    async def blocked():
        return {int(it.run_id) for it in await fleet.store.list_runs() if it.blocked}

    # The old worker is alone at first, so it is sure to be offered Runs that are not its own.
    await approve(2, 4)
    fleet.start("old")
    while await blocked() != {2, 4}:
        await asyncio.sleep(0.02)
    assert all(it.startswith("reserved") for it in fleet.noted("writes"))
    fleet.start(new)
    await until(lambda: new in fleet.noted("polls"), every_s=0.02)
    await approve(1, 3, 5, 6, 7, 8)
    while not await fleet.has_ended():
        await asyncio.sleep(0.02)
    await fleet.check(versions)

    claims, replays = Counter(fleet.noted("claims")), Counter(fleet.noted("replays"))
    for order, version in versions.items():
        foreign = f"{new if version == 'old' else 'old'}: {order}"
        # A second claim may be on its way by the time that the worker knows to skip the Run.
        assert claims[foreign] == replays[foreign] <= 2
        kinds = [it.kind for it in await journal(runs[order])]
        assert kinds.count("run.blocked") == kinds.count("run.unblocked") <= claims[foreign]
    assert claims["old: 2"] and claims["old: 4"]
