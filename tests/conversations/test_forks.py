"""`Agent.fork`: what it does to a conversation, and when it is refused."""

import asyncio

import pytest

from purra import Budgets, Happened, Hooks, PurraError, Run, Session
from purra.process import clock as run_clock
from purra.testing import call
from tests.conversations.chat import (
    Bot,
    at_rest,
    chat_agent,
    fail,
    refused,
    release,
    say,
    sent,
    shown,
)
from tests.conversations.crashing import crashed
from tests.durability.bank import Bank, look
from tests.support import last_work_request


def turns(texts):
    return [text for it in texts for text in (it, f"re {it}")]


async def check_goes_on_from(agent, texts, session="s"):
    assert await shown(agent, session) == turns(texts)
    await say(agent, "next", session)
    assert sent(agent) == [*turns(texts), "next"]


@pytest.mark.parametrize(
    ("place", "input", "left"), [(2, None, "abc"), (2, "x", "abx"), (1, None, "ab"), (0, "x", "x")]
)
async def test_it_rewinds_its_session_and_the_old_runs_stay(repository, place, input, left):
    async with chat_agent(repository=repository) as agent:
        runs = [await say(agent, it) for it in "abc"]
        state = await (await agent.fork(runs[place].id, input=input)).wait()
        assert (state.origin, state.session, sent(agent)) == (runs[place].id, "s", turns(left)[:-1])
        await check_goes_on_from(agent, left)
        for run, text in zip(runs, "abc", strict=True):
            assert (await (await Run.open(repository, run.id)).result()).output == f"re {text}"


async def test_a_branch_leaves_its_source_as_it_is(either_repository):
    async with chat_agent(repository=either_repository) as agent:
        _, b, _ = [await say(agent, it) for it in "abc"]
        branch = await at_rest(agent.fork(b.id, input="x", session="t"))
        await at_rest(agent.fork(branch.id, input="y", session="u"))
        await at_rest(agent.fork(branch.id, input="z"))
        for session, texts in ("s", "abc"), ("t", "az"), ("u", "ay"):
            await check_goes_on_from(agent, texts, session)


async def test_a_fork_of_an_abandoned_run_brings_its_past_back(either_repository):
    async with chat_agent(repository=either_repository) as agent:
        a, _, c = [await say(agent, it) for it in "abc"]
        edit = await at_rest(agent.fork(a.id, input="x"))
        await at_rest(agent.fork(c.id, session="s"))
        await check_goes_on_from(agent, "abc")
        await at_rest(agent.fork(edit.id))
        await check_goes_on_from(agent, "x")


@pytest.mark.parametrize("session", [None, "t"])
async def test_a_run_with_no_session_can_be_forked(session):
    async with chat_agent() as agent:
        origin = await say(agent, "a", None)
        state = await (await agent.fork(origin.id, session=session)).wait()
    assert (state.session, state.final_output, sent(agent)) == (session, "re a", ["a"])


@pytest.mark.parametrize(("input", "asked"), [(None, ["hold", "b"]), ("x", ["x"])])
async def test_steered_messages_are_asked_again_unless_it_is_an_edit(input, asked):
    async with chat_agent() as agent:
        await (run := await say(agent, "hold")).steer("b")
        await release(run)
        await run.result()
        await at_rest(agent.fork(run.id, input=input))
    assert sent(agent) == asked


async def test_it_starts_from_the_compaction_that_its_origin_started_from():
    async with chat_agent(model=Bot(context_window=2000)) as agent:
        runs, requests = [], []
        for number in range(8):
            runs.append(await say(agent, f"Story {number}. " * 60))
            requests.append(sent(agent))
        for place in 7, 1, 6:
            await at_rest(agent.fork(runs[place].id))
            assert sent(agent) == requests[place]
    assert "A summary." in requests[7][0]


