"""`POST /runs/ID/calls/CALL`. No worker runs here, so it is the app that drives each Run on."""

import asyncio

import pytest

from purra import Ask, Hooks, Run, tool
from purra.testing import call
from tests.support import agent_of, by_turn, journal, last_work_request, working
from tests.web.ag_ui.tabs import events_in, post
from tests.web.service import frames, refusal, submit, waiting
from tests.web.shop import shop

DECISIONS = {
    "approve": ("Refund A17", {}, "approval.resolved", "RESULT-of-the-refund"),
    "reject": ("Refund A17", {"reason": "It is too old."}, "approval.resolved", "It is too old."),
    "answer": ("Ask me", {"value": "A18"}, "input.provided", "A18"),
    "resolve": ("Ship A17", {"result": {"parcel": 5}}, "tool.resolved", '"parcel"'),
}


async def ended(agent, run_id):
    """Wait with a handle that drives nothing, as a stream of the app's would."""
    run = await Run.open(agent.repository, run_id)
    await run.result()
    return await journal(run)


@pytest.mark.parametrize("decision", DECISIONS)
async def test_a_decision_is_recorded_once_and_moves_the_run(serve, decision):
    message, values, kind, told = DECISIONS[decision]
    second = await serve(agent := shop())
    first = await serve(shop(repository=agent.repository))
    run_id, path = await waiting(first.ada, message)
    for _ in range(2):
        response = await second.kim.post(path, json={"decision": decision, **values})
        assert (response.status_code, response.content) == (204, b"")
    assert [it.payload.by for it in await ended(agent, run_id) if it.kind == kind] == ["kim"]
    assert told in last_work_request(agent).messages[-1].text
    assert (await first.kim.get("/pending")).json() == {"pending": [], "next": None}


@pytest.mark.parametrize("decision", DECISIONS)
async def test_only_an_answer_needs_no_right_to_decide(serve, decision):
    service = await serve(agent := shop())
    _, path = await waiting(service.ada, DECISIONS[decision][0])
    response = await service.ada.post(path, json={"decision": decision, **DECISIONS[decision][1]})
    if decision == "answer":
        assert response.status_code == 204
    else:
        assert refusal(response) == (403, "forbidden")
        assert len(await agent.repository.pending()) == 1


@pytest.mark.parametrize("message", ["Refund A17", "Ship A17"])
async def test_an_answer_settles_nothing_but_a_question(serve, message):
    service = await serve(agent := shop())
    _, path = await waiting(service.ada, message)
    response = await service.ada.post(path, json={"decision": "answer", "value": "yes"})
    assert refusal(response) == (409, "not_pending")
    assert len(await agent.repository.pending()) == 1


async def test_edited_arguments_are_checked_and_then_used(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada)
    edited = {"order_id": "A17", "cents": 300}
    for wrong in {"arguments": edited | {"cents": "many"}}, {"argumnets": edited}:
        response = await service.kim.post(path, json={"decision": "approve", **wrong})
        assert refusal(response) == (400, "invalid_argument")
    await service.kim.post(path, json={"decision": "approve", "arguments": edited})
    await ended(agent, run_id)
    assert agent.paid == [("A17", 300, {"customer": "SCOPE-ada"})]
    again = await service.lee.post(path, json={"decision": "approve"})
    assert refusal(again) == (409, "already_decided")


async def test_an_outside_error_fails_the_call(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada, "Ship A17")
    both = await service.kim.post(path, json={"decision": "resolve", "result": 1, "error": "No."})
    assert refusal(both) == (400, "invalid_argument")
    await service.kim.post(path, json={"decision": "resolve", "error": "No van."})
    assert "tool.failed" in [it.kind for it in await ended(agent, run_id)]
    assert "No van." in last_work_request(agent).messages[-1].text


async def test_resolve_needs_a_result_or_an_error_and_null_is_a_result(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada, "Ship A17")
    for neither in {}, {"error": None}:
        response = await service.kim.post(path, json={"decision": "resolve", **neither})
        assert refusal(response) == (400, "invalid_argument")
    response = await service.kim.post(path, json={"decision": "resolve", "result": None})
    assert response.status_code == 204
    assert "tool.completed" in [it.kind for it in await ended(agent, run_id)]


