"""A crash at each commit of an undo: no write is undone twice, out of order, or if never made."""

import pytest

from purra import Hooks, Later, PurraError, Session, Setup, Sleep, Undone
from purra.testing import crash_points
from tests.conversations.crashing import crashed
from tests.repositories.plain import PlainRepository
from tests.support import journal
from tests.undo.hotel import Booking, ended, output, told


async def crashes(hotel, agent, message, *, before_each=lambda: None, **options):
    """Each crash, once it is known that its undo took back every booking, once and in order."""
    options, count = {"decide": hotel.operate} | options, 0
    before_each()
    async for crash in crash_points(agent, message, undo=True, **options):
        assert crash.snapshot.status == "completed", crash
        assert hotel.cancellations == hotel.bookings[::-1] != [], crash
        assert len(crash.snapshot.final_output.undone) == len(hotel.bookings), crash
        yield crash
        count += 1
        hotel.clear()
        before_each()
    assert count > 8


async def test_nested_sub_agents_in_a_session(hotel, repository):
    agent = hotel.agent(repository=repository)
    async for crash in crashes(hotel, agent, "a clerk:porter:b,c mail:a", session="s"):
        assert hotel.canceled == ["c", "b", "a"]
        async with agent.replace() as later:
            await output(later.submit(".", session=crash.snapshot.session))
        assert len(told(agent)) == 3
        await Session(repository, crash.snapshot.session).delete()


async def test_a_plain_undo_of_a_run_that_failed(hotel, repository):
    agent = hotel.agent(hotel.tool(undo=hotel.cancel_on_a_thread), repository=repository)
    async for _ in crashes(hotel, agent, "a+b fail"):
        assert hotel.canceled == ["b", "a"]


@pytest.mark.parametrize("is_plain", [False, True])
async def test_an_idempotent_undo_needs_no_host(hotel, repository, is_plain):
    keys = []

    def cancel(ctx, result, room):
        if ctx.idempotency_key not in keys:
            hotel.cancellations.append(result)
        keys.append(ctx.idempotency_key)

    async def cancel_async(ctx, result, room):
        cancel(ctx, result, room)

    book = hotel.tool(undo=cancel if is_plain else cancel_async, idempotent=True)
    agent = hotel.agent(book, repository=repository)
    async for _ in crashes(hotel, agent, "a b", decide=lambda *_: pytest.fail("It waited.")):
        pass
    assert len(keys) > len(set(keys))


async def test_parallel_sub_agents_on_a_users_own_store(hotel):
    agent = hotel.agent(repository=PlainRepository())
    async for _ in crashes(hotel, agent, "clerk:a,b+porter:c,d+e"):
        assert sorted(hotel.canceled) == list("abcde")


async def test_only_the_writes_that_happened_are_undone(hotel):
    def before_each():
        hotel.faults["book", "refused"] = ["refuse"]
        hotel.faults["book", "lost"] = ["before", "refuse"]
        hotel.faults["book", "found"] = ["after"]

    async def decide(run, item):
        if item.kind == "approval" and item.arguments["room"] == "rejected":
            await run.reject(item.call_id)
        elif item.kind == "approval":
            await run.approve(item.call_id, arguments={"room": "amended"})
        else:
            await hotel.operate(run, item)

    tools = hotel.tool(dedupe=lambda room: room), hotel.tool("ask", policy="confirm")
    agent = hotel.agent(*tools)
    message = "twice+refused+twice+lost+found+ask:rejected+ask:asked+nonesuch:a"
    async for _ in crashes(hotel, agent, message, before_each=before_each, decide=decide):
        assert hotel.canceled == ["amended", "found", "twice"]


async def test_writes_and_undos_that_wait_on_the_world_with_every_hook(hotel):
    notified = set()

    def before_each():
        hotel.faults["book", "a"], hotel.faults["cancel", "a"] = [Later()], [Sleep(3600)]
        hotel.faults["book", "b"] = [Sleep(3600, Booking("b", 2))]
        hotel.faults["cancel", "b"] = [Later()]

    hooks = Hooks(
        setup=lambda ctx: Setup(deps="desk"),
        on_input=lambda ctx, messages: None,
        review=lambda ctx, tool, arguments: None,
        on_result=lambda ctx, tool, content: None,
        on_output=lambda ctx, output: None,
        on_pending=lambda ctx, item: notified.add((item.run_id, item.kind)),
    )
    agent = hotel.agent(hooks=hooks)
    async for crash in crashes(hotel, agent, "a porter:b", before_each=before_each):
        assert {it.deps for it in hotel.contexts} == {"desk"}
        assert any(run_id.startswith(crash.run.id) for run_id, _ in notified)


async def test_an_undo_that_is_refused_undoes_nothing_earlier(hotel):
    hotel.faults["cancel", "b"] = ["refuse"] * 1000
    async for crash in crash_points(hotel.agent(), "a clerk:b c", undo=True, decide=hotel.operate):
        assert (crash.snapshot.error.code, hotel.canceled) == ("undo_failed", ["c"]), crash
        hotel.clear()


async def test_the_kit_crashes_the_creation_and_the_links(hotel, agent):
    found = [(it.commit, it.when, it.run) async for it in crashes(hotel, agent, "a")]
    *crashed_ones, (_, never, run) = found
    commits = len(await agent.repository.read(run.id, 0)) + 1  # one is in its target's journal
    expected = [(it, when) for it in range(1, commits + 1) for when in ("before", "after")]
    assert ([it[:2] for it in crashed_ones], never) == (expected, "never")
    assert "model.started" not in [it.kind for it in await journal(run)]


async def test_the_kit_with_nothing_to_undo(hotel):
    async for crash in crash_points(hotel.agent(), ".", undo=True):
        assert crash.snapshot.final_output == Undone([], [])


@pytest.mark.parametrize(("undo", "code"), [(True, "run_active"), ("yes", "invalid_argument")])
async def test_the_kit_refuses_what_it_cannot_undo(hotel, undo, code):
    agent = hotel.agent(hotel.tool(policy="confirm"))
    with pytest.raises(PurraError) as raised:
        await anext(crash_points(agent, "a", undo=undo, decide=lambda *_: None))
    assert raised.value.code == code


async def of_a_fork(hotel, agent):
    run = await ended(agent.submit("a b", session="s"))
    fork = await hotel.finish(await agent.fork(run.id, input="a b c"))
    return lambda it: it.undo(fork.id)


async def retried(hotel, agent):
    hotel.faults["cancel", "b"] = ["refuse"]
    run = await ended(agent.submit("a b c"))
    failed = await ended(agent.undo(run.id))
    return lambda it: it.retry(failed.id)


@pytest.mark.parametrize("prepare", [of_a_fork, retried])
@pytest.mark.parametrize("when", ["before", "after"])
async def test_an_undo_that_is_linked_to_two_runs(hotel, prepare, when):
    for commit in range(1, 100):
        async with hotel.agent() as agent:
            start = await prepare(hotel, agent)
            has_crashed = await crashed(agent, commit, when, start)
            undo = await hotel.finish(await start(agent))
            assert (len((await undo.result()).output.undone), hotel.canceled) == (3, list("cba"))
        if not has_crashed:
            break
        hotel.clear()
    assert commit > 6
