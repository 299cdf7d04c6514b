"""An undo of one Run: what it takes back, how it fails, and how it goes on."""

import asyncio

import pytest

from purra import (
    Budgets,
    Happened,
    Hooks,
    Later,
    Limits,
    NotHappened,
    PurraError,
    Run,
    RunFailed,
    Setup,
    Tool,
    Undone,
    tool,
)
from purra.testing import Clock, call
from tests.conversations.crashing import crashed
from tests.support import agent_of, first, journal, kinds, working
from tests.undo.hotel import Booking, call_ids, code_of, ended, output


async def test_writes_are_undone_latest_first_with_no_model_call(hotel, either_repository):
    async with hotel.agent(repository=either_repository) as agent:
        run = await ended(agent.submit("a+b mail:a clerk:c,mail:c,porter:d,e f"))
        a, b, mail, c, clerks_mail, d, e, f = await call_ids(run)
        undo = await agent.undo(run.id, by="ada")
        result = await undo.result()
        assert result.output == Undone([f, e, d, c, b, a], [clerks_mail, mail])
        assert hotel.cancellations == hotel.bookings[::-1]
        assert (result.messages, result.usage.model_calls) == ([], 0)
        assert (await undo.snapshot()).origin == run.id
        assert (await first(undo, "run.undoing")).payload.by == "ada"
        assert (await agent.undo(run.id)).id == undo.id
        assert len(hotel.cancellations) == 6


async def test_the_writes_of_parallel_sub_agents_are_undone_in_their_true_order(hotel):
    go_on, reply = asyncio.Event(), hotel.reply

    def taking_turns(request):
        if request.messages[0].text == "a c" and len(request.messages) > 1 and not go_on.is_set():
            return [go_on.wait, *reply(request)]
        if request.messages[0].text == "b" and len(request.messages) > 1:
            go_on.set()
        return reply(request)

    hotel.reply = taking_turns
    async with hotel.agent() as agent:
        await output(agent.undo((await ended(agent.submit("clerk:a,c+porter:b"))).id))
    assert (hotel.booked, hotel.canceled) == (list("abc"), list("cba"))


async def test_a_write_that_was_tried_again_has_the_place_of_its_last_attempt(hotel):
    hotel.faults["book", "a"] = ["before"]
    async with hotel.agent(*hotel.tools(), hotel.tool("ask", policy="confirm")) as agent:
        run = await agent.submit("ask:b+clerk:a")
        for item in sorted((await run.wait()).pending, key=lambda it: it.kind):
            await hotel.operate(run, item)
        await run.result()
        await output(agent.undo(run.id))
    assert (hotel.booked, hotel.canceled) == (["b", "a"], ["a", "b"])


async def test_nothing_is_undone_unasked(hotel, agent):
    run = await ended(agent.submit("a clerk:b,fail fail"))
    assert ((await run.snapshot()).status, hotel.canceled) == ("failed", [])
    await output(agent.undo(run.id))
    assert hotel.canceled == ["b", "a"]


async def test_the_context_of_an_undo(hotel):
    keys = []

    @tool(policy="write", undo=hotel.cancel, idempotent=True)
    async def book(ctx, room: str) -> Booking:
        keys.append(ctx.idempotency_key)
        return await hotel.book(ctx, room)

    hotel.faults["cancel", "b"] = ["before", "refuse"]
    async with hotel.agent(book, deps="then") as old:
        run = await ended(old.submit("a b", scope={"tenant": 1}, labels={"plan": "free"}))
    async with old.replace(deps="now") as agent:
        failed = await ended(agent.undo(run.id))
        retry = await ended(agent.retry(failed.id))
    a, b = await call_ids(run)
    found = [(it.call_id, it.scope, it.deps) for it in hotel.contexts]
    assert found == [(it, {"tenant": 1}, "now") for it in (b, b, b, a)]
    undo_keys = [it.idempotency_key for it in hotel.contexts]
    assert len(set(undo_keys[:3])) == 1
    assert len({*keys, *undo_keys}) == 4
    assert (await retry.snapshot()).labels == {"plan": "free"}


async def test_it_needs_no_approval_review_or_budget(hotel):
    reviewed = []
    hooks = Hooks(review=lambda ctx, tool, arguments: reviewed.append(tool))
    book = hotel.tool(policy="confirm", review=lambda ctx, room: reviewed.append(room))
    async with hotel.agent(book, hooks=hooks) as agent:
        run = await hotel.finish(await agent.submit("a b", budgets=Budgets(9, max_tool_calls=2)))
    reviewed.clear()
    async with agent.replace(budgets=Budgets(1, max_tool_calls=1)) as agent:
        await output(agent.undo(run.id))
    assert (hotel.canceled, reviewed) == (["b", "a"], [])


