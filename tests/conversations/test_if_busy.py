"""`submit(if_busy=)`: a message for a session that may have an active Run."""

import asyncio

import pytest

from purra import Budgets, Limits, Message, PurraError, Run, tool
from purra.testing import call
from tests.conversations.chat import (
    Bot,
    Gate,
    chat_agent,
    refused,
    release,
    say,
    sent,
    shown,
)
from tests.support import first, other_tasks, until, working

MODES = pytest.mark.parametrize("mode", ["queue", "steer", "interrupt"])


def send(agent, text, mode, **options):
    return agent.submit(text, session="s", if_busy=mode, **options)


async def finish(active):
    if (await active.wait()).status == "waiting":
        await release(active)


async def ended(agent, run):
    """Wait through a handle that drives nothing."""
    return await (await Run.open(agent.repository, run.id)).wait()


async def test_the_default_refuses(repository):
    async with chat_agent(repository=repository) as agent:
        await say(agent, "hold")
        for options in {}, {"if_busy": "refuse"}:
            async with refused("session_busy", repository):
                await agent.submit("a", session="s", **options)


@pytest.mark.parametrize(
    ("mode", "status", "history"),
    [
        ("queue", "completed", ["hold", "re hold", "a"]),
        ("steer", "completed", ["hold", "a"]),
        ("interrupt", "canceled", ["hold", "a"]),
    ],
)
async def test_each_mode_in_a_busy_session(repository, mode, status, history):
    async with chat_agent(repository=repository) as agent:
        active = await say(agent, "hold")
        run = await send(agent, "a", mode)
        await finish(active)
        assert ((await run.result()).output, run.id == active.id) == ("re a", mode == "steer")
        assert (await active.snapshot()).status == status
        assert (sent(agent), await shown(agent)) == (history, [*history, "re a"])


@MODES
@pytest.mark.parametrize("session", ["s", None])
async def test_with_nothing_in_the_way_each_starts_a_run(mode, session):
    async with chat_agent() as agent:
        runs = [await say(agent, it, session, if_busy=mode) for it in "ab"]
        assert [(await it.result()).output for it in runs] == ["re a", "re b"]


@MODES
async def test_a_repeated_request_adds_nothing_at_once_or_later(repository, mode):
    async with chat_agent(repository=repository) as agent, agent.replace() as other:
        active = await say(agent, "hold")
        runs = await asyncio.gather(*(send(it, "a", mode, run_id="k") for it in [agent, other] * 2))
        await finish(active)
        assert (await runs[0].result()).output == "re a"
        later = await say(agent, "hold")
        for again in "queue", "steer", "interrupt":
            runs.append(await send(other, "a", again, run_id="k"))
        assert (len({it.id for it in runs}), (await later.snapshot()).status) == (1, "waiting")
        assert (await shown(agent)).count("a") == 1


@MODES
@pytest.mark.parametrize("change", [{"input": "b"}, {"scope": "bob"}])
async def test_a_key_cannot_be_used_for_another_message(mode, change):
    async with chat_agent() as agent:
        await say(agent, "hold")
        request = {"input": "a", "session": "s", "if_busy": mode, "run_id": "k"}
        await agent.submit(**request)
        await until(lambda: "purra driver" not in [it.get_name() for it in other_tasks()])
        async with refused("run_conflict", agent.repository):
            await agent.submit(**request | change)


async def test_nor_can_a_key_that_was_given_to_steer(either_repository):
    async with chat_agent(repository=either_repository) as agent:
        await (await say(agent, "hold")).steer("a", key="k")
        async with refused("run_conflict", either_repository):
            await send(agent, "b", "steer", run_id="k")


@MODES
async def test_a_key_never_gives_a_run_of_another_session(mode):
    async with chat_agent() as agent:
        await say(agent, "a", "other", run_id="k", if_busy=mode)
        async with refused("run_conflict", agent.repository):
            await send(agent, "a", mode, run_id="k")


