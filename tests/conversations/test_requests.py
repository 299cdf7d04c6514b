"""`run.requests()` gives what the model was sent, whatever has happened to the session since."""

import asyncio
import sys

import pytest

from purra import (
    Happened,
    Message,
    ModelError,
    Plan,
    PlanStep,
    PurraError,
    Retries,
    Run,
    ToolCall,
    tool,
)
from purra.core.values.prompts import ERASED, NOT_RECORDED, OUTCOME_UNKNOWN
from purra.models import Fallback
from purra.testing import ScriptedModel, call
from tests.support import agent_of, by_turn, hold_call, journal


@tool(policy="read")
async def look(topic: str) -> str:
    return f"About {topic}."


def echo(request):
    return "A summary." if request.purpose == "compaction" else f"Re {request.messages[-1].text:.9}"


def texts(request):
    return [it.text for it in request.messages]


class Chat:
    """One session. `sent` has what the gateway received during each Run, as it was then."""

    def __init__(self, repository, script=echo, *tools, window=None, **options):
        self.repository, self.model = repository, ScriptedModel(script, context_window=window)
        options |= {"repository": repository, "response_presentation": "direct"}
        self.agent, self.sent = agent_of(self.model, *tools, **options), {}

    async def say(self, text, **options):
        return await self.follow(self.agent.submit(text, session="s", **options))

    async def follow(self, starting):
        before = len(self.model.requests)
        await (run := await starting).wait()
        self.sent[run.id] = self.model.requests[before:]
        return run

    async def until_compacted(self):
        """Return the Runs so far. The last one has had the others summarised."""
        runs = []
        while not runs or self.sent[runs[-1].id][0].purpose != "compaction":
            runs.append(await self.say(f"turn {len(runs)} " + "word " * 200))
        return runs


async def test_a_handle_with_no_agent_gives_each_request_whole(repository):
    script = [call("look", topic="tea"), "Tea is good."]
    async with agent_of(script, look, instructions="Be brief.", repository=repository) as agent:
        await (run := await agent.submit("Tea?", max_generation_tokens=70)).result()
    requests = await (await Run.open(repository, run.id)).requests()
    assert requests == agent.model.requests
    assert [it.purpose for it in requests] == ["work", "work", "presentation"]
    assert texts(requests[1]) == ["Be brief.", "Tea?", "", "About tea."]


async def test_a_child_has_its_own():
    scout = agent_of(["Found."], name="scout")
    async with agent_of([call("scout", task="Look."), "Done."], scout.as_tool()) as agent:
        await (run := await agent.submit("Go.")).result()
    [started] = [it.payload for it in await journal(run) if it.kind == "child.started"]
    child = await Run.open(agent.repository, started.child_run_id)
    assert await child.requests() == scout.model.requests != []
    assert await run.requests() == agent.model.requests


async def test_failed_calls_are_there_and_a_retry_has_only_its_own():
    down = ModelError("rate_limited", "Busy.", retryable=True)
    first = ScriptedModel([call("look", topic="tea"), down, "Done."], model="first")
    spare = ScriptedModel([down], model="spare")
    options = {"retries": Retries(max_retries=0), "response_presentation": "direct"}
    async with agent_of(Fallback(first, spare), look, **options) as agent:
        await (run := await agent.submit("Go.")).wait()
        await (retry := await agent.retry(run.id)).result()
    assert await run.requests() == [*first.requests[:2], *spare.requests]
    assert await retry.requests() == first.requests[2:]


@pytest.mark.parametrize("role", ["user", "developer"])
async def test_a_planners_prompt_is_kept_unless_it_could_not_be_read_back(repository, role):
    class Planner:
        def __init__(self, tasks):
            self.tasks = tasks

        async def plan(self, request):
            await self.tasks.call([Message(role, "Plan it.")], output_schema={"type": "object"})
            return Plan([PlanStep("1", "Answer.")])

    chat = Chat(repository, planner_factory=Planner)
    run = await chat.say("Go.", planning_mode="planned")
    planning, work = await run.requests()
    assert work == chat.sent[run.id][1]
    if role == "user":
        assert planning == chat.sent[run.id][0]
    else:
        assert (planning.purpose, texts(planning)) == ("planning", [NOT_RECORDED])


