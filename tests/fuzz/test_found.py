"""Faults that fuzzing has found, one of each kind."""

import json
import sys

import pytest

from purra import Finish, MemoryRepository, PurraError, Run, Usage, tool
from purra.operations.timeline import read_timeline
from purra.repositories.protocol import NewRun
from purra.testing import call
from tests.durability.bank import look
from tests.support import agent_of


async def stored(repository, *events, driven_s=0, schema="null", scope="null"):
    """A Run whose first commit has been rewritten."""
    agent = agent_of([], look)
    run = await agent.submit("Hi", start=False)
    at, _, start = json.loads((await agent.repository.read(run.id, 0))[0].data)
    start[1]["agents"][0]["output_schema"] = "<schema>"
    start[1]["order"]["scope"] = "<scope>"
    data = json.dumps([at, driven_s, [*start, *events]]).replace(
        '"<configured>"', json.dumps(start[1])
    )
    data = data.replace('"<schema>"', schema).replace('"<scope>"', scope).encode()
    names = {"run_id": "r", "agent": "agent", "config": "", "session": None, "binding": None}
    await repository.create(NewRun(**names, count=2 + len(events), data=data, lease_s=None))


STARTED = {"kind": "model.started", "attempt": 1}
HUGE = {"input_tokens": 10**400, "generation_tokens": 1}
FAILED = {"kind": "model.failed", "attempt": 1, "code": "x", "message": "", "retryable": True}
LOOK = {"call_id": "c", "tool": "look"}
ASKED = [STARTED, {"kind": "model.completed", "attempt": 1, "calls": [LOOK | {"arguments": "{}"}]}]
PLANNING = {"kind": "planning.started", "reason": "start"}
ORPHAN = {"kind": "child.event", "child_run_id": "x", "event": "<configured>"}
DAMAGE = {
    "from running to running": ([*ASKED, *[LOOK | {"kind": "tool.started"}] * 2], {}),
    "from ready to doubted": ([*ASKED, {"kind": "tool.doubted", "call_id": "c", "cause": ""}], {}),
    "from ready to checking": ([*ASKED, {"kind": "tool.checking", "call_id": "c"}], {}),
    "waiting for no action": ([STARTED, {"kind": "run.interrupted"}, PLANNING], {}),
    "going in circles": ([ORPHAN], {}),
    "listed as running": ([{"kind": "run.canceled", "by": None, "usage": {}}], {}),
    "waits for nothing": ([{"kind": "run.waiting", "pending": []}], {}),
    "OverflowError": ([STARTED, FAILED | {"estimate": HUGE}], {}),
    "is malformed": ([], {"driven_s": 1e308}),
}


@pytest.mark.parametrize("cause", DAMAGE)
async def test_resuming_a_journal_that_makes_no_sense(cause):
    events, changes = DAMAGE[cause]
    await stored(repository := MemoryRepository(), *events, **changes)
    async with agent_of([], look, repository=repository) as agent:
        with pytest.raises(PurraError, match=cause) as refusal:
            await (await agent.resume("r")).result()
    assert refusal.value.code == "store_damaged"


async def test_resuming_a_journal_whose_schema_is_too_deep():
    await stored(repository := MemoryRepository(), schema='{"a":' + "[" * 700 + "]" * 700 + "}")
    async with agent_of([], look, repository=repository) as agent:
        with pytest.raises(PurraError) as refusal:
            await (await agent.resume("r")).result()
    if sys.version_info < (3, 12):
        assert refusal.value.code == "store_damaged"
        assert "RecursionError" in str(refusal.value)
    else:  # one that can recurse this deep just finds another schema than the Agent's
        assert refusal.value.code in ("store_damaged", "config_mismatch")


async def test_the_snapshot_of_a_scope_that_is_too_deep():
    await stored(repository := MemoryRepository(), scope="[" * 700 + "]" * 700)
    with pytest.raises(PurraError, match="RecursionError") as refusal:
        await (await Run.open(repository, "r")).snapshot()
    assert refusal.value.code == "store_damaged"


async def test_the_timeline_of_a_call_that_was_never_made():
    started = {"kind": "tool.started", "call_id": "c", "tool": "look"}
    await stored(repository := MemoryRepository(), started)
    with pytest.raises(PurraError, match="do not fit"):
        await read_timeline(await Run.open(repository, "r"), last_seq=3)


async def test_a_token_count_that_would_overflow_the_budget():
    with pytest.raises(PurraError, match="too large") as refusal:
        await agent_of([["Hi", Finish("stop", usage=Usage(**HUGE))]]).invoke("Hi")
    assert refusal.value.code == "gateway_error"


async def test_an_argument_too_large_for_its_float():
    @tool(policy="read")
    async def weigh(kilos: float): ...

    result = await agent_of([call("weigh", kilos=10**400), "No."], weigh).invoke("Hi")
    assert "out of range" in result.messages[-2].text


@pytest.mark.parametrize(
    "event",
    [
        {"kind": "run.reconfigured", "agents": []},
        {"kind": "quota.refused", "attempt": 1, "limit": "null"},
    ],
    ids=lambda it: it["kind"],
)
async def test_an_event_with_an_impossible_value_is_damage_to_any_reader(event):
    await stored(repository := MemoryRepository(), event)
    with pytest.raises(PurraError) as caught:
        await read_timeline(await Run.open(repository, "r"), last_seq=9, private=True)
    assert caught.value.code == "store_damaged"