async def test_resolve_settles_an_uncertain_write_for_one_who_may_decide(serve):
    @tool(policy="write")
    async def pay() -> str:
        raise ConnectionError

    service = await serve(agent := agent_of(by_turn(call("pay"), "Paid."), pay))
    run_id, path = await waiting(service.ada)
    assert [it.kind for it in await agent.repository.pending()] == ["uncertain"]
    body = {"decision": "resolve", "result": "It went through."}
    assert refusal(await service.ada.post(path, json=body)) == (403, "forbidden")
    assert (await service.kim.post(path, json=body)).status_code == 204
    await ended(agent, run_id)
    assert "It went through." in last_work_request(agent).messages[-1].text


async def test_only_one_who_may_decide_cancels_an_undo(serve):
    go = asyncio.Event()

    async def take_back(ctx, result):
        await go.wait()

    @tool(policy="write", undo=take_back)
    async def pay() -> str:
        return "paid"

    service = await serve(agent := agent_of(by_turn(call("pay"), "Paid."), pay))
    await ended(agent, run_id := await submit(service.ada, session="t"))
    undo = await agent.undo(run_id)
    path = f"/runs/{undo.id}/cancel"
    try:
        assert refusal(await service.ada.post(path)) == (403, "forbidden")
        reply = await post(service.ada, forwardedProps={"cancel": True})
        assert events_in(reply)[-1]["code"] == "forbidden"
        assert "run.stopping" not in [it.kind for it in await journal(undo)]
        assert (await service.kim.post(path)).status_code == 204
    finally:
        go.set()


async def test_of_two_who_disagree_one_is_told_so(store, serve):
    agents = shop(repository=store), shop(repository=store)
    one, two = [await serve(agent) for agent in agents]
    run_id, path = await waiting(one.ada)
    approved, rejected = await asyncio.gather(
        one.kim.post(path, json={"decision": "approve"}),
        two.lee.post(path, json={"decision": "reject"}),
    )
    assert {approved.status_code, rejected.status_code} == {204, 409}
    await ended(agents[0], run_id)
    assert sum(len(agent.paid) for agent in agents) == (approved.status_code == 204)


async def test_an_unknown_call_and_an_expired_approval_have_codes(serve):
    service = await serve(agent := shop(hooks=Hooks(review=lambda *_: Ask(expires_s=0.01))))
    run_id, path = await waiting(service.ada)
    await frames(service.ada, run_id, to="approval.expired")
    assert refusal(await service.kim.post(path, json={"decision": "approve"})) == (
        409,
        "approval_expired",
    )
    unknown = await service.kim.post(path + "x", json={"decision": "approve"})
    assert refusal(unknown) == (404, "unknown_call")
    assert agent.paid == []


async def test_a_sub_agents_call_is_decided_at_its_root(serve):
    @tool(policy="confirm")
    async def refund(order_id: str) -> str:
        return "refunded"

    clerk = agent_of(by_turn(call("refund", order_id="A17"), "Paid."), refund, name="clerk")
    lead = agent_of(by_turn(call("clerk", task="Refund it."), "Done."), clerk.as_tool())
    service = await serve(lead)
    run_id, path = await waiting(service.ada)
    assert (await service.kim.post(path, json={"decision": "approve"})).status_code == 204
    [child] = [it.payload for it in await ended(lead, run_id) if it.kind == "child.started"]
    # What a sub-agent says is private to its parent.
    for path in "", "/events":
        hidden = await service.kim.get(f"/runs/{child.child_run_id}{path}")
        assert refusal(hidden) == (404, "unknown_run")


async def test_a_replica_of_another_version_takes_a_decision_for_the_old_ones(serve):
    old = await serve(old_agent := shop())
    store = old_agent.repository
    new = await serve(new_agent := shop(repository=store, response_presentation="none"))
    run_id, path = await waiting(old.ada, key="k1")
    assert await waiting(new.ada, key="k1") == (run_id, path)
    assert (await new.kim.post(path, json={"decision": "approve"})).status_code == 204
    async with working(old_agent):
        assert (await frames(new.ada, run_id))[-1].event == "run.completed"
    assert (len(old_agent.paid), new_agent.paid) == (1, [])
