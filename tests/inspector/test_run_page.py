"""What a Run's pages say of it."""

import html
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import pytest_asyncio
from playwright.async_api import expect

from purra import Agent, Budgets, Run, SqliteRepository, tool
from purra.inspector import conversations, run_page
from purra.operations import exports
from purra.testing import ScriptedModel, call
from tests.inspector import samples
from tests.inspector.support import MARKUP, ON_THE_SHARED_LOOP, check_accessible, move_the_date

pytestmark = ON_THE_SHARED_LOOP


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def sample_store(tmp_path_factory):
    await samples.fill(path := tmp_path_factory.mktemp("samples") / "runs.db")
    return path


@pytest_asyncio.fixture(loop_scope="session")
async def ui(desk, sample_store):
    shutil.copy(sample_store, desk.path)
    return await desk.serve()


@tool(policy="read")
async def echo(text: str) -> str:
    return text


def agent_of(*replies, **options):
    return Agent(ScriptedModel(replies), tools=[echo], budgets=Budgets(None), **options)


def said(reply):
    """The text of a page's body."""
    return " ".join(html.unescape(re.sub("<[^>]*>", "", reply.text.partition("<main")[2])).split())


def links(reply):
    return [html.unescape(it) for it in re.findall(r'href="(/[^"#]*)', reply.text)]


async def test_a_conversation_leads_to_results_children_and_other_turns(ui, page):
    await ui.open(page, "/run?id=refu")
    await expect(page.locator(".message .text, .use summary code")).to_contain_text(
        [
            "cracked lid",
            "look_up_order",
            "policy_expert",
            "refund_order",
            "a receipt",
            "send_email",
            "I'm sorry",
        ]
    )
    await page.locator("summary", has_text="edited and approved by ada").press("Enter")
    await expect(page.locator(".use[open] pre")).to_contain_text(["54.00", "49.00", "Refunded 49"])

    await page.get_by_role("link", name="sub-agent policy_expert").click()
    await expect(page.locator(".message .text")).to_contain_text(["cracked kettle", "full refund"])
    await page.locator("dt:text-is('Child of') + dd a").click()
    await page.get_by_role("link", name="Where is order A1001?").click()
    await expect(page.locator(".answer")).to_contain_text("delivered on Monday")
    await page.get_by_role("link", name="chat-grace").click()
    await expect(page.locator(".answer")).to_contain_text(["delivered on Monday", "I'm sorry"])


async def test_a_timeline_draws_children_retries_waits_plans_and_crashes(ui, page):
    async def bar(text):
        return await page.locator("tr", has_text=text).locator("line").first.bounding_box()

    await ui.open(page, "/run/timeline?id=refund")
    child, inner = await bar("policy_expert"), await bar("search_policies")
    retry, wait = await bar("before a retry"), await bar("approved by ada")
    assert child["x"] < inner["x"] < inner["x"] + inner["width"] < child["x"] + child["width"]
    assert inner["x"] < retry["x"] < wait["x"]
    # The wait took 400 times as long as that tool.
    assert inner["width"] < wait["width"] < 40 * inner["width"]
    await expect(page.locator("tr.fault")).to_contain_text("failed (rate_limited)")

    await page.goto(f"{ui.origin}/run/timeline?id=planned")
    await expect(page.locator("tr.group .subject b")).to_have_text(["plan", "step", "step"])
    await page.goto(f"{ui.origin}/run/timeline?id=crashed")
    await expect(page.locator("tr.fault")).to_contain_text(["interrupted", "Its process died"])


async def test_each_model_call_has_its_exact_request_tokens_and_cost(desk, ui, page):
    await ui.open(page, "/run/calls?id=refund")
    row = page.locator("tr", has_text="6. work")
    await expect(row.locator(".number")).to_contain_text(["1,561", "58", "0.00253125"])
    await row.get_by_role("link").click()
    sent = (await (await Run.open(desk.runs, "refund")).requests())[5]
    await expect(page.locator("h1")).to_have_text("Request 6 of 6")
    texts = await page.locator(".sent .text").all_text_contents()
    assert texts == [it.text for it in sent.messages if it.text]
    await expect(page.locator(".schema summary")).to_have_text([it.name for it in sent.tools])

    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download as JSON").click()
    data = json.loads(Path(await (await download.value).path()).read_text())
    assert [it["content"] for it in data["messages"]] == [it.content for it in sent.messages]


