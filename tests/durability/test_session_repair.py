"""What a session must not keep: a message that the provider refuses, and a deleted Run's text."""

import asyncio

import pytest

from purra import Happened, Image, Message, ModelError, tool
from purra.testing import ScriptedModel, call
from tests.durability.bank import Bank
from tests.support import agent_of, check_history, first, forever, last_work_request

BAD_IMAGE = Image(b"\x89PNG cut short")


def refusing_model(code="invalid_request"):
    def reply(request):
        check_history(request.messages)
        for message in request.messages:
            parts = [message.content] if isinstance(message.content, str) else message.content
            if any(part == BAD_IMAGE or "forbidden" in str(part) for part in parts):
                return ModelError(code, "Could not process it.")
        last = request.messages[-1].text
        if last == "Stall":
            return [call("scan"), call("stall")]
        return call("scan") if last == "Scan" else "Hello."

    return ScriptedModel(reply, images=True)


def scanning_agent(result, repository, code="invalid_request"):
    async def scan():
        return result

    tools = tool(policy="write")(scan), tool(policy="read", name="stall")(forever)
    return agent_of(refusing_model(code), *tools, repository=repository)


async def say(agent, text):
    return await (await agent.submit(text, session="s")).wait()


@pytest.mark.parametrize(
    ("result", "code", "kept"),
    [
        (["Receipt 7", BAD_IMAGE], "invalid_request", "Receipt 7"),
        (BAD_IMAGE, "provider_error", "An image, left out"),
        ("forbidden", "invalid_request", "The call was made"),
        ("forbidden", "model_refused", "The call was made"),
    ],
)
async def test_a_refused_result_fails_one_run_and_its_call_stays_known(
    repository, result, code, kept
):
    agent = scanning_agent(result, repository, code)
    errors = [(await say(agent, text)).error for text in ["Hi", "Scan", "Hi", "Hi"]]
    assert [error and error.code for error in errors] == [None, code, None, None]
    assert kept in last_work_request(agent).messages[4].text


@pytest.mark.parametrize("result", [BAD_IMAGE, "forbidden"], ids=["image", "text"])
async def test_a_result_that_a_canceled_run_never_sent_fails_just_one_more(repository, result):
    agent = scanning_agent(result, repository)
    await first(run := await agent.submit("Stall", session="s"), "tool.completed")
    await run.cancel()
    assert [(await say(agent, "Hi")).status for _ in range(3)] == ["failed", *["completed"] * 2]


@pytest.mark.parametrize("part", [BAD_IMAGE, "forbidden"], ids=["image", "text"])
async def test_refused_input_that_was_never_sent_fails_just_one_more_run(repository, part):
    agent = scanning_agent(None, repository)
    await say(agent, "I am Ada")
    await (await agent.submit([Message("user", [part])], session="s", start=False)).cancel()
    assert [(await say(agent, "Hi")).status for _ in range(3)] == ["failed", *["completed"] * 2]
    assert last_work_request(agent).messages[0].text == "I am Ada"


@pytest.mark.parametrize("code", ["gateway_error", "limit_exceeded", "a_code_of_its_own"])
async def test_a_result_that_causes_another_permanent_error_fails_just_one_more_run(
    repository, code
):
    agent = scanning_agent("forbidden", repository, code)
    statuses = [(await say(agent, text)).status for text in ["Scan", "Hi", "Hi", "Hi"]]
    assert statuses == ["failed", "failed", "completed", "completed"]
    assert not any(message.provider_state for message in last_work_request(agent).messages)


def refuse_own_arguments(request):
    if any("bad" in it.arguments for message in request.messages for it in message.tool_calls):
        return ModelError("invalid_request", "Could not process it.")
    return call("pay", order="bad") if request.messages[-1].text == "Pay" else "Hello."


async def test_refused_arguments_of_a_call_fail_just_one_more_run(repository):
    agent = agent_of(refuse_own_arguments, Bank().tool(), repository=repository)
    statuses = [(await say(agent, text)).status for text in ["Pay", "Hi", "Hi"]]
    assert statuses == ["failed", "failed", "completed"]


async def test_refused_arguments_of_a_call_that_never_ran_fail_just_one_run(repository):
    agent = agent_of(refuse_own_arguments, Bank().tool("confirm"), repository=repository)
    await (run := await agent.submit("Pay", session="s")).wait()
    await run.cancel()
    assert [(await say(agent, "Hi")).status for _ in range(2)] == ["failed", "completed"]


