"""`retry` goes on from the step that failed, and no settled step runs again."""

import asyncio
import contextlib

import pytest

from purra import Budgets, Limits, ModelError, PurraError, ToolError, tool
from purra.testing import Clock, call
from tests.support import agent_of, check_history, first, forever, until
from tests.workflows.shop import approving, ended, retried, same


async def test_only_the_failed_step_runs_again_with_a_new_key_and_the_same_run_id(shop):
    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await flow.call(shop.email, flow.run_id)
        return flow.run_id

    shop.broken.add("email")
    async with shop.workflow(book) as workflow:
        await ended(workflow, run_id="first")
        second = await approving(await workflow.retry("first"))
        third = await retried(shop, workflow, second.run_id)
    assert (second.status, third.final_output, third.origin) == ("failed", "first", second.run_id)
    assert shop.effects == ["reserve A", "email first"]
    assert len(set(shop.keys)) == len(shop.keys) == 4


async def test_a_rejected_call_is_put_to_the_host_again(shop):
    async def book(flow, _):
        return await flow.call(shop.charge, 5)

    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await run.reject((await run.wait()).pending[0].call_id)
        await run.wait()
        retry = await workflow.retry(run.id)
        assert ((await retry.wait()).status, shop.effects) == ("waiting", [])
        assert (await approving(retry)).final_output == 5


async def test_the_failed_step_may_be_corrected_and_still_replays_afterwards(shop):
    def book_with(cents):
        async def book(flow, _):
            await flow.call(shop.reserve, "A")
            await flow.call(shop.charge, cents)
            return await flow.call(shop.charge, 1)

        return book

    shop.broken.add("charge")
    async with shop.workflow(book_with(-5)) as old, old.replace(function=book_with(5)) as new:
        assert (await retried(shop, new, (await ended(old)).run_id)).final_output == 1
    assert shop.effects == ["reserve A", "charge 5", "charge 1"]


async def test_a_change_to_a_settled_step_is_refused_and_leaves_the_run_to_retry(shop):
    def book_with(flight):
        async def book(flow, _):
            await flow.call(shop.reserve, flight)
            await flow.call(shop.email, "hi")

        return book

    shop.broken.add("email")
    async with shop.workflow(book_with("A")) as old, old.replace(function=book_with("B")) as new:
        run_id = (await ended(old)).run_id
        with pytest.raises(PurraError) as raised:
            await new.retry(run_id)
        assert raised.value.code == "workflow_changed"
        assert raised.value.message.startswith(f"Run {run_id} has flow.call(reserve)")
        assert (await retried(shop, old, run_id)).status == "completed"
    assert shop.effects == ["reserve A", "email hi"]


async def test_after_a_bug_in_the_function_no_step_runs_again(shop):
    async def book(flow, _):
        with contextlib.suppress(ToolError):
            await flow.call(shop.email, "hi")
        seat = await flow.call(shop.reserve, "A")
        return seat.cents // (not shop.broken)

    shop.broken.add("email")
    async with shop.workflow(book) as workflow:
        assert (await retried(shop, workflow, (await ended(workflow)).run_id)).final_output == 900
    assert shop.effects == ["reserve A"]


async def test_a_failure_that_was_handled_keeps_its_code(shop):
    codes = []

    async def book(flow, _):
        try:
            await flow.call(shop.charge, 1)
        except ToolError as error:
            codes.append(error.code)
        await flow.call(shop.email, "hi")

    shop.broken.add("email")
    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await run.reject((await run.wait()).pending[0].call_id)
        await run.wait()
        assert (await retried(shop, workflow, run.id)).status == "completed"
    assert set(codes) == {"rejected"} and len(codes) > 1


@pytest.mark.parametrize("cleans_up", [False, True])
async def test_the_steps_that_a_task_group_canceled_go_on(shop, cleans_up):
    async def book(flow, _):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(flow.call(shop.reserve, "A"))
                group.create_task(flow.call(shop.charge, 5))
                group.create_task(flow.sleep(0.01))
        finally:
            if cleans_up:
                await flow.call(shop.email, "done")

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        run_id = (await ended(workflow)).run_id
        assert (await retried(shop, workflow, run_id)).status == "completed"
    assert sorted(shop.effects) == ["charge 5", *["email done"] * cleans_up, "reserve A"]


async def test_an_agent_that_failed_goes_on_and_repeats_no_write(shop):
    replies = [call("reserve", flight="A"), ModelError("invalid_request", "No."), "Done."]
    clerk = agent_of(replies, shop.reserve)

    async def book(flow, _):
        return await flow.run(clerk, "Go"), await flow.call(shop.charge, 1)

    async with shop.workflow(book, agents=[clerk]) as workflow:
        retry = await workflow.retry((await ended(workflow)).run_id)
        assert (await approving(retry)).final_output == ["Done.", 1]
        assert (await first(retry, "child.started")).payload.child_run_id.startswith(retry.id)
        await (await workflow.undo(retry.id)).result()
    assert shop.effects == ["reserve A", "charge 1", "release A-1"]


@pytest.mark.parametrize("has_written", [False, True])
async def test_an_agent_s_task_may_be_corrected_only_if_it_has_made_no_write(shop, has_written):
    work = call("reserve", flight="A")
    replies = [*[work] * has_written, ModelError("invalid_request", "No."), work, "Done."]
    clerk = agent_of(replies, shop.reserve)

    def book_with(task):
        async def book(flow, _):
            return await flow.run(clerk, task)

        return book

    old = shop.workflow(book_with("Go"), agents=[clerk])
    async with old, old.replace(function=book_with("Go, please")) as new:
        run_id = (await ended(old)).run_id
        if has_written:
            with pytest.raises(PurraError, match=r"flow\.run.*other arguments"):
                await new.retry(run_id)
        else:
            assert (await retried(shop, new, run_id)).final_output == "Done."
    assert shop.effects == ["reserve A"]