async def test_a_write_that_is_reconciled_later_is_shown_as_it_was_then(repository):
    @tool(policy="write")
    async def pay() -> str:
        raise ConnectionError

    def script(request):
        return call("pay") if texts(request)[-1] == "Pay." else "Fine."

    chat = Chat(repository, script, pay)
    await (first := await chat.say("Pay.")).cancel()
    second = await chat.say("Did it work?")
    await first.reconcile((await first.snapshot()).pending[0].call_id, Happened("Paid."))
    third = await chat.say("And now?")
    for run, result in (second, OUTCOME_UNKNOWN), (third, "Paid."):
        [request] = await run.requests()
        assert [request] == chat.sent[run.id]
        assert result in texts(request)


async def test_a_deletion_takes_out_that_turn_and_no_other(repository):
    chat = Chat(repository)
    _, secret, _, last = [await chat.say(it) for it in ("one", "secret", "three", "four")]
    await repository.delete(secret.id)
    [request] = await last.requests()
    assert texts(request) == [ERASED, "one", "Re one", "three", "Re three", "four"]
    later = await chat.say("five")
    assert await later.requests() == chat.sent[later.id]


async def test_after_a_summary_is_erased_the_turns_since_are_still_there(repository):
    chat = Chat(repository, window=2000)
    first, *_, compacted = await chat.until_compacted()
    last = await chat.say("last")
    for run in compacted, last:
        assert await run.requests() == chat.sent[run.id]
    await repository.delete(first.id)
    *summaries, work = await compacted.requests()
    assert {it for request in summaries for it in texts(request)} == {ERASED}
    assert ERASED in texts(work)[0]
    assert texts(work)[1:] == texts(chat.sent[compacted.id][-1])[-1:]
    [request] = await last.requests()
    assert texts(request) == [*texts(work), *texts(chat.sent[last.id][0])[-2:]]

    rebuilt = await chat.say("after")
    await chat.say("and after")
    assert await rebuilt.requests() == chat.sent[rebuilt.id]


async def test_deleting_a_summary_does_not_show_the_turns_that_it_stood_for(repository):
    chat = Chat(repository, window=2000)
    *_, compacted = await chat.until_compacted()
    _, last = await chat.say("next"), await chat.say("last")
    await repository.delete(compacted.id)
    [request] = await last.requests()
    assert texts(request) == [ERASED, "next", "Re next", "last"]


async def test_an_edit_keeps_its_requests_when_what_it_replaced_is_deleted(repository):
    chat = Chat(repository)
    _, mistake = await chat.say("one"), await chat.say("my password")
    edit = await chat.follow(chat.agent.fork(mistake.id, input="two"))
    await repository.delete(mistake.id)
    assert await edit.requests() == chat.sent[edit.id]


async def test_a_fork_that_begins_after_a_deletion_keeps_its_requests(repository):
    chat = Chat(repository)
    _, secret, last = [await chat.say(it) for it in ("one", "secret", "three")]
    await repository.delete(secret.id)
    fork = await chat.follow(chat.agent.fork(last.id, input="four"))
    assert await fork.requests() == chat.sent[fork.id]
    assert texts(chat.sent[fork.id][0]) == ["one", "Re one", "four"]


async def test_a_result_is_erased_though_a_later_run_has_a_call_with_its_id(repository):
    def with_a_call(topic, question):
        asked = Message("assistant", "", tool_calls=[ToolCall("1", "look", f'{{"t":"{topic}"}}')])
        result = Message("tool", f"About {topic}.", tool_call_id="1")
        return [Message("user", "Look."), asked, result, Message("user", question)]

    chat = Chat(repository, window=2000)
    await chat.say("word " * 1100)
    secret = await chat.say(with_a_call("secret", "And?"))
    last = await chat.say(with_a_call("tea", "more " * 100))
    assert "About secret." in str([it for it in await journal(last) if "compacted" in it.kind])
    await repository.delete(secret.id)
    assert "secret" not in str(await journal(last))
    assert texts((await last.requests())[-1]).count("About tea.") == 1


