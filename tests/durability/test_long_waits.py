"""A turn with many approvals, decided one at a time."""

import json

from purra import MemoryRepository, Run
from purra.testing import call
from tests.durability.bank import Bank
from tests.support import agent_of


async def approve_each(repository, count):
    """The Run, and what it waited for each time."""
    calls = [call("pay", order=f"{n} " + "x" * 1000) for n in range(count)]
    run = await agent_of([calls, "done"], Bank().tool("confirm"), repository=repository).submit(
        "go"
    )
    waits = []
    while pending := (await run.wait()).pending:
        waits.append(pending)
        await run.approve(pending[-1 if len(waits) % 2 else 0].call_id)
    return run, waits


async def test_the_journal_grows_linearly_with_the_number_of_approvals(repository):
    sizes = []
    for count in 8, 32:
        run, _ = await approve_each(repository, count)
        segments = []
        while page := await repository.read(run.id, segments[-1].last if segments else 0):
            segments += page
        sizes.append(sum(len(segment.data) for segment in segments))
    assert sizes[1] < 4.1 * sizes[0]


async def test_each_wait_lists_all_that_is_pending_wherever_a_reader_starts(repository):
    run, waits = await approve_each(repository, 5)
    run = await Run.open(repository, run.id)
    events = [event async for event in run.events() if event.kind == "run.waiting"]
    assert [event.payload.pending for event in events] == waits
    for event in events:
        again, *_ = [it async for it in run.events(after=event.seq - 1)]
        assert again == event
    assert len(json.loads(events[1].to_json())["payload"]["pending"]) == 4


async def test_a_list_that_is_left_out_is_absent_so_that_no_older_reader_takes_it_for_empty():
    run, _ = await approve_each(repository := MemoryRepository(), 2)
    stored = [
        it for segment in await repository.read(run.id, 0) for it in json.loads(segment.data)[2]
    ]
    assert ["pending" in it for it in stored if "run.waiting" in str(it)] == [True, False]
