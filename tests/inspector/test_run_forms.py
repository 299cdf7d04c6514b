"""The forms on a Run's page, in a browser."""

from urllib.parse import parse_qs, urlsplit

from playwright.async_api import expect

from purra import Budgets, Run, Session
from tests.inspector.shop import Shop, asks, refund_of
from tests.inspector.support import (
    ON_THE_SHARED_LOOP,
    check_accessible,
    form_on,
    move_the_date,
    payloads,
)

pytestmark = ON_THE_SHARED_LOOP

TRIP = asks(("book", {"city": "Oslo"}), ("mail", {"text": "Hi"}), ("book", {"city": "Rome"}))


async def follow(desk, page, name):
    """Press a button that starts a Run, and return that Run once its page is open."""
    async with page.expect_navigation():
        await page.get_by_role("button", name=name, exact=True).click()
    return await Run.open(desk.runs, parse_qs(urlsplit(page.url).query)["id"][0])


async def test_steer_and_decide_with_a_worker_and_cancel(desk, page):
    shop = Shop()
    steered, canceled = [await desk.submit(shop.agent, refund_of()) for _ in range(2)]
    await desk.work(shop.agent)
    ui = await desk.serve()
    await ui.open(page, f"/run?id={steered.id}")
    await check_accessible(page)
    await page.get_by_label("Message").fill("Be brief")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message")).to_have_value("")
    await page.get_by_role("button", name="Approve", exact=True).click()
    await expect(page.get_by_text("You said: Be brief").last).to_be_visible()
    assert [it.by for it in await payloads(steered, "message.received")] == ["ada"]

    await ui.open(page, f"/run?id={canceled.id}")
    cancel = page.get_by_role("button", name="Cancel Run")
    await cancel.click()  # with no listener, the question is dismissed
    assert (await canceled.snapshot()).status == "waiting"
    page.once("dialog", lambda dialog: dialog.accept())
    await cancel.click()
    await expect(cancel).to_have_count(0)
    assert [it.by for it in await payloads(canceled, "run.stopping")] == ["ada"]
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)  # it has no target
    assert len(shop.done) == 1


async def test_retry_and_fork(desk, page):
    shop = Shop()
    shop.is_down = True
    failed = await desk.submit(shop.agent, "\nHello", session="s")
    shop.is_down = False
    await (await desk.serve(shop.agent)).open(page, f"/run?id={failed.id}")
    retry = await follow(desk, page, "Retry")
    assert "Hello" in (await retry.result()).output

    await page.get_by_role("link", name="Fork").click()
    await expect(page.get_by_role("textbox")).to_have_value("\nHello")
    await check_accessible(page)
    await page.get_by_role("textbox").fill("Goodbye")
    await page.get_by_label("Rewind it").check()
    fork = await follow(desk, page, "Fork")
    await fork.result()
    said = [it.content for it in await Session(desk.runs, "s").messages()]
    assert said == ["Goodbye", "You said: Goodbye"]


async def test_a_fork_branches_unless_told_to_rewind(desk):
    shop = Shop()
    run = await desk.submit(shop.agent, "Hello", session="s")
    http = await desk.client(await desk.serve(shop.agent))
    form = await form_on(http, f"/run/fork?id={run.id}", "/act/fork")
    reply = await http.post("/act/fork", json=form | {"text": "", "branch": "true"})
    fork = await Run.open(desk.runs, reply.json()["go"].partition("=")[2])
    assert (await fork.result()).output == "You said: Hello"
    assert {it.run_id for it in await Session(desk.runs, "s").messages()} == {run.id}


async def test_a_run_that_ran_out_is_retried_with_the_targets_budgets(desk):
    shop = Shop()
    run = await desk.submit(shop.agent, TRIP, budgets=Budgets(None, max_tool_calls=1))
    http = await desk.client(await desk.serve(shop.agent))
    assert "Retry with new budgets" in (await http.get(f"/run?id={run.id}")).text
    form = await form_on(http, f"/run?id={run.id}", "/act/retry") | {"afresh": "true"}
    address = (await http.post("/act/retry", json=form)).json()["go"]
    await (await Run.open(desk.runs, address.partition("=")[2])).result()
    assert len(shop.done) == 3


async def test_undo_shows_its_plan_first(desk, page):
    shop = Shop()
    run = await desk.submit(shop.agent, TRIP)
    ui = await desk.serve(shop.agent)
    await ui.open(page, f"/run?id={run.id}")
    await page.get_by_role("link", name="Undo").click()
    await expect(page.locator("#to-undo dd")).to_have_text(['"Rome"', '"Oslo"'])
    await expect(page.locator("#kept code")).to_have_text("mail")
    await check_accessible(page)

    http = await desk.client(ui)
    form = await form_on(http, f"/run/undo?id={run.id}", "/act/undo")
    refused = await http.post("/act/undo", json=form | {"plan": "another"})
    assert "plan has changed" in refused.json()["message"] and len(shop.done) == 3

    undo = await follow(desk, page, "Undo 2 writes")
    await undo.result()
    assert undo.id in (await http.post("/act/undo", json=form)).json()["go"]
    assert shop.done[3:] == [("unbook", "Rome"), ("unbook", "Oslo")]
    assert (await payloads(undo, "run.undoing"))[0].by == "ada"


async def test_a_run_that_nobody_drives_is_left_until_it_is_resumed(desk, monkeypatch):
    shop = Shop()
    run = await desk.submit(shop.agent, "Hello", start=False)
    http = await desk.client(await desk.serve(shop.agent))
    move_the_date(monkeypatch, 5)
    form = await form_on(http, f"/run?id={run.id}", "/act/resume")
    assert not shop.model.requests
    await http.post("/act/resume", json=form)
    assert (await run.result()).output == "You said: Hello"
