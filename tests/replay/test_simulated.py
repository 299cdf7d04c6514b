import asyncio

import pytest

from tests.replay.simulated import outcomes, played_world


@pytest.mark.parametrize("workflows", [False, True], ids=["agents", "workflows"])
def test_the_runs_of_the_simulation_replay_with_no_difference(workflows):
    async def collect(world):
        return [it async for it in outcomes(world)]

    worlds = (played_world(seed, workflows) for seed in range(10))
    found = [it for world in worlds for it in asyncio.run(collect(world))]
    assert [it for it in found if isinstance(it, list)] == []
    assert found.count("no difference") > max(10, len(found) // 2)
