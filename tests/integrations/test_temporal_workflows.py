"""Purra's workflows, placed by a real Temporal server."""

import pytest

from purra import PurraError, Run, Workflow, tool
from purra.integrations.temporal import work
from tests.integrations.workflows import approve, count, ending, history, paused, raw, working
from tests.support import journal

SECRET = "zebra-crossing"


def orders(store, ledger, *, screens=False, **options):
    """With `screens`, it is a later version, which asks for another first step."""

    @tool(policy="confirm")
    async def pay(to: str) -> int:
        ledger.append("paid")
        return 5

    async def note(what: str) -> None:
        ledger.append(what)

    async def order(flow, to: str) -> list[int]:
        await flow.step(note, "screened" if screens else "checked")
        cents = await flow.call(pay, to=to)
        await flow.sleep(0.3)
        await flow.step(note, "shipped")
        return [cents]

    return Workflow(order, tools=[pay], repository=store, **options)


async def test_a_workflow_with_an_approval_and_a_sleep_finishes(store, client, queue):
    ledger = []
    # With so long a lease, only a signal or its own timer can wake it.
    workflow = orders(store, ledger, lease_s=600)
    async with working(workflow, client, task_queue=queue):
        run = await workflow.submit(SECRET, start=False)
        await history(client, queue, run, paused)
        await approve(await Run.open(store, run.id))
        assert await ending(client, queue, run) == "completed"
    assert ((await run.result()).output, ledger) == ([5], ["checked", "paid", "shipped"])
    assert SECRET.encode() not in raw(await history(client, queue, run))


async def test_changed_code_runs_nothing_and_the_right_code_finishes_it(
    store, client, server, queue, caplog
):
    ledger = []
    async with orders(store, ledger) as right:
        run = await Run.open(store, (await right.submit(SECRET)).id)
        await run.wait()
    await approve(run)
    async with working(orders(store, ledger, screens=True), client, task_queue=queue):
        events = await history(client, queue, run, lambda events: paused(events) > 2)
        # One for the Run, and one for the commit that says why it is blocked.
        assert count(events, "workflow_execution_signaled") <= 2
        assert (await run.snapshot()).blocked.startswith("workflow_changed")
        assert [it.kind for it in await journal(run)].count("run.blocked") == 1
        assert (ledger, caplog.text.count("Passed over")) == (["checked"], 1)
        async with working(orders(store, ledger), server.address, task_queue=queue):
            assert await ending(client, queue, run) == "completed"
    assert ((await run.result()).output, ledger) == ([5], ["checked", "paid", "shipped"])


async def test_work_needs_an_agent_or_a_workflow():
    with pytest.raises(PurraError, match="an Agent or a Workflow"):
        await work(orders, "127.0.0.1:1")
