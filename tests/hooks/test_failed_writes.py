"""`after_failed_write`: whether a turn's later writes run once one has failed."""

import pytest

from purra import Ask, Deny, Happened, Later, ToolError, tool
from purra.testing import call
from tests.hooks.support import completed, failures, one_turn, payer, raises, saying, waiting
from tests.support import agent_of, by_turn

RECEIPT = call("pay", order="receipt")


def charging(outcome, **options):
    @tool(**{"policy": "write"} | options)
    async def charge() -> str:
        return await saying(outcome)()

    return charge


@pytest.mark.parametrize("rule", ["continue", "skip"])
@pytest.mark.parametrize(
    ("code", "first", "charge"),
    [
        ("tool_error", call("charge"), charging(ToolError("Declined."))),
        ("denied", call("charge"), charging("Ok.", review=saying(Deny("No.")))),
        ("rejected", call("charge"), charging("Ok.", review=saying(Ask(expires_s=0.01)))),
        ("invalid_arguments", call("charge", cents=1), charging("Ok.")),
        ("unknown_tool", call("chrage"), charging("Ok.")),
    ],
)
async def test_no_receipt_follows_a_failed_charge(rule, code, first, charge):
    pay, paid = payer("write")
    async with one_turn([first, RECEIPT], charge, pay, after_failed_write=rule) as agent:
        run = await agent.submit("Go")
        await run.result()
    assert await failures(run) == [code] + ["skipped"] * (rule == "skip")
    assert len(paid) == (rule == "continue")


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_rejection_skips_a_later_write_whether_or_not_it_is_approved(is_approved):
    pay, paid = payer()
    agent = one_turn([call("pay", order="A"), RECEIPT], pay, after_failed_write="skip")
    run = await agent.submit("Go")
    charge, receipt = (await run.wait()).pending
    if is_approved:
        await run.approve(receipt.call_id)
    await run.reject(charge.call_id)
    assert (await run.wait()).status == "completed"
    assert (await failures(run), paid) == (["rejected", "skipped"], [])
    assert await agent.repository.pending() == []


async def test_earlier_writes_reads_and_later_turns_are_not_skipped():
    (pay, paid), (look, looked) = payer("write"), payer("read", name="look")
    turn = [
        call("look", order="fails", cents=-1),
        call("look", cents="malformed"),
        call("pay", order="earlier"),
        call("pay", order="fails", cents=-1),
        call("look", order="later"),
        RECEIPT,
    ]
    agent = agent_of(by_turn(turn, RECEIPT, "Done."), pay, look, after_failed_write="skip")
    run = await completed(agent)
    assert (paid, looked) == ([("earlier", 100), ("receipt", 100)], [("later", 100)])
    assert (await failures(run)).count("skipped") == 1


@pytest.mark.parametrize("outcome", [Later(), ConnectionResetError()])
@pytest.mark.parametrize("happened", [False, True])
async def test_a_write_whose_outcome_comes_later_decides_then(outcome, happened):
    pay, paid = payer("write")
    agent = one_turn([call("charge"), RECEIPT], charging(outcome), pay, after_failed_write="skip")
    run, item = await waiting(agent)
    assert paid == []
    if not happened:
        await run.resolve(item.call_id, error="Declined.")
    elif item.kind == "uncertain":
        await run.reconcile(item.call_id, Happened("Charged."))
    else:
        await run.resolve(item.call_id, "Charged.")
    await run.result()
    assert len(paid) == happened


async def test_a_skipped_call_can_no_longer_be_approved():
    pay, paid = payer()
    turns = by_turn([call("pay", order="A"), RECEIPT], RECEIPT, "Done.")
    run = await agent_of(turns, pay, after_failed_write="skip").submit("Go")
    charge, receipt = (await run.wait()).pending
    await run.reject(charge.call_id)
    await run.wait()
    with raises("not_pending"):
        await run.approve(receipt.call_id)
    assert paid == []


async def test_an_approver_is_asked_in_the_order_of_the_calls_and_not_about_a_skipped_one():
    asked, charge = [], charging("Ok.", review=saying(Ask()))
    agent = one_turn([call("charge"), RECEIPT], charge, payer()[0], after_failed_write="skip")
    await agent.invoke("Go", approver=lambda item: asked.append(item.tool))
    assert asked == ["charge"]


@pytest.mark.parametrize("is_approved", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agent_that_can_write_waits_for_the_charge(is_approved, depth):
    pay, paid = payer("write")
    mailer = one_turn([RECEIPT], pay, name="mailer")
    if depth == 2:
        mailer = one_turn([call("inner", task="Go")], mailer.as_tool("inner"), name="mailer")
    turn = [call("charge"), call("mailer", task="Send it")]
    charge = charging("Ok.", policy="confirm")
    run, item = await waiting(one_turn(turn, charge, mailer.as_tool(), after_failed_write="skip"))
    assert paid == []
    await (run.approve if is_approved else run.reject)(item.call_id)
    await run.result()
    assert await failures(run) == ([] if is_approved else ["rejected", "skipped"])
    assert len(paid) == is_approved


async def test_a_sub_agent_that_may_only_read_is_not_held_back():
    (pay, _), (look, looked) = payer("write"), payer("read", name="look")
    scout = one_turn([call("look", order="A")], look, pay, name="scout")
    tools = charging("Ok.", policy="confirm"), scout.as_tool(allowed_tools=["look"])
    turn = [call("charge"), call("scout", task="Look")]
    await waiting(one_turn(turn, *tools, after_failed_write="skip"))
    assert looked == [("A", 100)]


async def test_a_deploy_may_remove_a_sub_agent_that_is_held_back():
    pay, paid = payer("write")
    mailer, charge = one_turn([RECEIPT], pay, name="mailer"), charging("Ok.", policy="confirm")
    turn = [call("charge"), call("mailer", task="Send it")]
    async with one_turn(turn, charge, mailer.as_tool(), after_failed_write="skip") as old:
        run, item = await waiting(old)
    async with old.replace(tools=[charge], on_change="adopt") as new:
        await (run := await new.resume(run.id)).approve(item.call_id)
        await run.result()
    assert (await failures(run), paid) == (["tool_changed"], [])
