"""Submitting, reading, listing, steering and cancelling."""

import asyncio
import json
from urllib.parse import quote

import pytest

from purra import Hooks, Refused, Run
from tests.support import agent_of, journal, last_work_request
from tests.web.service import frames, refusal, submit, waiting
from tests.web.shop import shop


async def test_a_run_has_its_callers_labels_and_scope(serve):
    service = await serve(agent := shop())
    run_id = await submit(service.ada, "Hello", session="chat")
    assert (await frames(service.ada, run_id))[-1].event == "run.completed"
    stored = await (await Run.open(agent.repository, run_id)).snapshot()
    assert (stored.labels, stored.scope) == (
        {"tenant": "a", "user": "ada"},
        {"customer": "SCOPE-ada"},
    )
    shown = (await service.ada.get(f"/runs/{run_id}")).json()
    assert shown.pop("usage")["model_calls"] == stored.usage.model_calls
    assert shown == {
        "run_id": run_id,
        "status": "completed",
        "session": "chat",
        "labels": stored.labels,
        "final_output": "It is done.",
        "error": None,
        "pending": [],
        "last_seq": stored.last_seq,
        "wake_at": None,
        "blocked": None,
        "origin": None,
    }


async def test_a_key_makes_one_run_at_any_replica(store, serve):
    one, two = [await serve(shop(repository=store)) for _ in range(2)]
    ids = await asyncio.gather(*(submit(it.ada, key="k 1/?") for it in (one, two, one, two)))
    assert {it.run_id for it in await store.list_runs()} == set(ids) == {ids[0]}
    other = await two.ada.post(
        "/runs", json={"message": "Hi"}, headers={"Idempotency-Key": "k 1/?"}
    )
    assert refusal(other) == (409, "run_conflict")
    assert await submit(one.ada) != await submit(one.ada)


async def test_a_key_that_is_used_for_something_else_is_refused_and_not_ignored(serve):
    service = await serve(agent := shop())
    run_id, _ = await waiting(service.ada, session="chat", key="1")
    for session in "other", None:
        body = {"message": "Refund A17", "session": session}
        response = await service.ada.post("/runs", json=body, headers={"Idempotency-Key": "1"})
        assert refusal(response) == (409, "run_conflict")
    assert await submit(service.ada, session="chat", key="1") == run_id
    path, key = f"/runs/{run_id}/messages", {"Idempotency-Key": "2"}
    sent = [await service.ada.post(path, json={"message": it}, headers=key) for it in "aba"]
    assert [it.status_code for it in sent] == [204, 409, 204]
    assert len(await agent.repository.list_runs()) == 1


async def test_a_steering_message_that_a_hook_has_changed_can_be_sent_again(serve):
    def on_input(ctx, messages):
        return "My card is ****" if "4242" in messages[0].text else None

    service = await serve(shop(hooks=Hooks(on_input=on_input)))
    run_id, _ = await waiting(service.ada)
    request = {"json": {"message": "My card is 4242"}, "headers": {"Idempotency-Key": "1"}}
    for _ in range(2):
        assert (await service.ada.post(f"/runs/{run_id}/messages", **request)).status_code == 204


async def test_the_stored_names_of_a_key_and_a_session_never_change(serve):
    """Or an upgrade would lose each caller's sessions, and pay a repeated request again."""
    service = await serve(agent := shop())
    await submit(service.ada, key="k1", session="chat")
    [info] = await agent.repository.list_runs()
    assert (info.run_id, info.session) == (
        "fb180f2ed7aa127e1d0ad34d85bcc835",
        "chat@2d41715c981961450dd0d2d0467a24c0",
    )


async def test_a_busy_session_does_as_it_is_told(serve):
    service = await serve(shop())
    first, _ = await waiting(service.ada, session="chat")
    busy = await service.ada.post("/runs", json={"message": "Hello", "session": "chat"})
    assert refusal(busy) == (409, "session_busy")
    for _ in range(2):
        assert await submit(service.ada, "Soon", session="chat", if_busy="steer", key="2") == first
    queued = await submit(service.ada, "Then", session="chat", if_busy="queue")
    last = await submit(service.ada, "Stop", session="chat", if_busy="interrupt")
    endings = [(await frames(service.ada, it))[-1].event for it in (first, queued, last)]
    assert endings == ["run.canceled", "run.completed", "run.completed"]
    history = (await service.ada.get("/sessions/chat/messages")).json()["messages"]
    assert [(it["run_id"], it["role"], it["content"]) for it in history] == [
        (first, "user", "Refund A17"),
        (first, "user", "Soon"),
        (queued, "user", "Then"),
        (queued, "assistant", "It is done."),
        (last, "user", "Stop"),
        (last, "assistant", "It is done."),
    ]


