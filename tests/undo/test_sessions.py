"""What an undo does to its session, and what the model is told."""

import pytest

from purra import Budgets, Later, Message, ModelError, Session
from purra.core.values import prompts, tokens
from purra.core.values.write_list import WriteList
from tests.repositories.plain import PlainRepository
from tests.support import agent_of, check_history, last_work_request
from tests.undo.hotel import code_of, ended, output, told

A, B = (
    f'Undone: book {{"room":"{room}"}} -> {{"room":"{room}","number":{number}}}'
    for room, number in (("a", 1), ("b", 2))
)


def say(agent, message=".", **options):
    return ended(agent.submit(message, session="s", **options))


def texts(agent):
    return [it.text for it in last_work_request(agent).messages]


async def test_the_next_turn_is_told_but_the_chat_page_is_not(hotel, either_repository):
    async with hotel.agent(repository=either_repository) as agent:
        run, session = await say(agent, "a mail:a clerk:b"), Session(either_repository, "s")
        before = await session.messages(private=True)
        await output(agent.undo(run.id))
        assert await session.messages(private=True) == before
        await say(agent)
        assert told(agent) == [B, A]
        check_history(last_work_request(agent).messages)
        await session.delete()
        assert await either_repository.list_runs() == []


async def test_each_retry_tells_only_what_it_undid(hotel, agent):
    hotel.faults["cancel", "b"], hotel.faults["cancel", "a"] = ["refuse"], ["refuse"]
    undo = await ended(agent.undo((await say(agent, "a b")).id))
    for expected in [], [B], [B, A]:
        await say(agent)
        assert told(agent) == expected
        if A not in expected:
            undo = await ended(agent.retry(undo.id))


@pytest.mark.parametrize(("fault", "expected"), [("before", []), ("after", [A])])
async def test_an_undo_in_doubt_is_told_as_such(hotel, agent, fault, expected):
    hotel.faults["cancel", "a"] = [fault]
    undo = await agent.undo((await say(agent, "a")).id)
    [item] = (await undo.wait()).pending
    await undo.cancel()
    await undo.wait()
    await say(agent)
    assert told(agent) == [A.replace("Undone", "Perhaps undone")]
    await hotel.operate(undo, item)
    await say(agent)
    assert told(agent) == expected


async def test_an_undo_with_nothing_to_undo_adds_no_turn(agent):
    await output(agent.undo((await say(agent, "mail:a")).id))
    await say(agent)
    assert len(texts(agent)) == 5


async def test_an_active_or_queued_run_keeps_it_out(hotel, agent):
    hotel.faults["book", "b"] = [Later()]
    run, active = await say(agent, "a"), await say(agent, "b")
    queued = await agent.submit(".", session="s", if_busy="queue", start=False)
    assert await code_of(agent.undo(run.id)) == "session_busy"
    await hotel.finish(active)
    assert await code_of(agent.undo(run.id)) == "session_busy"
    await ended(agent.resume(queued.id))
    await output(agent.undo(run.id))
    assert hotel.canceled == ["a"]


@pytest.mark.parametrize("if_busy", ["queue", "steer", "interrupt"])
async def test_a_message_waits_behind_an_undo(hotel, repository, if_busy):
    hotel.faults["cancel", "b"] = [Later()]
    async with hotel.agent(repository=repository) as agent:
        undo = await ended(agent.undo((await say(agent, "a b")).id))
        assert await code_of(say(agent)) == "session_busy"
        assert await code_of(Session(repository, "s").delete()) == "run_active"
        for _ in range(2):
            next_turn = await agent.submit(".", session="s", if_busy=if_busy, run_id="next")
        assert (await (await hotel.finish(undo)).snapshot()).status == "completed"
        await next_turn.result()
        assert told(agent) == [B, A]


@pytest.mark.parametrize("if_busy", ["steer", "interrupt"])
async def test_with_no_queues_that_message_is_refused(hotel, if_busy):
    hotel.faults["cancel", "a"] = [Later()]
    async with hotel.agent(repository=PlainRepository()) as agent:
        undo = await ended(agent.undo((await say(agent, "a")).id))
        assert await code_of(say(agent, if_busy=if_busy)) == "session_busy"
        assert (await undo.snapshot()).status == "waiting"


@pytest.mark.parametrize("words", [200, 280, 300, 400])
async def test_the_note_survives_a_compaction_wherever_that_cuts(hotel, words):
    async with hotel.agent(hotel.tool(), context_window=2000) as agent:
        run = await say(agent, "a b")
        await say(agent, "." + " long" * 950)
        await output(agent.undo(run.id))
        for _ in range(8):
            await say(agent, "." + " more" * words)
            assert told(agent) == [B, A]
        assert "Summary." in texts(agent)[0]