async def test_it_has_its_origins_options_and_whole_budget_unless_given_one():
    async with chat_agent(look) as agent:
        options = {"allowed_tools": ["look"], "max_generation_tokens": 7}
        origin = await say(agent, "a", budgets=Budgets(None, max_model_calls=1), **options)
        assert (await (await agent.fork(origin.id)).wait()).status == "completed"
        request = last_work_request(agent)
        assert ([it.name for it in request.tools], request.max_generation_tokens) == (["look"], 7)
        poor = await agent.fork(origin.id, budgets=Budgets(None, max_model_calls=0))
        assert (await poor.wait()).error.code == "budget_exceeded"


async def test_another_model_with_other_tools_may_answer():
    async with chat_agent(look) as agent:
        origin = await say(agent, "a", allowed_tools=["look"])
    async with agent.replace(model=Bot(model="better"), tools=[]) as better:
        assert (await (await better.fork(origin.id)).result()).output == "re a"


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"response_presentation": "none"}, {"hooks": None}]
)
async def test_another_agent_or_one_without_its_guard_may_not(change):
    async with chat_agent(hooks=Hooks(review=lambda *_: None)) as agent:
        origin = await say(agent, "a")
        async with agent.replace(**change) as other, refused("config_mismatch", agent.repository):
            await other.fork(origin.id, session="t")


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("unknown_run", {"run_id": "nothing"}),
        ("session_conflict", {"session": "used"}),
        *(("invalid_argument", {name: it}) for name in ("input", "session") for it in ("", 7)),
        ("invalid_argument", {"budgets": 7}),
    ],
)
async def test_a_bad_request_changes_nothing(code, options):
    async with chat_agent() as agent:
        await say(agent, "b", "used")
        origin = await say(agent, "a")
        async with refused(code, agent.repository):
            await agent.fork(**{"run_id": origin.id} | options)


@pytest.mark.parametrize("session", [None, "t"])
@pytest.mark.parametrize("busy", ["itself", "a later run", "a queued run", "its branch"])
async def test_it_waits_for_no_active_run(repository, busy, session):
    async with chat_agent(repository=repository) as agent:
        origin = await say(agent, "hold" if busy in ("itself", "a queued run") else "a")
        if busy == "a later run":
            await say(agent, "hold")
        elif busy == "a queued run":
            await agent.submit("b", session="s", if_busy="queue", start=False)
            await origin.cancel()
        elif busy == "its branch":
            await at_rest(agent.fork(origin.id, input="hold", session="u"))
        async with refused("session_busy", repository):
            await agent.fork(origin.id, session=session)


async def test_with_no_session_that_is_run_active():
    async with chat_agent() as agent:
        origin = await say(agent, "a", None)
        fork = await at_rest(agent.fork(origin.id, input="hold"))
        for run in origin, fork:
            async with refused("run_active", agent.repository):
                await agent.fork(run.id)


@pytest.mark.parametrize("place", [0, 1])
async def test_an_uncertain_write_of_any_abandoned_run_must_first_be_settled(place):
    bank = Bank()
    bank.faults.append("after")
    async with chat_agent(bank.tool(), model=Bot({"pay": [call("pay", order="A")]})) as agent:
        runs = [await say(agent, "a"), await say(agent, "pay")]
        await runs[1].cancel()
        async with refused("outcome_uncertain", agent.repository):
            await agent.fork(runs[place].id)
        await runs[1].reconcile((await runs[1].snapshot()).pending[0].call_id, Happened("by hand"))
        result = await (await agent.fork(runs[place].id, input="pay")).result()
    assert (result.messages[2].text, bank.paid) == ("by hand", ["A"])


async def test_a_forked_run_cannot_be_retried_but_its_fork_can():
    async with chat_agent() as agent:
        await say(agent, "a")
        origin = await fail(agent, "b")
        agent.model.is_down = True
        fork = await at_rest(agent.fork(origin.id, input="x"))
        agent.model.is_down = False
        async with refused("already_forked", agent.repository):
            await agent.retry(origin.id)
        assert (await (await agent.retry(fork.id)).wait()).origin == fork.id
        await check_goes_on_from(agent, "ax")