@pytest.mark.parametrize("name", ["a/b", "a@b", "a b?#%", "退款", "x/messages", "s" * 160])
async def test_any_printable_name_can_be_a_session(serve, name):
    service = await serve(shop())
    run_id = await submit(service.ada, "Hello", session=name)
    assert (await frames(service.ada, run_id))[0].json()["payload"]["session"] == name
    history = await service.ada.get(f"/sessions/{quote(name, safe='')}/messages")
    assert [it["role"] for it in history.json()["messages"]] == ["user", "assistant"]
    [listed] = (await service.ada.get("/runs", params={"session": name})).json()["runs"]
    assert (listed["run_id"], listed["session"]) == (run_id, name)


async def test_steering_and_cancelling_are_recorded_under_the_callers_name(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada)
    for _ in range(2):
        steered = await service.ada.post(
            f"/runs/{run_id}/messages", json={"message": "Hurry"}, headers={"Idempotency-Key": "1"}
        )
        assert steered.status_code == 204
    await service.kim.post(path, json={"decision": "approve"})
    received = [it for it in await frames(service.ada, run_id) if it.event == "message.received"]
    assert [it.json()["payload"] for it in received] == [{"by": "ada"}]
    assert [it.text for it in last_work_request(agent).messages].count("Hurry") == 1
    late = await service.ada.post(f"/runs/{run_id}/messages", json={"message": "Thanks"})
    assert refusal(late) == (409, "run_ended")

    run_id, _ = await waiting(service.ada)
    for _ in range(2):
        assert (await service.ada.post(f"/runs/{run_id}/cancel")).status_code == 204
    ending = (await journal(await Run.open(agent.repository, run_id)))[-1]
    assert (ending.kind, ending.payload.by) == ("run.canceled", "ada")


async def pages(client, path, field, **params):
    found, params = [], {"limit": 2} | params
    while True:
        page = (await client.get(path, params=params)).json()
        found.append([it["run_id"] for it in page[field]])
        if page["next"] is None:
            return found
        params["after"] = page["next"]


async def test_lists_are_paged_and_have_only_this_agents_runs(store, serve):
    service = await serve(shop(repository=store))
    other, ids = await serve(shop(repository=store, name="fraud")), []
    for _ in range(4):
        ids.append((await waiting(service.ada))[0])
        hidden, _ = await waiting(other.ada)
        await waiting(service.eve)
    await frames(service.ada, done := await submit(service.ada, "Hello"))
    a, b, c, d = ids
    assert await pages(service.ada, "/pending", "pending") == [[a, b], [c, d]]
    assert await pages(service.ada, "/runs", "runs") == [[done, d], [c, b], [a]]
    assert await pages(service.ada, "/runs", "runs", status="waiting") == [[d, c], [b, a]]
    assert refusal(await service.ada.get(f"/runs/{hidden}")) == (404, "unknown_run")


async def test_a_page_follows_a_run_that_has_been_decided_since(serve):
    service = await serve(shop())
    (first, path), (second, _) = await waiting(service.ada), await waiting(service.ada)
    assert (await service.kim.get("/pending?limit=1")).json()["next"] == first
    await service.kim.post(path, json={"decision": "reject"})
    assert await pages(service.kim, "/pending", "pending", after=first) == [[second]]


async def test_the_hosts_own_runs_are_seen_by_their_labels(serve):
    service = await serve(agent := shop())
    for run_id, tenant in ("order-1", "a"), ("order-2", "b"), ("order-10", "a"), ("order-20", "a"):
        run = await agent.submit("Hello", run_id=run_id, session=run_id, labels={"tenant": tenant})
        await run.result()
    shown = (await service.kim.get("/runs/order-1")).json()
    assert (shown["run_id"], shown["session"]) == ("order-1", None)
    for run_id in "order-2", "order-":
        assert refusal(await service.kim.get(f"/runs/{run_id}")) == (404, "unknown_run")


async def test_a_refused_input_gives_the_hooks_reason(serve):
    def on_input(ctx, messages):
        raise Refused("We do not discuss that.")

    service = await serve(agent := shop(hooks=Hooks(on_input=on_input)))
    response = await service.ada.post("/runs", json={"message": "Hello"})
    assert response.status_code == 422
    assert response.json() == {"code": "input_refused", "message": "We do not discuss that."}
    assert await agent.repository.list_runs() == []


async def test_any_text_makes_the_round_trip(serve):
    text = "<b>\x00\r\n\ndata: x\u2028\ud83d</b>"
    service = await serve(agent_of(lambda request: request.messages[-1].text))
    body = json.dumps({"message": text, "session": "chat"})
    response = await service.ada.post(
        "/runs", content=body, headers={"Content-Type": "application/json; charset=UTF-8"}
    )
    events = await frames(service.ada, response.json()["run_id"])
    assert events[-2].json()["payload"]["output"] == text
    history = (await service.ada.get("/sessions/chat/messages")).json()["messages"]
    assert [it["content"] for it in history] == [text, text]