async def test_a_run_that_resumes_after_a_deletion_has_both_histories(repository):
    @tool(policy="confirm")
    async def pay() -> str:
        return "Paid."

    def script(request):
        return call("pay") if texts(request)[-1] == "Pay." else "Fine."

    chat = Chat(repository, script, pay)
    secret, _, run = [await chat.say(it) for it in ("secret", "two", "Pay.")]
    await repository.delete(secret.id)
    await run.approve((await run.snapshot()).pending[0].call_id)
    await run.result()
    before, after = await run.requests()
    assert texts(before) == [ERASED, "two", "Fine.", "Pay."]
    assert after == chat.model.requests[-1]


async def test_a_run_whose_summary_is_erased_still_knows_its_own_writes(repository):
    @tool(policy="write")
    async def pay(bill: int) -> str:
        return f"Paid {bill}."

    @tool(policy="confirm")
    async def close() -> str:
        return "Closed."

    turns = iter(
        ["Hello.", *(["long " * 300, call("pay", bill=n)] for n in range(6)), call("close")]
    )

    def script(request):
        return "They told a secret." if request.purpose == "compaction" else next(turns, "Done.")

    chat = Chat(repository, script, pay, close, window=2000)
    secret, run = await chat.say("My secret."), await chat.say("Pay them all.")
    assert "secret" in "".join(texts(chat.model.requests[-1]))
    await repository.delete(secret.id)
    await run.approve((await run.snapshot()).pending[0].call_id)
    await run.result()
    sent = "\n".join(texts(chat.model.requests[-1]))
    assert "secret" not in sent
    assert [sent.count(f"Paid {bill}.") for bill in range(6)] == [1] * 6
    assert "Pay them all." in sent


@pytest.mark.parametrize("deleted", ["an earlier Run", "its origin"])
async def test_a_fork_that_was_read_before_a_deletion_and_stored_after_it(repository, deleted):
    @tool(policy="write")
    async def pay() -> str:
        return "second secret"

    def script(request):
        return call("pay") if texts(request)[-1] == "Pay." else "Fine."

    chat = Chat(repository, script, pay)
    earlier, origin = await chat.say("first secret"), await chat.say("Pay.")
    held, release = hold_call(repository, "create", answered=False)
    forking = asyncio.create_task(chat.agent.fork(origin.id, input="Wait."))
    await held.wait()
    run, text = (
        (earlier, "first secret") if deleted == "an earlier Run" else (origin, "second secret")
    )
    await repository.delete(run.id)
    release.set()
    await (fork := await forking).wait()
    assert text not in str(await journal(fork))


async def test_a_commit_whose_answer_was_lost_is_found_though_it_was_erased(repository):
    chat = Chat(repository, window=2000)
    first, append = await chat.say("word " * 900), repository.append

    async def lose_the_answer(commit):
        made = await append(commit)
        if b"A summary." in commit.data and repository.append is lose_the_answer:
            repository.append = append
            await repository.delete(first.id)
            raise PurraError("storage_failed", "The connection broke.")
        return made

    repository.append = lose_the_answer
    run = await chat.say("more " * 400)
    assert repository.append == append
    assert (await run.snapshot()).status == "completed"


async def test_a_long_runs_requests_share_their_messages():
    script = by_turn(*(call("look", topic="tea") for _ in range(60)), "Done.")
    async with agent_of(script, look, response_presentation="direct") as agent:
        await (run := await agent.submit("Go.")).result()
    requests = await run.requests()
    assert requests == agent.model.requests
    # One list holds it, and not one for each request.
    references = sys.getrefcount(requests[0].messages[0])
    assert references < 10


async def test_a_turn_that_a_deletion_brings_back_shares_no_call_id(repository):
    def script(request):
        is_asked = request.purpose == "work" and texts(request)[-1] == "Look."
        return ToolCall("call_0", "look", '{"topic": "tea"}') if is_asked else echo(request)

    chat = Chat(repository, script, look, window=2000)
    await chat.say("Look.")
    *_, compacted = await chat.until_compacted()
    await chat.say("Look.")
    await repository.delete(compacted.id)
    run = await chat.say("Again.")
    messages = chat.sent[run.id][0].messages
    ids = [call.id for it in messages for call in it.tool_calls]
    assert [it.tool_call_id for it in messages if it.role == "tool"] == ids
    assert len(set(ids)) == 2
    assert await run.requests() == chat.sent[run.id]
