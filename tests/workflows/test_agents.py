"""`flow.run`: an Agent as a child Run, on a share of the workflow's budgets."""

import asyncio
from decimal import Decimal

import pytest

from purra import (
    Budgets,
    Image,
    Limits,
    Message,
    ModelError,
    Price,
    PurraError,
    Run,
    ToolError,
    Workflow,
)
from purra.testing import ScriptedModel, call
from tests.support import agent_of, by_turn, first, forever, journal
from tests.workflows.shop import Seat, ended, same


async def test_budgets_are_needed_only_with_agents():
    async def book(flow, _): ...

    async with Workflow(book) as plain, Workflow(book, agents=[agent_of([])]) as with_agents:
        assert (await ended(plain)).status == "completed"
        with pytest.raises(PurraError, match="given to submit or to the Workflow"):
            await with_agents.submit(None)


async def test_each_agent_gives_its_own_type_and_may_need_approval(shop):
    clerk = agent_of([call("charge", cents=5), "12"], shop.charge, name="the clerk")
    picker = agent_of(['{"number": "1A", "cents": 5}'], name="picker", output_type=Seat)

    async def book(flow, _) -> tuple[str, Seat]:
        return await flow.run(clerk, "Charge"), await flow.run(picker, "Pick")

    async with shop.workflow(book, agents=[clerk, picker]) as workflow:
        snapshot = await ended(workflow)
    assert snapshot.final_output == ("12", Seat("1A", 5))
    assert (snapshot.usage.model_calls, shop.effects) == (3, ["charge 5"])


async def test_an_agent_can_be_given_messages(shop):
    reader = agent_of(ScriptedModel(["A cat."], images=True))
    message = Message("user", ("What is it?", Image(b"png", "image/png")))

    async def book(flow, _):
        return await flow.run(reader, [message])

    async with shop.workflow(book, agents=[reader]) as workflow:
        assert (await ended(workflow)).final_output == "A cat."
    assert list(reader.model.requests[0].messages) == [message]


async def test_an_agent_that_fails_raises_a_tool_error(shop):
    broken = agent_of([ModelError("invalid_request", "No.")])

    async def book(flow, _):
        try:
            await flow.run(broken, "Go")
        except ToolError as error:
            return error.code, "invalid_request" in str(error)

    async with shop.workflow(book, agents=[broken]) as workflow:
        assert (await ended(workflow)).final_output == ["child_failed", True]


async def test_the_budget_covers_all_of_its_agents_and_one_alone_may_have_all_of_it(shop):
    writer = agent_of(by_turn("Done."))

    async def book(flow, _):
        while True:
            await flow.run(writer, "Go")

    async with shop.workflow(book, agents=[writer]) as workflow:
        snapshot = await ended(workflow, budgets=Budgets(None, max_model_calls=3))
    assert "budget_exceeded" in snapshot.error.message
    assert snapshot.usage.model_calls == len(writer.model.requests) == 3


async def test_max_cost_is_a_ceiling_for_all_of_its_agents(shop):
    writer = agent_of(ScriptedModel(by_turn("Done."), price=Price(1, 1000)))

    async def book(flow, _):
        while True:
            await asyncio.gather(flow.run(writer, "Go"), flow.run(writer, "Go"))

    async with shop.workflow(book, agents=[writer]) as workflow:
        snapshot = await ended(workflow, budgets=Budgets(None, max_cost="0.02"))
    assert snapshot.status == "failed" and snapshot.usage.model_calls >= 4
    assert Decimal("0.01") < snapshot.usage.cost <= Decimal("0.02")
    async with shop.workflow(book, agents=[agent_of([])]) as unpriced:
        with pytest.raises(PurraError, match="sub-agent 'agent'"):
            await unpriced.submit(None, budgets=Budgets(None, max_cost=1))


async def test_a_share_is_kept_for_a_branch_that_starts_its_agent_later(shop):
    first_began, second_began = asyncio.Event(), asyncio.Event()

    async def meet():
        (second_began if first_began.is_set() else first_began).set()
        await second_began.wait()

    writer = agent_of(lambda request: [meet, "Done."])

    async def later(flow):
        await flow.step(first_began.wait)
        return await flow.run(writer, "Second")

    async def book(flow, _):
        return await asyncio.gather(flow.run(writer, "First"), later(flow))

    async with shop.workflow(book, agents=[writer]) as workflow:
        run = await workflow.submit(None, budgets=Budgets(1000))
        assert (await run.result()).output == ["Done."] * 2
    assert [it.max_generation_tokens for it in writer.model.requests] == [500, 500]


