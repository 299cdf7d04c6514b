"""What an open page does as its Run goes on."""

import asyncio

import pytest_asyncio
from playwright.async_api import expect

from purra import Agent, Budgets, ModelError, Retries, tool
from purra.inspector import open_runs
from purra.testing import ScriptedModel, call
from tests.inspector.hurry import in_a_hurry
from tests.inspector.shop import Shop, refund_of
from tests.inspector.support import ON_THE_SHARED_LOOP

pytestmark = ON_THE_SHARED_LOOP


@pytest_asyncio.fixture(loop_scope="session")
async def page(page):
    return await in_a_hurry(page)


@tool(policy="read")
async def look_up(order: str) -> str:
    return f"{order} has shipped"


def agent_of(*replies):
    options = {"response_presentation": "direct", "retries": Retries(backoff_s=0)}
    return Agent(ScriptedModel(replies), tools=[look_up], budgets=Budgets(None), **options)


async def watch(desk, page, agent, message="Go"):
    """Open the page of a Run that a worker drives."""
    run = await desk.submit(agent, message, start=False, run_id="r")
    await desk.work(agent)
    ui = await desk.serve()
    await ui.open(page, "/run?id=r")
    return run, ui


def answer(page):
    return page.locator(".message.model .text")


async def test_an_answer_is_whole_and_shown_once_after_a_restart_in_its_middle(desk, page):
    first, second = asyncio.Event(), asyncio.Event()
    _, ui = await watch(desk, page, agent_of(["One, ", first.wait, "two, ", second.wait, "three."]))
    await expect(answer(page)).to_have_text("One, ")

    await ui.stop()
    await expect(page.get_by_text("Disconnected.")).to_be_visible()
    first.set()
    await ui.start()
    await expect(answer(page)).to_have_text("One, two, ")
    await expect(page.get_by_text("Disconnected.")).to_be_hidden()

    second.set()
    await expect(page.locator("h1 .status")).to_have_text("completed")
    await expect(answer(page)).to_have_text(["One, two, three."])


async def test_a_restart_with_another_token_asks_for_the_new_link(desk, page):
    _, ui = await watch(desk, page, agent_of([asyncio.Event().wait]))
    await ui.stop()
    await ui.start("another-token-0123456789")
    await expect(page.get_by_text("Signed out.")).to_be_visible()


async def test_retracted_text_is_folded_away(desk, page):
    gate = asyncio.Event()
    lost = ModelError("provider_unavailable", "It hung up.", retryable=True)
    await watch(desk, page, agent_of(["Wrong", gate.wait, lost], "Right"))
    await expect(answer(page)).to_have_text("Wrong")
    await answer(page).select_text()
    gate.set()
    await expect(page.locator("h1 .status")).to_have_text("completed")
    await expect(page.locator("[data-gone]")).to_contain_text("Wrong")  # while it is selected
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(answer(page)).to_have_text(["Right"])
    await expect(page.get_by_text("Wrong")).to_be_hidden()
    await page.get_by_text("Withdrawn").click()
    await expect(page.get_by_text("Wrong")).to_be_visible()


async def test_a_message_that_steers_is_unread_until_the_model_has_it(desk, page):
    gate = asyncio.Event()
    run, _ = await watch(desk, page, agent_of(["Paris", gate.wait], "Oslo"))
    await expect(answer(page)).to_have_text("Paris")
    await run.steer("No, Norway", by="grace")
    steer = page.locator(".message.user").last
    await expect(steer).to_contain_text("steered by grace, not yet read")
    gate.set()
    await expect(answer(page)).to_have_text(["Oslo"])
    await expect(steer).to_have_text("User steered by grace No, Norway")


