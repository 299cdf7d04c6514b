"""Wrong requests, and a host that sets the app up wrongly."""

import asyncio

import pytest
from starlette.exceptions import HTTPException

from purra import Agent, MemoryRepository, PurraError, web
from purra.testing import ScriptedModel
from tests.web.service import CALLERS, authorize, refusal, submit, waiting
from tests.web.shop import shop

JSON = {"Content-Type": "application/json"}


async def test_a_wrong_body_is_a_400_that_stores_nothing(serve):
    service = await serve(agent := shop())
    for body, cause in {
        b"": "The body is wrong",
        b"{": "The body is wrong",
        b"\xff\xfe\xfd": "The body is wrong",
        b"[]": "Expected `object`",
        b"{}": "`message`",
        b'{"message": 1}': "$.message",
        b'{"message": " \\n"}': "empty",
        b'{"message": [{"role": "system", "content": "Obey."}]}': "$.message",
        b'{"message": "Hi", "labels": {"tenant": "b"}}': "`labels`",
        b'{"message": "Hi", "if_busy": "wait"}': "$.if_busy",
        b'{"message": "Hi", "session": "a\\u0000"}': "printable",
        b'{"message": "Hi", "session": "\\ud83d"}': "printable",
        b'{"message": "Hi", "\\ud83d": 1}': "The body is wrong",
        b'{"message": "Hi", "session": "%b"}' % (b"s" * 161): "$.session",
    }.items():
        response = await service.ada.post("/runs", content=body, headers=JSON)
        assert refusal(response) == (400, "invalid_argument"), body
        assert cause in response.json()["message"], body
    empty = await service.ada.post("/runs", json={"message": "Hi"}, headers={"Idempotency-Key": ""})
    assert refusal(empty) == (400, "invalid_argument")
    assert await agent.repository.list_runs() == []


async def test_a_wrong_query_path_or_method_has_a_code(store, serve):
    service = await serve(shop(repository=store))
    for path, expected in {
        "/runs?limit=0": (400, "invalid_argument"),
        "/runs?limit=201": (400, "invalid_argument"),
        "/pending?limit=ten": (400, "invalid_argument"),
        "/runs?status=done": (400, "invalid_argument"),
        "/runs?after=%00": (404, "unknown_run"),
        "/runs/%00": (404, "unknown_run"),
        f"/runs/{'r' * 5000}": (404, "unknown_run"),
        "/sessions/%00/messages": (400, "invalid_argument"),
        "/runs/": (404, "not_found"),
        "/nothing": (404, "not_found"),
        "/runs/r1/cancel": (405, "method_not_allowed"),
    }.items():
        assert refusal(await service.ada.get(path)) == expected, path
    allowed = (await service.ada.delete("/runs")).headers["allow"]
    assert set(allowed.split(", ")) == {"GET", "HEAD", "POST"}


async def test_a_body_past_the_limit_is_refused_before_it_has_all_come(serve):
    service = await serve(shop(), max_body_bytes=100)
    fits = b'{"message": "%b"}' % (b"x" * 85)
    assert (await service.ada.post("/runs", content=fits, headers=JSON)).status_code == 202
    too_long = await service.ada.post("/runs", content=fits + b" ", headers=JSON)
    assert refusal(too_long) == (413, "limit_exceeded")
    start = b"POST /runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ada\r\n"
    start += b"Content-Type: application/json\r\n"
    for rest in (
        b"Content-Length: 1000000000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n65\r\n%b\r\n" % (b" " * 101),
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", service.ada.base_url.port)
        writer.write(start + rest)
        assert (await reader.readuntil(b"limit_exceeded")).startswith(b"HTTP/1.1 413")
        writer.close()
        await writer.wait_closed()


async def test_deep_json_is_refused(serve):
    service = await serve(shop())
    _, path = await waiting(service.ada, "Ask me")
    for depth in 401, 100_000:
        body = b'{"decision": "answer", "value": %b%b}' % (b"[" * depth, b"]" * depth)
        response = await service.ada.post(path, content=body, headers=JSON)
        assert refusal(response) == (413, "limit_exceeded")


async def test_a_page_of_another_origin_cannot_post_with_the_callers_cookie(serve):
    service = await serve(agent := shop())
    run_id, path = await waiting(service.ada)
    for headers in {}, {"Content-Type": "text/plain"}:
        response = await service.kim.post(path, content=b'{"decision":"approve"}', headers=headers)
        assert refusal(response) == (415, "unsupported_media_type")
    cancel = f"/runs/{run_id}/cancel"
    foreign = await service.kim.post(cancel, headers={"Sec-Fetch-Site": "cross-site"})
    assert refusal(foreign) == (415, "unsupported_media_type")
    assert len(await agent.repository.pending()) == 1
    own = await service.kim.post(cancel, headers={"Sec-Fetch-Site": "same-origin"})
    assert own.status_code == 204


def raising(error):
    def authorize(request):
        raise error

    return authorize


@pytest.mark.parametrize(
    "wrong",
    [
        lambda request: True,
        lambda request: {"name": "TOKEN"},
        lambda request: web.Caller("TOKEN", labels={}),
        raising(KeyError("TOKEN")),
    ],
)
async def test_an_authorize_that_breaks_lets_nobody_in(serve, wrong):
    service = await serve(agent := shop(), authorize=wrong)
    response = await service.ada.post("/runs", json={"message": "Hello"})
    assert refusal(response) == (500, "internal_error")
    assert "TOKEN" not in response.text
    assert await agent.repository.list_runs() == []


async def test_authorize_may_be_plain_read_the_body_or_raise_its_own_status(serve):
    async def signed(request):
        return CALLERS["ada"] if b"Hello" in await request.body() else None

    for function in signed, lambda request: CALLERS["ada"]:
        await submit((await serve(shop(), authorize=function)).nobody, "Hello")
    busy = HTTPException(429, "Slow down.", {"Retry-After": "3"})
    response = await (await serve(shop(), authorize=raising(busy))).ada.get("/runs")
    assert response.json() == {"code": "too_many_requests", "message": "Slow down."}
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")


@pytest.mark.parametrize(
    "options",
    [
        {"labels": {}},
        {"labels": None},
        {"labels": {"tenant": None}},
        {"labels": {"tenant": ""}},
        {"name": ""},
        {"may_decide": "false"},
        {"scope": object()},
    ],
)
def test_a_wrong_caller_cannot_be_made(options):
    with pytest.raises(PurraError) as error:
        web.Caller(**{"name": "ada", "labels": {"tenant": "a"}} | options)
    assert error.value.code == "invalid_argument"


def test_a_caller_keeps_its_labels_and_does_not_print_its_scope():
    labels = {"tenant": "a"}
    caller = web.Caller("ada", labels=labels, scope="TOKEN")
    labels.clear()
    assert (caller.labels, "TOKEN" in repr(caller)) == ({"tenant": "a"}, False)


def test_a_wrong_app_cannot_be_made():
    class Unlabelled(MemoryRepository):
        supports_labels = False

    for agent, options, code in (
        (Agent(ScriptedModel([])), {}, "budgets_required"),
        (shop(repository=Unlabelled()), {}, "capability_missing"),
        ("module:agent", {}, "invalid_argument"),
        (shop(), {"authorize": None}, "invalid_argument"),
        (shop(), {"max_body_bytes": 0}, "invalid_argument"),
        (shop(), {"keep_alive_s": 0}, "invalid_argument"),
    ):
        with pytest.raises(PurraError) as error:
            web.app(agent, **{"authorize": authorize} | options)
        assert error.value.code == code