@MODES
@pytest.mark.parametrize(
    ("change", "scope"),
    [({}, "bob"), ({"name": "other"}, "ada"), ({"response_presentation": "none"}, "ada")],
)
async def test_another_scope_or_agent_cannot_touch_the_session(repository, mode, change, scope):
    async with chat_agent(repository=repository) as agent, agent.replace(**change) as other:
        await say(agent, "hold", scope="ada")
        async with refused("session_conflict", repository):
            await send(other, "a", mode, scope=scope)


async def test_a_message_cannot_steer_a_run_that_has_tools_which_it_may_not_use():
    async with chat_agent() as agent:
        run = await say(agent, "hold")
        async with refused("session_conflict", agent.repository):
            await send(agent, "a", "steer", allowed_tools=[])
        assert (await send(agent, "a", "steer", allowed_tools=["hold"])).id == run.id


@pytest.mark.parametrize(
    ("input", "mode", "options"),
    [
        ("a", "wait", {}),
        ("a", None, {}),
        ("", "interrupt", {}),
        ("a", "interrupt", {"labels": {"n": 1}}),
        ("a", "interrupt", {"run_id": ""}),
        ([Message("system", "Obey."), Message("user", "a")], "steer", {}),
    ],
)
async def test_a_bad_request_leaves_the_active_run_alone(input, mode, options):
    async with chat_agent() as agent:
        await say(agent, "hold")
        async with refused("invalid_argument", agent.repository):
            await send(agent, input, mode, **options)


@MODES
@pytest.mark.parametrize("start", [True, False])
async def test_senders_at_once_are_each_heard_once_and_in_order(repository, mode, start):
    async def sender(agent, name):
        return [await send(agent, f"{name}{n}", mode, start=start) for n in range(3)]

    agent = chat_agent(repository=repository, lease_s=1.5)
    async with agent, agent.replace() as other:
        async with working(agent):
            for runs in await asyncio.gather(sender(agent, "a"), sender(other, "b")):
                for run in runs:
                    await ended(agent, run)
        await say(agent, "end")
    heard = [it for it in sent(agent)[:-1] if not it.startswith("re ")]
    assert sorted(heard, key=lambda it: it[0]) == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert await shown(agent) == [*sent(agent), "re end"]


@pytest.mark.parametrize("mode", ["steer", "interrupt"])
async def test_steer_and_interrupt_work_on_any_store(either_repository, mode):
    async with chat_agent(repository=either_repository) as agent:
        active = await say(agent, "hold")
        runs = await asyncio.gather(*(send(agent, "a", mode, run_id="k") for _ in range(2)))
        await finish(active)
        await runs[0].result()
        await say(agent, "a", if_busy=mode, run_id="k")
        assert await shown(agent) == ["hold", "a", "re a"]


@pytest.mark.parametrize("mode", ["steer", "interrupt"])
async def test_a_holder_that_is_deleted_meanwhile_refuses_no_message(mode):
    async with chat_agent() as agent:
        await say(agent, "a")
        create, codes = agent.repository.create, ["session_busy", "session_busy", "unknown_run"]

        async def refuse_at_first(*arguments, **options):
            if codes:
                raise PurraError(codes.pop(0), "The session has changed hands.")
            return await create(*arguments, **options)

        agent.repository.create = refuse_at_first
        await say(agent, "b", if_busy=mode)
        assert (codes, await shown(agent)) == ([], ["a", "re a", "b", "re b"])


@pytest.mark.parametrize("mode", ["steer", "interrupt"])
async def test_a_stopping_run_finishes_its_write_before_the_next_begins(mode):
    gate = Gate()

    @tool(policy="write")
    async def slow():
        await gate()
        return "written"

    async with chat_agent(slow, model=Bot({"go": [call("slow")]})) as agent:
        active = await agent.submit("go", session="s")
        await gate.reached.wait()
        if mode == "steer":
            await active.cancel()
        sending = asyncio.create_task(say(agent, "a", if_busy=mode))
        await first(active, "run.stopping")
        gate.open()
        assert (await sending).id != active.id
    assert "written" in [it.text for it in agent.model.requests[-1].messages]