async def test_an_agents_output_type_and_hooks_do_not_touch_the_undos_output(hotel):
    seen = []
    hooks = Hooks(on_input=lambda *_: seen.append("in"), on_output=lambda *_: seen.append("out"))
    script = [call("book", room="a"), '{"room": "a", "number": 1}']
    async with agent_of(script, hotel.tool(), output_type=Booking, hooks=hooks) as agent:
        run = await ended(agent.submit("Book"))
        undo = await ended(agent.undo(run.id))
        opened = await Run.open(agent.repository, undo.id)
        for handle in undo, opened, await agent.resume(undo.id):
            assert (await handle.result()).output == Undone(await call_ids(run), [])
            assert (await handle.snapshot()).final_output == Undone(await call_ids(run), [])
    assert seen == ["in", "out"]
    assert await kinds(undo) == [
        *("run.started", "tool.started", "tool.completed", "output.final", "run.completed")
    ]
    assert all(event.to_json() for event in await journal(undo))


async def test_a_sub_agents_undo_has_its_deps_and_hooks(hotel):
    seen = []

    def hooks(name, deps):
        return Hooks(
            setup=lambda ctx: Setup(deps=deps),
            on_result=lambda ctx, tool, content: seen.append((name, "result", tool)),
            on_pending=lambda ctx, item: seen.append((name, item.kind, item.tool)),
        )

    porter = hotel.agent(hotel.tool(), name="porter")
    clerk = hotel.agent(hotel.tool(), porter.as_tool(), name="clerk", hooks=hooks("clerk", "desk"))
    hotel.faults["cancel", "b"] = ["after"]
    async with hotel.agent(hotel.tool(), clerk.as_tool(), hooks=hooks("root", "lobby")) as agent:
        run = await ended(agent.submit("a clerk:b,porter:c"))
        seen.clear()
        await hotel.finish(await agent.undo(run.id))
    assert [it.deps for it in hotel.contexts] == ["desk", "desk", "lobby"]
    assert {(name, what) for name, what, _ in seen} == {
        (name, what) for name in ("root", "clerk") for what in ("result", "uncertain")
    }
    assert {tool for _, _, tool in seen} == {"book"}


async def test_a_failure_stops_the_rest_and_each_retry_goes_on(hotel, either_repository):
    hotel.faults["cancel", "c"], hotel.faults["cancel", "b"] = ["refuse"], ["refuse"]
    async with hotel.agent(repository=either_repository) as agent:
        run = await ended(agent.submit("a mail:a clerk:b,porter:c d"))
        a, mail, b, c, d = await call_ids(run)
        undo = await agent.undo(run.id)
        with pytest.raises(RunFailed, match=f"book .call {c}.*The desk is closed") as raised:
            await undo.result()
        assert (raised.value.code, hotel.canceled) == ("undo_failed", ["d"])
        assert "closed" not in "".join([it.to_json() async for it in undo.events()])
        second = await ended(agent.retry(undo.id))
        assert ((await second.snapshot()).origin, hotel.canceled) == (undo.id, ["d", "c"])
        assert (await agent.undo(run.id)).id == undo.id
        assert (await agent.retry(undo.id)).id == second.id
        third = await agent.retry(second.id)
        assert (await third.result()).output == Undone([d, c, b, a], [mail])
        assert await code_of(agent.retry(third.id)) == "run_completed"
    assert hotel.canceled == list("dcba")


@pytest.mark.parametrize("message", ["a b c", "a clerk:porter:b c"])
async def test_a_cancel_lets_the_undo_in_flight_finish_and_starts_no_other(hotel, agent, message):
    go_on = hotel.hold("cancel", "b")
    undo = await agent.undo((await ended(agent.submit(message))).id)
    await hotel.is_held.wait()
    assert await code_of(agent.retry(undo.id)) == "run_active"
    canceling = asyncio.create_task(undo.cancel())
    await first(undo, "run.stopping")
    go_on.set()
    await canceling
    assert ((await undo.wait()).status, hotel.canceled) == ("canceled", ["c", "b"])
    assert len((await output(agent.retry(undo.id))).undone) == 3
    assert hotel.canceled == list("cba")


@pytest.mark.parametrize("fault", ["before", "after"])
@pytest.mark.parametrize("message", ["a b", "a clerk:b"])
@pytest.mark.parametrize("is_canceled", [False, True])
async def test_an_undo_in_doubt_waits_for_the_host(hotel, fault, message, is_canceled):
    hotel.faults["cancel", "b"] = [fault]
    tools = hotel.tools(reconcile=lambda ctx, room: Happened("It is booked."))
    async with hotel.agent(*tools) as agent:
        run = await ended(agent.submit(message))
        undo = await agent.undo(run.id)
        [item] = (await undo.wait()).pending
        assert (item.kind, item.tool, item.arguments) == ("uncertain", "book", {"room": "b"})
        assert "a" not in hotel.canceled
        assert await code_of(run.reconcile(item.call_id, NotHappened())) == "not_pending"
        if is_canceled:
            await undo.cancel()
            await undo.wait()
            for work in agent.retry(undo.id), agent.fork(run.id), agent.repository.delete(undo.id):
                assert await code_of(work) == "outcome_uncertain"
        await hotel.operate(undo, item)
        if is_canceled:
            assert "a" not in hotel.canceled
            undo = await agent.retry(undo.id)
        assert len((await undo.result()).output.undone) == 2
    assert hotel.canceled == ["b", "a"]


