"""Which failures a retry repeats, and which request gets which recorded result."""

import asyncio
import importlib.util
import itertools

import pytest

from purra import Hooks, Later, NotHappened, Refused, ToolError, tool
from tests.support import first
from tests.workflows.shop import ended, retried


async def test_a_bug_after_a_fallback_does_not_go_back_to_the_first_way(shop):
    async def book(flow, _):
        try:
            await flow.call(shop.reserve, "A")
        except ToolError:
            await flow.call(shop.email, "standby")
            assert not shop.broken

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email standby"])


@pytest.mark.parametrize("writes", [False, True])
async def test_another_exception_leads_back_to_the_failure_if_that_is_safe_or_meant(shop, writes):
    async def book(flow, _):
        try:
            await flow.call(shop.reserve, "A")
        except ToolError:
            if writes:
                await flow.call(shop.email, "sorry")
                raise LookupError from None
            raise LookupError  # noqa: B904

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects[-1] == "reserve A"


@pytest.mark.parametrize("cleans_up", [False, True])
async def test_one_retry_is_enough_after_an_outage(shop, cleans_up):
    async def book(flow, _):
        try:
            return await asyncio.gather(*(flow.call(shop.price, str(n)) for n in range(10)))
        finally:
            if cleans_up:
                await flow.call(shop.email, "done")

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.final_output, shop.effects) == ([900] * 10, ["email done"] * cleans_up)


async def test_a_failure_that_a_write_has_made_up_for_stays_a_failure(shop):
    async def book(flow, _):
        steps = flow.call(shop.price, "A"), flow.call(shop.reserve, "B")
        price, seat = await asyncio.gather(*steps, return_exceptions=True)
        if isinstance(seat, ToolError):
            await flow.call(shop.email, "standby")
        if isinstance(price, ToolError):
            raise price

    shop.broken |= {"price", "reserve"}
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email standby"])


async def test_a_lambda_does_not_get_the_result_of_another(shop):
    async def book(flow, _):
        (price,) = await asyncio.gather(flow.call(shop.price, "A"), return_exceptions=True)
        if isinstance(price, ToolError):
            await flow.step(lambda: 1_800_000_000)
            raise price
        return await flow.step(lambda: 500)

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        assert (await retried(shop, workflow, (await ended(workflow)).run_id)).final_output == 500


SOURCE = """
async def book(flow, _):
    shop, draw = flow.deps
    try:
        await flow.call(shop.price, "A")
        {correction}
        id = await flow.step(draw)
        await flow.call(shop.email, f"order {{id}}")
    finally:
        id = await flow.step(draw)
        await flow.call(shop.email, f"audit {{id}}")
"""


async def test_a_finally_block_keeps_its_steps_when_other_lines_are_corrected(shop, tmp_path):
    def load(name, correction):
        (path := tmp_path / f"{name}.py").write_text(SOURCE.format(correction=correction))
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.book

    shop.broken.add("price")
    deps = shop, itertools.count().__next__
    async with shop.workflow(load("old", ""), deps=deps) as old:
        run_id = (await ended(old)).run_id
        async with old.replace(function=load("new", "pass\n        pass")) as new:
            await retried(shop, new, run_id)
    assert shop.effects == ["email audit 0", "email order 1"]


async def test_after_its_output_is_refused_the_corrected_function_gives_another(shop):
    def on_output(ctx, text):
        if "rude" in text:
            raise Refused("Too rude.")

    async def book(flow, _) -> str:
        timer = asyncio.create_task(flow.sleep(999))
        await flow.call(shop.reserve, "A")
        return "rude" if shop.broken or timer.done() else "kind"

    shop.broken.add("manners")
    async with shop.workflow(book, hooks=Hooks(on_output=on_output)) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.final_output, shop.effects) == ("kind", ["reserve A"])


async def test_a_step_of_a_finally_block_gets_its_recorded_result(shop):
    async def book(flow, _):
        try:
            await flow.call(shop.price, "A")
        except ToolError as error:
            await flow.call(shop.email, "failed")
            raise RuntimeError from error
        finally:
            seat = await flow.call(shop.reserve, "standby")
        await flow.call(shop.charge, 1)
        return seat.number

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert snapshot.final_output == "standby-1"
    assert shop.effects == ["email failed", "reserve standby", "charge 1"]


async def test_a_fallback_that_fails_is_retried_and_not_the_step_that_it_stood_in_for(shop):
    async def book(flow, _):
        try:
            await flow.call(shop.reserve, "A")
        except ToolError:
            await flow.call(shop.email, "sorry")

    shop.broken |= {"reserve", "email"}
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects == ["email sorry"]


async def test_branches_that_went_on_after_the_failure_keep_their_own_results(shop):
    numbers = iter(range(100))

    async def draw() -> int:
        return next(numbers)

    async def branch(flow, name):
        await flow.call(shop.email, name)
        for _ in range(2):
            await flow.call(shop.email, f"{name} {await flow.step(draw)}")

    async def failing(flow):
        try:
            await flow.call(shop.reserve, "A")
        except ToolError:
            await flow.step(draw)
            raise

    async def book(flow, _):
        steps = failing(flow), branch(flow, "x"), branch(flow, "y")
        error, *_ = await asyncio.gather(*steps, return_exceptions=True)
        if error:
            raise error
        await flow.call(shop.charge, 1)

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        run_id, before = (await ended(workflow)).run_id, list(shop.effects)
        assert (await retried(shop, workflow, run_id)).status == "completed"
    assert len(before) == 6 and shop.effects == [*before, "reserve A", "charge 1"]