async def test_a_failed_run_says_why_and_leads_along_its_lineage(desk, ui, page, tmp_path):
    await ui.open(page, "/run?id=failed")
    await expect(page.locator("#why")).to_contain_text("invalid_request")
    await expect(page.locator("#why")).to_contain_text("its key has no access")

    async with page.expect_download() as download:
        await page.get_by_role("link", name="Export").click()
    await exports.export(desk.runs, "failed", tmp_path / "file")
    assert (await download.value).suggested_filename == "failed.export.json"
    assert Path(await (await download.value).path()).read_text() == (tmp_path / "file").read_text()

    await page.locator("dt:text-is('Retried as') + dd a").click()
    await expect(page.locator(".use, .answer")).to_contain_text(["look_up_order", "can't find"])
    await expect(page.locator("dt:text-is('Retry of') + dd")).to_have_text("failed")
    await page.locator("dt:text-is('Forked as') + dd a").click()
    await expect(page.locator("dt:text-is('Fork of')")).to_be_visible()

    await page.goto(f"{ui.origin}/run?id=undone")
    await page.locator("dt:text-is('Undone by') + dd a").click()
    await expect(page.locator(".use code")).to_have_text("undo of refund_order")


async def test_a_run_that_does_nothing_says_why(desk, ui, monkeypatch):
    await desk.submit(agent_of(name="old"), run_id="blocked", start=False)
    await desk.work(agent_of(name="old").replace(tools=[]))
    await desk.submit(agent_of(), run_id="first", session="s", start=False)
    await desk.submit(agent_of(), run_id="queued", session="s", start=False, if_busy="queue")
    http = await desk.client(ui)
    while "It is blocked" not in (text := said(await http.get("/run?id=blocked"))):
        assert "running" in text
    assert "config_mismatch" in text
    move_the_date(monkeypatch, 60)
    for run_id, reason in {
        "asleep": "in the tool wait_for_carrier",
        "scheduled": "It is scheduled for",
        "queued": "It begins when Run first",
        "first": "No process is driving it",
        "ticket-4711": "It waits for an approval of refund_order",
        "workflow": 'Output { "courier": "DHL"',
    }.items():
        assert reason in said(await http.get("/run", params={"id": run_id}))
    assert 'data-live="slow"' in (await http.get("/session?name=chat-asleep")).text


async def test_every_link_leads_to_a_page(desk, ui):
    http, found = await desk.client(ui), ["/"]
    for path in found:
        reply = await http.get(path)
        assert reply.status_code == 200, path
        # Filters combine without end.
        found += {it for it in links(reply) if not it.startswith("/?")} - {*found}
    assert len(found) > 100


async def test_every_kind_of_page_is_accessible_and_fits_the_screen(ui, page):
    for path in [
        "/",
        "/?label=wrong",
        "/run?id=refund",
        "/run?id=failed",
        "/run/timeline?id=refund",
        "/run/calls?id=refund",
        "/run/request?id=refund&attempt=2",
        "/session?name=chat-ken",
        "/run?id=none",
    ]:
        await ui.open(page, path)
        await page.evaluate("document.querySelector('details')?.toggleAttribute('open')")
        for scheme, width in ("light", 1200), ("dark", 360):
            await page.emulate_media(color_scheme=scheme)
            await page.set_viewport_size({"width": width, "height": 800})
            await check_accessible(page)
            assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path