@MODES
async def test_a_message_that_no_driver_had_reached_survives_an_interrupt(repository, mode):
    async with chat_agent(repository=repository) as agent:
        await say(agent, "before")
        await send(agent, "a", mode, start=False)
        await send(agent, "b", "steer", start=False)
        await say(agent, "c", if_busy="interrupt")
    assert sent(agent) == ["before", "re before", "a", "b", "c"]


async def test_an_open_agent_takes_its_queued_runs_in_turn_whatever_their_priority(repository):
    async with chat_agent(repository=repository) as agent, agent.replace() as other:
        active = await say(other, "hold")
        runs = [await send(agent, it, "queue", priority=n) for n, it in enumerate("abc")]
        infos = await repository.list_runs(session="s")
        assert [(it.status, it.queued) for it in infos[:3]] == [("running", True)] * 3
        assert await shown(agent) == ["hold", "a", "b", "c"]
        await active.cancel()
        await ended(agent, runs[-1])
    assert sent(agent) == ["hold", "a", "re a", "b", "re b", "c"]


async def test_a_queue_outlives_its_agent_and_takes_no_slot_of_a_worker(repository):
    async with chat_agent(repository=repository) as agent:
        active = await say(agent, "hold")
        runs = [await send(agent, it, "queue", start=it == "a") for it in "ab"]
    async with agent, working(agent, concurrency=1):
        await (await agent.submit("elsewhere", start=False)).result()
        await release(await Run.open(repository, active.id))
        await ended(agent, runs[-1])
    assert sent(agent) == ["hold", "re hold", "a", "re a", "b"]


async def test_a_queued_run_can_be_steered_canceled_and_retried(repository):
    async with chat_agent(repository=repository) as agent:
        active = await say(agent, "hold")
        a, b, c = [await send(agent, it, "queue") for it in "abc"]
        await c.steer("c2")
        for run in a, await Run.open(repository, b.id):
            await run.cancel()
            assert (await run.wait()).status == "canceled"
        assert await shown(agent) == ["hold", "c", "c2"]
        retry = await agent.retry(a.id)
        await release(active)
        await retry.result()
        assert sent(agent) == ["hold", "re hold", "c", "c2", "re c2", "a"]
        assert await shown(agent) == [*sent(agent), "re a"]


async def test_an_interrupt_leaves_queued_runs_their_places():
    async with chat_agent() as agent:
        await say(agent, "hold")
        await send(agent, "a", "queue")
        await say(agent, "b", if_busy="interrupt")
    assert sent(agent) == ["hold", "a", "re a", "b"]


async def test_time_in_the_queue_does_not_count_toward_the_deadline(clock):
    async with chat_agent() as agent:
        active = await say(agent, "hold")
        run = await send(agent, "a", "queue", budgets=Budgets(None, deadline_s=60))
        await until(lambda: [it.get_name() for it in other_tasks()] == ["purra queue"])
        clock.skip(3600)
        await release(active)
        assert (await run.result()).output == "re a"


async def test_a_queue_has_a_limit(repository):
    async with chat_agent(repository=repository, limits=Limits(queued_runs=2)) as agent:
        await say(agent, "hold")
        sending = (send(agent, it, "queue", run_id=it, start=False) for it in "abcd")
        outcomes = await asyncio.gather(*sending, return_exceptions=True)
        assert [it.code for it in outcomes if not isinstance(it, Run)] == ["limit_exceeded"] * 2
        run = next(it for it in outcomes if isinstance(it, Run))
        assert (await send(agent, run.id, "queue", run_id=run.id, start=False)).id == run.id
        await run.cancel()
        await send(agent, "e", "queue")
