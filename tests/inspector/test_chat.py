"""Chatting with a target, and starting a workflow."""

import asyncio
import re
from contextlib import aclosing

from playwright.async_api import expect

from purra import Flow, Hooks, Refused, Run, Session, Workflow, tool
from tests.inspector.shop import Shop, refund_of
from tests.inspector.support import MARKUP, ON_THE_SHARED_LOOP, check_accessible, form_on

pytestmark = ON_THE_SHARED_LOOP


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message")).to_have_value("")


async def test_a_conversation_with_a_second_message_and_an_approval(desk, page):
    shop = Shop()
    ui = await desk.serve(shop.agent)
    await ui.open(page, "/chat")
    await expect(page).to_have_url(re.compile(r"/chat\?session=chat-\w+$"))
    await check_accessible(page)
    turns, address = page.locator("#turns"), page.url

    await say(page, "slowly")
    await expect(turns).to_contain_text("Well,")
    await say(page, MARKUP)
    shop.gate.set()
    await expect(turns).to_contain_text(f"Well, You said: slowly + {MARKUP}")
    await expect(turns.locator("img, script, b")).to_have_count(0)
    [info] = await desk.runs.list_runs()
    await (await Run.open(desk.runs, info.run_id)).result()

    await say(page, refund_of())
    await page.get_by_role("button", name="Approve", exact=True).dblclick()
    await expect(turns).to_contain_text("The tool said: refunded A1")
    await check_accessible(page)
    assert len(shop.done) == 1

    await page.get_by_role("link", name="New chat").click()
    await page.get_by_role("link", name=address.partition("=")[2]).click()
    await expect(turns).to_contain_text("The tool said: refunded A1")


async def test_an_answer_goes_on_after_a_restart_of_the_server(desk, page):
    shop = Shop()
    ui = await desk.serve(shop.agent)
    await ui.open(page, "/chat?session=s")
    await say(page, "slowly")
    await expect(page.locator("#turns")).to_contain_text("Well,")
    await page.get_by_label("Message").fill("Not sent yet")
    await ui.stop()
    shop.gate.set()
    await ui.start()
    await expect(page.locator("#turns")).to_contain_text("Well, You said: slowly")
    await expect(page.get_by_label("Message")).to_have_value("Not sent yet")


async def test_a_message_whose_reply_was_lost_is_not_added_again(desk, page):
    shop = Shop()
    await (await desk.serve(shop.agent)).open(page, "/chat?session=s")

    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    await page.route("**/act/send", lose_the_reply, times=1)
    await page.get_by_label("Message").fill("Hello")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("No answer came")
    await say(page, "Hello")
    await expect(page.locator("#turns")).to_contain_text("You said: Hello")
    assert [it.role for it in await Session(desk.runs, "s").messages()].count("user") == 1


async def test_repeated_empty_and_refused_messages_add_nothing(desk):
    def on_input(ctx, messages):
        if "secret" in messages[0].text:
            raise Refused("No secrets.")

    http = await desk.client(await desk.serve(Shop(hooks=Hooks(on_input=on_input)).agent))
    form = {"text": "Hello", "key": "a" * 20, "session": "s"}
    replies = await asyncio.gather(*(http.post("/act/send", json=form) for _ in range(3)))
    assert all(reply.is_success for reply in replies)
    for text, message in (" \n", "Write a message first."), ("A secret", "No secrets."):
        reply = await http.post("/act/send", json=form | {"text": text, "key": "b" * 20})
        assert (reply.status_code, reply.json()["message"]) == (400, message)
    assert [it.role for it in await Session(desk.runs, "s").messages()].count("user") == 1


async def test_a_workflow_is_started_and_approved(desk, page):
    @tool(policy="confirm")
    async def charge(cents: int) -> int:
        return cents

    async def billing(flow: Flow, cents: int) -> str:
        return f"Charged {await flow.call(charge, cents=cents)}"

    await (await desk.serve(Workflow(billing, tools=[charge]))).open(page, "/chat")
    await page.get_by_label("Input, as JSON").fill("many")
    await page.get_by_role("button", name="Start a Run").click()
    await expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    await check_accessible(page)
    await page.get_by_label("Input, as JSON").fill("250")
    await page.get_by_role("button", name="Start a Run").click()
    await page.get_by_role("button", name="Approve", exact=True).click()
    await expect(page.locator("main")).to_contain_text("Charged 250")
    await expect(page.get_by_role("link", name="Fork")).to_have_count(0)


async def test_an_answer_is_canceled_while_it_streams(desk):
    http = await desk.client(await desk.serve(Shop().agent))
    await http.post("/act/send", json={"text": "slowly", "key": "a" * 20, "session": "s"})
    run = await Run.open(desk.runs, "ui-" + "a" * 20)
    async with aclosing(run.events()) as events:
        while (await anext(events)).kind != "output.delta":
            pass
    form = await form_on(http, "/chat?session=s", "/act/cancel")
    assert (await http.post("/act/cancel", json=form)).is_success
    assert (await run.wait()).status == "canceled"
    text = (await http.get("/chat?session=s")).text
    assert "Canceled by ada" in text and "failed" not in text
    assert (await http.post("/act/cancel", json=form)).json()["code"] == "run_ended"
