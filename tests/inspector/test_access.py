"""The guard: the token, the cookie and the key, Host and Origin, the headers, and --read-only."""

import asyncio
import logging
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.async_api import expect

from purra import PurraError, SqliteRepository
from purra.inspector.access import MAX_BODY_BYTES
from purra.inspector.acting.routes import ROUTES
from tests.inspector.shop import Shop, refund_of
from tests.inspector.support import ON_THE_SHARED_LOOP, TOKEN, Server, check_accessible, form_on

pytestmark = ON_THE_SHARED_LOOP

ACTIONS = [it.path for it in ROUTES if "POST" in it.methods]


async def waiting_refund(desk):
    """A server, a client that has signed in, the Run, and the form that would approve it."""
    run = await desk.submit(Shop().agent, refund_of())
    http = await desk.client(ui := await desk.serve())
    return ui, http, run, await form_on(http, "/inbox", "/act/decide") | {"decision": "approve"}


async def test_a_stranger_sees_nothing(desk, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn")
    ui, _, run, _ = await waiting_refund(desk)
    stranger = await desk.client(ui, signed_in=False)
    paths = ["/", "/inbox", f"/run?id={run.id}", f"/run/export?id={run.id}", "/nowhere"]
    for path in [*paths, "/?token=", "/?token=é", f"/?token={TOKEN}x"]:
        reply = await stranger.get(path)
        assert reply.status_code == 401, path
        assert "Open the link" in reply.text
        assert not any(secret in reply.text for secret in (run.id, TOKEN, str(desk.path)))
    assert not stranger.cookies
    assert (await stranger.get("/static/%2e%2e/access.py")).status_code == 404
    assert not [it for it in caplog.records if it.name[:4] != "http" and TOKEN in it.getMessage()]


async def test_stopping_during_a_slow_request_logs_no_traceback(desk, monkeypatch, caplog):
    http, began = await desk.client(ui := await desk.serve()), asyncio.Event()

    async def hang(self, **filters):
        began.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(SqliteRepository, "list_runs", hang)
    request = asyncio.create_task(http.get("/"))
    await began.wait()
    await ui.stop()
    assert (await request).is_error
    assert not [it for it in caplog.records if it.exc_info]


async def test_the_token_is_exchanged_for_a_cookie_and_leaves_the_address(desk):
    http = await desk.client(await desk.serve(), signed_in=False)
    reply = await http.get(f"/inbox?kind=input&token={TOKEN}")
    assert reply.status_code == 303
    assert reply.headers["location"].startswith("/inbox?kind=input#key=")
    assert {"HttpOnly", "SameSite=lax"} <= set(reply.headers["set-cookie"].split("; "))
    assert TOKEN not in str(reply.headers.raw)
    assert (await http.get("/inbox")).status_code == 200


@pytest.mark.parametrize("path", ["//shop.invalid/", "/%5Cshop.invalid", "/%09/shop.invalid"])
async def test_signing_in_leads_to_no_other_site(desk, path):
    http = await desk.client(ui := await desk.serve(), signed_in=False)
    location = (await http.get(f"{ui.origin}{path}?token={TOKEN}")).headers["location"]
    assert location[0] == "/" and location[1] not in "/\\\t"


async def test_acting_needs_the_cookie_the_key_and_our_own_host_and_origin(desk):
    ui, http, run, form = await waiting_refund(desk)
    cookie = next(iter(http.cookies.values()))
    refused = [
        ({"Purra-Key": ""}, 401),
        ({"Purra-Key": cookie}, 401),  # which a server on another port is sent
        ({"Cookie": "other=1"}, 401),
        ({"Origin": f"http://127.0.0.1:{ui.port + 1}"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": f"shop.invalid:{ui.port}"}, 403),
    ]
    for headers, status in refused:
        for path in ACTIONS:
            assert (await http.post(path, json=form, headers=headers)).status_code == status
        if status == 403:
            assert (await http.get("/inbox", headers=headers)).status_code == 403
    assert (await http.get("/act/decide", params=form)).status_code == 405
    assert (await run.snapshot()).pending
    assert (await http.post("/act/decide", json=form, headers={"Origin": ui.origin})).is_success
    assert not (await run.snapshot()).pending


async def test_every_reply_has_the_protective_headers(desk):
    http = await desk.client(ui := await desk.serve())
    replies = [await http.get(it) for it in ("/inbox", "/nowhere", "/?token=x", ui.link)]
    replies += [await http.post("/act/decide"), await http.get("/", headers={"Origin": "null"})]
    for reply in replies:
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert reply.headers["x-frame-options"] == "DENY"
        assert reply.headers["x-content-type-options"] == "nosniff"
        assert reply.headers["referrer-policy"] == "same-origin"
        assert reply.headers["cache-control"] == "no-store"


async def test_a_body_that_is_too_long_or_malformed_is_refused(desk):
    _, http, run, form = await waiting_refund(desk)

    async def chunks():
        yield b" " * (MAX_BODY_BYTES + 1)

    assert (await http.post("/act/decide", content=chunks())).status_code == 413
    bodies = [b"", b"[]", b"\xff", b"[" * 100_000, b'{"run": 1}']
    for path in ACTIONS:
        for body in bodies:
            reply = await http.post(path, content=body)
            assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")
    for change in {"run": "\0"}, {"call": ""}, {"since": "soon"}, {"decision": "answer"}:
        assert (await http.post("/act/decide", json=form | change)).is_client_error
    assert (await run.snapshot()).pending


async def test_read_only_offers_nothing_and_refuses_everything(desk):
    _, _, run, form = await waiting_refund(desk)
    shop = Shop()
    cut_off = await desk.submit(shop.agent, start=False, run_id="ui-1")
    http = await desk.client(await desk.serve(shop.agent, read_only=True))
    for path in "/inbox", f"/run?id={run.id}":
        text = (await http.get(path)).text
        assert "12.50" in text and 'method="post"' not in text
    assert 'method="post"' not in (await http.get("/chat")).text
    for path in ACTIONS:
        assert (await http.post(path, json=form)).status_code == 403
    assert (await run.snapshot()).pending
    assert (await cut_off.snapshot()).status == "running" and not shop.model.requests


@pytest.mark.parametrize("read_only", [True, False])
async def test_looking_leaves_an_older_store_as_it_is(desk, tmp_path, read_only):
    path = tmp_path / "old.db"
    shutil.copy(Path(__file__).parents[1] / "stored/states-0.1.db", path)

    def contents():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())

    before = contents()
    http = await desk.client(await desk.serve(Shop().agent, db=str(path), read_only=read_only))
    for address in "/", "/inbox", "/chat?session=new":
        assert (await http.get(address)).status_code == 200
    assert contents() == before and before[0] == 1
    if not read_only:  # as with `ar runs reject`, the first write migrates it
        form = await form_on(http, "/inbox?kind=approval", "/act/decide")
        assert (await http.post("/act/decide", json=form | {"decision": "reject"})).is_success
        assert contents()[0] == 2


async def test_only_a_target_that_may_act_makes_a_store(tmp_path):
    missing, empty = tmp_path / "missing.db", tmp_path / "empty.db"
    empty.touch()
    for path in missing, empty:
        for server in Server(str(path)), Server(str(path), Shop().agent, read_only=True):
            with pytest.raises(PurraError) as raised:
                await server.start()
            assert raised.value.code == "store_missing"
    assert not missing.exists() and not empty.read_bytes()
    server = Server(str(missing), Shop().agent)
    await server.start()
    await server.stop()
    assert missing.exists()


async def test_two_servers_share_a_browser(desk, page):
    runs = [await desk.submit(Shop().agent, refund_of(order)) for order in ("A1", "A2")]
    first, second = await desk.serve(), Server(str(desk.path))
    await second.start(token=None)
    try:
        await page.goto(f"{second.origin}/inbox")
        await expect(page.get_by_role("heading")).to_have_text("Signed out")
        await check_accessible(page)
        for ui in first, second:
            await ui.open(page, "/inbox")
            await expect(page).to_have_url(f"{ui.origin}/inbox")
        for ui in first, second:
            await page.goto(f"{ui.origin}/inbox")
            await page.get_by_role("button", name="Reject").first.click()
            await expect(page.locator("#toast")).to_have_text("Rejected.")
    finally:
        await second.stop()
    assert [(await run.snapshot()).pending for run in runs] == [[], []]


async def test_a_page_on_another_port_can_neither_frame_nor_read_nor_act(desk, window):
    ui, _, run, form = await waiting_refund(desk)

    async def neighbour(reader, writer):
        with closing(writer):
            await reader.readline()
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n")
            writer.write(f'<iframe src="{ui.origin}/inbox"></iframe>'.encode())

    attempt = """async ([origin, form]) => {
        const body = JSON.stringify(form), credentials = "include";
        await fetch(`${origin}/act/decide`, {method: "POST", mode: "no-cors", credentials, body})
            .catch(() => {});
        return fetch(`${origin}/inbox`, {credentials}).then(() => "read", () => "refused");
    }"""
    async with (
        await asyncio.start_server(neighbour, "127.0.0.1", 0) as other,
        await window.new_page() as page,  # not the fixture, since here the console has errors
    ):
        await ui.open(page, "/inbox")
        await page.goto(f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}/")
        assert "refund" not in await page.frames[1].content()
        assert await page.evaluate(attempt, [ui.origin, form]) == "refused"
    assert (await run.snapshot()).pending
