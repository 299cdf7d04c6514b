"""The inbox in a browser, with a worker to carry out what is decided."""

from decimal import Decimal

import pytest
from playwright.async_api import expect

from tests.inspector.shop import Shop, asks, refund_of
from tests.inspector.support import MARKUP, ON_THE_SHARED_LOOP, check_accessible, payloads

pytestmark = ON_THE_SHARED_LOOP


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def test_each_kind_of_item_is_decided_by_keyboard(desk, page):
    shop = Shop()
    ui = await desk.serve()
    await ui.open(page, "/inbox")
    await expect(page.get_by_text("Nothing waits on you")).to_be_visible()
    export, wire = asks(("export", {"name": "all"})), asks(("wire", {"to": MARKUP}))
    question = asks(("ask_user", {"question": MARKUP}))
    steps = [
        (refund_of("A1", memo=MARKUP), None, "Approve", "refunded A1"),
        (refund_of("A2"), "Too late", "Reject", "Too late"),
        (question, "Blue\nor green", "Answer", "Blue\nor green"),
        (export, "orders.csv", "Resolve", "orders.csv"),
        (export, "Disk full", "It failed", "Disk full"),
        (wire, "Sent as W7", "It happened", "Sent as W7"),
    ]
    runs = [await desk.submit(shop.agent, step[0]) for step in steps]
    await desk.work(shop.agent)

    cards = page.get_by_role("article")
    await expect(cards.locator("a.id")).to_have_text([run.id for run in runs])
    await expect(cards.nth(2).locator(".question")).to_have_text(MARKUP)
    await expect(cards.last).to_contain_text("ConnectionError")
    await expect(cards.locator("img, script, b")).to_have_count(0)
    await check_accessible(page)
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 360, "height": 700})
    await check_accessible(page)
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    for run, (_, text, name, told) in zip(runs, steps, strict=True):
        card = cards.filter(has_text=run.id)
        if text:
            await card.get_by_role("textbox").fill(text)
        await button(card, name).press("Enter")
        assert told in (await run.result()).output
    await expect(cards).to_have_count(0)
    assert shop.done == [("wire", MARKUP), ("refund", "A1", Decimal("12.50"), 0, MARKUP)]
    assert (await payloads(runs[0], "approval.resolved"))[0].by == "ada"


async def test_an_edit_shows_what_is_invisible_and_changes_nothing_else(desk, page):
    shop, memo = Shop(), "Pay\r\nto \u202eeve\u200b\U000e0041\xa0\x1b 😀 \\u0041"
    account = 123456789012345678901234567891
    run = await desk.submit(shop.agent, refund_of(amount="0.10", account=account, memo=memo))
    await (await desk.serve(shop.agent)).open(page, "/inbox")
    marks = [r"\r", r"\u202e", r"\u200b\udb40\udc41\u00a0\u001b"]
    await expect(page.locator(".arguments mark")).to_have_text(marks)

    await page.get_by_text("Edit", exact=True).click()
    await expect(button(page, "Approve")).to_be_hidden()
    field, refusal = page.get_by_label("Arguments, as JSON"), page.get_by_role("alert")
    asked = await field.input_value()
    assert all(mark in asked for mark in marks)
    for text, problem in [
        (asked.replace('"A1",', '"A2"'), "not valid JSON"),
        (asked.replace('"A1"', "2"), "do not fit the tool"),
    ]:
        await field.fill(text)
        await button(page, "Approve with these arguments").click()
        await expect(refusal).to_contain_text(problem)
        await expect(field).to_have_value(text)
    await check_accessible(page)

    await field.fill(asked.replace("A1", "A\u20602"))
    await button(page, "Approve with these arguments").click()
    await expect(refusal).to_contain_text("invisible characters")
    await expect(field).to_have_value(asked.replace("A1", r"A\u20602"))
    await button(page, "Approve with these arguments").click()
    await expect(page.locator("#toast")).to_have_text("Approved, with your arguments.")
    await run.result()
    assert shop.done == [("refund", "A\u20602", Decimal("0.10"), account, memo)]


@pytest.mark.parametrize("is_phone", [False, True])
async def test_the_page_says_who_decided_first(desk, page, is_phone):
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})
    shop = Shop()
    first, second = [await desk.submit(shop.agent, refund_of(order)) for order in ("A1", "A2")]
    await (await desk.serve()).open(page, "/inbox")
    card = page.get_by_role("article").first
    await button(card, "Approve").hover()
    await first.approve((await first.snapshot()).pending[0].call_id, by="bob")
    await expect(card).to_have_attribute("data-gone", "")

    await page.mouse.down()
    await page.mouse.up()
    await expect(card.get_by_role("alert")).to_contain_text("bob has already approved this call")
    assert (await second.snapshot()).pending


async def test_a_double_click_does_not_reach_the_button_that_comes_under_it(desk, page):
    run = await desk.submit(Shop().agent, refund_of())
    await (await desk.serve()).open(page, "/inbox")
    await page.get_by_text("Edit", exact=True).click()
    await page.get_by_text("Stop editing").dblclick(position={"x": 5, "y": 5})
    await page.get_by_label("Reason for rejecting").press("Enter")
    await expect(page.locator("#toast")).to_have_text("Rejected.")
    assert not (await payloads(run, "approval.resolved"))[0].approved


async def test_going_back_puts_no_edit_into_another_calls_form(desk, page):
    agent = Shop().agent
    first, _ = [await desk.submit(agent, refund_of(order)) for order in ("A1", "A2")]
    await (await desk.serve()).open(page, "/inbox")
    field = page.get_by_label("Arguments, as JSON").first
    await page.get_by_text("Edit", exact=True).first.click()
    await field.fill('{"order": "A1", "amount": "1"}')
    await page.get_by_role("link", name=first.id).click()
    await page.wait_for_url("**/run?*")
    await first.cancel()
    async with page.expect_request(lambda it: "purra-live" in it.headers and "inbox" in it.url):
        await page.go_back()
    assert "A2" in await field.input_value()


async def test_what_was_typed_outlasts_a_restart_with_a_new_token(desk, page):
    run = await desk.submit(Shop().agent, asks(("ask_user", {"question": "Which?"})))
    ui = await desk.serve()
    await ui.open(page, "/inbox")
    await page.get_by_role("textbox").fill("The blue one")
    await ui.stop()
    await button(page, "Answer").click()
    await expect(page.get_by_role("alert")).to_contain_text("Check that ar ui is running")

    await ui.start(token=None)
    await button(page, "Answer").click()
    await expect(page.get_by_role("alert")).to_contain_text("Open the link that ar ui printed")
    await ui.open(await page.context.new_page())
    await button(page, "Answer").click()
    await expect(page.locator("#toast")).to_have_text("Answered.")
    assert (await payloads(run, "tool.result"))[0].content == "The blue one"