def from_an_sdk(cause):
    error = RuntimeError("Connection error.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "down",
    [
        ModelError("provider_error", "Down.", retryable=True),
        ModelError("quota_exceeded", "Down."),
        ConnectionResetError(),
        from_an_sdk(TimeoutError()),
    ],
    ids=["retryable", "account", "network", "wrapped timeout"],
)
async def test_an_outage_removes_no_messages_from_a_session(repository, down):
    script = [call("pay", order="a"), down, down, down, "Hello."]
    agent = agent_of(script, Bank().tool(), repository=repository, retries=0)
    for text in "Pay", "Well?", "Hello?", "Hi":
        await say(agent, text)
    said = [it.text for it in last_work_request(agent).messages if it.role != "assistant"]
    assert said == ["Pay", "paid a", "Well?", "Hello?", "Hi"]


async def test_refused_input_takes_nothing_from_the_answered_runs_before_it(repository):
    agent = scanning_agent(["Receipt 7", Image(b"sound")], repository)
    for text in "Scan", "forbidden", "Hi":
        await say(agent, text)
    assert last_work_request(agent).messages[2].content == ("Receipt 7", Image(b"sound"))


class Chat:
    """Its summaries repeat any card number that they are shown."""

    def __init__(self, repository, **capabilities):
        self.bank, self.repository = Bank(), repository
        self.hold = asyncio.Event()
        self.hold.set()
        model = ScriptedModel(self.reply, **{"context_window": 2000} | capabilities)
        page = tool(policy="read", name="page")(self.page)
        self.agent = agent_of(model, page, self.bank.tool(), repository=repository)

    async def page(self):
        await self.hold.wait()
        return "x" * 3000

    def reply(self, request):
        last = request.messages[-1].text
        if request.purpose == "compaction":
            return "The card is 4111." if "4111" in last else "A summary."
        if last.startswith("Pay"):
            return call("pay", order=last.split()[1])
        return call("page") if last == "Read" else "Noted."

    async def say(self, *texts):
        for text in texts:
            snapshot = await say(self.agent, text)
        return snapshot

    async def seen(self):
        """All that the session's next Run sends."""
        self.agent.model.requests.clear()
        assert (await self.say("Hello")).status == "completed"
        return " ".join(it.text for sent in self.agent.model.requests for it in sent.messages)


@pytest.mark.parametrize("filler", ["Read", "A long story. " * 80], ids=["cleared", "summarised"])
async def test_a_deleted_run_leaves_a_compacted_session(repository, filler):
    chat = Chat(repository)
    await chat.say("Pay A17")
    secret = await chat.say("My card is 4111")
    await chat.say(*[filler] * 8, "I am Ada")
    assert "4111" in await chat.seen()
    await repository.delete(secret.run_id)
    for _ in range(2):
        seen = await chat.seen()
        assert ("4111" in seen, "I am Ada" in seen, "paid A17" in seen) == (False, True, True)


async def test_a_deleted_run_stays_out_of_a_later_compaction_by_an_active_run(repository):
    chat = Chat(repository)
    secret = await chat.say("My card is 4111")
    await chat.say("Read")
    chat.hold.clear()
    run = await chat.agent.submit("Read", session="s")
    await first(run, "tool.started")
    await repository.delete(secret.run_id)
    chat.hold.set()
    await run.result()
    assert "context.compacted" in [event.kind async for event in run.events(private=True)]
    assert "4111" not in await chat.seen()


async def test_a_late_reconcile_does_not_bring_a_deleted_run_back(repository):
    chat = Chat(repository)
    secret = await chat.say("My card is 4111")
    await chat.say("Read")
    chat.bank.faults = ["after"]
    run = await chat.agent.submit("Pay A17 " + "please " * 450, session="s")
    (item,) = (await run.wait()).pending
    await run.cancel()
    assert "context.compacted" in [event.kind async for event in run.events(private=True)]
    await repository.delete(secret.run_id)
    await run.reconcile(item.call_id, Happened("paid"))
    assert "4111" not in await chat.seen()


async def test_a_history_is_rebuilt_once(repository):
    chat = Chat(repository)
    secret = await chat.say("My card is 4111")
    await chat.say(*["Read"] * 3)
    await repository.delete(secret.run_id)
    await chat.seen()
    repository.list_runs = None
    assert "Hello" in await chat.seen()