async def test_updates_keep_typing_focus_selection_scroll_and_what_is_opened(desk, page):
    first, second = asyncio.Event(), asyncio.Event()
    text = ["Chosen\n", first.wait, "more\n" * 80, second.wait, "The end"]
    await watch(desk, page, agent_of(call("look_up", order="A1"), text), "A long question\n" * 60)
    await page.locator("summary", has_text="look_up").click()
    await expect(answer(page)).to_have_text("Chosen")
    await answer(page).evaluate(
        "it => getSelection().setBaseAndExtent(it.firstChild, 0, it.firstChild, 6)"
    )
    await page.evaluate("scrollTo(0, 300)")
    first.set()
    await expect(answer(page)).to_contain_text("more")
    assert await page.evaluate("[String(getSelection()), scrollY]") == ["Chosen", 300]

    field = page.get_by_label("Message")
    await field.fill("Half a tho")
    second.set()  # which ends the Run, so the server no longer has that form
    await expect(page.locator("h1 .status")).to_have_text("completed")
    await page.keyboard.type("ught")
    await expect(field).to_have_value("Half a thought")
    await expect(page.get_by_text("A1 has shipped")).to_be_visible()


async def test_a_row_keeps_the_focus_as_others_come_above_it(desk, page):
    await desk.submit(agent_of("Hi"), run_id="old")
    await (await desk.serve()).open(page)
    await page.get_by_role("link", name="old").focus()
    await desk.submit(agent_of("Hi"), run_id="new")
    await expect(page.locator("#runs .run")).to_have_text(["new", "old"])
    await expect(page.get_by_role("link", name="old")).to_be_focused()


async def test_a_decision_holds_still_under_the_pointer(desk, page):
    run, _ = await watch(desk, page, Shop().agent, refund_of())
    approve = page.get_by_role("button", name="Approve").first
    await approve.hover()
    place = await approve.bounding_box()

    await run.steer("This would push the form down")
    await run.reject((await run.snapshot()).pending[0].call_id)
    await expect(page.locator("[data-decision][data-gone]")).to_be_visible()
    assert await approve.bounding_box() == place

    await page.mouse.move(0, 0)
    await expect(page.locator("[data-decision]")).to_have_count(0)
    await expect(page.get_by_text("This would push the form down", exact=True)).to_be_visible()


async def test_more_tabs_than_a_browser_has_connections_all_stay_live(desk, page):
    gate = asyncio.Event()
    await watch(desk, page, agent_of(["One", gate.wait, ", two"]))
    tabs = [page]
    for _ in range(6):  # these share the first tab's process, so they open quickly
        async with page.expect_popup() as popup:
            await page.evaluate("void open(location.href)")
        tabs.append(await popup.value)
        await expect(answer(tabs[-1])).to_have_text("One")
    gate.set()
    for tab in tabs:
        await expect(answer(tab)).to_have_text("One, two")


async def test_an_update_folds_and_sends_only_what_is_new(desk, page, monkeypatch):
    gate, applied, apply = asyncio.Event(), [], open_runs.apply
    looks = [call("look_up", order=f"A{number}") for number in range(45)]
    await watch(desk, page, agent_of(looks, ["One", gate.wait, ", two", asyncio.Event().wait]))
    await expect(answer(page)).to_have_text("One")

    monkeypatch.setattr(
        open_runs, "apply", lambda *given: (applied.append(given[1]), apply(*given))
    )
    sent = []
    page.on("response", sent.append)
    gate.set()
    await expect(answer(page)).to_have_text("One, two")
    assert [event.text for event in applied] == [", two"]
    assert "A0 has shipped" not in await sent[-1].text()
    await expect(page.locator(".use")).to_have_count(45)


async def test_a_page_follows_its_run_being_deleted_and_its_id_being_used_again(desk):
    await desk.submit(agent_of("The first answer"), run_id="r")
    http = await desk.client(await desk.serve())
    http.headers["Purra-Live"] = "none"
    assert "The first answer" in (await http.get("/run?id=r")).text
    await desk.runs.delete("r")
    await desk.submit(agent_of("The second answer"), run_id="r")
    text = (await http.get("/run?id=r")).text
    assert "The second answer" in text and "The first answer" not in text
    await desk.runs.delete("r")
    assert (await http.get("/run?id=r")).status_code == 404
