"""A retry of a function that went on after a failure, and raised it only at the end."""

import asyncio
import itertools

import pytest

from purra import PurraError, ToolError
from tests.workflows.shop import ended, retried


async def in_a_loop(rows):
    errors = []
    for row in rows:
        try:
            await row()
        except Exception as error:
            errors.append(error)
    return errors


async def in_tasks_in_turn(rows):
    return await in_a_loop(lambda row=row: asyncio.create_task(row()) for row in rows)


async def in_a_handler(rows):
    try:
        raise LookupError("There is no bulk route.")
    except LookupError:
        return await in_a_loop(rows)


async def side_by_side(rows):
    return await asyncio.gather(*(row() for row in rows), return_exceptions=True)


def batch_of(shop, run_rows, send, check=None):
    """Ann's row fails while "ann" is broken."""

    async def look_up(name: str):
        if name in shop.broken:
            raise ToolError("No such person.")

    async def batch(flow, _):
        async def row(name):
            await (check(name) if check else flow.step(look_up, name))
            await send(flow, name)

        rows = [lambda name=name: row(name) for name in ("ann", "bob", "cy")]
        if errors := [it for it in await run_rows(rows) if it]:
            raise ExceptionGroup("Some rows failed.", errors)

    shop.broken.add("ann")
    return shop.workflow(batch)


@pytest.fixture
def with_an_id(shop):
    draw = itertools.count().__next__

    async def send(flow, name):
        (id,) = await asyncio.gather(flow.step(draw))
        await flow.call(shop.email, f"{name} {id}")

    return send


@pytest.mark.parametrize("run_rows", [in_a_loop, in_tasks_in_turn, in_a_handler])
async def test_it_is_refused_if_a_row_could_take_the_next_one_s_read(shop, run_rows, with_an_id):
    async with batch_of(shop, run_rows, with_an_id) as workflow:
        with pytest.raises(PurraError, match="to read __next__ and then make a write") as raised:
            await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (raised.value.code, shop.effects) == ("retry_unsafe", ["email bob 0", "email cy 1"])


async def test_rows_side_by_side_keep_their_own_reads(shop, with_an_id):
    async with batch_of(shop, side_by_side, with_an_id) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert snapshot.status == "completed"
    assert shop.effects == ["email bob 0", "email cy 1", "email ann 2"]


async def test_a_loop_of_writes_makes_only_the_one_that_failed(shop):
    async def batch(flow, _):
        steps = (shop.reserve, "A"), (shop.email, "b"), (shop.email, "c")
        if errors := await in_a_loop(lambda step=step: flow.call(*step) for step in steps):
            raise errors[0]

    shop.broken.add("reserve")
    async with shop.workflow(batch) as workflow:
        snapshot = await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (snapshot.status, shop.effects) == ("completed", ["email b", "email c", "reserve A"])


@pytest.mark.parametrize("run_rows", [in_tasks_in_turn, side_by_side])
async def test_a_bug_in_one_row_cannot_be_corrected_once_others_have_written(
    shop, run_rows, with_an_id
):
    async def check(name):
        assert name not in shop.broken

    async with batch_of(shop, run_rows, with_an_id, check) as workflow:
        with pytest.raises(PurraError) as raised:
            await retried(shop, workflow, (await ended(workflow)).run_id)
    assert (raised.value.code, shop.effects) == ("workflow_changed", ["email bob 0", "email cy 1"])
