"""Approvals, questions and results from outside, through the real client."""

import pytest

from purra import Ask, Happened, Later, Run, Sleep, tool
from purra.testing import Clock, call
from tests.support import agent_of, journal, last_work_request
from tests.web.ag_ui.tabs import entry, events_in, post
from tests.web.shop import shop

pytestmark = pytest.mark.slow

YES, NO = {"approved": True}, {"approved": False, "reason": "Too much."}
REFUND = 'refund{"order_id":"A17","cents":700}'


def told(agent):
    return [it.text for it in last_work_request(agent).messages if it.role == "tool"]


async def decide(service, **decision):
    """As a member of staff would, outside the thread."""
    [item] = (await service.lee.get("/pending")).json()["pending"]
    path = f"/runs/{item['run_id']}/calls/{item['call_id']}"
    assert (await service.lee.post(path, json=decision)).status_code == 204


@pytest.mark.parametrize(
    ("payload", "outcome", "words"),
    [
        (YES, "= completed", "RESULT"),
        (NO, "= failed rejected", "Too much."),
        (None, "= failed rejected", "dismissed"),
    ],
)
async def test_a_decision_is_made_once_under_the_callers_name(serve, tab, payload, outcome, words):
    agent = shop()
    service = await serve(agent)
    chat = tab(service)
    await chat.run("Refund")
    request = [*chat.messages], [entry(chat.interrupts[0]["id"], payload)]
    stream = await chat.answer(payload)
    assert (stream.ending, stream.kinds[1]) == ("success", "TOOL_CALL_RESULT")
    assert chat.lines == ["user: Refund", REFUND, outcome, "assistant: It is done."]
    assert words in told(agent)[0]
    [info] = await agent.repository.list_runs()
    events = await journal(await Run.open(agent.repository, info.run_id))
    assert [it.payload.by for it in events if it.kind == "approval.resolved"] == ["kim"]

    await chat.run("Refund")  # whose call must not be taken for the earlier one
    again = events_in(await post(service.kim, *request[0], resume=request[1]))
    assert again[-1]["outcome"]["interrupts"] == chat.interrupts
    assert len(agent.paid) == (payload == YES)


@pytest.mark.parametrize(("payload", "words"), [("A17", "A17"), (None, "no answer")])
async def test_any_caller_answers_a_question(serve, tab, payload, words):
    agent = shop()
    chat = tab(await serve(agent), "ada")
    await chat.run("Ask")
    [asked] = chat.interrupts
    assert (asked["reason"], asked["message"]) == ("input_required", "Which order?")
    assert ((await chat.answer(payload)).ending, chat.lines[-2]) == ("success", "= completed")
    assert words in told(agent)[0]


async def test_a_message_decides_nothing_and_is_read_with_the_decision(serve, tab):
    agent = shop(response_presentation="direct")
    service = await serve(agent)
    await (one := tab(service)).run("Refund")
    two = tab(service, messages=one.messages)
    assert ((await two.run("Yes, do it")).ending, two.interrupts) == ("interrupt", one.interrupts)
    assert (await one.answer(None, say=["No, wait"])).ending == "success"
    said = ["user: Yes, do it", "user: No, wait", "assistant: It is done."]
    assert one.lines == ["user: Refund", REFUND, "= failed rejected", *said]
    assert (agent.paid, len(agent.model.requests)) == ([], 2)


async def test_a_caller_who_may_not_decide_waits_for_the_staff(serve, tab):
    agent = shop()
    service = await serve(agent)
    chat = tab(service, "ada")
    stream = chat.run("Refund")
    [item] = (await stream.until("CUSTOM", name="purra.waiting"))["value"]["pending"]
    await stream.abort()
    assert item == {"kind": "approval", "toolCallId": chat.messages[-1]["id"]}
    guessed = item["toolCallId"].replace(":call:", ":approval:")
    for payload in YES, NO:
        assert (await chat.run(resume=[entry(guessed, payload)])).ending == "forbidden"
    stream = chat.run("Please hurry", resume=[entry(guessed, None)])
    await stream.until("CUSTOM", name="purra.waiting")
    await decide(service, decision="approve")
    assert ((await stream).ending, len(agent.paid)) == ("success", 1)
    assert chat.lines[2:] == ["= completed", "user: Please hurry", "assistant: It is done."]


async def test_a_decision_that_another_has_forestalled_is_an_error_with_a_way_out(serve, tab):
    service = await serve(shop())
    chat = tab(service)
    await chat.run("Refund")
    await decide(service, decision="approve")
    for payload in NO, YES | {"editedArgs": {"order_id": "A17", "cents": 1}}:
        assert (await chat.answer(payload)).ending == "already_decided"
    assert ((await chat.answer(None)).ending, chat.interrupts) == ("success", [])
    assert chat.lines[2:] == ["= completed", "assistant: It is done."]


async def test_an_interrupt_of_a_canceled_run_does_not_hold_up_the_next_message(serve, tab):
    agent = shop()
    service = await serve(agent)
    await (chat := tab(service)).run("Refund")
    await tab(service).cancel()
    assert (await chat.answer(YES, say=["Hello"])).ending == "run_ended"
    assert ((await chat.answer(None)).ending, agent.paid) == ("success", [])
    assert chat.lines[2:] == ["= failed stopped", "user: Hello", "assistant: It is done."]


