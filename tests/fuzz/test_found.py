"""Faults that fuzzing has found, one of each kind."""

import json

import pytest

from purra import Finish, MemoryRepository, PurraError, Run, Usage
from purra.repositories.protocol import NewRun
from purra.timeline import read_timeline
from tests.support import agent_of


async def stored(repository, *events, driven_s=0, schema="null"):
    """A Run whose first commit has been rewritten."""
    agent = agent_of([])
    run = await agent.submit("Hi", start=False)
    at, _, start = json.loads((await agent.repository.read(run.id, 0))[0].data)
    start[1]["agents"][0]["output_schema"] = "<schema>"
    data = json.dumps([at, driven_s, [*start, *events]]).replace('"<schema>"', schema).encode()
    names = {"run_id": "r", "agent": "agent", "config": "", "session": None, "binding": None}
    await repository.create(NewRun(**names, count=2 + len(events), data=data, lease_s=None))


STARTED = {"kind": "model.started", "attempt": 1}
HUGE = {"input_tokens": 10**400, "generation_tokens": 1}
FAILED = {"kind": "model.failed", "attempt": 1, "code": "x", "message": "", "retryable": True}
DAMAGE = {
    "listed as running": ([{"kind": "run.canceled", "by": None, "usage": {}}], {}),
    "waits for nothing": ([{"kind": "run.waiting", "pending": []}], {}),
    "OverflowError": ([STARTED, FAILED | {"estimate": HUGE}], {}),
    "is malformed": ([], {"driven_s": 1e308}),
}


@pytest.mark.parametrize("cause", DAMAGE)
async def test_resuming_a_journal_that_makes_no_sense(cause):
    events, changes = DAMAGE[cause]
    await stored(repository := MemoryRepository(), *events, **changes)
    async with agent_of([], repository=repository) as agent:
        with pytest.raises(PurraError, match=cause) as refusal:
            await (await agent.resume("r")).result()
    assert refusal.value.code == "store_damaged"


async def test_resuming_a_journal_whose_schema_is_too_deep():
    await stored(repository := MemoryRepository(), schema='{"a":' + "[" * 700 + "]" * 700 + "}")
    async with agent_of([], repository=repository) as agent:
        with pytest.raises(PurraError) as refusal:
            await (await agent.resume("r")).result()
    # A Python that can recurse this deep just finds another schema than the Agent's.
    assert refusal.value.code in ("store_damaged", "config_mismatch")


async def test_the_timeline_of_a_call_that_was_never_made():
    started = {"kind": "tool.started", "call_id": "c", "tool": "look"}
    await stored(repository := MemoryRepository(), started)
    with pytest.raises(PurraError, match="do not fit"):
        await read_timeline(await Run.open(repository, "r"), last_seq=3)


async def test_a_token_count_that_would_overflow_the_budget():
    with pytest.raises(PurraError, match="too large") as refusal:
        await agent_of([["Hi", Finish("stop", usage=Usage(**HUGE))]]).invoke("Hi")
    assert refusal.value.code == "gateway_error"