async def test_an_undo_has_the_tools_timeout(hotel):
    hotel.hold("cancel", "a")
    async with hotel.agent(hotel.tool()) as old:
        run = await ended(old.submit("a"))
    async with old.replace(tools=[hotel.tool(timeout_s=0.01)]) as agent:
        [item] = (await (await agent.undo(run.id)).wait()).pending
    assert item.kind == "uncertain"


async def test_an_idempotent_undo_is_in_doubt_once_its_attempts_are_used(hotel):
    hotel.faults["cancel", "a"] = ["before"] * 3
    async with hotel.agent(hotel.tool(idempotent=True), limits=Limits(tool_attempts=2)) as agent:
        undo = await agent.undo((await ended(agent.submit("a"))).id)
        assert ([it.kind for it in (await undo.wait()).pending], len(hotel.contexts)) == (
            ["uncertain"],
            2,
        )


async def test_an_undo_that_returns_later_holds_back_the_rest(hotel, agent):
    hotel.faults["cancel", "c"], hotel.faults["cancel", "b"] = [Later(60)], [Later()]
    with Clock(agent) as clock:
        undo = await ended(agent.undo((await ended(agent.submit("a b c"))).id))
        await clock.advance(60)
        [item] = (await undo.wait()).pending
        assert (item.kind, hotel.canceled) == ("uncertain", ["c"])
    await undo.resolve(item.call_id, "canceled")
    [item] = (await undo.wait()).pending
    await undo.resolve(item.call_id, error="The bank said no.")
    assert ((await undo.wait()).error.code, hotel.canceled) == ("undo_failed", ["c", "b"])


@pytest.mark.parametrize("fault", ["before", "after"])
async def test_a_write_in_doubt_must_be_reconciled_first(hotel, agent, fault):
    hotel.faults["book", "b"] = [fault]
    run = await agent.submit("a clerk:b")
    [item] = (await run.wait()).pending
    assert await code_of(agent.undo(run.id)) == "run_active"
    await run.cancel()
    await run.wait()
    assert await code_of(agent.undo(run.id)) == "outcome_uncertain"
    await hotel.operate(run, item)
    await output(agent.undo(run.id))
    assert hotel.cancellations == hotel.bookings[::-1]


async def test_a_worker_finishes_an_undo_whose_host_died(hotel, repository):
    async with hotel.agent(repository=repository) as agent:
        run = await ended(agent.submit("a clerk:b"))
        assert await crashed(agent, 1, "after", lambda it: it.undo(run.id))
        [info] = await repository.list_runs(status="running")
        async with working(agent):
            await (await Run.open(repository, info.run_id)).result()
    assert hotel.canceled == ["b", "a"]


async def test_cancelling_the_call_does_not_stop_the_undo(hotel, agent):
    run = await ended(agent.submit("a"))
    hotel.hold("cancel", "a").set()
    calling = asyncio.create_task(agent.undo(run.id))
    await asyncio.sleep(0)
    calling.cancel()
    await hotel.is_held.wait()


async def test_what_cannot_be_undone(hotel, agent):
    run = await ended(agent.submit("clerk:a"))
    child = (await first(run, "child.started")).payload.child_run_id
    assert await code_of(agent.undo(run.id, by=7)) == "invalid_argument"
    assert await code_of(agent.undo("nonesuch")) == "unknown_run"
    for bad in child, None, run:
        assert await code_of(agent.undo(bad)) == await code_of(agent.retry(bad))
    assert hotel.canceled == []
    hotel.faults["cancel", "a"] = [Later()]
    undo = await ended(agent.undo(run.id))
    assert await code_of(undo.steer("Stop.")) == "invalid_argument"
    await hotel.finish(undo)
    for work in agent.undo(undo.id), agent.fork(undo.id):
        assert await code_of(work) == "invalid_argument"
    await agent.aclose()
    assert await code_of(agent.undo(run.id)) == "closed"


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "read", "undo": lambda ctx, result, room: None},
        {"undo": "cancel"},
        {"undo": lambda ctx, result: None},
        {"undo": lambda result, room: None},
        {"undo": lambda ctx, result, city: None},
        {"undo": lambda ctx, result, room, reason: None},
        {"undo": lambda ctx, result, room, /: None},
    ],
)
def test_an_undo_that_could_never_run_is_refused(hotel, options):
    schema = {"properties": {"room": {}}}
    with pytest.raises(PurraError) as decorated:
        hotel.tool(**options)
    with pytest.raises(PurraError) as by_hand:
        Tool(hotel.book, name="book", parameters=schema, **{"policy": "write"} | options)
    assert decorated.value.code == by_hand.value.code == "invalid_argument"


async def test_an_undo_is_not_bound_by_the_limits_of_one_turn(hotel):
    async with hotel.agent(budgets=Budgets(None, max_model_calls=None)) as agent:
        run = await ended(agent.submit(" ".join(f"porter:{n}+{n}" for n in range(60))))
        assert len((await output(agent.undo(run.id))).undone) == 120
    assert hotel.cancellations == hotel.bookings[::-1]
