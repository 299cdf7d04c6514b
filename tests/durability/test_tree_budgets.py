"""What children cost a tree when they do not finish, and which time a deadline counts."""

import asyncio

import pytest

from purra import (
    Budgets,
    Finish,
    ModelCapabilities,
    PurraError,
    ReasoningDelta,
    Run,
    TextDelta,
    tool,
)
from purra.testing import ScriptedModel, call
from tests.durability.bank import Bank
from tests.durability.faulty_link import FaultyLink
from tests.durability.test_resume import PAY
from tests.support import agent_of, first, forever, journal, until


class GreedyModel:
    """Generates all but one token of its limit, and counts them in `billed`."""

    def __init__(self, delta, *, stalls=False, reports_usage=True):
        self.capabilities = ModelCapabilities("spender", reports_usage=reports_usage)
        self.delta, self.stalls, self.billed = delta, stalls, 0

    async def stream(self, request):
        for _ in range((request.max_generation_tokens or 1) - 1):
            self.billed += 1
            if self.delta:
                yield self.delta
        if self.stalls:
            await forever()
        yield Finish("stop", applied_max_generation_tokens=request.max_generation_tokens)


def parent_of(model, **options):
    child = agent_of(model, name="child").as_tool(**options)
    return agent_of([call("child", task="x")] * 10 + ["done"], child)


@pytest.mark.parametrize(
    "delta",
    [TextDelta("word"), TextDelta("1"), TextDelta("退"), ReasoningDelta("a"), None],
    ids=repr,
)
async def test_a_child_that_is_halted_is_charged_what_it_generated(delta):
    model = GreedyModel(delta, stalls=True)
    parent = parent_of(model, budgets=Budgets(None, deadline_s=0.05))
    usage = (await (await parent.submit("go", budgets=Budgets(1000))).wait()).usage
    assert 700 < model.billed <= usage.estimated_generation_tokens <= 1000


async def test_a_child_that_is_halted_after_a_few_words_gives_back_the_rest():
    parent = parent_of(
        ScriptedModel(lambda request: ["Hm", forever]), budgets=Budgets(None, deadline_s=0.02)
    )
    result = await parent.invoke("go", budgets=Budgets(1000))
    assert result.usage.estimated_generation_tokens <= 10 * 16


async def test_a_close_is_charged_for_the_call_that_it_halts():
    model = GreedyModel(TextDelta("word"), stalls=True)
    async with agent_of(model, response_presentation="none") as agent:
        run = await agent.submit("go", budgets=Budgets(500))
        await until(lambda: model.billed == 499)
    run = await agent.replace().resume(run.id)
    await first(run, "model.failed")
    assert (await run.snapshot()).usage.estimated_generation_tokens == 499
    await run.cancel()


async def test_a_child_that_leaves_out_its_usage_is_charged_its_limit():
    model = GreedyModel(TextDelta("word"))
    await (await parent_of(model).submit("go", budgets=Budgets(1000))).wait()
    assert 700 < model.billed <= 1000


async def test_a_token_budget_needs_usage_from_each_agent_that_the_run_can_reach():
    mute = agent_of(GreedyModel(TextDelta("word"), reports_usage=False), name="mute")
    middle = agent_of([], mute.as_tool(), name="middle")
    parent = agent_of(lambda request: "done", middle.as_tool())
    with pytest.raises(PurraError, match="sub-agent 'mute'") as raised:
        await parent.invoke("go", budgets=Budgets(1000))
    assert raised.value.code == "usage_unavailable"
    assert await parent.invoke("go", budgets=Budgets(1000), allowed_tools=["middle"])
    assert await parent.invoke("go", budgets=Budgets(None))


async def test_a_child_with_a_token_budget_of_its_own_makes_no_call_that_it_cannot_count():
    model = GreedyModel(TextDelta("word"), reports_usage=False)
    result = await parent_of(model, budgets=Budgets(100)).invoke("go")
    assert ("usage_unavailable" in result.messages[2].text, model.billed) == (True, 0)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.slow
async def test_a_childs_deadline_does_not_count_its_wait_for_approval(repository, depth):
    bank, budgets = Bank(), Budgets(None, deadline_s=1)
    payer = agent_of(PAY, bank.tool("confirm"), name="payer", budgets=budgets)
    if depth == 2:
        script = [call("payer", task="pay"), "done"]
        payer = agent_of(script, payer.as_tool(), name="payer", budgets=budgets)
    slow = agent_of([[lambda: asyncio.sleep(1.2), "Found."]], name="slow")
    script = [[call("payer", task="pay"), call("slow", task="find")], "done"]
    parent = agent_of(script, payer.as_tool(), slow.as_tool(), repository=repository)
    (item,) = (await (run := await parent.submit("go")).wait()).pending
    await run.approve(item.call_id)
    assert ((await run.result()).messages[2].text, bank.paid) == ("done", ["a"])


async def test_a_childs_deadline_counts_the_work_of_its_own_children():
    stuck = agent_of([forever], name="stuck")
    middle = agent_of([call("stuck", task="x")], stuck.as_tool(), name="middle")
    limited = middle.as_tool(budgets=Budgets(None, deadline_s=0.05))
    result = await agent_of([call("middle", task="x"), "done"], limited).invoke("go")
    assert "deadline_exceeded" in result.messages[2].text


@pytest.mark.parametrize("hangs", [True, False])
@pytest.mark.slow
async def test_a_deadline_does_not_count_an_outage_of_the_store(hangs):
    @tool(policy="read")
    async def look():
        link.cut()
        asyncio.get_running_loop().call_later(1.2, link.restore)

    agent = agent_of([call("look"), "done"], look)
    link = FaultyLink(agent.repository, hangs=hangs)
    run = await agent.replace(repository=link).submit("go", budgets=Budgets(None, deadline_s=1))
    assert (await run.result()).output == "done"


@pytest.mark.slow
async def test_a_deadline_costs_a_bounded_number_of_commits_and_no_deadline_none():
    agent = agent_of(ScriptedModel(lambda request: [forever]), lease_s=0.3)
    free = await agent.submit("go")
    timed = await agent.submit("go", budgets=Budgets(None, deadline_s=1.5))
    await timed.wait()
    await free.cancel()
    beats = [
        sum(
            it.kind == "run.heartbeat" for it in await journal(await Run.open(agent.repository, id))
        )
        for id in (free.id, timed.id)
    ]
    assert (beats[0], 0 < beats[1] <= 20) == (0, True)
