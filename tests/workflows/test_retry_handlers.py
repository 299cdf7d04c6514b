"""A retry of a function that took steps while it was handling an exception."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from purra import PurraError, ToolError
from tests.workflows.shop import ended, retried


async def test_the_cleanup_of_a_context_manager_is_not_repeated(shop):
    draw = itertools.count().__next__

    @asynccontextmanager
    async def audited(flow):
        try:
            yield
        finally:
            await flow.call(shop.email, f"audit {await flow.step(draw)}")

    async def book(flow, _):
        async with audited(flow):
            await flow.call(shop.reserve, "A")

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects == ["email audit 0", "reserve A"]


def test_an_exception_that_the_host_is_handling_is_not_the_function_s(shop):
    async def book(flow, _):
        seat, price = (asyncio.create_task(flow.call(it, "A")) for it in (shop.reserve, shop.price))
        await asyncio.wait([seat, price])
        if seat.exception():
            await flow.call(shop.email, "standby")
        await price

    async def main():
        async with shop.workflow(book) as workflow:
            return await retried(shop, workflow, (await ended(workflow)).run_id)

    shop.broken |= {"reserve", "price"}
    try:
        raise ImportError("No module named 'uvloop'")
    except ImportError:
        assert asyncio.run(main()).status == "completed"
    assert shop.effects == ["email standby"]


@pytest.mark.parametrize("in_a_task", ["the step", "the fallback"])
async def test_a_fallback_makes_up_for_a_failure_in_another_task(shop, in_a_task):
    def start(name, step):
        return asyncio.create_task(step) if name == in_a_task else step

    async def book(flow, _):
        price = asyncio.create_task(flow.call(shop.price, "A"))
        await asyncio.wait([price])
        try:
            await start("the step", flow.call(shop.reserve, "A"))
        except ToolError:
            await start("the fallback", flow.call(shop.email, "standby"))
        await price

    shop.broken |= {"reserve", "price"}
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email standby"])


async def test_the_last_of_nested_fallbacks_makes_up_for_each_failure(shop):
    async def book(flow, _):
        price = asyncio.create_task(flow.call(shop.price, "A"))
        await asyncio.wait([price])
        try:
            await asyncio.create_task(flow.call(shop.reserve, "A"))
        except ToolError:
            try:
                await flow.call(shop.charge, 1)
            except ToolError:
                await flow.call(shop.email, "standby")
        await price

    shop.broken |= {"reserve", "charge", "price"}
    async with shop.workflow(book) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email standby"])


@pytest.mark.parametrize("regions", [("eu", "us"), ("us", "eu")])
async def test_a_cleanup_keeps_its_read_whether_or_not_a_constant_is_in_deps(shop, regions):
    numbers = itertools.count()

    def draw(region: str) -> int:
        return next(numbers)

    async def book(flow, _):
        try:
            await flow.call(shop.reserve, "A")
        finally:
            await flow.call(shop.email, f"audit {await flow.step(draw, 'eu')}")
        await flow.call(shop.charge, 1)

    shop.broken.add("reserve")
    old = shop.workflow(book, deps={"region": regions[0]})
    async with old, old.replace(deps={"region": regions[1]}) as new:
        await retried(shop, new, (await ended(old)).run_id)
    assert shop.effects == ["email audit 0", "reserve A", "charge 1"]


async def in_finally(body, cleanup):
    try:
        await body()
    finally:
        await cleanup()


async def raised_from(body, cleanup):
    try:
        await body()
    except ZeroDivisionError as error:
        await cleanup()
        raise RuntimeError from error
    await cleanup()


async def in_a_group(body, cleanup):
    async def work():
        await body()
        has_ended.set()

    has_ended = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        group.create_task(in_finally(has_ended.wait, cleanup))
        group.create_task(work())


@pytest.mark.parametrize("block", [in_finally, raised_from, in_a_group])
async def test_a_bug_can_be_corrected_though_steps_were_taken_on_its_way_out(shop, block):
    def book_with(people):
        async def book(flow, _):
            async def body():
                seat = await flow.call(shop.reserve, "A")
                await flow.call(shop.charge, seat.cents // people)

            await block(body, lambda: flow.call(shop.email, "done"))

        return book

    async with shop.workflow(book_with(0)) as old, old.replace(function=book_with(2)) as new:
        failed = await retried(shop, old, (await ended(old)).run_id)
        assert (failed.status, shop.effects) == ("failed", ["reserve A", "email done"])
        assert (await retried(shop, new, failed.run_id)).status == "completed"
    assert shop.effects == ["reserve A", "email done", "charge 450"]


async def test_a_bug_in_a_handler_does_not_free_the_handler_s_writes_to_change(shop):
    def book_with(text):
        async def book(flow, _):
            try:
                {}["seat"]
            except KeyError:
                await flow.call(shop.email, text)
                assert text == "new"

        return book

    old = shop.workflow(book_with("old"))
    async with old, old.replace(function=book_with("new")) as new:
        with pytest.raises(PurraError, match="other arguments"):
            await new.retry((await ended(old)).run_id)
    assert shop.effects == ["email old"]


async def test_a_cleanup_that_must_be_made_again_takes_an_argument_that_differs(shop):
    async def book(flow, _):
        outcome = "failed"
        try:
            await flow.call(shop.reserve, "A")
            outcome = "booked"
        finally:
            await flow.call(shop.email, outcome)

    shop.broken.add("reserve")
    async with shop.workflow(book) as workflow:
        await retried(shop, workflow, (await ended(workflow)).run_id)
    assert shop.effects == ["email failed", "reserve A", "email booked"]
