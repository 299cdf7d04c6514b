"""`Agent.retry`: going on from where a failed or canceled Run stopped."""

import asyncio

import pytest

from purra import (
    Budgets,
    Happened,
    Limits,
    ModelError,
    NotHappened,
    Plan,
    PlanStep,
    PurraError,
    Run,
    ToolContext,
    tool,
)
from purra.testing import call
from tests.durability.bank import Bank
from tests.durability.outage import Provider
from tests.support import agent_of, by_turn, check_history, forever, journal, kinds, until

DOWN = ModelError("authentication_failed", "The key has expired.")
PAY = call("pay", order="A"), "done"


async def failed_after_paying(bank, **options):
    """An Agent whose model is well again, and its Run that paid and then failed."""
    session = options.pop("session", None)
    agent = agent_of([PAY[0], DOWN], bank.tool(), response_presentation="direct", **options)
    async with agent:
        run = await agent.submit("go", session=session)
        assert (await run.wait()).status == "failed"
    return agent.replace(model=Provider(*PAY)), run


async def refusal(agent, run_id):
    before = await agent.repository.list_runs()
    with pytest.raises(PurraError) as caught:
        await agent.retry(run_id)
    assert await agent.repository.list_runs() == before
    return caught.value.code


async def test_a_retry_goes_on_and_runs_no_settled_call_again(repository):
    bank = Bank()
    agent, origin = await failed_after_paying(bank, repository=repository)
    async with agent, agent.replace() as other:
        run, same = await asyncio.gather(agent.retry(origin.id), other.retry(origin.id))
        result = await run.result()
        assert (await agent.retry(origin.id)).id == same.id == run.id != origin.id
    assert (result.output, bank.paid, len(agent.model.requests)) == ("done", ["A"], 1)
    assert [message.role for message in result.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert (result.usage.model_calls, result.usage.tool_calls) == (1, 0)
    assert await kinds(run) == ["run.started", "output.delta", "output.final", "run.completed"]
    assert ((await run.snapshot()).origin, (await origin.snapshot()).origin) == (origin.id, None)
    assert (await origin.snapshot()).status == "failed"


async def test_the_session_has_the_turn_once(either_repository):
    first = agent_of(["hello"], response_presentation="direct", repository=either_repository)
    await (await first.submit("hi", session="s")).result()
    agent, origin = await failed_after_paying(Bank(), session="s", repository=either_repository)
    await (await agent.retry(origin.id)).result()
    await (await agent.replace(model=(model := Provider())).submit("next", session="s")).result()
    told = ["hi", "hello", "go", "", "paid A", "done", "next"]
    assert [message.text for message in agent.model.requests[0].messages] == told[:5]
    assert [message.text for message in model.requests[0].messages] == told


@pytest.mark.parametrize("happened", [True, False])
@pytest.mark.parametrize("in_child", [False, True])
async def test_a_write_in_doubt_must_be_settled_first_and_keeps_its_key(happened, in_child):
    keys = []

    @tool(policy="write")
    async def pay(ctx: ToolContext, order: str):
        keys.append(ctx.idempotency_key)
        if len(keys) < 3:
            await forever()

    agent = agent_of(Provider(*PAY), pay, limits=Limits(stop_grace_s=0))
    if in_child:
        agent = agent_of(Provider(call("agent", task="pay"), "done"), agent.as_tool(), name="boss")
    run = await agent.submit("go")
    for attempt in 1, 2:  # so the last is a retry of a retry
        await until(lambda: len(keys) == attempt)  # noqa: B023
        await run.cancel()
        [item] = (await run.wait()).pending
        assert await refusal(agent, run.id) == "outcome_uncertain"
        is_done = happened and attempt == 2
        await run.reconcile(item.call_id, Happened("paid") if is_done else NotHappened())
        run = await agent.retry(run.id)
    result = await run.result()
    check_history(result.messages)
    assert (result.output, len(keys), len(set(keys))) == ("done", 2 if happened else 3, 1)
    if in_child:
        [started] = [it.payload for it in await journal(run) if it.kind == "child.started"]
        child = await Run.open(agent.repository, started.child_run_id)
        assert (await child.result()).output == "done"


async def test_an_open_approval_is_asked_for_again_and_a_rejection_stands():
    bank = Bank()
    turn = [call("pay", order="bad"), PAY[0]]
    agent = agent_of(Provider(turn, "done"), bank.tool("confirm"))
    origin = await agent.submit("go")
    bad, good = (await origin.wait()).pending
    await origin.reject(bad.call_id)
    await origin.wait()
    await origin.cancel()
    run = await agent.retry(origin.id)
    [item] = (await run.wait()).pending
    assert (item.run_id, item.call_id, bank.paid) == (run.id, good.call_id, [])
    assert "approval.requested" in await kinds(run)
    await run.approve(item.call_id)
    assert ((await run.result()).output, bank.paid) == ("done", ["A"])


async def test_dedupe_keys_carry_over():
    bank = Bank()
    agent = agent_of([PAY[0], DOWN, *PAY], bank.tool(dedupe=lambda order: order))
    origin = await agent.submit("go")
    await origin.wait()
    assert ((await (await agent.retry(origin.id)).result()).output, bank.paid) == ("done", ["A"])


async def test_it_spends_what_was_left_unless_it_is_given_more():
    bank = Bank()
    budgets = Budgets(None, max_model_calls=2)
    agent, origin = await failed_after_paying(bank, budgets=budgets)
    run = await agent.retry(origin.id)
    assert "max_model_calls=2" in (await run.wait()).error.message
    assert not agent.model.requests
    run = await agent.retry(run.id, budgets=Budgets(None, max_model_calls=1))
    assert ((await run.result()).output, bank.paid) == ("done", ["A"])


async def test_a_deadline_is_not_reset_either():
    agent = agent_of([forever], budgets=Budgets(None, deadline_s=0.02))
    origin = await agent.submit("go")
    await origin.wait()
    agent = agent.replace(model=Provider())
    run = await agent.retry(origin.id)
    assert ((await run.wait()).error.code, agent.model.requests) == ("deadline_exceeded", [])
    assert (await (await agent.retry(run.id, budgets=Budgets(None))).result()).output == "done"


async def test_new_budgets_bound_a_child_that_goes_on():
    bank = Bank()
    endless = agent_of(lambda _: PAY[0], bank.tool("confirm"), name="helper")
    agent = agent_of(by_turn(call("helper", task="pay"), "done"), endless.as_tool())
    origin = await agent.submit("go")
    await origin.wait()
    await origin.cancel()
    run = await agent.retry(origin.id, budgets=Budgets(1000, max_model_calls=5))
    while not (snapshot := await run.wait()).ended:
        await run.approve(snapshot.pending[0].call_id)
    assert (snapshot.final_output, snapshot.usage.model_calls) == ("done", 5)


async def test_a_plan_goes_on_from_its_step():
    class Planner:
        def __init__(self, tasks):
            planners.append(self)

        def plan(self, request):
            return Plan([PlanStep("1", "Pay.", tools=["pay"]), PlanStep("2", "Tell.")])

    bank, planners = Bank(), []
    agent = agent_of([PAY[0], "Paid.", DOWN, "done"], bank.tool(), planner_factory=Planner)
    origin = await agent.submit("go", planning_mode="planned")
    await origin.wait()
    result = await (await agent.retry(origin.id)).result()
    assert (result.output, bank.paid, len(planners)) == ("done", ["A"], 1)


async def test_a_retry_takes_todays_settings_and_another_model_only_by_adoption():
    agent, origin = await failed_after_paying(Bank())
    other = agent.replace(model=Provider(*PAY, model="new"), instructions="Be new.")
    assert await refusal(other, origin.id) == "config_mismatch"
    await (await other.replace(on_change="adopt").retry(origin.id)).result()
    agent, origin = await failed_after_paying(Bank())
    await (await agent.replace(instructions="Be brief.").retry(origin.id)).result()
    instructions = [it.model.requests[0].messages[0].text for it in (other, agent)]
    assert instructions == ["Be new.", "Be brief."]


async def test_what_cannot_be_retried_gets_a_code_and_changes_nothing(repository):
    agent, origin = await failed_after_paying(Bank(), session="s", repository=repository)
    async with agent:
        later = await agent.submit("next", session="s", start=False)
        assert await refusal(agent, later.id) == "run_active"
        assert await refusal(agent, origin.id) == "session_moved_on"
        await (await agent.resume(later.id)).result()
        assert await refusal(agent, later.id) == "run_completed"
        assert await refusal(agent, origin.id) == "session_moved_on"
        assert await refusal(agent, "nobody") == "unknown_run"
        with pytest.raises(PurraError, match="budgets must be"):
            await agent.retry(origin.id, budgets=100)


async def test_a_run_that_slips_into_the_session_meanwhile_stops_the_retry(monkeypatch):
    agent, origin = await failed_after_paying(Bank(), session="s")
    chat, create = agent.replace(model=Provider()), agent.repository.create

    async def create_late(new):
        monkeypatch.undo()
        await (await chat.submit("next", session="s")).result()
        return await create(new)

    monkeypatch.setattr(agent.repository, "create", create_late)
    snapshot = await (await agent.retry(origin.id)).wait()
    assert (snapshot.error.code, agent.model.requests) == ("session_moved_on", [])
    assert await refusal(agent, snapshot.run_id) == "session_moved_on"
    await (await chat.submit("last", session="s")).result()
    assert [it.text for it in chat.model.requests[-1].messages].count("go") == 1


async def test_a_retry_that_is_linked_while_another_process_loads_it_has_its_turn_once(monkeypatch):
    agent, origin = await failed_after_paying(Bank(), session="s")
    store, created, may_link = agent.repository, asyncio.Future(), asyncio.Event()
    create, history = store.create, store.history

    async def create_and_stall(new):
        await store.release(lease := await create(new))
        created.set_result(new.run_id)
        await may_link.wait()
        return lease

    async def read_just_before_the_link(run_id):
        monkeypatch.undo()
        transcripts = await history(run_id)
        may_link.set()
        await retrying
        return transcripts

    monkeypatch.setattr(store, "create", create_and_stall)
    monkeypatch.setattr(store, "history", read_just_before_the_link)
    async with agent, agent.replace() as other:
        retrying = asyncio.create_task(agent.retry(origin.id))
        await (await other.resume(await created)).result()
    assert may_link.is_set()
    assert [it.text for it in agent.model.requests[-1].messages].count("go") == 1


async def test_deleting_either_run_never_lets_a_write_repeat(repository):
    bank = Bank()
    async with agent_of(Provider(*PAY), bank.tool("confirm"), repository=repository) as agent:
        origins = [await agent.submit("go") for _ in range(2)]
        for origin in origins:
            await origin.wait()
            await origin.cancel()
        runs = [await agent.retry(origin.id) for origin in origins]
        await repository.delete(origins[1].id)
        for run in runs:
            await run.approve((await run.wait()).pending[0].call_id)
            await run.result()
        await repository.delete(runs[0].id)
        assert await refusal(agent, origins[0].id) == "already_retried"
    assert bank.paid == ["A", "A"]  # once for each lineage


async def test_a_slow_caller_cannot_bring_a_deleted_retry_back(monkeypatch):
    agent, origin = await failed_after_paying(Bank())
    create = agent.repository.create

    async def create_late(new):
        monkeypatch.undo()
        await (await agent.retry(origin.id)).result()
        await agent.repository.delete(new.run_id)
        return await create(new)

    monkeypatch.setattr(agent.repository, "create", create_late)
    snapshot = await (await agent.retry(origin.id)).wait()
    assert (snapshot.error.code, len(agent.model.requests)) == ("already_retried", 1)
    assert await refusal(agent, snapshot.run_id) == "already_retried"


async def test_a_slow_retry_is_refused_if_its_origin_was_forked_and_then_deleted(monkeypatch):
    agent, origin = await failed_after_paying(Bank(), session="chat")
    create = agent.repository.create

    async def create_late(new):
        monkeypatch.undo()
        await (await agent.fork(origin.id)).result()
        await agent.repository.delete(origin.id)
        agent.model.requests.clear()
        return await create(new)

    monkeypatch.setattr(agent.repository, "create", create_late)
    snapshot = await (await agent.retry(origin.id)).wait()
    assert (snapshot.error.code, agent.model.requests) == ("already_retried", [])
