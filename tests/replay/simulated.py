"""Replays each Run of the simulation's histories, with all their crashes, races and commands.

`python -m tests.replay.simulated SEEDS` counts how they come out.
"""

import asyncio
import logging
import sys
from collections import Counter
from random import Random
from unittest.mock import patch

from msgspec.structs import asdict

from purra import Agent, Hooks, PurraError, Refused, Run
from purra.testing import replay
from tests.simulation import simulate
from tests.simulation.hooks import HostHooks
from tests.support import journal


class SteadyHooks(HostHooks):
    """No replay could agree with a hook whose verdict is a matter of chance."""

    async def _on_output(self, owner, ctx, output):
        async with self._called("on_output", owner, ctx, output):
            random = Random(f"{ctx.run_id} {output}")
            if random.random() < 0.15:
                raise Refused("Put it another way.")
            return output.upper() if isinstance(output, str) and random.random() < 0.6 else None


def played_world(seed, workflows):
    name = "WorkflowWorld" if workflows else "World"
    world = getattr(simulate, name)(seed, False)
    world.hooks, world.checks, world.checks_meanwhile = SteadyHooks(world), (), ()
    _drop(world, "failing hooks")
    with patch.object(simulate, name, return_value=world):
        assert simulate.simulate(seed, workflows=workflows).failures == []
    _drop(world, "slow hooks")
    return world


def _drop(world, feature):
    features = world.scenario.features
    world.scenario.features = type(features)(it for it in features if it != feature)


def with_idle_hooks(agent):
    """It gains each hook that it lacks, and those change nothing."""
    hooks = asdict(agent._runtime.hooks)
    idle = {name: _abstain for name, hook in hooks.items() if hook is None}
    return agent.replace(hooks=Hooks(**hooks | idle))


async def _abstain(*_):
    return None


async def outcomes(world):
    """For each Run, "no difference", or why there is one. That is a list if nothing explains it."""
    repository = world.store.repository
    for info in await repository.list_runs(limit=1000):
        run = await Run.open(repository, info.run_id)
        try:
            yield await _outcome(world, run)
        except PurraError as error:
            assert error.code == "not_replayable"
            yield "refused: " + error.message.partition(": ")[2].partition(".")[0]


async def _outcome(world, run):
    for release in world.releases:
        agent = world.build(None, release)
        if not (differences := await replay(agent, run)):
            # A new hook can change who wins a workflow's race, or who may go on with a retry.
            if isinstance(agent, Agent) and (await run.snapshot()).origin is None:
                differences = await replay(with_idle_hooks(agent), run)
            return differences or "no difference"
    events = await journal(run)
    if any(it.kind == "run.reconfigured" for it in events):
        return "differs: it ran under several releases"
    if any(getattr(it.payload, "code", None) == "capability_missing" for it in events):
        return "differs: its store had no quotas"
    return differences


if __name__ == "__main__":
    logging.getLogger("purra").addHandler(logging.NullHandler())

    async def count(world):
        return [it if isinstance(it, str) else f"{world.seed} {it}" async for it in outcomes(world)]

    for is_workflow in False, True:
        worlds = (played_world(seed, is_workflow) for seed in range(int(sys.argv[1])))
        totals = Counter(it for world in worlds for it in asyncio.run(count(world)))
        print("Workflows" if is_workflow else "Agents")
        for outcome, number in totals.most_common():
            print(f"{number:6} {outcome}")
