"""`Hooks.review` and `@tool(review=)`: the verdicts, and who may overrule whom."""

import asyncio
from datetime import date
from itertools import product

import pytest

from purra import Allow, Ask, Budgets, Deny, Hooks, Refused, RunContext, Tool, tool
from purra.testing import call
from purra.tools import ask_user
from tests.hooks.support import (
    CARD,
    PAY,
    completed,
    failures,
    hanging,
    one_turn,
    parent_of,
    payer,
    raises,
    saying,
    sent_text,
    stored_text,
    tool_texts,
    waiting,
)
from tests.planning.support import plan, planning_agent, step
from tests.support import agent_of, kinds

VERDICTS = {"none": None, "allow": Allow(), "ask": Ask(), "deny": Deny("Too much.")}


async def outcome(agent, paid):
    run = await agent.submit("Go")
    if (await run.wait()).pending:
        assert not paid
        return "ask"
    assert await failures(run) == ([] if paid else ["denied"])
    return "allow" if paid else "deny"


@pytest.mark.parametrize("policy", ["read", "write", "confirm"])
async def test_the_strictest_verdict_wins_and_the_policy_decides_if_all_abstain(policy, styled):
    for own, hooked in product(VERDICTS, repeat=2):
        pay, paid = payer(policy, review=styled(lambda ctx, own=own, **_: VERDICTS[own]))
        hooks = Hooks(review=styled(lambda *_, hooked=hooked: VERDICTS[hooked]))
        expected = max(own, hooked, key=list(VERDICTS).index)
        if expected == "none":
            expected = "ask" if policy == "confirm" else "allow"
        assert await outcome(one_turn(PAY, pay, hooks=hooks), paid) == expected, (own, hooked)


@pytest.mark.parametrize(
    ("policy", "childs", "parents", "expected"),
    [
        ("confirm", "none", "allow", "ask"),
        ("confirm", "allow", "none", "allow"),
        ("confirm", "allow", "ask", "ask"),
        ("confirm", "allow", "deny", "deny"),
        ("write", "ask", "allow", "ask"),
        ("write", "deny", "allow", "deny"),
        ("read", "none", "deny", "deny"),
    ],
)
async def test_a_root_can_only_make_a_descendants_calls_stricter(policy, childs, parents, expected):
    pay, paid = payer(policy)
    child = one_turn(PAY, pay, hooks=Hooks(review=saying(VERDICTS[childs])))
    hooks = Hooks(review=lambda ctx, tool, _: VERDICTS[parents] if tool == "pay" else None)
    assert await outcome(parent_of(parent_of(child), hooks=hooks), paid) == expected


async def test_a_review_that_both_agents_have_still_judges_with_the_roots_deps():
    def review(ctx, tool, arguments):
        return Deny("Too much.") if arguments.get("cents", 0) > ctx.deps["most"] else None

    pay, paid = payer("write")
    child = one_turn(PAY, pay, hooks=Hooks(review=review), deps={"most": 1000})
    root = parent_of(child, hooks=Hooks(review=review), deps={"most": 500})
    assert await outcome(root, paid) == "deny"


async def test_a_tools_review_gets_typed_arguments_and_the_hook_gets_json():
    own, hooked = saying(None), saying(None)

    @tool(policy="read", review=own)
    def book(day: date, seats: int) -> str:
        return "Booked."

    agent = one_turn(
        call("book", day="2027-03-04", seats="2"), book, hooks=Hooks(review=hooked), deps="client"
    )
    run = await completed(agent, session="chat", scope={"user": 7}, labels={"tenant": "a"})
    [(ctx, keywords)], [(its_ctx, name, arguments)] = own.calls, hooked.calls
    assert keywords == {"day": date(2027, 3, 4), "seats": 2}
    assert (name, arguments) == ("book", {"day": "2027-03-04", "seats": 2})
    for it in ctx, its_ctx:
        assert isinstance(it, RunContext)
        told = it.run_id, it.session, it.scope, it.labels, it.deps
        assert told == (run.id, "chat", {"user": 7}, {"tenant": "a"}, "client")


async def test_a_review_cannot_change_the_call_or_the_run():
    def meddle(ctx, tool, arguments):
        arguments["cents"], ctx.scope["user"], ctx.labels["tenant"] = 1, 8, "b"

    pay, paid = payer("write")
    agent = one_turn(PAY, pay, hooks=Hooks(review=meddle))
    run = await completed(agent, scope={"user": 7}, labels={"tenant": "a"})
    snapshot = await run.snapshot()
    assert (paid, snapshot.scope, snapshot.labels) == ([("A", 700)], {"user": 7}, {"tenant": "a"})


async def test_an_invalid_call_is_never_reviewed():
    review = saying(Allow())
    calls = [call("pay", cents="lots"), call("missing")]
    run = await completed(one_turn(calls, payer()[0], hooks=Hooks(review=review)))
    assert (await failures(run), review.calls) == (["invalid_arguments", "unknown_tool"], [])


@pytest.mark.parametrize("verdict", [Deny("Too much."), Refused("Too much.")])
async def test_the_model_alone_is_told_why_a_call_was_denied(verdict):
    run = await completed(one_turn(PAY, payer(review=saying(verdict))[0]))
    assert "Too much." in (await tool_texts(run))[0]
    assert "Too much." not in repr([event async for event in run.events()])
    assert not {"tool.started", "approval.requested"} & set(await kinds(run))


