"""One history: start the processes, let the faults strike, wait for calm, and check."""

import asyncio
import gc
from collections import Counter
from dataclasses import dataclass

from tests.simulation import checks
from tests.simulation.loop import Stalled
from tests.simulation.patches import patched
from tests.simulation.services import Host, Worker, open_hosts
from tests.simulation.store import finish
from tests.simulation.workflows.world import WorkflowWorld
from tests.simulation.world import World

_MOST_STEPS = 100_000
# Ample for the longest scenario, which has some dozens of steps that each take a few leases.
# With quotas, each of those steps may also wait for the next minute.
_SETTLES_WITHIN_S, _SETTLES_WITH_QUOTAS_S = 900, 2400


@dataclass
class History:
    """`failures` are pairs of a check's name and what it found."""

    seed: int
    lines: list
    digest: str
    failures: list
    totals: Counter


def simulate(seed, *, eager=False, workflows=False):
    world = (WorkflowWorld if workflows else World)(seed, eager)
    with patched(world):
        try:
            _play(world)
        finally:
            world.over = True
            _dismantle(world)
    world.store.digest.update("\n".join(world.lines).encode())
    digest = world.store.digest.hexdigest()[:16]
    return History(seed, world.lines, digest, world.failures, world.totals)


def _play(world):
    scenario, finished = world.scenario, []
    world.log(f"lease_s={scenario.lease_s} stop_grace_s={scenario.stop_grace_s}")
    world.log(f"faults: {', '.join(world.faults.enabled) or 'none'}")
    world.log(f"features: {', '.join(scenario.features) or 'none'}")
    for part in (scenario.retries, *world.releases, *scenario.jobs, *scenario.helpers):
        world.log(str(part))
    for number in range(scenario.workers):
        Worker(world, number)
    for number in range(scenario.hosts):
        Host(world, number)
    world.outside.spawn(_direct, world, finished)
    try:
        world.loop.run(lambda: finished or world.failures, _MOST_STEPS)
    except Stalled as error:
        world.fail("no livelock", str(error))
    if world.failures:
        return
    # An exception that nobody retrieved is reported when its task is collected.
    for service in world.services:
        service.tasks.clear()
    gc.collect(0)
    for check in world.checks:
        check(world)


async def _direct(world, finished):
    patience_s = _SETTLES_WITH_QUOTAS_S if world.scenario.has("quotas") else _SETTLES_WITHIN_S
    give_up = world.faults.quiet_from + patience_s
    while not _is_settled(world) and world.now < give_up:
        await asyncio.sleep(0.7)
        for check in world.checks_meanwhile:
            check(world)
        if len(world.releases) > 1 and world.now > world.faults.quiet_from:
            await _rescue_stranded_runs(world)
        if _is_settled(world) and world.scenario.has("retry", "forks", "undo"):
            await asyncio.sleep(0.7)  # since a host that has died may have a new Run on its way
    world.faults.quiet_from, world.is_closing = world.now, True
    await _close_everything(world)
    finished.append(True)


async def _rescue_stranded_runs(world):
    """If no worker can drive some Run, start one that can. `on_result` needs such a host too."""
    store, needs = world.store, [("running", Worker, world.scenario.workers)]
    if world.scenario.has("on_result"):
        needs.append(("waiting", Host, world.scenario.hosts))
    for status, kind, number in needs:
        processes = [it.process for it in world.services if type(it) is kind and it.process.open]
        for info in finish(store.repository.list_runs(status=status)):
            custody = store.custody[store.names[info.run_id]]
            if not any(custody.can_be_driven_by(it.release) for it in processes):
                await checks.stranded_is_true(world)
                world.releases.append(world.rescue_release(custody))
                world.count("outcome", "rescued")
                kind(world, number)
                return


def _is_settled(world):
    repository = world.store.repository
    closing = (it for it in world.services if it.process.alive and not it.process.open)
    return (
        len(world.submitted | world.refused) == len(world.scenario.jobs)
        and world.faults.all_ended
        and not any(host.errands for host in open_hosts(world))
        and not any(it.process.tasks for it in closing)
        and not any(process.threads for process in world.processes if process.alive)
        and not any(world.ledger.thread_is_running(name) for name in world.scenario.calls)
        and all(it.status not in ("running", "waiting") for it in finish(repository.list_runs()))
        and not finish(repository.pending())
    )


async def _close_everything(world):
    """Close each Agent, and see that it leaves no task behind."""
    await asyncio.sleep(2 * world.scenario.notice_delay_s + 0.2)
    services = [it for it in world.services if it.process.alive]
    for service in services:
        if service.process.open:
            service.process.closed_at = world.now
            service.process.spawn(service.stop, world.chance(0.5))
    await asyncio.sleep(0.5 + 3 * (world.scenario.lease_s + world.scenario.stop_grace_s))
    for service in services:
        if service.process.alive and (tasks := service.process.tasks):
            names = [task.get_coro().__qualname__ for task in tasks]
            world.fail("no task left behind", f"{service.process.name} still runs {names}")


def _dismantle(world):
    """End every task and thread, those of dead processes too, so that none outlives its history."""
    loop, processes = world.loop, world.processes
    world.faults.quiet_from = -1
    for _ in range(100):
        for process in processes:
            process.closed_at = min(process.closed_at, loop.now)
            process.thaw()
            for task in list(process.tasks):
                task.cancel()
        if not any(process.tasks or process.threads for process in processes):
            return
        rang = []
        world.outside.call_later(5, rang.append, True)
        try:
            loop.run(rang.__len__, _MOST_STEPS)
        except Stalled:
            return