async def test_markup_and_odd_text_from_anyone_stay_text(desk, page):
    run_id, text = '../<b a="&/#?', f"{MARKUP}\ud800"
    agent = agent_of(call("echo", text=MARKUP), text, name="<b>", instructions=MARKUP)
    await desk.submit(agent, text, run_id=run_id, session=MARKUP, labels={"tenant": "<b>x</b>"})

    async def check(times):
        assert await page.locator("main :is(img, script), main b:text('bold')").count() == 0
        assert (await page.locator("main").text_content()).count("<b>bold</b>") >= times
        assert await page.title() != "1"

    await (await desk.serve()).open(page)
    await check(1)
    await page.locator("#runs .run a").click()
    await expect(page.locator(".message .text")).to_have_text([f"{MARKUP}\\ud800"] * 2)
    await expect(page.locator(".use pre").last).to_have_text(MARKUP)
    await check(6)
    for link, times in (
        ("Timeline", 3),
        ("tool", 2),
        (run_id, 6),
        ("Model calls", 0),
        ("2. work", 4),
    ):
        await page.get_by_role("link", name=link, exact=True).click()
        await page.wait_for_load_state()
        await check(times)


async def test_a_long_run_has_pages_and_a_long_result_a_page_of_its_own(desk, monkeypatch):
    monkeypatch.setattr(run_page, "_ROWS_ON_A_PAGE", 4)
    for module in run_page, conversations:
        monkeypatch.setattr(module, "BLOCKS_ON_A_PAGE", 40)
    texts = ["x" * 3000 + "the end", *(f"<{number}>" for number in range(45))]
    await desk.submit(agent_of([call("echo", text=it) for it in texts], "Done."), run_id="r")
    http = await desk.client(await desk.serve())

    first, second = await http.get("/run?id=r"), await http.get("/run?id=r&page=2")
    assert all((it in said(first)) != (it in said(second)) for it in [*texts[1:], "Done."])
    assert "/run?id=r&page=2" in links(first) and "the end" not in said(first)
    whole = next(it for it in links(first) if it.startswith("/run/tool"))
    assert texts[0] in said(await http.get(whole))
    assert "completed" in said(await http.get("/run/timeline?id=r&page=999")).partition("Bar")[2]


async def test_a_bad_address_gets_a_coded_page(desk, ui):
    http = await desk.client(ui)
    for path, status, code in [
        ("/run", 400, "invalid_argument"),
        ("/run?id=un", 400, "ambiguous_id"),
        ("/run?id=%00", 404, "unknown_run"),
        ("/run?id=refund&page=0", 400, "invalid_argument"),
        ("/run/request?id=refund&attempt=%C2%B2", 400, "invalid_argument"),
        ("/run/request?id=refund&attempt=99", 404, "unknown_call"),
        ("/run/tool?id=refund&call=x", 404, "unknown_call"),
        ("/session", 400, "invalid_argument"),
    ]:
        reply = await http.get(path)
        assert (reply.status_code, code in said(reply)) == (status, True), path


@pytest.mark.parametrize(
    ("kind", "code"), [('"run.teleported"', "run_too_new"), ("]", "store_damaged")]
)
async def test_an_unreadable_run_shows_the_part_that_can_be_read(desk, page, kind, code):
    await desk.submit(agent_of(call("echo", text="Still here"), "Done."), "Hello", run_id="r")
    with closing(sqlite3.connect(desk.path)) as db, db:
        change = """CAST(replace(CAST(data AS TEXT), '"run.completed"', ?) AS BLOB)"""
        db.execute(f"UPDATE segments SET data = {change}", [kind])
    await (await desk.serve()).open(page)
    await page.get_by_role("link", name="Hello").click()
    await expect(page.locator("#why")).to_contain_text(code)
    await expect(page.locator("#conversation")).to_contain_text("Still here")
    await check_accessible(page)


@pytest.mark.parametrize("name", ["sqlite-1.db", "states-0.1.db"])
async def test_a_store_of_release_0_1_is_shown_and_left_as_it_is(desk, tmp_path, name):
    path = shutil.copy(Path(__file__).parents[1] / "stored" / name, tmp_path / "old.db")
    http = await desk.client(await desk.serve(db=str(path)))
    async with SqliteRepository(path, create=False) as old:
        infos = await old.list_runs(limit=20)
    assert infos and infos[0].run_id in said(await http.get("/"))
    for info in infos:
        assert info.status in said(await http.get("/run", params={"id": info.run_id}))
        calls = await http.get("/run/calls", params={"id": info.run_id})
        for link in [it for it in links(calls) if it.startswith("/run/request")][-1:]:
            assert (await http.get(link)).status_code == 200
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
