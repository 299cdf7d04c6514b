"""The list of Runs."""

import re
from decimal import Decimal

import pytest_asyncio
from playwright.async_api import expect

from purra import Agent, Budgets, Finish, ModelError, Price, Usage
from purra.inspector import run_list, totals
from purra.operations.selection import Selection
from purra.operations.usage import add_up
from purra.testing import ScriptedModel
from tests.inspector.hurry import in_a_hurry
from tests.inspector.support import ON_THE_SHARED_LOOP

pytestmark = ON_THE_SHARED_LOOP


@pytest_asyncio.fixture(loop_scope="session")
async def page(page):
    return await in_a_hurry(page)


def priced(name, **options):
    """Each Run costs 0.003, unless it is told to fail."""

    def reply(request):
        if request.messages[-1].text == "fail":
            return ModelError("quota_exceeded", "No credit.")
        return ["Done.", Finish("stop", usage=Usage(input_tokens=1000, generation_tokens=200))]

    model = ScriptedModel(reply, **{"price": Price("1", "10")} | options)
    return Agent(model, name=name, response_presentation="direct", budgets=Budgets(None))


def ids(page):
    return page.locator("#runs .run")


def figure(page, name):
    return page.locator(f"#totals dt:text-is('{name}') + dd")


async def test_a_new_run_appears_and_ends_while_a_filter_is_being_typed(desk, page):
    ui = await desk.serve()
    await ui.open(page)
    await expect(page.get_by_text("No Runs yet")).to_be_visible()
    await page.get_by_label("Agent").press_sequentially("sup")

    await desk.submit(priced("support"), "Where is it?", run_id="new", start=False)
    await expect(page.locator("#run-new")).to_contain_text(re.compile("running.*Where is it", re.S))
    await desk.work(priced("support"))
    await expect(page.locator("#run-new .status")).to_have_text("completed")
    await expect(figure(page, "Cost")).to_have_text("0.0030")

    await page.keyboard.type("port")
    await expect(page.get_by_label("Agent")).to_have_value("support")


async def test_each_filter_has_an_address_and_totals_of_its_own(desk, page):
    await desk.submit(priced("support"), run_id="a", labels={"tenant": "acme"})
    await desk.submit(priced("support"), "fail", run_id="b", labels={"tenant": "acme"})
    await desk.submit(priced("support"), "fail", run_id="c", labels={"tenant": "globex"})
    await desk.submit(priced("sales", price=None), run_id="d", labels={"tenant": "acme"})
    ui = await desk.serve()
    await ui.open(page)
    await expect(ids(page)).to_have_text(["d", "c", "b", "a"])
    await expect(figure(page, "Failed")).to_have_text("2 50.0%")
    await expect(figure(page, "Cost")).to_have_text("0.0030+ 1 not counted")

    await page.get_by_label("Agent").fill("support")
    await page.get_by_label("Label").fill("tenant=acme")
    await page.get_by_label("Started").select_option("Last hour")
    await page.get_by_role("button", name="Filter").click()
    await expect(ids(page)).to_have_text(["b", "a"])
    await expect(figure(page, "Cost")).to_have_text("0.0030")

    await page.get_by_label("Failed").check()
    await page.get_by_label("Agent").press("Enter")
    await expect(ids(page)).to_have_text(["b"])
    await page.goto(page.url)
    await expect(page.locator("#run-b")).to_contain_text("quota_exceeded")
    await expect(figure(page, "Failed")).to_have_text("1 100.0%")

    await page.goto(f"{ui.origin}/?since=0.001s")
    await expect(page.get_by_text("No Run matches")).to_be_visible()


async def test_pages_keep_the_filter_and_the_totals_are_of_all_pages(desk, page, monkeypatch):
    monkeypatch.setattr(run_list, "_PAGE", 2)
    monkeypatch.setattr(totals, "_SLICE_S", 0)  # so that the count takes several requests
    for number, name in enumerate(["support", "support", "sales", "support"]):
        await desk.submit(priced(name), run_id=f"r{number}")
    ui = await desk.serve()
    await ui.open(page, "/?agent=support")
    await expect(ids(page)).to_have_text(["r3", "r1"])
    await expect(figure(page, "Runs")).to_have_text("3")
    usage = await add_up(desk.runs, "agent", Selection(agent="support"), print)
    assert Decimal(await figure(page, "Cost").inner_text()) == usage.total.cost == Decimal("0.009")

    await page.get_by_role("link", name="Older").click()
    await expect(ids(page)).to_have_text(["r0"])
    await expect(page.get_by_role("link", name="Older")).to_have_count(0)


async def test_a_bad_filter_is_explained_and_kept(desk):
    http = await desk.client(await desk.serve())
    for query, said in [
        ("label=tenant", "label must be NAME=VALUE"),
        ("since=soon", "since cannot be"),
        ("status=done", "status must be one of"),
        ("after=gone", "There is no Run"),
    ]:
        reply = await http.get(f"/?{query}")
        assert reply.status_code == 400 and said in reply.text and "--" not in reply.text
    assert 'value="tenant"' in (await http.get("/?label=tenant")).text
