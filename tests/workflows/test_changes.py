"""A changed function blocks its Runs and runs nothing, until the change is taken back."""

import asyncio
from hashlib import sha256
from types import SimpleNamespace

import pydantic
import pytest

from purra import Hooks, PurraError, Run, Workflow, tool
from purra.testing import ScriptedModel, call
from tests.support import agent_of, first, journal, working
from tests.workflows.shop import Seat, approving, same


def booking(shop, *first_steps):
    async def book(flow, _):
        for step in first_steps:
            await step(flow, shop)
        await flow.call(shop.charge, 5)
        await flow.call(shop.email, "paid")

    return book


def reserve(flow, shop):
    return flow.call(shop.reserve, "A")


def look(flow, shop):
    return flow.step(same, 1)


async def fail(flow, shop):
    raise KeyError("sk-secret")


CHANGES = {
    "asks for flow.call(email)": [lambda flow, shop: flow.call(shop.email, "A"), look],
    "gives that other arguments": [lambda flow, shop: flow.call(shop.reserve, "sk-secret"), look],
    "asks for flow.step(same)": [look, reserve],
    "asks for flow.call(charge)": [reserve],
    "asks for flow.sleep(1)": [reserve, look, lambda flow, shop: flow.sleep(1)],
    "asks for flow.step(int)": [reserve, lambda flow, shop: flow.step(int)],
    "raises KeyError": [reserve, fail],
    "has no step 2": [lambda flow, shop: asyncio.gather(reserve(flow, shop), look(flow, shop))],
    "awaited asyncio.sleep": [reserve, lambda flow, shop: asyncio.sleep(1)],
}


async def approved_with_no_driver(workflow, run_id="r"):
    (item,) = (await (await workflow.submit(None, run_id=run_id)).wait()).pending
    run = await Run.open(workflow.repository, run_id)
    await workflow.aclose()
    await run.approve(item.call_id)
    return run


@pytest.mark.parametrize("difference", CHANGES)
async def test_a_change_blocks_even_an_approved_write_until_it_is_taken_back(shop, difference):
    old = shop.workflow(booking(shop, reserve, look))
    run = await approved_with_no_driver(old)
    async with old.replace(function=booking(shop, *CHANGES[difference])) as new:
        (stranded,) = await new.stranded()
        assert (await run.snapshot()).blocked is None
        with pytest.raises(PurraError) as raised:
            await (await new.resume("r")).result()
    snapshot = await run.snapshot()
    assert (raised.value.code, snapshot.status) == ("workflow_changed", "running")
    assert snapshot.blocked == stranded.reason == f"workflow_changed: {raised.value}"
    assert difference in snapshot.blocked and "sk-secret" not in snapshot.blocked
    assert shop.effects == ["reserve A"]

    async with old, working(old):
        assert await old.stranded() == []
        await run.result()
    assert (await run.snapshot()).blocked is None
    assert shop.effects == ["reserve A", "charge 5", "email paid"]


@pytest.mark.parametrize("cancels", [False, True])
async def test_cancelling_another_step_is_a_change(shop, cancels):
    def book_with(cancels):
        async def book(flow, _):
            timer = asyncio.create_task(flow.sleep(999))
            await reserve(flow, shop)
            if cancels:
                timer.cancel()
            await flow.call(shop.charge, 5)

        return book

    async with shop.workflow(book_with(cancels)) as old:
        await first(await old.submit(None), "approval.requested")
    (stranded,) = await old.replace(function=book_with(not cancels)).stranded()
    assert ("does not cancel that" if cancels else "now cancels that") in stranded.reason


async def test_an_input_that_no_longer_fits_blocks_a_run_that_has_not_begun():
    async def by_name(flow, flight: str): ...
    async def by_number(flow, flight: int): ...

    old = Workflow(by_name, name="book")
    await old.submit("SK", run_id="r", start=False)
    async with old.replace(function=by_number) as new:
        assert "an input that" in (await new.stranded())[0].reason
        with pytest.raises(PurraError, match="an input that"):
            await (await new.resume("r")).wait()
    async with old:
        assert (await (await old.resume("r")).wait()).status == "completed"


async def test_a_run_can_be_canceled_while_a_changed_function_is_being_checked(shop):
    old = shop.workflow(booking(shop, *[look] * 200))
    await approved_with_no_driver(old)
    async with old.replace(function=booking(shop, *[look] * 199), tools=[shop.charge]) as new:
        run = await new.resume("r")
        await run.cancel()
        assert (await run.snapshot()).status == "canceled"


async def test_a_worker_records_the_reason_once_and_goes_on_with_other_runs(shop):
    old = shop.workflow(booking(shop, reserve))
    run = await approved_with_no_driver(old)
    for _ in range(2):
        async with old.replace(function=booking(shop, look)) as new, working(new):
            assert (await approving(await new.submit(None, start=False))).status == "completed"
    assert [event.kind for event in await journal(run)].count("run.blocked") == 1
    assert (await old.repository.list_runs(status="running"))[0].blocked
    await run.cancel()
    assert (await run.wait()).status == "canceled"


async def test_an_agent_s_approved_write_does_not_run_under_a_changed_function(shop):
    clerk = agent_of([call("charge", cents=5), "Done."], shop.charge)

    def book_with(task):
        async def book(flow, _):
            return await flow.run(clerk, task)

        return book

    old = shop.workflow(book_with("Charge"), agents=[clerk])
    await approved_with_no_driver(old)
    async with old.replace(function=book_with("Refund")) as new:
        with pytest.raises(PurraError, match="other arguments"):
            await (await new.resume("r")).wait()
    assert shop.effects == []


