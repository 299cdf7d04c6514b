"""Undos by other code than made the write, or than began the undo."""

import shutil
from pathlib import Path

import pytest

from purra import Hooks, Later, Run, SqliteRepository, Undone, tool
from purra.testing import ScriptedModel
from tests.stored import states
from tests.support import agent_of, first, journal, working
from tests.undo.hotel import call_ids, code_of, ended, output


def booker(canceled, default=1, policy="write"):
    def undo(ctx, result, room, nights):
        canceled.append((room, nights))
        return Later() if room == "later" else None

    @tool(policy=policy, undo=undo)
    def book(room: str, nights: int | tuple[int, ...] = default):
        return "booked"

    return book


async def test_a_tool_that_has_gained_an_undo(hotel):
    async with hotel.agent(*hotel.tools(undo=None)) as old:
        run = await ended(old.submit("a clerk:b"))
    async with old.replace(tools=hotel.tools(), model=ScriptedModel([], model="new")) as new:
        await output(new.undo(run.id))
    assert hotel.canceled == ["b", "a"]


async def test_an_undo_that_kept_everything_can_be_deleted_and_made_again(hotel):
    async with hotel.agent(hotel.tool(undo=None)) as old:
        run = await ended(old.submit("a"))
        undo = await ended(old.undo(run.id))
    async with old.replace(tools=[hotel.tool()]) as new:
        assert await output(new.undo(run.id)) == Undone([], await call_ids(run))
        await new.repository.delete(undo.id)
        assert await output(new.undo(run.id)) == Undone(await call_ids(run), [])


async def test_an_agent_that_cannot_undo_it_all_undoes_nothing(hotel):
    hooks = Hooks(on_result=lambda *_: None)
    async with hotel.agent(hooks=hooks) as old:
        run = await ended(old.submit("clerk:a b"))
    for changes in (
        {"tools": []},
        {"tools": hotel.tools(undo=None)},
        {"tools": [hotel.tool()]},
        {"tools": [hotel.tool(), hotel.tool("clerk")]},
        {"name": "other"},
        {"response_presentation": "none"},
        {"hooks": None},
    ):
        async with old.replace(**changes, on_change="adopt") as new:
            assert await code_of(new.undo(run.id)) == "config_mismatch", changes
    assert (hotel.canceled, len(await old.repository.list_runs())) == ([], 1)


async def test_a_tool_with_no_undo_may_be_gone(hotel, agent):
    run = await ended(agent.submit("a clerk:mail:a"))
    async with agent.replace(tools=[hotel.tool()]) as new:
        assert len((await output(new.undo(run.id))).kept) == 1


async def test_a_new_parameter_is_no_change_but_a_new_default_is(hotel):
    canceled = []
    async with hotel.agent(hotel.tool()) as oldest:
        before = await ended(oldest.submit("a"))
    async with oldest.replace(tools=[booker(canceled)]) as old:
        await output(old.undo(before.id))
        run = await ended(old.submit("b"))
    async with old.replace(tools=[booker(canceled, default=2)], on_change="adopt") as new:
        assert await code_of(new.undo(run.id)) == "config_mismatch"
    assert canceled == [("a", 1)]


async def left_half_way(agent, message):
    """An undo that can go on, and has no driver."""
    async with agent:
        undo = await agent.undo((await ended(agent.submit(message))).id)
        [item] = (await undo.wait()).pending
    undo = await Run.open(agent.repository, undo.id)
    await undo.resolve(item.call_id, "canceled")
    return undo


async def test_an_old_worker_leaves_an_undo_to_a_new_one(hotel, repository):
    hotel.faults["cancel", "b"] = [Later()]
    new = hotel.agent(repository=repository)
    undo = await left_half_way(new, "clerk:a b")
    async with new.replace(tools=hotel.tools(undo=None)) as old, working(old):
        await first(undo, "run.blocked")
        assert "with an undo" in (await undo.snapshot()).blocked
        assert [it.run_id for it in await old.stranded()] == [undo.id]
        await (await old.submit("c", start=False)).result()
        async with new, working(new):
            await undo.result()
    assert hotel.canceled == ["b", "a"]


@pytest.mark.parametrize("default", [(1, 2), ((1,), (2,))], ids=["shown", "hidden"])
async def test_no_adoption_changes_a_default_under_an_undo(hotel, default):
    canceled = []
    old = hotel.agent(booker(canceled, default[0]))
    undo = await left_half_way(old, "a later")
    async with old.replace(tools=[booker(canceled, default[1])], on_change="adopt") as new:
        assert await code_of(new.resume(undo.id)) == "config_mismatch"
    async with old:
        await output(old.resume(undo.id))
    assert canceled == [("later", default[0]), ("a", default[0])]


@pytest.mark.parametrize("message", ["a b", "a clerk:porter:c,b", "clerk:a b"])
async def test_an_undo_is_adopted_half_way(hotel, message):
    hotel.faults["cancel", "b"] = [Later()]
    old = hotel.agent()
    undo = await left_half_way(old, message)
    changes = {"model": ScriptedModel([], model="new"), "tools": hotel.tools(policy="confirm")}
    async with old.replace(**changes) as unwilling:
        assert await code_of(unwilling.resume(undo.id)) == "config_mismatch"
    async with old.replace(**changes, on_change="adopt") as new:
        await output(new.resume(undo.id))
    assert hotel.cancellations == hotel.bookings[::-1]
    assert "run.reconfigured" in [it.kind for it in await journal(undo)]


async def test_an_adopter_that_lacks_the_working_sub_agent_goes_on_in_a_retry(hotel):
    hotel.faults["cancel", "b"] = [Later()]
    old = hotel.agent()
    undo = await left_half_way(old, "a clerk:b")
    async with old.replace(tools=[hotel.tool()], on_change="adopt") as new:
        assert await code_of(output(new.resume(undo.id))) == "undo_failed"
        await output(new.retry(undo.id))
    assert hotel.canceled == ["b", "a"]


async def test_a_stranded_undo_can_be_canceled_and_retried(hotel):
    hotel.faults["cancel", "b"] = [Later()]
    old = hotel.agent()
    undo = await left_half_way(old, "a b")
    await undo.cancel()
    await undo.wait()
    async with old.replace(model=ScriptedModel([], model="new")) as new:
        await output(new.retry(undo.id))
    assert hotel.canceled == ["b", "a"]


@pytest.mark.parametrize("run_id", ["failed, paid", "canceled, paid"])
async def test_a_run_stored_by_release_0_1(tmp_path, run_id):
    refunded = []

    @tool(policy="write", undo=lambda ctx, result, **rest: refunded.append((result, rest)))
    def pay(order: str, note: str = "") -> str:
        raise AssertionError

    path = shutil.copy(Path(states.__file__).with_name("states-0.1.db"), tmp_path)
    async with (
        SqliteRepository(path) as repository,
        agent_of([], pay, name="desk", repository=repository) as agent,
    ):
        await output(agent.undo(run_id))
        assert await code_of(agent.retry(run_id)) == "already_undone"
    assert refunded == [("paid", {"order": run_id, "note": ""})]
