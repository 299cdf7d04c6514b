"""With `live=True` the Agent's own model answers, and only the tools are played back."""

import pytest

from purra import Context, Later, ModelError, Retries, Sleep, tool
from purra.testing import Clock, ScriptedModel, call, replay
from tests.replay.desk import REPLIES, ask_above, desk, finish, recorded
from tests.replay.test_changes import REFUND, booking, told
from tests.support import agent_of

TRACK, ASK = REPLIES[0]
_, PAY, ANSWER = REPLIES
PAYS = 'calls refund {"order_id":"A17","cents":700}'


async def test_the_model_is_given_the_recorded_results_under_a_new_prompt():
    called, context = [], Context(providers=[lambda request: "Material."])
    run = await recorded(context=context)
    today = desk(
        called,
        [ModelError("provider_error", "Busy.", retryable=True), ASK, TRACK, PAY, ANSWER],
        instructions="Be kind.",
        context=Context(providers=[called.append]),
        retries=Retries(backoff_s=0.001),
    )
    assert await replay(today, run, live=True) == []
    messages = today.model.requests[-2].messages
    results = [it.text for it in messages if it.role == "tool"]
    assert results == ["It broke.", "A17 is in Tromsø \ud83c", "paid 700"]
    assert (messages[0].text, messages[1].text[-9:]) == ("Be kind.", "Material.")
    assert (called, await today.repository.list_runs()) == ([], [])


@pytest.mark.parametrize(
    ("change", "kind", "expected"),
    [
        (
            {"replies": [REPLIES[0], call("refund", order_id="A17", cents=7)]},
            "action",
            ("model call 2", PAYS, PAYS.replace("700", "7")),
        ),
        ({"replies": [REPLIES[0], ANSWER]}, "action", ("the calls", PAYS, "(nothing)")),
        (
            {"replies": [*REPLIES[:2], PAY]},
            "action",
            ("model call 3", "(nothing)", PAYS),
        ),
        (
            {"replies": REPLIES, "review": ask_above(1000)},
            "action",
            (REFUND, "asks for approval: A large one.", "runs as a write"),
        ),
        (
            {"replies": [*REPLIES[:2], "Paid."]},
            "output",
            ("the answer", "answers: Refunded.", "answers: Paid."),
        ),
        (
            {"replies": [*REPLIES[:2], ModelError("invalid_request", "No.")]},
            "action",
            ("the answer", "answers: Refunded.", "fails with invalid_request: No."),
        ),
    ],
    ids=["other arguments", "a call less", "a call more", "review", "answer", "failure"],
)
async def test_what_it_does_otherwise_is_a_difference_and_runs_no_tool(change, kind, expected):
    called = []
    differences = await replay(desk(called, **change), await recorded(), live=True)
    assert (told(differences), differences[0].kind, called) == ([expected], kind, [])


async def test_writes_in_another_order():
    one, two = (call("refund", order_id=it, cents=1) for it in "AB")
    run = await recorded([one, two, ANSWER])
    [difference] = await replay(desk([], [two, one, ANSWER]), run, live=True)
    assert difference.where == "the order of writes"


async def test_amendments_rejections_and_messages_are_played_back():
    async with desk([], [PAY, call("refund", order_id="B", cents=900), ANSWER]) as agent:
        run = await agent.submit("Refund A17")
        [item] = (await run.wait()).pending
        await run.steer("And B.")
        await run.approve(item.call_id, arguments={"order_id": "A17", "cents": 600})
        await run.reject((await run.wait()).pending[0].call_id, "Too much.")
        await run.result()
    today = desk([], [PAY, call("refund", order_id="B", cents=900), ANSWER])
    assert await replay(today, run, live=True) == []
    assert [[it.text for it in request.messages] for request in today.model.requests] == [
        [it.text for it in request.messages] for request in agent.model.requests
    ]


async def test_a_run_that_was_canceled_while_it_waited_stops_there():
    async with desk([], [PAY]) as agent:
        await (run := await agent.submit("Refund A17")).wait()
        assert await replay(desk([], [PAY]), run, live=True) == []
        await run.cancel()
    assert await replay(desk([], [PAY]), run, live=True) == []
    assert told(await replay(desk([], ["No."]), run, live=True)) == [
        ("the calls", PAYS, "(nothing)")
    ]


async def test_sleeps_and_late_results_come_at_once():
    rest = tool(policy="read", name="rest")(lambda: Sleep(86_400, "rested"))
    order = tool(policy="write", name="order")(lambda: Later())
    replies = [call("rest"), call("order"), "Done."]
    async with agent_of(replies, rest, order) as agent:
        with Clock(agent) as clock:
            run = await agent.submit("Go")
            await clock.advance(90_000)
            await run.resolve((await run.wait()).pending[0].call_id, "delivered")
            await run.result()
    today = agent.replace(model=ScriptedModel(replies))
    assert await replay(today, run, live=True) == []
    assert [it.text for it in today.model.requests[2].messages[2::2]] == ["rested", "delivered"]


async def test_a_sub_agent_may_be_given_its_task_in_other_words():
    def build(called, task, order_id="A17"):
        child = desk(called, [call("track", order_id=order_id), f"Did: {task}"], name="clerk")
        return agent_of([call("clerk", task=task), "Done."], child.as_tool())

    run, called = await finish(await build([], "Find A17.").submit("Go")), []
    assert await replay(build(called, "Where is A17?"), run, live=True) == []
    [difference] = await replay(build(called, "Find A17.", "B2"), run, live=True)
    assert (difference.where, called) == ("sub-agent 'clerk', model call 2", [])


async def test_a_workflows_agents_answer():
    run, called = await finish(await booking([], replies=["Wet."]).submit("Oslo")), []
    assert await replay(booking(called, replies=["Wet."]), run, live=True) == []
    [answer] = await replay(booking(called, replies=["Damp."]), run, live=True)
    [step] = await replay(booking(called, cents=5), run, live=True)
    assert (answer.now, step.where, called) == ("answers: Damp. Bye", "step 2", [])