def payments(*script, review=None):
    @tool(policy="confirm", review=review)
    async def pay(cents: int) -> str:
        agent.paid.append(cents)
        return "paid"

    @tool(policy="read")
    async def wait() -> Sleep:
        return Sleep(86_400)

    agent = agent_of(script, pay, wait)
    agent.paid = []
    return agent


async def test_an_expired_approval_is_a_rejection(serve, tab):
    agent = payments(call("pay", cents=1), "Late.", review=lambda ctx, cents: Ask("Sure?", 3600))
    chat = tab(await serve(agent))
    with Clock(agent) as clock:
        await chat.run("Pay")
        assert chat.interrupts[0]["message"] == "Sure?" and chat.interrupts[0]["expiresAt"]
        await clock.advance(3601)
        assert (await chat.answer(YES)).ending == "approval_expired"
        assert (await chat.answer(None)).ending == "success"
    assert (chat.lines[2:], agent.paid) == (["= failed rejected", "assistant: Late."], [])


async def test_one_bad_entry_keeps_the_whole_request_from_being_taken(serve, tab):
    agent = payments([call("pay", cents=it) for it in (1, 2, 3)], "Done.")
    chat = tab(await serve(agent))
    await chat.run("Pay")
    [before] = await agent.repository.list_runs()
    wrong = [
        True,
        {},
        {"approved": "no"},
        YES | {"edited_args": {}},
        YES | {"editedArgs": {"cents": "x"}},
    ]
    for payload in wrong:
        assert (await chat.answer(YES, NO, payload)).ending == "invalid_argument"
    assert (await chat.answer(YES, NO, {}, say=["Thanks"])).ending == "invalid_argument"
    twice = [entry(it["id"], payload) for it in chat.interrupts for payload in (YES, NO)]
    assert (await chat.run(resume=twice)).ending == "invalid_argument"
    assert await agent.repository.list_runs() == [before]
    stream = await chat.answer(YES, NO, YES | {"editedArgs": {"cents": 30}})
    assert (stream.ending, agent.paid) == ("success", [1, 30])
    assert chat.lines[1:] == [
        *('pay{"cents":1}', "= completed"),
        *('pay{"cents":2}', "= failed rejected"),
        *('pay{"cents":30}', "= completed"),
        *("user: Thanks", "assistant: Done."),
    ]


async def test_an_approval_beside_a_sleep_is_still_asked_for(serve, tab):
    service = await serve(payments([call("pay", cents=1), call("wait")]))
    for chat, said in (tab(service), ["Pay"]), (tab(service), []):
        assert ((await chat.run(*said)).ending, len(chat.interrupts)) == ("interrupt", 1)


async def test_a_sub_agents_approval_is_the_threads(serve, tab):
    clerk = payments(call("pay", cents=5), "PRIVATE")
    agent = agent_of([call("clerk", task="PRIVATE"), "Paid."], clerk.as_tool(name="clerk"))
    chat = tab(await serve(agent))
    streams = [await chat.run("Pay"), await chat.answer(YES)]
    assert ([it.ending for it in streams], clerk.paid) == (["interrupt", "success"], [5])
    calls = ["clerk{}", "= completed", 'pay{"cents":5}', "= completed"]
    assert chat.lines == ["user: Pay", *calls, "assistant: Paid."]
    assert "PRIVATE" not in repr([it.events for it in streams])


@pytest.mark.parametrize(
    ("payload", "outcome"),
    [({"result": "Sent"}, "= completed"), ({"error": "Sent"}, "= failed tool_error")],
)
async def test_a_result_from_outside_can_be_given_by_one_who_may_decide(
    serve, tab, payload, outcome
):
    agent = shop()
    chat = tab(await serve(agent))
    await chat.run("Ship")
    assert chat.interrupts[0]["reason"] == "purra:external"
    assert (await chat.answer({})).ending == "invalid_argument"
    assert (await chat.answer({"result": 1, "error": "x"})).ending == "invalid_argument"
    assert (await chat.answer(payload)).ending == "success"
    assert (chat.lines[1:3], told(agent)) == (['ship{"order_id":"A17"}', outcome], ["Sent"])


async def test_dismissing_it_waits_and_an_uncertain_write_is_left_to_the_host(serve, tab):
    @tool(policy="confirm")
    async def ship() -> Later:
        return Later(timeout_s=60)

    agent = agent_of([call("ship"), "Shipped."], ship)
    chat = tab(await serve(agent))
    with Clock(agent) as clock:
        await chat.run("Ship")
        approval = entry(chat.interrupts[0]["id"], YES)
        assert (await chat.run(resume=[approval])).ending == "interrupt"
        stream = chat.run(resume=[approval, entry(chat.interrupts[0]["id"], None)])
        for kind in "external", "uncertain":
            [item] = (await stream.until("CUSTOM", name="purra.waiting"))["value"]["pending"]
            assert item["kind"] == kind
            await clock.advance(61)
        [item] = await agent.repository.pending()
        await (await agent.resume(item.run_id)).reconcile(item.call_id, Happened("shipped"))
        assert ((await stream).ending, chat.lines[-1]) == ("success", "assistant: Shipped.")
