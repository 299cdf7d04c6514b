"""`flow.undo`, and `Workflow.undo` after it."""

import asyncio

import pytest

from purra import Budgets, PurraError, ToolError, tool
from purra.testing import call, crash_points
from tests.support import agent_of, by_turn
from tests.workflows.shop import ended, output_of


async def test_it_takes_back_its_own_and_its_agents_writes_once_through_any_crash(shop):
    clerk = agent_of(by_turn(call("reserve", flight="B"), "Done."), shop.reserve)

    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await flow.run(clerk, "Reserve B")
        await flow.call(shop.email, "hi")
        await flow.call(shop.reserve, "C")
        undone, again = await flow.undo(), await flow.undo()
        return len(undone.undone), len(undone.kept), again.undone

    expected = "reserve A,reserve B,email hi,reserve C,release C-1,release B-1,release A-1"
    async for crash in crash_points(shop.workflow(book, agents=[clerk]), None, decide=shop.decide):
        assert crash.snapshot.final_output == [3, 1, []]
        assert ",".join(shop.effects) == expected
        shop.effects.clear()


async def test_it_waits_for_earlier_writes_and_holds_back_later_ones(shop):
    async def book(flow, _):
        earlier = flow.call(shop.charge, 1), flow.call(shop.reserve, "A")
        await asyncio.gather(*earlier, flow.undo(), flow.call(shop.reserve, "B"))

    async with shop.workflow(book) as workflow:
        await ended(workflow)
    assert shop.effects == ["charge 1", "reserve A", "release A-1", "reserve B"]


async def test_a_write_that_was_undone_matches_no_later_call():
    effects = []

    @tool(policy="write", dedupe=lambda: "one", undo=lambda ctx, result: effects.append(result))
    async def hold():
        effects.append("hold")
        return "12"

    async def book(flow, _):
        for _ in range(2):
            await flow.call(hold)
            await flow.call(hold)
            await flow.undo()

    await output_of(book, tools=[hold])
    assert effects == ["hold", "12"] * 2


@pytest.mark.parametrize("by_agent", [False, True])
async def test_an_undo_that_fails_stops_the_rest_and_can_be_asked_for_again(shop, by_agent):
    clerk = agent_of(by_turn(call("reserve", flight="B"), "Done."), shop.reserve)

    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await (flow.run(clerk, "Go") if by_agent else flow.call(shop.reserve, "B"))
        try:
            await flow.undo()
        except ToolError as error:
            await flow.step(shop.broken.clear)
            await flow.undo()
            return error.code, str(error)

    shop.broken.add("release")
    async with shop.workflow(book, agents=[clerk]) as workflow:
        code, message = (await ended(workflow)).final_output
    assert code == "undo_failed" and "release is broken" in message
    assert shop.effects[2:] == ["release B-1", "release A-1"]


async def test_the_host_s_undo_takes_only_what_is_left_and_retry_is_refused(shop):
    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await flow.undo()
        await flow.call(shop.reserve, "B")
        await flow.call(shop.email, "hi")

    shop.broken.add("email")
    async with shop.workflow(book) as workflow:
        run_id = (await ended(workflow)).run_id
        with pytest.raises(PurraError) as raised:
            await workflow.retry(run_id)
        assert raised.value.code == "already_undone"
        output = (await (await workflow.undo(run_id)).result()).output
    assert (len(output.undone), output.kept) == (2, [])
    assert shop.effects == ["reserve A", "release A-1", "reserve B", "release B-1"]


@pytest.mark.parametrize("most", range(3, 7))
async def test_undos_stay_within_the_budget_of_tool_calls(shop, most):
    clerk = agent_of(by_turn(call("reserve", flight="B"), "Done."), shop.reserve)

    async def book(flow, _):
        await flow.call(shop.reserve, "A")
        await flow.run(clerk, "Go")
        await flow.undo()

    async with shop.workflow(book, agents=[clerk]) as workflow:
        snapshot = await ended(workflow, budgets=Budgets(None, max_tool_calls=most))
    assert snapshot.usage.tool_calls == most
    assert (snapshot.status == "completed") == (most == 6)