async def test_a_write_that_was_made_beside_the_failure_may_not_be_corrected(shop):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    @tool(policy="write")
    async def pay(ctx, cents: int):
        has_begun.set()
        await may_end.wait()
        shop.do(ctx, "pay", cents)

    async def let_end():
        may_end.set()

    def book_with(cents):
        async def book(flow, _):
            paying = asyncio.create_task(flow.call(pay, cents))
            await flow.step(has_begun.wait)
            try:
                await flow.call(shop.price, "A")
            except ToolError:
                paying.cancel()
                await flow.step(let_end)
                raise
            await paying

        return book

    shop.broken.add("price")
    async with shop.workflow(book_with(5), pay) as old, old.replace(function=book_with(6)) as new:
        run_id = (await ended(old)).run_id
        with pytest.raises(PurraError, match="other arguments"):
            await new.retry(run_id)
        assert (await retried(shop, old, run_id)).status == "completed"
    assert shop.effects == ["pay 5"]


async def test_an_agent_that_was_canceled_by_a_failure_beside_it_goes_on(shop):
    thinking = asyncio.Event()

    async def think():
        if not thinking.is_set():
            thinking.set()
            await forever()

    clerk = agent_of([call("reserve", flight="A"), [think, "Done."]], shop.reserve)

    async def failing(flow):
        await flow.step(thinking.wait)
        await flow.call(shop.price, "A")

    async def book(flow, _):
        try:
            async with asyncio.TaskGroup() as group:
                answer = group.create_task(flow.run(clerk, "Go"))
                group.create_task(failing(flow))
        finally:
            await flow.sleep(0.01)
        return answer.result()

    shop.broken.add("price")
    async with shop.workflow(book, agents=[clerk]) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.final_output, shop.effects) == ("Done.", ["reserve A"])


def canceling(shop, clerk, is_asked):
    """A function that cancels its agent if the price fails, which it asks for at `is_asked`."""

    async def book(flow, _):
        thinking = asyncio.create_task(flow.run(clerk, "Go"))
        try:
            await flow.step(is_asked.wait)
            await flow.call(shop.price, "A")
        except ToolError:
            thinking.cancel()
            await flow.sleep(0.01)
            raise
        return await thinking

    return book


async def test_a_canceled_agent_s_approval_is_asked_for_again(shop):
    calls = [call("reserve", flight="A"), call("charge", cents=5)]
    clerk = agent_of([calls, "Done."], shop.reserve, shop.charge)
    is_asked = asyncio.Event()
    book = canceling(shop, clerk, is_asked)

    shop.broken.add("price")
    async with shop.workflow(book, agents=[clerk]) as workflow:
        run = await workflow.submit(None)
        await until(lambda: shop.effects)
        is_asked.set()
        await run.wait()
        assert (await retried(shop, workflow, run.id)).final_output == "Done."
    assert shop.effects == ["reserve A", "charge 5"]
    check_history(clerk.model.requests[-1].messages)


async def test_an_agent_that_ran_out_of_budget_needs_a_new_one(shop):
    clerk = agent_of([call("price", flight="A"), "Done."], shop.price)

    async def book(flow, _):
        return await flow.run(clerk, "Go")

    async with shop.workflow(book, agents=[clerk]) as workflow:
        failed = await ended(workflow, budgets=Budgets(None, max_model_calls=1))
        again = await retried(shop, workflow, failed.run_id)
        assert (again.status, again.usage.model_calls) == ("failed", 0)
        more = await retried(shop, workflow, again.run_id, budgets=Budgets(None))
        assert more.final_output == "Done."


async def test_a_canceled_run_goes_on_and_its_sleep_keeps_its_time(shop):
    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await flow.sleep(3600)
        await flow.call(shop.email, "hi")

    async with shop.workflow(book) as workflow:
        with Clock(workflow) as clock:
            run = await workflow.submit(None)
            await clock.advance(1800)
            wake_at = (await run.snapshot()).wake_at
            await run.cancel()
            retry = await workflow.retry(run.id)
            await clock.advance(0)
            assert (await retry.snapshot()).wake_at == wake_at is not None
            await clock.advance(1801)
    assert shop.effects == ["reserve A", "email hi"]


async def test_a_run_that_met_the_limit_goes_on_under_a_higher_one(shop):
    async def book(flow, _):
        return [await flow.step(same, n) for n in range(5)]

    async with shop.workflow(book, limits=Limits(workflow_steps=3)) as low:
        run_id = (await ended(low)).run_id
        async with low.replace(limits=Limits()) as high:
            assert (await retried(shop, high, run_id)).final_output == [0, 1, 2, 3, 4]


async def test_a_reopened_agent_s_call_does_not_run_under_a_laxer_policy_than_today_s(shop):
    def parts_with(policy, replies):
        clerk = agent_of(replies, shop.charge, tool(policy=policy, name="pay")(pay))

        return {"function": canceling(shop, clerk, is_asked), "agents": [clerk]}

    async def pay():
        shop.effects.append("pay")

    is_asked = asyncio.Event()
    shop.broken.add("price")
    async with shop.workflow(
        **parts_with("write", [[call("charge", cents=5), call("pay")]])
    ) as old:
        run = await old.submit(None)
        await first(run, "approval.requested")
        is_asked.set()
        await run.wait()
        async with old.replace(**parts_with("confirm", ["Done."])) as new:
            assert (await retried(shop, new, run.id)).final_output == "Done."
    assert shop.effects == ["charge 5"]