@pytest.mark.parametrize(
    "fault", [KeyError(CARD), asyncio.CancelledError(CARD), SystemExit(CARD), True, False, Allow]
)
async def test_a_review_that_breaks_denies_and_only_the_log_says_why(fault, caplog):
    pay, paid = payer("write", review=saying(Allow()))
    agent = one_turn(PAY, pay, hooks=Hooks(review=saying(fault)))
    assert await outcome(agent, paid) == "deny"
    assert CARD not in await stored_text(agent.repository) + sent_text(agent.model)
    assert (CARD if isinstance(fault, BaseException) else "must return") in caplog.text


async def test_several_asks_give_every_note_and_the_earliest_expiry():
    pay, _ = payer(review=saying(Ask("Large.", 3600)))
    _, item = await waiting(one_turn(PAY, pay, hooks=Hooks(review=saying(Ask("New user.", 60)))))
    assert item.note == "Large.\nNew user."
    assert (item.expires_at - item.since).total_seconds() == pytest.approx(60)


@pytest.mark.parametrize("status", ["canceled", "failed"])
async def test_a_review_that_hangs_is_ended_by_a_stop_and_asked_again_in_a_retry(status):
    (pay, paid), review = payer("write"), hanging()
    agent = one_turn(PAY, pay, hooks=Hooks(review=review))
    run = await agent.submit(
        "Go", budgets=Budgets(None, deadline_s=0.05 if status == "failed" else 99)
    )
    if status == "canceled":
        await review.entered.wait()
        await run.cancel()
    assert (await run.wait()).status == status
    again = agent.replace(hooks=Hooks(review=saying(Deny("No."))))
    retry = await again.retry(run.id, budgets=Budgets(None))
    assert "No." in (await tool_texts(retry))[0]
    assert paid == []


async def test_a_verdict_is_not_asked_for_again_after_a_resume_or_in_a_retry(repository):
    review = saying(Ask("Large."))
    pay, paid = payer("write", review=review)
    async with one_turn(PAY, pay, repository=repository) as agent:
        run, _ = await waiting(agent)
    async with agent.replace() as agent:
        await (await agent.resume(run.id)).cancel()
        retry = await agent.retry(run.id)
        [item] = (await retry.wait()).pending
        await retry.approve(item.call_id)
        await retry.result()
    assert (item.note, len(review.calls), paid) == ("Large.", 1, [("A", 700)])


@pytest.mark.parametrize("is_approved_late", [False, True])
async def test_a_sub_agent_that_is_held_back_keeps_its_share_of_the_budget(is_approved_late):
    first_began, second_began = asyncio.Event(), asyncio.Event()

    async def work(request):
        (first_began if request.messages[-1].text == "first" else second_began).set()
        await second_began.wait()
        return "Done."

    async def review(ctx, tool, arguments):
        if arguments["task"] == "second":
            await first_began.wait()
            return Ask() if is_approved_late else None
        return None

    calls = [call("clerk", task="first"), call("clerk", task="second")]
    async with one_turn(
        calls, agent_of(work).as_tool("clerk"), hooks=Hooks(review=review)
    ) as agent:
        run = await agent.submit("Go.")
        async for event in run.events():
            assert event.kind != "tool.failed"
            if event.kind == "approval.requested":
                await run.approve(event.payload.call_id)
    assert second_began.is_set()


async def test_a_question_and_a_sub_agent_can_be_put_to_a_person_and_amended():
    child = agent_of(lambda request: request.messages[-1].text.upper())
    calls = [call("clerk", task="pay"), call("ask_user", question="Why?")]
    agent = one_turn(calls, child.as_tool("clerk"), ask_user, hooks=Hooks(review=saying(Ask())))
    run = await agent.submit("Go")
    task, question = (await run.wait()).pending
    with raises("not_pending"):
        await run.answer(question.call_id, "Too early.")
    await run.approve(task.call_id, arguments={"task": "wait"})
    await run.approve(question.call_id, arguments={"question": "When?"})
    [item] = (await run.wait()).pending
    assert (item.kind, item.arguments) == ("input", {"question": "When?"})
    await run.answer(item.call_id, "Now.")
    assert [text.splitlines()[-1] for text in await tool_texts(run)] == ["WAIT", "Now."]


async def test_a_tool_from_a_schema_takes_a_review():
    ran = []
    parameters = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    pay = Tool(
        lambda cents: ran.append(cents),
        name="pay",
        parameters=parameters,
        policy="confirm",
        review=lambda ctx, cents: Allow() if cents < 100 else Deny("Too much."),
    )
    await completed(one_turn([call("pay", cents=500), call("pay", cents=5)], pay))
    assert ran == [5]


async def test_a_steps_calls_are_reviewed_but_not_the_request_for_a_plan():
    review = saying(Deny("No."))
    replies = [[call("make_plan"), call("look")], plan(step("a", "pay")), call("pay"), "FAILED"]
    agent, ran = planning_agent([*replies, plan(step("b")), "Sorry."], hooks=Hooks(review=review))
    await completed(agent)
    assert ([name for _, name, _ in review.calls], ran) == (["pay"], [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Ask(None),
        lambda: Ask(expires_s=0),
        lambda: Ask(expires_s=-1),
        lambda: Ask(expires_s=True),
        lambda: Ask(expires_s="60"),
        lambda: Ask(expires_s=float("nan")),
        lambda: Ask(expires_s=1e300),
        lambda: Deny(None),
        lambda: Hooks(review=Allow()),
        lambda: payer(review="strict"),
        lambda: agent_of([], hooks={"review": print}),
        lambda: agent_of([], after_failed_write="stop"),
    ],
)
def test_a_bad_value_is_refused_where_it_is_made(make):
    with raises("invalid_argument"):
        make()
