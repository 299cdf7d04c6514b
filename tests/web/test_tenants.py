"""A caller cannot read, decide or detect what is another's, by any route."""

import random

import pytest

from purra import Run, web
from purra.core.journal.segments import Segment
from purra.web.routes import ENDPOINTS
from tests.support import journal
from tests.web.service import CALLERS, frames, refusal, submit, waiting
from tests.web.shop import shop

# For each route, the requests that could tell of the Run, call, session or key that they name.
PROBES = {
    "GET /runs": ["/runs", "/runs?after={run}", "/runs?session={session}", "/runs?status=waiting"],
    "GET /runs/{run_id}": ["/runs/{run}", "/runs/{run}.{call}"],
    "GET /runs/{run_id}/events": ["/runs/{run}/events", "/runs/{run}/events?after=99"],
    "GET /pending": ["/pending", "/pending?after={run}"],
    "GET /sessions/{session:path}/messages": ["/sessions/{session}/messages"],
    "POST /runs/{run_id}/calls/{call_id}": [
        ("/runs/{run}/calls/{call}", {"decision": "approve"}),
        ("/runs/{run}/calls/{call}", {"decision": "approve", "arguments": {"wrong": 1}}),
        ("/runs/{run}/calls/{call}", {"decision": "reject"}),
        ("/runs/{run}/calls/{call}", {"decision": "answer", "value": "yes"}),
        ("/runs/{run}/calls/{call}", {"decision": "resolve"}),
    ],
    "POST /runs/{run_id}/messages": [("/runs/{run}/messages", {"message": "Pay me."})],
    "POST /runs/{run_id}/cancel": [("/runs/{run}/cancel", {})],
}
# These start Runs, so they have tests of their own: below, and beside the other tests of AG-UI.
STARTING = {"POST /runs", "POST /ag-ui"}


def test_every_route_is_probed():
    assert {f"{it.method} {it.path}" for it in ENDPOINTS} == {*PROBES, *STARTING}


async def answers(client, **names):
    """All that a client learns from the probes."""
    found = {}
    for probe in (probe for probes in PROBES.values() for probe in probes):
        if isinstance(probe, str):
            response = await client.get(probe.format(**names))
        else:
            response = await client.post(probe[0].format(**names), json=probe[1])
        headers = {name: value for name, value in response.headers.items() if name != "date"}
        found[str(probe)] = response.status_code, headers, response.content
    return found


@pytest.mark.parametrize("stranger", ["eve", "bob"])
async def test_anothers_run_looks_like_none_at_all(store, serve, stranger):
    service = await serve(agent := shop(repository=store))
    client = getattr(service, stranger)
    await waiting(client)
    missing = await answers(client, run="f" * 32, call="call_1", session="nothing")
    for message in "Refund A17", "Ask me", "Ship A17":
        run_id, path = await waiting(service.ada, message, session=message[:3], key=message)
        run = await Run.open(store, run_id)
        before, stored = await journal(run), (await run.snapshot()).session
        for run_name, session in (run_id, message[:3]), (run_id[:8], stored):
            names = {"run": run_name, "call": path.rpartition("/")[2], "session": session}
            assert await answers(client, **names) == missing
        assert await journal(run) == before
    assert agent.paid == []


async def test_the_probes_do_find_a_run_of_ones_own(serve):
    service = await serve(shop())
    missing = await answers(service.kim, run="f" * 32, call="call_1", session="chat")
    run_id, path = await waiting(service.kim, session="chat")
    await waiting(service.kim)
    await service.kim.post(f"/runs/{run_id}/cancel")  # so that its stream ends
    found = await answers(service.kim, run=run_id, call=path.rpartition("/")[2], session="chat")
    assert [it for it in found if found[it] == missing[it]] == ["/runs/{run}.{call}"]


