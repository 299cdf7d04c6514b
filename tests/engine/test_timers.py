"""The driver's side of a wait that has a due time."""

import pytest

from purra import tool
from purra.core.journal.public_events import ApprovalRequested, ApprovalResolved
from purra.core.machine import tool_calls, waits
from purra.core.machine.agent_loop.program import AgentLoop
from purra.core.machine.state import Wait
from purra.testing import call
from tests.support import agent_of, by_turn, first, journal


@tool(policy="confirm")
async def pay():
    return "paid"


@pytest.fixture
def delays(monkeypatch):
    """No event opens a timer, so make each approval one, which grants it after `delays[0]`."""
    delays = []

    def open_timer(tree, run, event):
        tool_calls.set_phase(tree, event.call_id, "asking")
        grant = ApprovalResolved(event.call_id, event.tool, True, "", "timer")
        waits.begin(tree, Wait(event.call_id, run.id, None, tree.now + delays[0], (grant,)))

    monkeypatch.setitem(AgentLoop.changes, ApprovalRequested, open_timer)
    return delays


async def test_the_driver_wakes_when_a_timer_is_due(delays):
    delays.append(0.05)
    # The lease is too long for its renewal to be what wakes the driver.
    run = await agent_of(by_turn(call("pay"), "done"), pay, lease_s=3600).submit("go")
    assert (await run.wait()).final_output == "done"
    at = {event.kind: event.at.timestamp() for event in await journal(run)}
    assert at["approval.resolved"] >= at["approval.requested"] + 0.05 - 1e-5
    assert "run.waiting" not in at


async def test_a_timer_is_handed_over_with_its_run(delays):
    delays.append(3600)
    async with agent_of(by_turn(call("pay"), "done"), pay) as agent:
        run = await agent.submit("go")
        await first(run, "approval.requested")
    assert (await run.snapshot()).status == "running"
    delays[0] = 0  # as if the hour had passed
    async with agent:
        assert (await (await agent.resume(run.id)).result()).output == "done"


async def test_a_cancel_does_not_wait_for_a_timer(delays):
    delays.append(3600)
    run = await agent_of(by_turn(call("pay"), "done"), pay).submit("go")
    await first(run, "approval.requested")
    await run.cancel()
    assert (await run.snapshot()).status == "canceled"
