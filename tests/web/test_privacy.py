"""Only what is public leaves."""

import logging
from dataclasses import dataclass

from starlette.responses import JSONResponse

from purra import Context, Hooks, Limits, PurraError, ReasoningDelta, Run, tool
from purra.models import OpenAIChat
from purra.testing import call
from tests.support import agent_of, first, working
from tests.web.ag_ui.tabs import entry, events_in, post
from tests.web.service import frames, refusal, serving, submit, waiting
from tests.web.shop import shop


async def all_that_is_shown(client, run_id):
    paths = "/runs", "/pending", f"/runs/{run_id}", "/sessions/chat/messages"
    return "".join([(await client.get(path)).raise_for_status().text for path in paths])


async def streamed(client, run_id, **options):
    return "".join(frame.data for frame in await frames(client, run_id, **options))


async def test_no_scope_instruction_result_or_stored_name_leaves(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada, session="chat")
    stored = (await agent.repository.pending())[0].session
    [item] = (await service.ada.get("/pending")).json()["pending"]
    assert (item["session"], item["arguments"]) == ("chat", {"order_id": "A17", "cents": 700})
    shown = await all_that_is_shown(service.ada, run_id)
    await service.kim.post(path, json={"decision": "approve"})
    for client in service.ada, service.kim:
        shown += await streamed(client, run_id) + await all_that_is_shown(client, run_id)
    assert "It is done." in shown
    assert [it for it in ("SCOPE", "INSTRUCTIONS", "RESULT", stored) if it in shown] == []


async def test_no_private_answer_or_reasoning_leaves(serve):
    agent = agent_of([[ReasoningDelta("THOUGHT"), "ANSWER"]], response_presentation="none")
    service = await serve(agent)
    run_id = await submit(service.ada, session="chat")
    shown = await streamed(service.ada, run_id) + await all_that_is_shown(service.ada, run_id)
    assert (await (await Run.open(agent.repository, run_id)).result()).output == "ANSWER"
    assert [it for it in ("run.completed", "ANSWER", "THOUGHT") if it in shown] == ["run.completed"]


async def test_no_exception_text_leaves_with_a_failed_run(serve):
    async def provider(request):
        raise RuntimeError("PASSWORD")

    service = await serve(agent := shop(context=Context(providers=[provider])))
    run_id = await submit(service.ada, session="chat")
    shown = await streamed(service.ada, run_id) + await all_that_is_shown(service.ada, run_id)
    assert "PASSWORD" in str((await (await Run.open(agent.repository, run_id)).snapshot()).error)
    assert "PASSWORD" not in shown
    assert (await service.ada.get(f"/runs/{run_id}")).json()["error"]["code"] == "context_failed"


async def test_neither_the_providers_address_nor_its_words_leave(serve):
    async with serving(JSONResponse({"error": {"message": "Bad key for ACME"}}, 401)) as provider:
        model = OpenAIChat("model", base_url=provider.url, api_key="not-a-real-key")
        service = await serve(agent := agent_of(model))
        run_id = await submit(service.ada, session="chat")
        shown = await streamed(service.ada, run_id) + await all_that_is_shown(service.ada, run_id)
        shown += await post(service.ada, thread="chat")
    cause = str((await (await Run.open(agent.repository, run_id)).snapshot()).error)
    assert [(it in cause, it in shown) for it in (provider.url, "ACME")] == [(True, False)] * 2
    assert shown.count("The Run failed with authentication_failed.") == 3


async def test_a_limit_names_no_setting_or_stored_session(serve, caplog):
    service = await serve(agent := shop(limits=Limits(queued_runs=1, input_bytes=100)))
    await waiting(service.ada, session="chat")
    await submit(service.ada, session="chat", if_busy="queue")
    stored = (await agent.repository.pending())[0].session
    for message, private in ("Hello", stored), ("Hello" * 100, "input_bytes"):
        body = {"message": message, "session": "chat", "if_busy": "queue"}
        response = await service.ada.post("/runs", json=body)
        assert refusal(response) == (413, "limit_exceeded")
        assert (private in response.text, private in caplog.text) == (False, True)


@dataclass
class Amount:
    cents: int

    def __post_init__(self):
        if self.cents < 0:
            raise ValueError("REASON")
        if self.cents > 1000:
            raise ConnectionError("PASSWORD")


async def test_a_validator_gives_its_reason_but_not_its_crash(serve, caplog):
    @tool(policy="confirm")
    async def pay(amount: Amount) -> str:
        return "paid"

    service = await serve(agent_of([call("pay", amount={"cents": 1})], pay))
    _, path = await waiting(service.kim, session="t")
    [asked] = events_in(await post(service.kim))[-1]["outcome"]["interrupts"]
    shown = ""
    for cents in -1, 1001:
        edited = {"amount": {"cents": cents}}
        response = await service.kim.post(path, json={"decision": "approve", "arguments": edited})
        assert refusal(response) == (400, "invalid_argument")
        resume = [entry(asked["id"], {"approved": True, "editedArgs": edited})]
        shown += response.text + await post(service.kim, resume=resume)
    assert (shown.count("REASON"), shown.count("PASSWORD")) == (2, 0)
    assert "PASSWORD" in caplog.text


async def test_a_blocked_run_gives_only_its_code(serve):
    service = await serve(agent := shop())
    earlier = agent.replace(response_presentation="none")
    run = await earlier.submit("Hello", labels={"tenant": "a"}, start=False)
    async with working(agent):
        await first(await Run.open(agent.repository, run.id), "run.blocked")
    [listed] = (await service.kim.get("/runs")).json()["runs"]
    snapshot = (await service.kim.get(f"/runs/{run.id}")).json()
    assert listed["blocked"] == snapshot["blocked"] == "config_mismatch"


async def test_a_run_whose_hook_this_replica_lacks_takes_no_message(serve):
    service = await serve(agent := shop())
    async with agent.replace(hooks=Hooks(on_input=lambda ctx, messages: None)) as guarded:
        run = await guarded.submit("Refund A17", labels={"tenant": "a"})
        await run.wait()
    response = await service.kim.post(f"/runs/{run.id}/messages", json={"message": "Hurry"})
    assert refusal(response) == (409, "config_mismatch")
    assert "on_input" not in response.text


async def test_the_stores_faults_are_told_to_the_log_alone(serve, caplog):
    async def fail(**filters):
        raise PurraError("storage_failed", "db.internal:5432 refused the connection.")

    service = await serve(agent := shop())
    agent.repository.list_runs = fail
    with caplog.at_level(logging.WARNING, "purra"):
        response = await service.ada.get("/runs")
    assert refusal(response) == (503, "storage_failed")
    assert ("db.internal" in response.text, "db.internal" in caplog.text) == (False, True)