async def test_a_fork_that_races_a_new_message_hides_no_turn_that_it_did_not_see(repository):
    async with chat_agent(repository=repository) as agent:
        origin = await say(agent, "a")
        racing = at_rest(agent.fork(origin.id, input="x")), say(agent, "b", if_busy="queue")
        await asyncio.gather(*racing, return_exceptions=True)
        texts = "".join((await shown(agent))[::2])
        assert texts in ("xb", "ab", "x")
        await check_goes_on_from(agent, texts)


async def test_a_branch_that_loses_a_race_can_be_deleted_and_made_again():
    async with chat_agent() as agent:
        await say(agent, "a")
        origin = await say(agent, "b")
        await crashed(agent, 1, "after", lambda it: it.fork(origin.id, session="t"))
        [loser] = await agent.repository.list_runs(session="t")
        await at_rest(agent.fork(origin.id))
        assert (await (await agent.resume(loser.run_id)).wait()).error.code == "already_forked"
        async with refused("already_forked", agent.repository):
            await agent.fork(loser.run_id)
        await Session(agent.repository, "t").delete()
        await at_rest(agent.fork(origin.id, session="t"))
        await check_goes_on_from(agent, "ab", "t")


@pytest.mark.parametrize("through", ["steer", "submit"])
async def test_a_message_does_not_join_a_fork_that_has_lost_its_race(through):
    async with chat_agent() as agent:
        origin = await say(agent, "a")
        await crashed(agent, 1, "after", lambda it: it.fork(origin.id, session="t"))
        [loser] = await agent.repository.list_runs(session="t")
        await at_rest(agent.fork(origin.id))
        if through == "steer":
            with pytest.raises(PurraError) as caught:
                await (await Run.open(agent.repository, loser.run_id)).steer("b")
            assert caught.value.code == "run_ended"
        else:
            await say(agent, "b", "t", if_busy="steer")
            assert await shown(agent, "t") == turns("b")


async def test_deleting_a_fork_brings_back_what_it_rewound(repository):
    async with chat_agent(repository=repository) as agent:
        a, _ = [await say(agent, it) for it in "ab"]
        fork = await at_rest(agent.fork(a.id, input="x"))
        await say(agent, "c")
        await repository.delete(fork.id)
        await check_goes_on_from(agent, "abc")


@pytest.mark.parametrize(("place", "left"), [(0, "xdefgh"), (1, "axdefgh"), (2, "axdefgh")])
async def test_deleting_a_run_from_before_a_fork_takes_out_only_that_run(repository, place, left):
    async with chat_agent(repository=repository) as agent:
        runs = [await say(agent, it) for it in "abc"]
        await at_rest(agent.fork(runs[1].id, input="x"))
        for text in "defgh":
            await say(agent, text)
        await repository.delete(runs[place].id)
        await check_goes_on_from(agent, left)


@pytest.mark.parametrize("ahead_s", [-3600, 3600])
async def test_a_fork_rewinds_past_a_deleted_run_whatever_the_stores_clock_says(
    repository, monkeypatch, ahead_s
):
    monkeypatch.setattr(run_clock, "ahead_s", ahead_s)
    async with chat_agent(repository=repository) as agent:
        _, b, _ = [await say(agent, it) for it in "abc"]
        fork = await at_rest(agent.fork(b.id, input="x"))
        await at_rest(agent.fork(fork.id, input="y"))
        await repository.delete(b.id)
        await check_goes_on_from(agent, "ay")


@pytest.mark.parametrize("again", ["retry", "fork"])
async def test_a_deleted_run_is_not_sent_when_a_fork_is_asked_again(repository, again):
    async with chat_agent(repository=repository) as agent:
        secret, b = [await say(agent, it) for it in ("secret", "b")]
        agent.model.is_down = True
        fork = await at_rest(agent.fork(b.id))
        agent.model.is_down = False
        await repository.delete(secret.id)
        await at_rest(getattr(agent, again)(fork.id))
        assert sent(agent) == ["b"]
        await check_goes_on_from(agent, "b")