async def test_of_two_equal_requests_only_the_one_that_failed_runs_again(shop):
    numbers, other_is_done = iter(range(100)), asyncio.Event()

    async def draw() -> int:
        if number := next(numbers):
            return number
        await other_is_done.wait()
        raise ToolError("No luck.")

    async def second(flow):
        number = await flow.step(draw)
        await flow.call(shop.email, f"second {number}")
        await flow.step(let_go)
        return number

    async def let_go():
        other_is_done.set()

    async def book(flow, _):
        numbers = await asyncio.gather(flow.step(draw), second(flow))
        await flow.call(shop.charge, 1)
        return numbers

    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.final_output, shop.effects) == ([2, 1], ["email second 1", "charge 1"])


async def test_finally_blocks_that_now_run_in_another_order_repeat_no_write(shop):
    numbers = iter(range(100))

    async def draw() -> int:
        return next(numbers)

    async def branch(flow, name, step):
        try:
            await step
        finally:
            await flow.call(shop.email, f"{name} {await flow.step(draw)}")

    async def book(flow, _):
        async with asyncio.TaskGroup() as group:
            group.create_task(branch(flow, "a", flow.call(shop.charge, 1)))
            group.create_task(branch(flow, "b", flow.step(b_may_end.wait)))

    b_may_end = asyncio.Event()
    shop.broken.add("charge")
    async with shop.workflow(book) as workflow:
        run = await workflow.submit(None)
        await run.approve((await first(run, "approval.requested")).payload.call_id)
        await run.wait()
        b_may_end.set()
        assert (await retried(shop, workflow, run.id)).status == "completed"
    assert shop.effects == ["email a 0", "email b 1", "charge 1"]


@pytest.mark.parametrize("in_a_task", [False, True])
async def test_the_mended_path_does_not_take_the_id_that_a_finally_block_drew(shop, in_a_task):
    numbers = iter(range(100))

    async def draw() -> int:
        return next(numbers)

    async def send(flow, kind):
        await flow.call(shop.email, f"{kind} {await flow.step(draw)}")

    async def book(flow, _):
        wrap = asyncio.create_task if in_a_task else lambda it: it
        try:
            await flow.call(shop.price, "A")
            await wrap(send(flow, "order"))
        finally:
            await wrap(send(flow, "audit"))

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects == ["email audit 0", "email order 1"]


async def test_the_step_that_failed_keeps_its_place_in_the_order_of_writes(shop):
    async def book(flow, _):
        steps = flow.call(shop.reserve, "A"), flow.call(shop.email, "b"), flow.undo()
        await asyncio.gather(*steps)

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects == ["reserve A", "email b", "release A-1"]


async def test_the_step_that_failed_keeps_its_place_among_calls_with_its_dedupe_key(shop):
    @tool(policy="write", dedupe=lambda text: "one")
    async def announce(ctx, text: str):
        shop.do(ctx, "announce", text)

    async def book(flow, _):
        await asyncio.gather(flow.call(announce, "a"), flow.call(announce, "b"))

    shop.broken.add("announce")
    async with shop.workflow(book, announce) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["announce a"])


async def test_it_goes_behind_a_call_with_its_dedupe_key_that_has_been_tried(shop):
    has_begun = asyncio.Event()

    @tool(policy="write", dedupe=lambda text: "one")
    async def announce(ctx, text: str):
        if shop.broken and text == "b":
            has_begun.set()
            return Later()
        return shop.do(ctx, "announce", text)

    async def book(flow, _):
        try:
            await asyncio.gather(flow.call(announce, "a"), flow.call(announce, "b"))
        finally:
            await flow.step(has_begun.wait)

    shop.broken.add("announce")
    async with shop.workflow(book, announce) as workflow:
        run = await workflow.submit(None)
        await run.reconcile((await run.wait()).pending[0].call_id, NotHappened())
        snapshot = await retried(shop, workflow, run.id)
    assert (snapshot.status, shop.effects) == ("completed", ["announce b"])


async def test_a_race_that_was_run_after_the_failure_has_the_same_winner(shop):
    may_end = {name: asyncio.Event() for name in ("slow", "fast")}

    async def finish(name: str):
        await may_end[name].wait()

    async def let_finish(name: str):
        may_end[name].set()

    async def race(flow):
        slow, fast = (asyncio.create_task(flow.step(finish, name)) for name in may_end)
        await fast
        await flow.call(shop.email, "slow won" if slow.done() else "fast won")
        await flow.step(let_finish, "slow")
        await slow

    async def book(flow, _):
        racing = asyncio.create_task(race(flow))
        try:
            await flow.call(shop.price, "A")
        finally:
            await flow.step(let_finish, "fast")
            await racing

    shop.broken.add("price")
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email fast won"])
