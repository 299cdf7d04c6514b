"""`submit(labels=)`: finding Runs, and what they wait for, by a few short strings."""

import pytest

from purra import Hooks
from tests.conversations.chat import at_rest, chat_agent, fail, refused, say
from tests.support import agent_of

ACME = {"tenant": "acme", "plan": "pro"}


async def ids(repository, **filters):
    return [it.run_id for it in await repository.list_runs(**filters)]


async def test_runs_and_pending_items_are_found_by_all_of_the_labels(repository):
    odd = {'"$.é%': "' OR 1=1 --\\"}
    given = {"a": ACME, "b": {"tenant": "acme"}, "c": {"tenant": "bolt"}, "d": None, "e": odd}
    async with chat_agent(repository=repository) as agent:
        for id, labels in given.items():
            run = await say(agent, "hold", None, run_id=id, labels=labels)
            assert (await run.snapshot()).labels == (labels or {})
    searches = [({"tenant": "acme"}, "ab"), (ACME, "a"), ({}, "abcde"), (odd, "e")]
    for labels, found in [*searches, ({"tenant": "acm"}, ""), ({"plan": "acme"}, "")]:
        assert await ids(repository, labels=labels) == list(found[::-1])
        items = await repository.pending(labels=labels)
        assert [(it.run_id, it.labels) for it in items] == [(id, given[id] or {}) for id in found]
    [item] = await repository.pending(labels={"tenant": "acme"}, limit=1)
    [next_item] = await repository.pending(labels={"tenant": "acme"}, after=item)
    assert (item.run_id, next_item.run_id) == ("a", "b")


async def test_a_listing_has_the_labels_error_and_usage_and_goes_by_time(repository):
    async with chat_agent(repository=repository) as agent:
        await say(agent, "a", labels=ACME)
        run = await fail(agent, "b", labels=ACME)
    new, old = await repository.list_runs()
    assert (new.labels, new.error_code, old.error_code) == (ACME, "authentication_failed", None)
    assert new.usage == (await run.snapshot()).usage
    assert await ids(repository, labels=ACME, since=new.created_at) == [run.id]


async def test_retries_forks_and_branches_keep_them(repository):
    async with chat_agent(repository=repository) as agent:
        runs = [await fail(agent, "a", labels=ACME, scope={"id": 7})]
        runs.append(await at_rest(agent.retry(runs[-1].id)))
        runs.append(await at_rest(agent.fork(runs[-1].id, input="b")))
        runs.append(await at_rest(agent.fork(runs[-1].id, session="t")))
        for run in runs:
            assert ((state := await run.snapshot()).labels, state.scope) == (ACME, {"id": 7})
    assert await ids(repository, labels=ACME) == [it.id for it in reversed(runs)]


async def test_hooks_see_them_and_the_model_does_not():
    seen = []
    async with chat_agent(hooks=Hooks(setup=lambda ctx: seen.append(ctx.labels))) as agent:
        await say(agent, "a", labels=ACME)
        await agent.invoke("a", labels=ACME)
    assert seen == [ACME, ACME] and "acme" not in str(agent.model.requests)


async def test_the_most_that_is_allowed_is_stored(repository):
    labels = {f"{n:é<64}": "語" * 200 for n in range(16)}
    async with chat_agent(repository=repository) as agent:
        await say(agent, "a", labels=labels)
    assert [it.labels for it in await repository.list_runs(labels=labels)] == [labels]


@pytest.mark.parametrize(
    ("code", "labels"),
    [
        ("limit_exceeded", {str(n): "x" for n in range(17)}),
        ("limit_exceeded", {"n" * 65: "x"}),
        ("limit_exceeded", {"n": "x" * 201}),
        *(("invalid_argument", {"n": it}) for it in (1, None, "", "a\n", "\0", "\ud800")),
        *(("invalid_argument", it) for it in ({1: "x"}, {"": "x"}, "n=x", [("n", "x")])),
    ],
)
async def test_bad_labels_store_nothing(code, labels):
    async with chat_agent() as agent, refused(code, agent.repository):
        await agent.submit("a", labels=labels)


async def test_a_run_id_cannot_be_claimed_under_other_labels():
    async with chat_agent() as agent:
        await say(agent, "a", run_id="r", labels=ACME)
        await say(agent, "a", run_id="r", labels=dict(reversed(ACME.items())))
        async with refused("run_conflict", agent.repository):
            await agent.submit("a", session="s", run_id="r", labels={"tenant": "bolt"})


async def test_listed_runs_can_be_put_in_a_set():
    async with agent_of(lambda _: "Hi.") as agent:
        for labels in {"tenant": "a"}, None:
            await (await agent.submit("Hi", labels=labels)).result()
        listed = await agent.repository.list_runs()
        assert len({*listed, *await agent.repository.list_runs()}) == 2
