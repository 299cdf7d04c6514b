"""The local server's replies, against the platform's bytes."""

import asyncio
import json
import socket

import httpx
import pytest

from purra import PurraError
from purra.faas.server import serve
from tests.cli.serving import HANDLER, INVOKE, NAME, ROOT, SPEC, SSE, URN, in_context, serving

DONE = b"\n\ndata: [DONE]\n\n"
BOOM = b'data: {"code":4001,"message":"Fail to run user call handler. err: boom."}'
EVERY_ROUTE = [
    ("POST", ROOT),
    ("GET", ROOT),
    ("POST", INVOKE),
    *((method, f"{ROOT}/{URN}") for method in ("GET", "PUT", "DELETE")),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "demo.py").write_text(HANDLER)
    with serving(folder) as server:
        server.deploy(environment={"COLOUR": "teal"})
        yield server


@pytest.mark.parametrize(
    ("code", "status", "inner", "frames"),
    [
        ("write('hi'); write(''); out = 'ok'", 200, None, b'data: hi\n\ndata: "ok"'),
        ("write('hi'); raise OSError('boom')", 200, None, b"data: hi\n\n" + BOOM),
        ("raise OSError('boom')", 500, "4001", BOOM),
        ("out = None", 200, "0", b'data: ""'),
        ("write(' 退\\n'); out = '退'", 200, None, 'data:  退\n\n\ndata: "\\u9000"'.encode()),
        ("out = dict(code=1, message='')", 200, "0", b'data: {"code": 1, "message": ""}'),
    ],
)
def test_streams(server, code, status, inner, frames):
    reply = server.call(code)
    assert (reply.status_code, reply.headers.get("X-Inner-Code")) == (status, inner)
    assert reply.content == frames + DONE
    assert reply.headers["Content-Type"] == "text/event-stream"


@pytest.mark.parametrize(
    ("code", "inner"),
    [
        ("sys.exit(0)", "4001"),
        ("write(b'bytes')", "4001"),
        ("write('é' * (2 * 2**20 + 1))", "4001"),
        ("write('yuanrong_event_EOF')", "4001"),
        ("raise OSError('\\ud800')", "4001"),
        ("out = object()", "4007"),
        ("out = 'x' * 6 * 2**20", "4004"),
    ],
)
def test_a_handlers_faults(server, code, inner):
    reply = server.call(code)
    assert (reply.status_code, reply.headers["X-Inner-Code"]) == (500, inner)


@pytest.mark.parametrize(
    ("body", "event"), [(b"", b"{}"), (b"null", b"{}"), (b'"{\\"a\\":1}"', b'{"a": 1}')]
)
def test_events_and_the_unframed_reply(server, body, event):
    assert server.http.post(INVOKE, content=body).content == event


def instance_session(**fields):
    return {"X-Instance-Session": json.dumps({"sessionID": "s1"} | fields)}


TOO_BIG = "the size of request body is beyond maximum:6291456, body size:7000000"


@pytest.mark.parametrize(
    ("urn", "size", "headers", "status", "code", "message"),
    [
        (URN.replace("demo", "other"), 0, {}, 500, 150424, "function metadata not found"),
        (NAME, 0, {}, 400, 200400, "parsing an URN error: "),
        (URN, 7_000_000, {}, 500, 4140, TOO_BIG),
        (URN, 1, {}, 500, 200500, "failed to marshal request data: "),
        (URN, 0, in_context("退" * 22), 500, 4037, r"\"session context ID is too long\""),
        (URN, 0, in_context("\0"), 500, 4001, "Fail to start an instance"),
        (URN, 0, {"X-Session-Context": "{"}, 500, 4037, ""),
        (URN, 0, instance_session(sessionID=""), 500, 4037, ""),
        (URN, 0, instance_session(sessionTTL=-1), 500, 4037, ""),
        (URN, 0, instance_session(concurrency=101), 500, 4037, ""),
    ],
)
def test_refused_calls(server, urn, size, headers, status, code, message):
    headers = SSE | headers | {"X-Trace-Id": "T"}
    reply = server.http.post(f"{ROOT}/{urn}/invocations", content=b"x" * size, headers=headers)
    assert reply.status_code == status
    assert reply.text.startswith(f'data: {{"code":{code},"message":"{message}')
    assert reply.content.endswith(DONE if code == 4001 else b'","trace_id":"T"}' + DONE)


def test_what_a_handler_is_told(server):
    code = "out = [context.get_session_id(), os.environ['YR_SESSION_CTX_ID'], os.environ['COLOUR']]"
    reply = server.http.post(
        INVOKE, json={"do": code}, headers=instance_session() | in_context("退")
    )
    assert reply.json() == ["s1", "退", "teal"]
    assert server.value("[__name__ in sys.modules, os.getenv('YR_SESSION_CTX_ID')]") == [
        False,
        None,
    ]
    assert "teal" not in server.http.get(ROOT).text


