"""Waiting for people: from any process, for any time, one decision to one call."""

import asyncio
import gc
import time

import pytest

from purra import Budgets, MemoryRepository, PurraError, Run, ToolContext, tool
from purra.core.machine.state import Tree
from purra.testing import call
from purra.tools import ask_user
from tests.durability.bank import Bank
from tests.support import agent_of, by_turn, first, journal, other_tasks

REFUND = by_turn(call("pay", order="a"), "done")


async def waiting(repository, bank, script=REFUND, **options):
    agent = agent_of(script, bank.tool("confirm"), ask_user, repository=repository)
    run = await agent.submit("go", **options)
    return agent, run, (await run.wait()).pending


async def code_of(awaitable):
    with pytest.raises(PurraError) as raised:
        await awaitable
    return raised.value.code


async def test_a_waiting_run_holds_no_task_lease_or_state():
    repository = MemoryRepository()
    _, run, _ = await waiting(repository, Bank())
    gc.collect()
    assert not other_tasks()
    assert (await repository.head(run.id)).lease_left_s == 0
    assert not [it for it in gc.get_objects() if type(it) is Tree and it.id == run.id]


async def test_a_decision_from_elsewhere_wakes_an_awaited_handle_and_is_signed(repository):
    bank = Bank()
    _, run, (item,) = await waiting(repository, bank)
    result = asyncio.create_task(run.result())
    await (await Run.open(repository, run.id)).approve(item.call_id, by="ana")
    assert ((await result).output, bank.paid) == ("done", ["a"])
    assert (await first(run, "approval.resolved")).payload.by == "ana"


async def test_a_decision_is_kept_until_someone_drives(repository):
    bank = Bank()
    agent, run, (item,) = await waiting(repository, bank)
    await (await Run.open(repository, run.id)).approve(item.call_id)
    assert ((await run.snapshot()).status, bank.paid) == ("running", [])
    await (await agent.replace().resume(run.id)).result()
    assert bank.paid == ["a"]


async def test_each_decision_reaches_one_call_and_the_run_waits_for_all(repository):
    bank = Bank()
    script = by_turn([call("pay", order=order) for order in "abc"], "done")
    agent, run, (a, b, c) = await waiting(repository, bank, script)
    await run.approve(c.call_id)
    assert ((await run.wait()).pending, bank.paid) == ([a, b], [])
    await run.approve(a.call_id)
    assert ((await run.wait()).pending, bank.paid) == ([b], ["a"])
    assert len(agent.model.requests) == 1
    await run.reject(b.call_id)
    await run.result()
    assert bank.paid == ["a", "c"]


async def test_changing_what_was_shown_does_not_change_what_runs():
    bank = Bank()
    _, run, (item,) = await waiting(MemoryRepository(), bank)
    item.arguments["order"] = "b"
    (await first(run, "approval.requested")).payload.arguments["order"] = "b"
    await run.approve(item.call_id)
    await run.result()
    assert bank.paid == ["a"]


async def test_of_racing_decisions_exactly_one_side_wins(repository):
    bank = Bank()
    _, run, (item,) = await waiting(repository, bank)
    other = await Run.open(repository, run.id)
    decisions = [
        way(item.call_id) for way in (other.approve, other.reject, run.approve, run.reject)
    ]
    refused = [o is not None for o in await asyncio.gather(*decisions, return_exceptions=True)]
    await run.result()
    assert refused == ([False, True] * 2 if bank.paid else [True, False] * 2)
    assert [event.kind for event in await journal(run)].count("approval.resolved") == 1


async def test_bad_decisions_are_refused_and_change_nothing(repository):
    _, run, (item,) = await waiting(repository, Bank())
    assert await code_of(Run.open(repository, "nonesuch")) == "unknown_run"
    assert await code_of(run.approve("nonesuch")) == "unknown_call"
    assert await code_of(run.answer(item.call_id, "yes")) == "not_pending"
    assert await code_of(repository.delete(run.id)) == "run_active"
    assert (await run.snapshot()).pending == [item]
    await (await Run.open(repository, run.id)).cancel()
    ended = await journal(run)
    assert ended[-1].kind == "run.canceled"
    assert await code_of(run.approve(item.call_id)) == "run_ended"
    await run.cancel()
    assert await journal(run) == ended


async def test_a_resumed_tool_has_the_context_that_the_run_began_with(repository):
    seen = []

    @tool(policy="confirm")
    async def pay(ctx: ToolContext, order: str):
        seen.append((ctx.run_id, ctx.call_id, ctx.scope, ctx.deps))

    agent = agent_of(REFUND, pay, repository=repository, deps="old")
    run = await agent.submit("go", scope={"user": "ana"})
    (item,) = (await run.wait()).pending
    run = await agent.replace(deps="new").resume(run.id)
    await run.approve(item.call_id)
    await run.result()
    snapshot = await run.snapshot()
    assert (snapshot.ended, snapshot.scope) == (True, {"user": "ana"})
    assert seen == [(run.id, item.call_id, {"user": "ana"}, "new")]


async def test_ask_user_waits_for_an_answer(repository):
    script = by_turn(call("ask_user", question="Which order?"), "done")
    _, run, (item,) = await waiting(repository, Bank(), script)
    assert (item.kind, item.arguments) == ("input", {"question": "Which order?"})
    await run.answer(item.call_id, {"order": 17}, by="bo")
    await run.answer(item.call_id, {"order": 17})
    assert await code_of(run.answer(item.call_id, "other")) == "already_decided"
    assert (await run.result()).messages[2].content == '{"order":17}'
    assert (await first(run, "input.provided")).payload.by == "bo"


async def test_the_deadline_does_not_count_a_wait(repository, monkeypatch):
    _, run, (item,) = await waiting(repository, Bank(), budgets=Budgets(None, deadline_s=60))
    for clock in "time", "monotonic":
        monkeypatch.setattr(time, clock, lambda real=getattr(time, clock): real() + 100)  # noqa: B008
    await run.approve(item.call_id)
    assert (await run.result()).output == "done"
