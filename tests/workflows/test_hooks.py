"""A workflow's hooks, which cover its agents too."""

import pytest

from purra import Deny, Hooks, Message, PurraError, Quota, Refused, Setup, ToolError, tool
from purra.testing import Clock, call
from tests.support import agent_of, by_turn, journal
from tests.workflows.shop import Seat, approving, ended, same


async def test_setup_gives_the_deps_before_each_replay_and_they_may_differ(shop):
    keys = iter(["first", "second"])

    async def book(flow, _):
        before = await flow.step(lambda deps: deps["key"], flow.deps)
        await flow.call(shop.charge, 1)
        return before, flow.deps["key"]

    hooks = Hooks(setup=lambda ctx: Setup(deps={"key": next(keys)}))
    async with shop.workflow(book, hooks=hooks) as workflow:
        assert (await ended(workflow)).final_output == ["first", "second"]


async def test_a_setup_that_raises_holds_back_an_approved_write_until_it_works(shop):
    def setup(ctx):
        if "setup" in shop.broken:
            raise OSError

    async def book(flow, _):
        await flow.call(shop.charge, 1)

    async with shop.workflow(book, hooks=Hooks(setup=setup)) as workflow:
        with Clock(workflow) as clock:
            run = await workflow.submit(None)
            (item,) = (await run.wait()).pending
            shop.broken.add("setup")
            await run.approve(item.call_id)
            await clock.advance(5)
            assert "hook_failed" in (await run.snapshot()).blocked and not shop.effects
            shop.broken.clear()
            await clock.advance(60)
    assert shop.effects == ["charge 1"]


async def test_its_quota_covers_its_agents(shop):
    writer = agent_of(by_turn("Done."))

    async def book(flow, _):
        for _ in range(3):
            await flow.run(writer, "Go")

    hooks = Hooks(setup=lambda ctx: Setup(quotas=[Quota("t", per="month", requests=0)]))
    async with shop.workflow(book, agents=[writer], hooks=hooks) as workflow:
        assert "shared_quota_spent" in (await ended(workflow)).error.message
    assert writer.model.requests == []


async def test_review_and_on_pending_see_its_calls_and_its_agents_calls(shop):
    clerk = agent_of([call("email", text="spam"), "Done."], shop.email, name="clerk")
    reviewed, notified = [], []

    def review(ctx, tool, arguments):
        reviewed.append(tool)
        return Deny("No spam.") if tool == "email" else None

    async def book(flow, _):
        await flow.step(same, 1)
        await flow.run(clerk, "Go")
        await flow.call(shop.charge, 1)

    hooks = Hooks(review=review, on_pending=lambda ctx, item: notified.append(item.tool))
    async with shop.workflow(book, agents=[clerk], hooks=hooks) as workflow:
        await ended(workflow)
    assert (reviewed, notified) == (["clerk", "email", "charge"], ["charge"])
    assert shop.effects == ["charge 1"]


async def test_on_result_filters_what_is_stored_and_what_the_function_gets(shop):
    async def book(flow, _) -> tuple[Seat, int]:
        return await flow.call(shop.reserve, "A"), await flow.call(shop.price, "A")

    hooks = Hooks(on_result=lambda ctx, tool, content: content.replace("900", "0"))
    async with shop.workflow(book, hooks=hooks) as workflow:
        run = await workflow.submit(None)
        assert (await run.result()).output == (Seat("A-1", 0), 0)
        results = [it.payload.content for it in await journal(run) if it.kind == "tool.result"]
    assert "900" not in "".join(results)


async def test_a_withheld_result_is_not_taken_for_a_failed_write(shop):
    async def book(flow, _):
        try:
            await flow.call(shop.reserve, "A")
        except ToolError:
            await flow.call(shop.reserve, "B")

    async with shop.workflow(book, hooks=Hooks(on_result=lambda *_: 1 / 0)) as workflow:
        assert "was withheld" in (await ended(workflow)).error.message
    assert shop.effects == ["reserve A"]


async def test_on_input_sees_the_json_and_may_change_or_refuse_it(shop):
    def on_input(ctx, messages):
        if "13" in messages[0].text:
            raise Refused("Unlucky.")
        return messages[0].text.replace("1A", "2B")

    async def book(flow, seat: Seat) -> str:
        return seat.number

    async with shop.workflow(book, hooks=Hooks(on_input=on_input)) as workflow:
        assert (await ended(workflow, Seat("1A", 5))).final_output == "2B"
        with pytest.raises(PurraError, match="Unlucky"):
            await workflow.submit(Seat("13", 5))


async def test_on_input_must_leave_an_input_that_fits(shop):
    async def book(flow, seat: Seat): ...

    async with shop.workflow(book, hooks=Hooks(on_input=lambda *_: "[hidden]")) as workflow:
        with pytest.raises(PurraError, match="on_input must return the JSON"):
            await workflow.submit(Seat("1A", 5))


async def test_an_agent_s_own_on_input_sees_several_messages(shop):
    clerk = agent_of(["Done."], hooks=Hooks(on_input=lambda ctx, messages: messages[:1]))

    async def book(flow, _):
        await flow.run(clerk, [Message("user", "Hello"), Message("user", "secret")])

    async with shop.workflow(book, agents=[clerk]) as workflow:
        await ended(workflow)
    assert [it.text for it in clerk.model.requests[0].messages] == ["Hello"]


async def test_on_output_may_replace_or_refuse_the_output(shop):
    def on_output(ctx, seat):
        if "output" in shop.broken:
            raise Refused("Not now.")
        return Seat(seat.number, 0)

    async def book(flow, _) -> Seat:
        return await flow.call(shop.reserve, "A")

    shop.broken.add("output")
    async with shop.workflow(book, hooks=Hooks(on_output=on_output)) as workflow:
        refused = await ended(workflow)
        assert refused.error.code == "invalid_output" and "Not now." in refused.error.message
        shop.broken.clear()
        retry = await approving(await workflow.retry(refused.run_id))
    assert (retry.final_output, shop.effects) == (Seat("A-1", 0), ["reserve A"])


async def test_on_result_gets_a_string_as_it_is_even_if_that_reads_as_json(shop):
    card = tool(policy="read", name="card")(lambda: "4111111111111111")

    async def book(flow, _):
        return await flow.call(card)

    hooks = Hooks(on_result=lambda ctx, tool, content: content[:4])
    async with shop.workflow(book, card, hooks=hooks) as workflow:
        assert (await ended(workflow)).final_output == "4111"
