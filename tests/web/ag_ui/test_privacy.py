"""What the route must not give away or take in, judged by its bytes."""

import json
import random

import pytest

from purra import Hooks, ReasoningDelta, tool
from purra.testing import call
from tests.support import agent_of
from tests.web.ag_ui.tabs import JSON, entry, events_in, post, user
from tests.web.service import refusal
from tests.web.shop import shop


async def probes(client, interrupt_id):
    """All that a client learns by naming the thread t, the message m1 and that interrupt."""
    requests = [
        {},
        {"forwardedProps": {"cancel": True}},
        *({"resume": [entry(interrupt_id, it)]} for it in ({"approved": True}, {}, None)),
    ]
    found = [await post(client, **fields) for fields in requests]
    found.append(await post(client, user("Hello", "m1")))
    return found + [await post(client, **fields) for fields in requests]


async def test_anothers_thread_message_and_interrupt_look_like_none(store, serve):
    agent = shop(repository=store)
    service, empty = await serve(agent), await serve(shop())
    asked = events_in(await post(service.kim, user("Refund", "m1")))[-1]
    [interrupt], [before] = asked["outcome"]["interrupts"], await store.list_runs()
    # One of another tenant, another user, and staff who do see the Run in the JSON API.
    for stranger in "eve", "bob", "lee":
        seen = await probes(getattr(service, stranger), interrupt["id"])
        assert seen == await probes(getattr(empty, stranger), interrupt["id"])
        assert events_in(seen[2])[-1]["code"] == "unknown_call"
    assert before in await store.list_runs() and agent.paid == []
    await post(service.kim, resume=[entry(interrupt["id"], {"approved": True})])
    assert len(agent.paid) == 1


async def test_an_interrupt_is_answered_only_in_its_own_thread(serve):
    agent = shop()
    client = (await serve(agent)).kim
    [interrupt] = events_in(await post(client, user("Refund")))[-1]["outcome"]["interrupts"]
    reply = await post(client, thread="other", resume=[entry(interrupt["id"], {"approved": True})])
    assert (events_in(reply)[-1]["code"], agent.paid) == ("unknown_call", [])


async def test_another_spelling_of_an_interrupts_id_cannot_decide_it_twice(serve):
    client = (await serve(agent := shop())).kim
    [asked] = events_in(await post(client, user("Refund", "m1")))[-1]["outcome"]["interrupts"]
    respelt = asked["id"].replace("-m1:", "-~6D1:")
    resume = [entry(asked["id"], {"approved": False}), entry(respelt, {"approved": True})]
    assert events_in(await post(client, resume=resume))[-1]["code"] == "unknown_call"
    assert (len(await agent.repository.pending()), agent.paid) == (1, [])


@tool(policy="read")
async def look(query: str) -> str:
    return "SECRET result"


@tool(policy="read")
async def crash() -> str:
    raise RuntimeError("SECRET exception")


def on_output(ctx, text):
    raise RuntimeError("SECRET exception")


@pytest.mark.parametrize(
    ("options", "answer", "last"),
    [
        ({}, "Public.", "RUN_FINISHED"),
        ({"response_presentation": "none"}, "SECRET answer", "RUN_FINISHED"),
        ({"response_presentation": "none", "output_type": list[str]}, '["SECRET"]', "RUN_FINISHED"),
        ({"hooks": Hooks(on_output=on_output)}, "SECRET answer", "RUN_ERROR"),
    ],
)
async def test_only_what_is_public_leaves(serve, options, answer, last):
    first = [ReasoningDelta("SECRET"), "SECRET draft", call("look", query="SECRET"), call("crash")]
    agent = agent_of([first, answer], look, crash, instructions="SECRET instructions", **options)
    client = (await serve(agent)).ada
    replies = [await post(client, user("Hello")), await post(client)]
    [info] = await agent.repository.list_runs()
    for reply in replies:
        assert "look" in reply and "tool_crashed" in reply and events_in(reply)[-1]["type"] == last
        assert not any(it in reply for it in ("SECRET", "SCOPE", info.session))


async def test_a_body_that_is_no_request_is_a_400(serve):
    client = (await serve(shop())).kim
    valid = {"threadId": "t", "runId": "r", "messages": []}
    wrong = [{"threadId": ""}, {"threadId": "a\n"}, {"messages": [{}]}, {"resume": [{}]}]
    for fields in wrong:
        assert refusal(await client.post("/ag-ui", json=valid | fields)) == (
            400,
            "invalid_argument",
        )
    reply = await post(client, *(user("Hello") for _ in range(101)))
    assert events_in(reply)[-1]["code"] == "invalid_argument"


async def test_odd_values_end_the_stream_with_a_known_code(store, serve):
    client, chance = (await serve(shop(repository=store))).kim, random.Random(0)
    texts = ["", "\0", "\ud800", "a\n\ndata: {}\r\u2028", "%_", "x" * 300, "Refund", "Ask", "Ship"]
    values = [
        *texts,
        None,
        1,
        [],
        [{}],
        {"approved": True},
        {"approved": False, "reason": "\0\ud800"},
    ]
    values += [{"\ud800": 1}, {"result": texts}, [{"type": "text", "text": it} for it in texts]]
    interrupts = []
    for _ in range(40):
        made_up = "purra:{}:{}:{}".format(chance.choice(texts), "input", chance.choice(texts))
        ids = chance.choice([[], [made_up], interrupts, [it + "\ud800" for it in interrupts]])
        said = {
            "id": chance.choice(texts) + chance.choice("abc"),
            "role": "user",
            "content": chance.choice(values),
        }
        body = {
            "threadId": "t",
            "runId": chance.choice(texts),
            "messages": chance.choice([[], [said]]),
            "resume": [
                {"interruptId": it, "status": "resolved", "payload": chance.choice(values)}
                for it in ids
            ],
        }
        reply = await client.post("/ag-ui", content=json.dumps(body), headers=JSON)
        last = events_in(reply.text)[-1]
        assert last["type"] == "RUN_FINISHED" or last["code"] in (
            "invalid_argument",
            "unknown_call",
            "already_decided",
        )
        if "outcome" in last:
            interrupts = [it["id"] for it in last["outcome"].get("interrupts", ())]
