"""Random workflows, crashed and retried, end as their functions do with no engine at all.

For other seeds, such as 0 to 499, with the counts of what was tried:

    python -m tests.workflows.test_properties 0 500
"""

import asyncio
import random
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import pytest

from purra import PurraError, Run, RunSnapshot, Workflow
from purra.testing import Clock, crash_points
from purra.testing.crashes import _act_as_host, _CrashingRepository
from tests.workflows.random_workflows import (
    MAY_FAIL,
    PARALLEL,
    READS,
    SERIAL,
    WRITES,
    Expected,
    Node,
    World,
    ask_oracle,
    decide,
    generate,
    workflow_of,
)

CRASH_SEEDS = 0, 1, 3, 4, 6, 10, 17, 20  # between them, they have every kind of node
RETRY_SEEDS = range(50)

Start = Callable[[Workflow[str, str]], Awaitable[Run[str]]]


def assert_as_expected(
    snapshot: RunSnapshot[str], world: World, expected: Expected, about: str
) -> None:
    about = f"{about}: {snapshot.error or snapshot.blocked}"
    assert (world.repeats, world.faults) == ([], []), about
    if expected.output is None:
        assert snapshot.error and snapshot.error.code == "workflow_failed", about
        assert "Planned" in snapshot.error.message, about
    else:
        assert (snapshot.status, snapshot.final_output) == ("completed", expected.output), about
    assert world.effects == expected.world.effects, about
    assert snapshot.pending == [], about


async def check_crashes(seed: int) -> int:
    """Returns how many crash points the workflow had."""
    root, world, points = generate(seed, undoes=True), World(), 0
    expected = await ask_oracle(root, str(seed))
    workflow = workflow_of(root, world, counts_turns=True)
    async for crash in crash_points(workflow, str(seed), decide=partial(decide, world)):
        about = f"seed {seed}, {root}, crashed {crash.when} commit {crash.commit}"
        assert_as_expected(crash.snapshot, world, expected, about)
        crashes = int(crash.when != "never")
        assert max(world.reads.values(), default=0) <= 1 + crashes, about
        points += crashes
        world.reset()
    return points


async def play(
    workflow: Workflow[str, str], world: World, start: Start, commit: int, when: str
) -> RunSnapshot[str]:
    """Take a Run to its end, with a crash at that commit. The crash kit cannot start a retry."""

    async def process(repository: Any) -> RunSnapshot[str]:
        async with workflow.replace(repository=repository) as own:
            run = await start(own)
            await _act_as_host(own._drivers, run, partial(decide, world), expire=False)
            return await run.snapshot()

    crashing = _CrashingRepository(workflow.repository, commit, when)
    try:
        await process(crashing)
    except PurraError:
        if not crashing.crashed:
            raise
    await crashing.expire_leases()
    return await process(workflow.repository)


async def check_retries(seed: int, root: Node | None = None) -> int:
    """Break each step in turn. Returns how many retries that made."""
    root, dice = root or generate(seed, undoes=False), random.Random(seed)
    expected = await ask_oracle(root, str(seed))
    for place in expected.passed:
        world = World(broken=place)
        workflow = workflow_of(root, world, counts_turns=False)
        # A commit past the last means no crash.
        first, second = ((dice.randint(1, 24), dice.choice(["before", "after"])) for _ in "12")
        about = f"seed {seed}, {root}, broken at {place}, crashed at {first} and {second}"
        with Clock(workflow):
            failed = await play(
                workflow, world, lambda it: it.submit(str(seed), run_id="a"), *first
            )
            assert failed.error and failed.error.code == "workflow_failed", about
            world.broken = None
            retried = await play(workflow, world, lambda it: it.retry("a"), *second)
        assert_as_expected(retried, world, expected, about)
    return len(expected.passed)


@pytest.mark.parametrize("seed", CRASH_SEEDS)
@pytest.mark.slow
async def test_a_crash_at_any_commit_changes_neither_result_nor_effects(seed: int) -> None:
    assert await check_crashes(seed)


@pytest.mark.parametrize("seed", RETRY_SEEDS)
async def test_a_retry_repeats_no_write_and_ends_as_if_nothing_had_failed(seed: int) -> None:
    await check_retries(seed)


async def test_a_retry_does_not_give_the_ticket_of_a_finally_block_to_an_earlier_step() -> None:
    body = Node("sequence", (Node("step"), Node("ticket")))
    await check_retries(0, Node("finally", (body, Node("ticket"))))


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from walk(child)


def test_the_seeds_have_every_kind_of_node() -> None:
    nodes = [it for seed in CRASH_SEEDS for it in walk(generate(seed, undoes=True))]
    assert {it.kind for it in nodes} == {*READS, *WRITES, *SERIAL, *PARALLEL, "undo"}
    assert {it.kind for it in nodes if it.fails} == set(MAY_FAIL)


async def main(seeds: range) -> None:
    counts = Counter[str]()
    for seed in seeds:
        for name, check in ("crash points", check_crashes), ("retries", check_retries):
            try:
                counts[name] += await asyncio.wait_for(check(seed), 120)
            except Exception as error:
                counts["failures"] += 1
                print(f"{check.__name__}({seed}): {error!r}", flush=True)
    print(f"{len(seeds)} seeds: {dict(counts)}")
    sys.exit(counts["failures"] > 0)


if __name__ == "__main__":
    asyncio.run(main(range(*map(int, sys.argv[1:]))))