async def test_agents_past_the_limit_wait_their_turn(shop):
    writer = agent_of(lambda request: request.messages[-1].text)

    async def book(flow, _):
        return await asyncio.gather(*(flow.run(writer, f"n{n}") for n in range(7)))

    async with shop.workflow(book, agents=[writer], limits=Limits(children=2)) as workflow:
        run = await workflow.submit(None)
        assert (await run.result()).output == [f"n{n}" for n in range(7)]
        active = most = 0
        for event in await journal(run):
            active += (event.kind == "child.started") - (event.kind == "child.completed")
            most = max(most, active)
    assert most == 2


async def test_an_agent_that_loses_a_race_is_canceled(shop):
    slow = agent_of([forever])

    async def book(flow, _):
        thinking = asyncio.create_task(flow.run(slow, "Think"))
        await flow.step(same, 1)
        return thinking.done()

    async with shop.workflow(book, agents=[slow]) as workflow:
        run = await workflow.submit(None)
        assert (await run.result()).output is False
        assert (await first(run, "child.completed")).payload.status == "canceled"


async def test_a_child_can_be_steered(shop):
    clerk = agent_of([call("charge", cents=5), "Done."], shop.charge)

    async def book(flow, _):
        return await flow.run(clerk, "Charge")

    async with shop.workflow(book, agents=[clerk]) as workflow:
        run = await workflow.submit(None)
        (item,) = (await run.wait()).pending
        child_id = (await first(run, "child.started")).payload.child_run_id
        await (await Run.open(workflow.repository, child_id)).steer("Be brief")
        await run.approve(item.call_id)
        await run.result()
    assert clerk.model.requests[-1].messages[-1].text == "Be brief"


async def test_agents_wait_for_model_calls_that_others_may_leave(shop):
    writer = agent_of(by_turn("Done."))

    async def book(flow, _):
        steps = (flow.run(writer, "Go") for _ in range(16))
        return (await asyncio.gather(*steps, return_exceptions=True)).count("Done.")

    async with shop.workflow(book, agents=[writer]) as workflow:
        snapshot = await ended(workflow, budgets=Budgets(None, max_model_calls=10))
    assert (snapshot.final_output, snapshot.usage.model_calls) == (10, 10)


async def test_an_agent_gets_the_shares_that_were_kept_for_steps_beside_it(shop):
    steps_are_done = asyncio.Event()
    look = call("price", flight="A")
    clerk = agent_of([[steps_are_done.wait, look], look, look, "Done."], shop.price)

    async def book(flow, _):
        thinking = asyncio.create_task(flow.run(clerk, "Go"))
        await asyncio.gather(*(flow.step(same, n) for n in range(7)))
        return await thinking

    async with shop.workflow(book, agents=[clerk]) as workflow:
        run = await workflow.submit(None, budgets=Budgets(None, max_model_calls=8))
        given = 0
        async for event in run.events(private=True):
            if (
                event.kind == "workflow.advanced"
                and (given := given + len(event.payload.delivered)) == 7
            ):
                steps_are_done.set()
        assert (await run.result()).output == "Done."


async def test_a_share_is_kept_for_a_result_that_the_function_has_yet_to_be_given(shop):
    first_began, both_began = asyncio.Event(), asyncio.Barrier(2)

    async def meet():
        first_began.set()
        await both_began.wait()

    writer = agent_of(lambda request: [meet, "Done."])

    async def later(flow):
        await flow.step(first_began.wait)
        return await flow.run(writer, "Later")

    async def book(flow, _):
        beside = asyncio.create_task(flow.step(first_began.wait))
        await asyncio.gather(flow.run(writer, "First"), beside, later(flow))

    async with shop.workflow(book, agents=[writer]) as workflow:
        await (await workflow.submit(None, budgets=Budgets(900))).result()
    assert [it.max_generation_tokens for it in writer.model.requests] == [300, 600]


async def test_a_reply_that_is_cut_at_a_share_which_has_since_grown_names_the_budget(shop):
    has_begun, has_grown = asyncio.Event(), asyncio.Event()

    async def begin():
        has_begun.set()
        await has_grown.wait()

    writer = agent_of([[begin, *"a long reply"]])

    async def book(flow, _):
        await asyncio.gather(flow.run(writer, "Go"), flow.step(has_begun.wait))

    async with shop.workflow(book, agents=[writer]) as workflow:
        run = await workflow.submit(None, budgets=Budgets(10))
        await first(run, "step.completed")
        has_grown.set()
        assert "max_run_generation_tokens" in (await run.wait()).error.message


async def test_agents_may_have_any_names(shop):
    agents = [agent_of([name], name=name) for name in ("写作", "校对")]

    async def book(flow, _):
        return [await flow.run(agent, "Go") for agent in agents]

    async with shop.workflow(book, agents=agents) as workflow:
        assert (await ended(workflow)).final_output == ["写作", "校对"]