@pytest.mark.parametrize(
    ("body", "status", "start"),
    [
        (SPEC, 500, '4101,"message":"the function name already exists. rename your function"}'),
        (SPEC | {"cpu": 1}, 400, '4104,"message":"CPU not in range [300, 16000]. check input'),
        (SPEC | {"timeout": 0}, 400, '4104,"message":"FunctionBasicInfo.timeout: non zero value'),
        (SPEC | {"name": "0@a@../b"}, 400, "4104,"),
        (SPEC | {"runtime": "java8"}, 400, "4104,"),
        (SPEC | {"concurrentNum": "0"}, 400, "4104,"),
        (SPEC | {"description": "x" * 2**20}, 400, '4104,"message":"limit_exceeded'),
        (SPEC | {"concurrentNum": 5}, 400, "130600,"),
        ('{"name":', 400, '130600,"message":"unexpected EOF"}'),
        ("[]", 400, "130600,"),
    ],
)
def test_refused_specs(server, body, status, start):
    reply = server.http.post(ROOT, content=body if isinstance(body, str) else json.dumps(body))
    assert reply.status_code == status
    assert reply.text.startswith('{"code":' + start)


def test_a_functions_life(server):
    http, one = server.http, f"{ROOT}/0@svc@life"
    spec = SPEC | {"name": "0@svc@life"}
    created = http.post(ROOT, json=spec)
    assert created.text.startswith('{"code":0,"message":"SUCCESS","function":{')
    function = created.json()["function"]
    assert function["functionVersionUrn"] == URN.replace("demo", "life")
    assert function["concurrentNum"] == 100
    assert http.get(one).status_code == 404
    assert http.get(f"{one}?kind=faas").content == created.content
    assert http.get(f"{ROOT}/{function['functionVersionUrn']}").content == created.content
    for query, total in ("name=lif", 1), ("pageIndex=2&pageSize=1", 2):
        listed = http.get(f"{ROOT}?kind=faas&{query}").json()
        assert listed["result"] == {"functions": [function], "total": total}

    update = spec | {"revisionId": function["revisionId"], "enableSessionCtx": None}
    assert http.put(one, json=update | {"runtime": "python3.9"}).status_code == 500
    updated = http.put(one, json=update)
    assert updated.text.startswith('{"code":0,"message":"","result":{')
    assert updated.json()["result"]["enableSessionCtx"] is False
    stale = http.put(one, json=update)
    assert stale.text == '{"code":4134,"message":"revisionID is not the same"}'

    assert http.delete(f"{one}?kind=faas").text == "{}"
    assert http.get(f"{one}?kind=faas").text == (
        '{"code":4115,"message":"function [0@svc@life] is not found. check input parameters"}'
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "page.example"},
        {"Host": "127.0.0.1.page.example:80", "Origin": "http://127.0.0.1.page.example:80"},
    ],
)
def test_a_web_page_is_refused_on_every_route(server, headers):
    for method, path in EVERY_ROUTE:
        assert server.http.request(method, path, headers=headers).status_code == 403


@pytest.mark.parametrize("host", ["localhost", "localhost:80", "[::1]:80", "[::1]"])
def test_this_machines_names_are_accepted(server, host):
    assert server.http.get(ROOT, headers={"Host": host}).status_code == 200


@pytest.fixture
def only_loopback(monkeypatch):
    """Whatever address the server asks for, it gets loopback."""
    create = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: create(("127.0.0.1", 0)))


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "box.example"])
@pytest.mark.parametrize("token", [None, " "])
async def test_another_address_needs_a_token(only_loopback, tmp_path, host, token):
    with pytest.raises(PurraError, match="YR_JWT_TOKEN"):
        await serve(tmp_path, host=host, token=token, on_ready=pytest.fail)


async def test_the_token_guards_every_route(only_loopback, tmp_path):
    ready = asyncio.Queue()
    task = asyncio.create_task(
        serve(tmp_path, host="0.0.0.0", token="sesame", on_ready=ready.put_nowait)
    )
    url = f"http://127.0.0.1:{(await ready.get()).rpartition(':')[2]}"
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        for method, path in EVERY_ROUTE:
            for headers in {}, {"X-Auth": "sesam"}, {"X-Auth": "é".encode()}:
                reply = await http.request(method, path, headers=headers)
                assert reply.status_code == 401
                assert reply.text.startswith('{"error":"Authentication failed: ')
        headers = {"X-Auth": "sesame", "Host": "box.example"}
        assert (await http.get(ROOT, headers=headers)).status_code == 200
        page = headers | {"Origin": "http://page.example"}
        assert (await http.get(ROOT, headers=page)).status_code == 403
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