async def test_the_note_of_a_large_undo_leaves_room_for_the_conversation(hotel):
    async with hotel.agent(context_window=2000) as agent:
        budgets = Budgets(None, max_model_calls=None)
        run = await say(agent, "clerk:" + ",".join(["a"] * 150), budgets=budgets)
        await output(agent.undo(run.id))
        await output(agent.submit(".", session="s"))
        assert tokens.of_messages(last_work_request(agent).messages) < 2000
        assert "earlier calls to an undo" in texts(agent)[0]


@pytest.mark.parametrize("window", [None, 2000])
async def test_the_note_survives_a_rebuild_after_a_deletion(hotel, window):
    async with hotel.agent(hotel.tool(), context_window=window) as agent:
        run, private = await say(agent, "a"), await say(agent, ". A secret.")
        await output(agent.undo(run.id))
        for _ in range(6):
            await say(agent, "." + " more" * 400)
        await agent.repository.delete(private.id)
        await say(agent)
        assert (told(agent), "secret" in str(texts(agent))) == ([A], False)


@pytest.mark.parametrize("undone", [0, 1])
@pytest.mark.parametrize("forked", [0, 1])
async def test_regenerating_the_undone_turn_drops_the_note(agent, undone, forked):
    runs = [run := await say(agent, "a"), await ended(agent.fork(run.id))]
    await output(agent.undo(runs[undone].id))
    await output(agent.fork(runs[forked].id))
    await say(agent)
    assert told(agent) == []


@pytest.mark.parametrize("session", ["s", "branch"])
async def test_a_fork_of_a_later_turn_keeps_the_note(agent, session):
    run, later = await say(agent, "a"), await say(agent)
    await output(agent.undo(run.id))
    fork = await ended(agent.fork(later.id, session=session))
    assert told(agent) == [A]
    await output(agent.fork(fork.id))
    assert told(agent) == [A]
    await output(agent.submit(".", session=session))
    assert told(agent) == [A]


@pytest.mark.parametrize("then", ["submit", "fork"])
async def test_a_note_that_a_fork_has_kept_survives_a_rebuild(agent, then):
    private, run, later = await say(agent, ". A secret."), await say(agent, "a"), await say(agent)
    await output(agent.undo(run.id))
    fork = await ended(agent.fork(later.id))
    await agent.repository.delete(private.id)
    await (say(agent) if then == "submit" else output(agent.fork(fork.id)))
    assert (told(agent), "secret" in str(texts(agent))) == ([A], False)


async def test_undoing_an_abandoned_run_tells_the_fork_that_borrowed_from_it(agent):
    run = await say(agent, "a")
    await output(agent.fork(run.id))
    await output(agent.undo(run.id))
    await say(agent)
    assert told(agent) == [A]


async def test_a_fork_keeps_the_note_about_a_write_that_an_earlier_fork_borrowed(agent):
    run = await say(agent, "a")
    await output(agent.fork(run.id))
    later = await say(agent)
    await output(agent.undo(run.id))
    await output(agent.fork(later.id))
    assert told(agent) == [A]


async def test_going_back_to_an_abandoned_turn_keeps_the_note_about_the_turn_before(agent):
    run, later = await say(agent, "a"), await say(agent)
    await output(agent.undo((await ended(agent.fork(run.id))).id))
    await output(agent.fork(later.id))
    assert told(agent) == [A]


@pytest.mark.parametrize("is_forked", [False, True])
async def test_deleting_an_undo_takes_its_note_away(agent, is_forked):
    run, later = await say(agent, "a"), await say(agent)
    undo = await ended(agent.undo(run.id))
    if is_forked:
        await output(agent.fork(later.id))
    await agent.repository.delete(undo.id)
    await say(agent)
    assert told(agent) == []


async def test_content_that_the_provider_refuses_is_still_left_out_after_an_undo(hotel):
    reply = hotel.reply

    def refusing(request):
        calls = (it for message in request.messages for it in message.tool_calls)
        is_bad = any("bad" in it.arguments for it in calls)
        return ModelError("invalid_request", "No.") if is_bad else reply(request)

    hotel.reply = refusing
    async with hotel.agent() as agent:
        await output(agent.undo((await say(agent, "bad")).id))
        await say(agent)
        await output(agent.submit(".", session="s"))


def test_a_user_who_types_the_note_has_undone_nothing():
    note = prompts.undo_turn(["Undone: refund {} -> ok"])[0]
    for message, count in (note, 1), (Message("user", note.text), 0):
        (write_list := WriteList()).note([message], agent_of([])._runtime.spec)
        assert len(write_list.recent) == count