async def test_later_steps_and_new_tools_may_change_and_be_taken_back(shop):
    @tool(policy="read")
    async def survey() -> int:
        return 10

    def book_with(last):
        async def book(flow, _):
            await flow.call(shop.charge, 5)
            await flow.call(shop.charge, 6)
            return await flow.call(last) if last else 0

        return book

    old = shop.workflow(book_with(None))
    await approved_with_no_driver(old, "back")
    await approved_with_no_driver(old := old.replace(), "forward")
    async with old.replace(function=book_with(survey), tools=[shop.charge, survey]) as new:
        assert (await (await new.resume("back")).wait()).status == "waiting"
        assert (await approving(await new.resume("forward"))).final_output == 10
    async with old:
        assert (await approving(await old.resume("back"))).final_output == 0


async def test_an_open_call_whose_tool_now_means_something_else_is_blocked():
    paid = []

    def workflow_with(currency):
        @tool(policy="confirm")
        async def pay(cents: int, currency: str = currency):
            paid.append(currency)

        async def book(flow, _):
            await flow.call(pay, 5)

        return {"function": book, "tools": [pay]}

    old = Workflow(**workflow_with("NOK"))
    await approved_with_no_driver(old)
    async with old.replace(**workflow_with("EUR")) as new:
        with pytest.raises(PurraError, match="open call to 'pay'"):
            await (await new.resume("r")).wait()
    async with old:
        await (await old.resume("r")).result()
    assert paid == ["NOK"]


@pytest.mark.parametrize("on_change", ["refuse", "adopt"])
async def test_a_running_agent_follows_its_own_on_change(shop, on_change):
    def workflow_with(model, **options):
        clerk = agent_of(model, shop.charge, **options)

        async def book(flow, _):
            return await flow.run(clerk, "Charge")

        return {"function": book, "agents": [clerk]}

    old = shop.workflow(**workflow_with([call("charge", cents=5)]))
    await approved_with_no_driver(old)
    newer = ScriptedModel(["New."], model="newer")
    async with old.replace(**workflow_with(newer, on_change=on_change)) as new:
        if on_change == "adopt":
            assert (await (await new.resume("r")).result()).output == "New."
        else:
            with pytest.raises(PurraError, match="another model in its sub-agent"):
                await new.resume("r")


async def test_a_hook_cannot_be_removed_and_an_agent_cannot_take_a_workflow_s_run(shop):
    old = shop.workflow(booking(shop), hooks=Hooks(review=lambda *_: None))
    await approved_with_no_driver(old)
    agent = agent_of([], name="shop", repository=old.repository, on_change="adopt", version=9)
    for other, cause in (old.replace(hooks=None), "hook 'review'"), (agent, "a Workflow named"):
        with pytest.raises(PurraError, match=cause) as raised:
            await other.resume("r")
        assert raised.value.code == "config_mismatch"


async def test_the_parts_of_deps_may_differ_in_a_replay(shop):
    def note(seen, key):
        seen.append(key)

    async def book(flow, _):
        await flow.step(note, flow.deps.seen, key=flow.deps.key)
        await flow.call(shop.charge, 5)

    old = shop.workflow(book, deps=SimpleNamespace(seen=[], key="first key"))
    await approved_with_no_driver(old)
    assert await old.replace(deps=SimpleNamespace(seen=[1], key="second key")).stranded() == []


@pytest.mark.parametrize("regions", [("eu", "us"), ("us", "eu")])
async def test_a_constant_may_be_the_same_object_as_a_part_of_deps(shop, regions):
    def booking_with(region):
        return booking(shop, lambda flow, _: flow.step(max, region, flow.deps.key))

    old = shop.workflow(booking_with("eu"), deps=SimpleNamespace(region=regions[0], key="first"))
    await approved_with_no_driver(old)
    new = old.replace(deps=SimpleNamespace(region=regions[1], key="second"))
    assert await new.stranded() == []
    if regions[0] != "eu":  # or else it was left out of the digest
        assert await new.replace(function=booking_with("asia")).stranded() != []


@pytest.mark.parametrize("key", [1, (1, 2)], ids=["int", "tuple"])
async def test_the_order_of_a_list_counts_under_any_kind_of_key(shop, key):
    def booking_with(route):
        return booking(shop, lambda flow, shop: flow.step(len, {key: route}))

    old = shop.workflow(booking_with(["from", "to"]))
    await approved_with_no_driver(old)
    assert await old.stranded() == []
    assert await old.replace(function=booking_with(["to", "from"])).stranded() != []


async def test_a_model_may_gain_a_field_with_a_default(shop):
    def book_with(**fields):
        order = pydantic.create_model("Order", id=(str, ...), **fields)

        async def book(flow, input: order):
            await flow.step(bool, input)
            await flow.call(shop.charge, 5)

        return book

    async with shop.workflow(book_with()) as old:
        await (await old.submit({"id": "A17"})).wait()
    assert await old.replace(function=book_with(version=(int, 1))).stranded() == []


@pytest.mark.parametrize(
    ("argument", "canonical"),
    [
        ({"b": {2, 1}, "a": 1.5}, '[[{"a":1.5,"b":[1,2]}],{}]'),
        (Seat("é", 5), '[[{"cents":5,"number":"é"}],{}]'),
        ({2: "b", 1: "a"}, '[[{[1,"a"],[2,"b"]}],{}]'),
    ],
    ids=range(3),
)
async def test_the_digest_of_arguments_is_part_of_the_stored_format(shop, argument, canonical):
    async with shop.workflow(booking(shop, lambda flow, _: flow.step(bool, argument))) as workflow:
        (request,) = (await first(await workflow.submit(None), "workflow.advanced")).payload.asked
    assert request.digest == sha256(canonical.encode()).hexdigest()[:16]
