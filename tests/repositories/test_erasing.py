"""After a delete, the Run's text is nowhere in the store, though later Runs had copied it."""

import asyncio

import pytest

from purra import Message, ModelWorkPlanner, Session, tool
from purra.repositories import Summary, copies
from purra.testing import ScriptedModel, call
from purra.testing.repository_suite.steps import COMPLETED, journal, new_run, owned, start, store
from tests.conversations.chat import Gate, at_rest, chat_agent, say
from tests.repositories.traces import stored_bytes
from tests.support import hold_call

SECRET = "4111-1111"
PLAN = '{"steps": [{"id": "1", "goal": "Answer"}]}'
LONG = [*(Message(role, "word " * 650) for role in ("user", "assistant")), Message("user", "So?")]


class Shop:
    """Only the Run that is told "Pay" ever says the secret. A summary quotes what it is shown."""

    def __init__(self, repository, **options):
        self.paid, self.summarising = [], None

        async def refund(ctx, result, card):
            self.paid.remove(card)

        @tool(policy="confirm", undo=refund)
        async def pay(card: str) -> str:
            self.paid.append(card)
            return f"paid with {card}"

        self.model = ScriptedModel(self._reply, context_window=2000)
        self.agent = chat_agent(pay, model=self.model, repository=repository, **options)

    async def pay(self, session="s", **options):
        """The secret passes through the Run's input, a pending item, a write and its answer."""
        run = await say(self.agent, f"Pay {SECRET}", session, **options)
        await run.approve((await run.wait()).pending[0].call_id)
        await run.result()
        return run

    async def _reply(self, request):
        last = request.messages[-1]
        if request.purpose == "compaction":
            if self.summarising:
                await self.summarising()
            return f"They paid with {SECRET}." if SECRET in repr([*request.messages]) else "Talk."
        if request.purpose == "planning":
            return PLAN
        if last.role == "tool":
            return f"Done: {last.text}"
        return call("pay", card=SECRET) if last.text.startswith("Pay") else "Noted."


@pytest.fixture
async def shop(repository):
    shop = Shop(repository, planner_factory=ModelWorkPlanner)
    async with shop.agent:
        yield shop


@pytest.fixture
def has(repository, location):
    async def has(text=SECRET):
        return text.encode() in await stored_bytes(repository, location)

    return has


async def quotes(repository, run):
    return any(SECRET.encode() in it.data for it in await journal(repository, run.id))


async def test_a_session_keeps_no_copy(repository, shop, has):
    agent = shop.agent
    secret = await shop.pay(labels={"card": SECRET}, run_id=f"order {SECRET}", if_busy="queue")
    planned = await say(agent, "Plan", planning_mode="planned")
    compacted = await say(agent, LONG)
    fork = await at_rest(agent.fork(compacted.id))
    waiting = await say(agent, "hold")
    for later in planned, compacted, fork:
        assert await quotes(repository, later)
    await repository.delete(secret.id)
    assert (await has(), await has("word word")) == (False, True)
    await waiting.cancel()
    assert (await (await say(agent, "Hi")).result()).output == "Noted."
    assert not await has()


@pytest.mark.parametrize(("session", "cut"), [(None, False), (None, True), ("s", True)])
async def test_a_lineage_keeps_no_copy_and_can_still_be_forked(repository, shop, has, session, cut):
    agent = shop.agent
    secret = await shop.pay(session)
    middle = await at_rest(agent.fork(secret.id, input="Never mind"))
    last = await at_rest(agent.fork(middle.id))
    if cut:
        await repository.delete(middle.id)
    assert await quotes(repository, last)
    await repository.delete(secret.id)
    assert not await has()
    again = await (await agent.fork(last.id, input="Pay")).wait()
    assert (again.status, shop.paid) == ("waiting", [SECRET])


@pytest.mark.parametrize("session", ["s", None])
async def test_an_undo_keeps_no_copy(repository, shop, has, session):
    secret = await shop.pay(session)
    undo = await at_rest(shop.agent.undo(secret.id))
    assert (shop.paid, await quotes(repository, undo)) == ([], True)
    await repository.delete(secret.id)
    assert not await has()


async def test_a_branch_keeps_its_copy_but_a_fork_after_it_does_not(repository, shop):
    secret = await shop.pay(None)
    branch = await at_rest(shop.agent.fork(secret.id, input="Never mind", session="branch"))
    fork = await at_rest(shop.agent.fork(secret.id, input="Never mind"))
    await repository.delete(secret.id)
    assert (await quotes(repository, branch), await quotes(repository, fork)) == (True, False)


async def test_a_copy_that_an_active_run_stores_later_goes_when_it_ends(repository, shop, has):
    secret = await shop.pay()
    shop.summarising = gate = Gate()
    active = await shop.agent.submit(LONG, session="s")
    await gate.reached.wait()
    await repository.delete(secret.id)
    assert not await has()
    gate.open()
    await active.result()
    assert not await quotes(repository, active)
    while await has():  # SQLite's WAL is cleared in the background
        await asyncio.sleep(0.01)


async def test_deleting_a_session_leaves_the_others(repository, shop, has):
    await say(shop.agent, "Unrelated", "other")
    await shop.pay(f"chat {SECRET}")
    await say(shop.agent, LONG, f"chat {SECRET}")
    await Session(repository, f"chat {SECRET}").delete()
    assert (await has(), await has("word word"), await has("Unrelated")) == (False, False, True)


@pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)
async def test_a_fork_that_is_linked_during_the_delete_is_erased_too(
    repository, shop, has, monkeypatch
):
    secret = await shop.pay(None)
    monkeypatch.setattr(copies, "_find_followers", copies._find_followers)  # to put it back
    searched, go_on = hold_call(copies, "_find_followers", answered=True)
    deleting = asyncio.create_task(repository.delete(secret.id))
    await searched.wait()
    await at_rest(shop.agent.fork(secret.id, input="Never mind"))
    go_on.set()
    await deleting
    assert not await has()


async def test_an_unreadable_later_run_is_named_and_stops_nothing(repository, shop, has, caplog):
    data = b'[1.0, 0, [{"kind": "from.the.future", "messages":[]}]]'
    await store(repository, new_run("secret", session="s", data=SECRET.encode()), COMPLETED)
    whole = Summary("completed", b"", SECRET.encode(), whole=True)
    await store(repository, new_run("newer", session="s", data=data), whole)
    await repository.delete("secret")
    assert "Run newer" in caplog.text
    assert not await has()


async def test_a_run_that_names_an_impossible_origin_fails_no_commit(repository):
    data = rb'[1.0,0,[{"kind":"run.continued","origin":"\u0000","driven_s":{}}]]'
    await store(repository, new_run("first", session="s"), COMPLETED)
    leases = [await start(repository, new_run("odd", session="s", data=data))]
    leases.append(await start(repository, new_run("unrelated")))
    await repository.delete("first")
    endings = [repository.append(owned(it, 1, summary=COMPLETED)) for it in leases]
    assert await asyncio.gather(*endings) == [True, True]
