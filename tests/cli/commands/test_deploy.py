"""`ar deploy` against a server that sends openYuanrong's replies as literal bytes."""

import json
import socket
import threading
from pathlib import Path

import pytest

from tests.cli.command import ar
from tests.faas.wire import CREATED, NOT_FOUND, UPDATED, URN, Server, bytewise, chunk, head

SPEC = {
    "name": "0@svc@demo",
    "runtime": "python3.11",
    "handler": "demo.handler",
    "x": ["你好", 1.5],
}
TEXT = json.dumps(SPEC, ensure_ascii=False)
ROUTE = "/serverless/v1/functions"


def answer(body: bytes, status: int = 200):
    return bytewise(body, status=status, content_type="" if status == 500 else "application/json")


def deploy(server: Server, *options: str, spec: str = TEXT):
    return ar("deploy", "-s", spec, "--server", server.address, *options)


@pytest.mark.parametrize("stated", [{}, {"enableSessionCtx": False}, {"enableSessionCtx": True}])
def test_an_inline_spec(stated: dict[str, bool]) -> None:
    with Server(answer(CREATED)) as server:
        done = deploy(server, spec=json.dumps(SPEC | stated))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"Deployed. functionVersionUrn: {URN}\n"
    assert (server.requests[0].method, server.requests[0].path) == ("POST", ROUTE)
    assert server.bodies == [SPEC | {"enableSessionCtx": True} | stated]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.json", "utf-8"), ("{a}", "utf-8-sig"), ("规格", "utf-16")]
)
def test_a_file_and_a_full_url(name: str, encoding: str) -> None:
    Path(name).write_text(TEXT, encoding)
    with Server(answer(CREATED)) as server:
        done = ar("deploy", "--spec", name, "--server", f"http://{server.address}/gw/", "--quiet")
    assert (done.returncode, done.stdout) == (0, f"{URN}\n")
    assert server.requests[0].path == f"/gw{ROUTE}"
    assert server.bodies == [SPEC | {"enableSessionCtx": True}]


def test_update_puts_the_whole_spec_with_the_revision() -> None:
    with Server(answer(CREATED), answer(UPDATED)) as server:
        assert deploy(server, "--update", "--quiet").stdout == f"{URN}\n"
    get, put = server.requests
    assert (get.method, get.path) == ("GET", f"{ROUTE}/0@svc@demo?kind=faas")
    assert (put.method, put.path) == ("PUT", f"{ROUTE}/0@svc@demo")
    revised = SPEC | {"enableSessionCtx": True, "revisionId": "20260822101500123"}
    assert json.loads(put.body) == revised


def test_update_creates_what_is_absent() -> None:
    with Server(answer(NOT_FOUND, 404), answer(CREATED)) as server:
        assert deploy(server, "--update").returncode == 0
    assert [request.method for request in server.requests] == ["GET", "POST"]


def test_a_stale_revision() -> None:
    stale = b'{"code":4134,"message":"revisionID is not the same"}'
    with Server(answer(CREATED), answer(stale, 500)) as server:
        done = deploy(server, "--update")
    assert (done.returncode, done.stdout) == (1, "")
    assert "revisionID is not the same" in done.stderr


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (
            400,
            b'{"code":4104,"message":"FunctionBasicInfo.timeout: non zero value required. '
            b'check input parameters"}',
            "required fields: timeout, cpu, memory. "
            "The spec lacks fields needed to run: kind, storageType, codePath.",
        ),
        (
            400,
            b'{"code":4104,"message":"CPU not in range [300, 16000]. check input parameters"}',
            "CPU not in range",
        ),
        (400, b'{"code":130600,"message":"unexpected EOF"}', "code 130600): unexpected EOF"),
        (
            500,
            b'{"code":4101,"message":"the function name already exists. rename your function"}',
            "--update",
        ),
        (200, b'{"code":7,"message":"no"}', "(code 7): no"),
        (200, b'{"code":0}', "invalid_reply"),
        (200, b"<html>", "invalid_reply"),
        (502, b"Bad\x1b[2J Gateway", r"Bad\u001b[2J Gateway"),
    ],
)
def test_a_refusal_exits_1(status: int, body: bytes, said: str) -> None:
    with Server(answer(body, status)) as server:
        done = deploy(server)
    assert (done.returncode, done.stdout) == (1, "")
    assert said in done.stderr


@pytest.mark.parametrize(
    ("spec", "options", "said"),
    [
        ('{"name": }', [], "line 1 column 10"),
        ("[]", [], "JSON object"),
        ("absent.json", [], "No such file"),
        ('{"cpu": NaN}', [], "NaN is not a JSON number"),
        ('{"cpu": 1e999}', [], "cannot be sent as JSON"),
        ('{"cpu": 1, "cpu": 2}', [], "'cpu' is given twice"),
        pytest.param("[" * 9000, [], "not valid JSON", id="deep"),
        (TEXT, ["--max-spec-bytes", "9"], "max_spec_bytes"),
        (TEXT, ["--connect-timeout", "0"], "connect_timeout"),
        (TEXT, ["--server", "127.0.0.1:port"], "HOST:PORT"),
    ],
)
def test_a_usage_error_exits_2_and_sends_nothing(spec: str, options: list[str], said: str) -> None:
    with Server() as server:
        done = deploy(server, *options, spec=spec)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert said in done.stderr


def test_both_options_are_required() -> None:
    assert ar("deploy", "-s", TEXT).returncode == 2
    assert ar("deploy", "--server", "127.0.0.1:1").returncode == 2


def test_the_network_exits_3() -> None:
    with Server([head(), chunk(CREATED[:20])], [threading.Event()]) as server:
        assert deploy(server).returncode == 3
        assert deploy(server, "--idle-timeout", "0.05").returncode == 3
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = ar("deploy", "-s", TEXT, "--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert done.returncode == 3
    assert "server_unreachable" in done.stderr


def test_verbose_masks_secrets() -> None:
    environment = {
        "OPENAI_API_KEY": 'a"hush',
        "DB": "postgresql://me:hush@db/runs",
        "DB2": 'postgresql://me:hush/"hush@db/runs',
        "DB3": "postgresql://db/runs?password=hush&user=me",
        "DB4": "host=db password='a hush' user=me",
        "MODE": "shown",
    }
    spec = json.dumps(SPEC | {"environment": environment})
    with Server(answer(CREATED)) as server:
        options = ["-s", spec, "--server", server.address, "--quiet"]
        done = ar("-v", "deploy", *options, YR_JWT_TOKEN="hush.hush")
    assert done.stdout == f"{URN}\n"
    for shown in f"POST http://{server.address}{ROUTE}", "X-Auth: ***", '"MODE": "shown"':
        assert shown in done.stderr
    assert "hush" not in done.stderr
    assert server.bodies[0]["environment"] == environment
