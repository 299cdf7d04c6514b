"""Today's code, with another model and wider tools, finishes the Runs that `states` left."""

import asyncio

from purra import Run
from tests.stored import states
from tests.support import journal, working

# The writes that no tool can settle, so that the host must.
UNCERTAIN = {"plain, unpaid", "plain, paid", "uncertain"}


async def finish(run, ledger, *, approves=True):
    """Be the Run's host until it ends. Returns its snapshot, and the kinds of item that it had."""
    kinds = []
    while (snapshot := await run.wait()).status == "waiting":
        item = snapshot.pending[0]
        kinds.append(item.kind)
        if item.kind == "input":
            await run.answer(item.call_id, "yes")
        elif item.kind == "uncertain":
            await run.reconcile(item.call_id, ledger.outcome(item.arguments["order"]))
        elif approves:
            await run.approve(item.call_id)
        else:
            await run.reject(item.call_id, "not owed")
    return snapshot, kinds


async def finish_every_state(repository, ledger):
    async def finish_one(name):
        run_id = (await agent.retry(name)).id if name in states.ENDED else name
        run = await Run.open(repository, run_id)
        snapshot, kinds = await finish(run, ledger)
        assert (snapshot.status, snapshot.final_output) == ("completed", "Done."), (name, snapshot)
        assert ("uncertain" in kinds) == (name in UNCERTAIN), (name, kinds)
        assert "run.reconfigured" in [event.kind for event in await journal(run)], name
        # An open call goes on. It does not fail, to be asked for again.
        assert not any(it.is_error for it in (await run.result()).messages), name

    unwilling = states.build(repository, ledger, "new")
    assert {it.run_id for it in await unwilling.stranded()} == {*states.SCENES} - {*states.ENDED}
    async with unwilling.replace(on_change="adopt") as agent:
        assert await agent.stranded() == []
        async with working(agent):
            await asyncio.gather(*map(finish_one, states.SCENES))
        await (await agent.submit("Thanks.", session="chat")).result()
    said = [it.text for it in agent.model.requests[-1].messages if it.role == "user"]
    assert said[:3] == ["Hello.", "session", "Thanks."], said
    assert ledger.payments == dict.fromkeys(states.SCENES, 1), ledger.payments