async def test_anothers_damaged_run_does_not_show_beside_a_longer_id_of_ones_own(serve):
    service = await serve(agent := shop())
    run_id, _ = await waiting(service.ada)
    await agent.submit("Hello", run_id=run_id + "0", labels=CALLERS["eve"].labels, start=False)
    missing = await answers(service.eve, run="f" * 32, call="call_1", session="chat")

    async def read(run_id, after):
        return [Segment(after + 1, after + 1, b"not a journal")]

    agent.repository.read = read
    assert refusal(await service.ada.get(f"/runs/{run_id}")) == (500, "store_damaged")
    assert await answers(service.eve, run=run_id, call="call_1", session="chat") == missing


@pytest.mark.parametrize("if_busy", ["refuse", "queue", "steer", "interrupt"])
async def test_anothers_session_and_key_are_free_to_use(store, serve, if_busy):
    service = await serve(shop(repository=store))
    theirs, _ = await waiting(service.ada, session="chat", key="k1", if_busy=if_busy)
    run = await Run.open(store, theirs)
    before, stored = await journal(run), (await run.snapshot()).session
    # Another tenant, another user, and the staff, who may see that Run.
    for client in service.eve, service.bob, service.kim:
        for session, key in ("chat", "k1"), (stored, theirs):
            ours = await submit(client, "Hello", session=session, key=key, if_busy=if_busy)
            assert (await frames(client, ours))[-1].event == "run.completed"
            history = (await client.get(f"/sessions/{session}/messages")).json()["messages"]
            assert [it["content"] for it in history] == ["Hello", "It is done."]
    assert await journal(run) == before


async def test_callers_with_the_same_labels_share_runs_but_no_session_or_key(serve):
    service = await serve(shop())
    ids = [await submit(it, session="chat", key="k1") for it in (service.kim, service.lee)]
    listed = (await service.kim.get("/runs")).json()["runs"]
    assert [(it["run_id"], it["session"]) for it in listed] == [(ids[1], None), (ids[0], "chat")]


async def test_a_steering_key_is_the_callers_own(serve):
    service = await serve(shop())
    run_id, _ = await waiting(service.ada, session="chat")
    for client, text in (service.ada, "Hurry"), (service.kim, "Be kind"):
        await client.post(
            f"/runs/{run_id}/messages", json={"message": text}, headers={"Idempotency-Key": "1"}
        )
    history = (await service.ada.get("/sessions/chat/messages")).json()["messages"]
    assert [it["content"] for it in history] == ["Refund A17", "Hurry", "Be kind"]


async def test_with_no_caller_every_route_is_401(serve):
    service = await serve(shop())
    run_id, _ = await waiting(service.ada)
    for endpoint in ENDPOINTS:
        path = endpoint.path.replace(":path", "").format(run_id=run_id, call_id="c", session="s")
        response = await service.nobody.request(endpoint.method, path, content=b"not JSON")
        assert refusal(response) == (401, "unauthorized")


@pytest.mark.parametrize("seed", range(2))
async def test_a_caller_sees_just_the_runs_that_have_all_of_its_labels(store, serve, seed):
    chance = random.Random(seed)

    def some_labels():
        names = chance.sample(["t", "u", "t=a"], chance.randint(1, 3))
        return {name: chance.choice(["a", "a,u=a", "A"]) for name in names}

    callers = {str(it): web.Caller("same", labels=some_labels()) for it in range(6)}
    agent = shop(repository=store)
    service = await serve(agent, authorize=lambda request: callers[request.query_params["as"]])
    # Each id is the start of the next, so no lookup is saved by its first match.
    runs = {"r" * length: some_labels() for length in range(1, 9)} | {"unlabelled": {}}
    for run_id, labels in runs.items():
        await (await agent.submit("Refund A17", run_id=run_id, labels=labels)).wait()
    for name, caller in callers.items():
        visible = {it for it, labels in runs.items() if caller.labels.items() <= labels.items()}
        for path in "runs", "pending":
            page = (await service.nobody.get(f"/{path}?as={name}")).json()[path]
            assert {it["run_id"] for it in page} == visible
        opened = {it: await service.nobody.get(f"/runs/{it}?as={name}") for it in runs}
        assert {it for it in runs if opened[it].status_code != 404} == visible
