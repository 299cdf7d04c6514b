"""Steps side by side: their order, and what cancelling one does."""

import asyncio
import gc

import anyio
import pytest

from purra import Later, Limits, Sleep, ToolError, Workflow, tool
from purra.testing import Clock
from tests.support import first, forever, kinds
from tests.workflows.shop import approving, ended, output_of, same


async def test_steps_and_reads_run_side_by_side():
    barrier = asyncio.Barrier(200)

    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    read = tool(policy="read")(meet)

    async def book(flow, _):
        steps = [flow.step(meet, n) if n % 2 else flow.call(read, n) for n in range(200)]
        return await asyncio.gather(*steps)

    assert await output_of(book, tools=[read]) == list(range(200))


async def test_a_replay_gives_the_results_in_the_order_in_which_they_came(shop):
    turns, orders = [asyncio.Event() for _ in range(4)], []
    turns[0].set()

    async def in_turn(turn: int) -> int:
        await turns[turn].wait()
        asyncio.get_running_loop().call_later(0.005, turns[turn + 1].set)
        return turn

    async def book(flow, _):
        steps = [flow.step(in_turn, turn) for turn in (2, 0, 1)]
        orders.append([await it for it in asyncio.as_completed(steps)])
        await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        assert (await ended(workflow)).status == "completed"
    assert orders == [[0, 1, 2]] * 2


async def test_branches_that_ask_for_the_same_keep_their_own_results(shop):
    numbers, seen = iter(range(100)), []

    async def draw() -> int:
        return next(numbers)

    async def branch(flow, depth):
        if depth:
            return await asyncio.gather(asyncio.gather(branch(flow, depth - 1)), branch(flow, 0))
        return [await flow.step(draw), await flow.step(draw)]

    async def book(flow, _):
        seen.append(await branch(flow, 4))
        await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        await ended(workflow)
    assert seen[0] == seen[1] and next(numbers) == 10


async def test_a_set_of_tasks_has_the_same_order_in_each_replay(shop):
    orders, spacers = [], []

    async def book(flow, _):
        tasks = [asyncio.create_task(flow.step(same, n)) for n in range(20)]
        spacers.append(tasks)  # so that the next tasks are at other addresses
        orders.append([task.result() for task in (await asyncio.wait(tasks))[0]])
        for _ in range(3):
            await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        await ended(workflow)
    assert orders == [orders[0]] * 4


async def test_locks_and_queues_work_between_branches(shop):
    async def book(flow, _):
        queue, two = asyncio.Queue(), asyncio.Semaphore(2)

        async def produce(n):
            async with two:
                await queue.put(await flow.step(same, n))

        async with asyncio.TaskGroup() as group:
            for n in range(5):
                group.create_task(produce(n))
            return [await flow.call(shop.charge, await queue.get()) for _ in range(5)]

    async with shop.workflow(book) as workflow:
        assert sorted((await ended(workflow)).final_output) == [0, 1, 2, 3, 4]


async def test_anyio_s_task_groups_work_too(shop):
    async def book(flow, _):
        async with anyio.create_task_group() as group:
            group.start_soon(flow.sleep, 999)
            group.start_soon(flow.call, shop.email, "hi")
            await flow.call(shop.reserve, "A")
            await flow.step(same, 1)
            group.cancel_scope.cancel()
        return await flow.call(shop.charge, 1)

    async with shop.workflow(book) as workflow:
        assert (await ended(workflow)).final_output == 1


async def test_writes_keep_their_order_behind_an_approval(shop):
    async def book(flow, _):
        await asyncio.gather(flow.call(shop.charge, 1), flow.call(shop.email, "paid"))

    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        assert ((await run.wait()).status, shop.effects) == ("waiting", [])
        await approving(run)
    assert shop.effects == ["charge 1", "email paid"]


@pytest.mark.parametrize(("grouped", "effects"), [(True, []), (False, ["email hi"])])
async def test_a_task_group_cancels_the_next_write_and_gather_does_not(shop, grouped, effects):
    async def book(flow, _):
        steps = flow.call(shop.reserve, "SK"), flow.call(shop.email, "hi")
        try:
            if grouped:
                async with asyncio.TaskGroup() as group:
                    for step in steps:
                        group.create_task(step)
            else:
                await asyncio.gather(*steps)
        except* ToolError:
            await flow.sleep(0.001)
            await flow.call(shop.charge, 1)

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        assert (await ended(workflow)).status == "completed"
    assert shop.effects == [*effects, "charge 1"]


async def test_canceling_withdraws_each_kind_of_wait(shop):
    @tool(policy="read")
    async def later():
        return Later()

    @tool(policy="read")
    async def nap():
        return Sleep(999)

    async def book(flow, _):
        steps = flow.call(shop.charge, 1), flow.sleep(999), flow.call(later), flow.call(nap)
        tasks = [asyncio.create_task(step) for step in steps]
        await flow.sleep(60)
        for task in tasks:
            task.cancel()
        await flow.call(shop.charge, 2)

    async with shop.workflow(book, later, nap) as workflow:
        with Clock(workflow) as clock:
            run = await workflow.submit(None)
            await clock.advance(61)
            snapshot = await run.wait()
            assert [it.arguments for it in snapshot.pending] == [{"cents": 2}]
            await approving(run)
    assert shop.effects == ["charge 2"]


@pytest.mark.parametrize("ending", ["completed", "failed"])
async def test_the_end_waits_for_a_write_that_has_begun(ending):
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool(policy="write")
    async def pay():
        began.set()
        await may_end.wait()

    async def book(flow, _):
        paying = asyncio.create_task(flow.call(pay))
        await flow.step(began.wait)
        assert ending == "completed" and not paying.done()

    async with Workflow(book, tools=[pay], limits=Limits(stop_grace_s=0)) as workflow:
        run = await workflow.submit(None)
        await first(run, "workflow.returned" if ending == "completed" else "workflow.raised")
        await run.snapshot()
        may_end.set()
        snapshot = await run.wait()
        assert (snapshot.status, snapshot.pending) == (ending, [])
        assert "tool.completed" in await kinds(run)


async def test_a_failure_does_not_wait_for_a_step_that_hangs(shop):
    async def book(flow, _):
        await asyncio.gather(flow.step(forever), flow.call(shop.price, "SK"))

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        assert "price is broken" in (await ended(workflow)).error.message


async def test_the_host_s_task_factory_is_put_back_and_never_given_the_function_s_tasks():
    made = []

    def factory(loop, coroutine, **options):
        made.append(getattr(coroutine, "__name__", ""))
        return asyncio.Task(coroutine, loop=loop, **options)

    async def book(flow, _):
        return await asyncio.gather(flow.step(same, 1), flow.step(same, 2))

    loop = asyncio.get_running_loop()
    loop.set_task_factory(factory)
    try:
        assert await output_of(book) == [1, 2]
        assert loop.get_task_factory() is factory and made and "step" not in made
    finally:
        loop.set_task_factory(None)


async def test_a_failure_that_is_awaited_after_a_wait_is_not_logged(shop, caplog):
    async def book(flow, _):
        pricing = asyncio.create_task(flow.call(shop.price, "A"))
        await flow.call(shop.email, "hi")
        await flow.call(shop.charge, 1)
        with pytest.raises(ToolError):
            await pricing

    shop.broken.add("price")
    gc.collect()
    caplog.clear()
    async with shop.workflow(book) as workflow:
        assert (await ended(workflow)).status == "completed"
    gc.collect()
    assert caplog.text == ""
