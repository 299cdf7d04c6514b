"""A driver that was replaced, stopped or failed must not disturb the Run's next owner."""

import asyncio
import threading

import pytest

from purra import Happened, Limits, NotHappened, PurraError, Run, tool
from tests.durability.bank import Bank
from tests.durability.test_resume import PAY, working
from tests.support import agent_of, first, forever, until

NO_GRACE = Limits(stop_grace_s=0)


async def lose_lease(repository, agent):
    """Start a Run, and give a function that ends its lease behind the owner's back."""
    leases, create = [], repository.create

    async def noting(run):
        leases.append(await create(run))
        return leases[-1]

    repository.create = noting
    return await agent.submit("go"), lambda: repository.release(leases[0])


async def test_a_replaced_owner_does_not_fold_its_reply_into_the_new_owners_state(repository):
    bank, wake, listeners = Bank(), asyncio.Event(), []

    class Asleep:
        """Notices reach it late, as they do a process that was paused."""

        def __getattr__(self, name):
            return getattr(repository, name)

        def watch(self, run_id, listener):
            listeners.append(listener)
            return repository.watch(run_id, listener) if wake.is_set() else lambda: None

    async def reply(request):
        if not wake.is_set():
            await wake.wait()
            listeners[0](seen.last_seq, None)
        return PAY(request)

    old = agent_of(reply, bank.tool("confirm"), repository=Asleep())
    stale, lapse = await lose_lease(repository, old)
    await until(lambda: old.model.requests)
    await lapse()
    new = agent_of(PAY, bank.tool("confirm"), repository=repository)
    seen = await (await new.resume(stale.id)).wait()
    wake.set()
    assert await stale.wait() == seen
    await stale.approve(seen.pending[0].call_id)
    assert ((await stale.result()).output, bank.paid) == ("done", ["a"])


async def test_a_replaced_owner_stops_its_work_when_it_hears_of_the_new_one(repository):
    stopped = asyncio.Event()

    async def reply(request):
        try:
            await forever()
        finally:
            stopped.set()

    old = agent_of(reply, repository=repository, lease_s=1e6)
    stale, lapse = await lose_lease(repository, old)
    await until(lambda: old.model.requests)
    await lapse()
    async with agent_of([forever], repository=repository) as new:
        await new.resume(stale.id)
        await stopped.wait()


@pytest.mark.parametrize("kind", ["thread", "task"])
async def test_reconcile_is_not_trusted_while_an_earlier_drivers_write_goes_on(repository, kind):
    release, entered = threading.Event(), []

    def in_thread(order: str):
        entered.append(order)
        if len(entered) == 1:
            release.wait()

    async def in_task(order: str):
        entered.append(order)
        try:
            await until(lambda: len(entered) > 1)
        except asyncio.CancelledError:
            await until(release.is_set)

    make = tool(policy="write", name="pay", reconcile=lambda ctx, order: NotHappened())
    pay = make(in_thread if kind == "thread" else in_task)
    async with agent_of(PAY, pay, repository=repository, limits=NO_GRACE) as agent:
        run = await agent.submit("go")
        await until(lambda: entered)
    snapshot = await (await agent.replace().resume(run.id)).wait()
    release.set()
    assert (entered, [item.kind for item in snapshot.pending]) == (["a"], ["uncertain"])


async def test_a_handle_shows_a_write_that_was_reconciled_after_the_end(repository):
    bank = Bank()
    bank.faults = ["after"]
    run = await agent_of(PAY, bank.tool(), repository=repository).submit("go")
    (item,) = (await run.wait()).pending
    await run.cancel()
    await (await Run.open(repository, run.id)).reconcile(item.call_id, Happened("paid"))
    assert (await run.wait()).pending == []


def fail_appends(repository, run_id, times):
    failures, append = [], repository.append

    async def failing(commit):
        if commit.run_id == run_id and len(failures) < times:
            failures.append(commit)
            raise PurraError("storage_failed", "The disk is full.")
        return await append(commit)

    repository.append = failing
    return failures


async def test_a_handle_goes_on_after_it_has_reported_a_storage_fault(repository):
    fail_appends(repository, "r", 1)
    run = await agent_of(["done"], repository=repository, lease_s=0.05).submit("go", run_id="r")
    with pytest.raises(PurraError, match="disk is full"):
        await run.result()
    assert (await run.result()).output == "done"


async def test_a_worker_does_not_spin_on_a_run_that_it_cannot_commit_to(repository):
    failures = fail_appends(repository, "bad", 1000)
    agent = agent_of(lambda request: "done", repository=repository, lease_s=1e6)
    await agent.submit("go", run_id="bad", start=False)
    async with working(agent):
        for _ in range(3):
            await first(await agent.submit("go", start=False), "run.completed")
    assert len(failures) == 1
