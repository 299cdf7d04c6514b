"""`ar functions`, and naming a function and its server, on `ar serve` and on a cluster's bytes."""

import json
import socket
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from purra.faas import FaasClient, FaasError
from tests.cli.command import ar
from tests.cli.serving import NAME, ROOT, SPEC, URN
from tests.faas.wire import CREATED, DONE, NOT_FOUND, Server, frames, reply

OK = reply(frames(b'"ok"'), DONE)
NO_ROUTE = reply(b"404 page not found", status=404, content_type="text/plain")


def answer(body, status=200):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return reply(data, status=status, content_type="application/json")


def record(name, version="latest", **more):
    urn = f"sn:cn:yrk:default:function:{name}:{version}"
    return {"name": name, "functionVersionUrn": urn, "versionNumber": version, **more}


def page(functions, total=None):
    result = {"functions": functions, "total": len(functions) if total is None else total}
    return answer({"code": 0, "message": "", "result": result})


def at(server, *arguments):
    return ar(*arguments, PURRA_SERVER=server.address)


def test_a_functions_life_on_ar_serve(server):
    empty = at(server, "functions", "list")
    assert (empty.returncode, empty.stdout, "no functions" in empty.stderr) == (0, "", True)
    assert at(server, "functions", "list", "--json").stdout == "[]\n"
    deployed = at(server, "deploy", "-s", json.dumps(SPEC), "--json")
    assert json.loads(deployed.stdout) == {"functionVersionUrn": URN}
    server.deploy(name="0@svc@a-demo")

    header, *rows = map(str.split, at(server, "functions", "list").stdout.splitlines())
    assert [row[0] for row in rows] == ["0@svc@a-demo", NAME]
    assert dict(zip(header, rows[1], strict=True))["URN"] == URN
    for name in "demo", "svc@demo", NAME, URN:
        assert "handler: demo.handler\n" in at(server, "functions", "show", name).stdout
        called = at(server, "exec", "--agent", name, "--args", '{"do": "out = 7"}')
        assert (called.returncode, called.stdout, called.stderr) == (0, "7\n", "")
    shown = json.loads(at(server, "functions", "show", "demo", "--json").stdout)
    assert json.loads(at(server, "functions", "list", "--json").stdout)[1] == shown

    assert at(server, "functions", "delete", "demo").stdout == f"Deleted {NAME}.\n"
    for name in "demo", NAME, URN:
        for verb in "show", "delete":
            gone = at(server, "functions", verb, name)
            assert (gone.returncode, gone.stdout) == (1, "")
            assert gone.stderr.startswith("error [function_not_found]: ")
    last = at(server, "functions", "delete", URN.replace("demo", "a-demo"), "--json")
    assert json.loads(last.stdout)["deleted"] is True
    assert server.http.get(ROOT).json()["result"]["total"] == 0


def test_a_short_name_that_fits_two_functions_deletes_and_calls_neither(server):
    server.deploy()
    server.deploy(name="0@other@demo")
    for command in ["functions", "delete", "demo"], ["exec", "--agent", "demo"]:
        done = at(server, *command)
        assert (done.returncode, "0@other@demo, 0@svc@demo" in done.stderr) == (2, True)
    assert server.http.get(ROOT).json()["result"]["total"] == 2


def test_every_page_is_read_and_a_function_that_moves_is_listed_once():
    a, b, c = (record(f"0@svc@{name}") for name in "abc")
    with Server(page([c, b], 3), page([b, a], 3)) as server:
        assert json.loads(at(server, "functions", "list", "--json").stdout) == [a, b, c]
    assert [parse_qs(urlsplit(it.path).query) for it in server.requests] == [
        {"kind": ["faas"], "pageIndex": [index], "pageSize": ["1000"]} for index in "12"
    ]


@pytest.mark.parametrize("second", [[], [record(NAME)]])
def test_paging_ends_when_a_page_adds_nothing(second):
    with Server(page([record(NAME)], 9), page(second, 9)) as server:
        assert len(at(server, "functions", "list").stdout.splitlines()) == 2


@pytest.mark.parametrize(
    ("given", "code", "said"),
    [
        (page(None, 0), 0, "it could not read them"),
        (page([{"name": 1, "environment": {"A": "hush"}}]), 1, "[invalid_reply]"),
        (answer(b"<html>"), 1, "not a list of functions"),
        (answer({"code": 7, "message": "no"}), 1, "(code 7): no"),
        (answer({"error": "Authentication failed"}, 401), 1, "YR_JWT_TOKEN"),
        (NO_ROUTE, 1, "meta service"),
        ([], 3, "[reply_cut]"),
    ],
)
def test_other_replies_to_a_listing(given, code, said):
    with Server(given) as server:
        done = at(server, "functions", "list")
    assert (done.returncode, done.stdout) == (code, "")
    assert said in done.stderr and "hush" not in done.stderr


@pytest.mark.parametrize(
    "words", [["list"], ["list", "--json"], ["show", NAME], ["show", "--json", NAME]]
)
def test_a_clusters_record_is_printed_without_secrets_or_escapes(words):
    function = record(
        NAME,
        handler="a\x1b[2J\nb",
        environment={"DSN": "hush"},
        rootfs={"storageInfo": {"secretKey": "hush", "bucket": "code"}},
        extendedMetaData={"db_pass": "hush", "cookie": "hush"},
        device={"model": "", "count": 0},
    )
    one = answer({"code": 0, "message": "SUCCESS", "function": function})
    with Server(page([function]) if "list" in words else one) as server:
        printed = at(server, "functions", *words).stdout
    assert "a\\u001b[2J\\nb" in printed and "hush" not in printed
    assert ('"DSN"' in printed) == (words != ["list"])
    assert ("device" in printed) == ("--json" in words)


@pytest.mark.parametrize(
    ("name", "query"),
    [
        (NAME, "kind=faas"),
        # Without versionNumber, the platform takes v1 for an alias and removes every version.
        (URN.replace("latest", "v1"), "kind=faas&versionNumber=v1"),
        (URN.replace("latest", "$latest"), "versionNumber=%24latest"),
    ],
)
def test_what_a_deletion_sends(name, query):
    with Server(answer(b"{}")) as server:
        assert at(server, "functions", "delete", name).returncode == 0
    assert [(it.method, it.path) for it in server.requests] == [
        ("DELETE", f"{ROOT}/{name}?{query}")
    ]


def test_a_web_page_does_not_pass_for_a_deletion():
    with Server(answer(b"<html>")) as server:
        done = at(server, "functions", "delete", NAME)
    assert (done.returncode, done.stdout) == (1, "")


async def test_the_client_gives_whole_records_and_the_platforms_code():
    function = record(NAME, environment={"A": "b"})
    with Server(page([function]), answer(NOT_FOUND, 404)) as server:
        client = FaasClient(server.address)
        assert await client.list_functions() == [function]
        with pytest.raises(FaasError) as raised:
            await client.delete_function(NAME)
    error = raised.value
    assert (error.code, error.status, error.platform_code) == ("function_not_found", 404, 4115)


def test_a_whole_name_is_invoked_with_no_lookup():
    with Server(OK) as server:
        assert at(server, "exec", "--agent", NAME, "--args", "{}").returncode == 0
    assert [it.path for it in server.requests] == [f"{ROOT}/{URN}/invocations"]


def test_a_chat_looks_a_short_name_up_once_through_a_clusters_frontend():
    listed = page([record(NAME, "1"), record(NAME), record("0@svc@demo2")])
    with Server(NO_ROUTE, listed, OK, OK) as server:
        done = ar("exec", "--agent", "demo", stdin="a\nb\n", PURRA_SERVER=server.address)
    assert done.returncode == 0
    paths = [urlsplit(it.path).path for it in server.requests]
    assert paths == [ROOT, "/admin/v1/functions", *[f"{ROOT}/{URN}/invocations"] * 2]


def test_a_frontend_that_lists_nothing_asks_for_the_whole_name():
    with Server(NO_ROUTE, answer({"error": "no"}, 403)) as server:
        done = at(server, "exec", "--agent", "demo", "--args", "{}")
    assert (done.returncode, "0@SERVICE@NAME" in done.stderr) == (1, True)


def test_a_server_with_no_list_of_functions_gets_the_name_as_it_is():
    with Server(NO_ROUTE, NO_ROUTE, OK) as server:
        assert at(server, "exec", "--agent", "demo", "--args", "{}").returncode == 0
    assert server.requests[-1].path == f"{ROOT}/demo/invocations"


def test_a_name_stays_one_value_of_the_query():
    with Server(page([])) as server:
        assert at(server, "functions", "delete", "a&kind=b #退").returncode == 1
    [request] = server.requests
    query = parse_qs(urlsplit(request.path).query)
    assert (query["name"], query["kind"]) == (["a&kind=b #退"], ["faas"])


def test_the_option_wins_over_the_environment_and_the_meta_service_has_its_own():
    with Server(answer(CREATED), page([])) as meta, Server(OK, page([])) as frontend:
        env = {"PURRA_META_SERVER": meta.address, "PURRA_SERVER": frontend.address}
        ar("deploy", "-s", json.dumps(SPEC), **env)
        ar("exec", "--agent", URN, "--args", "{}", **env)
        ar("functions", "list", **env)
        ar("functions", "list", "--server", frontend.address, **env)
    for server in meta, frontend:
        assert [it.method for it in server.requests] == ["POST", "GET"]
    assert ar("functions", "list", PURRA_SERVER="").returncode == 2


@pytest.mark.parametrize(
    "words",
    ["-v functions list", "functions -v list", "functions list -v", "-v functions list --verbose"],
)
def test_verbose_goes_anywhere_and_logs_once(words):
    with Server(page([])) as server:
        assert at(server, *words.split()).stderr.count(f"GET http://{server.address}") == 1


@pytest.fixture
def attempts(monkeypatch):
    """Leaves the client no way to open a connection, and lists the hosts that it asks for."""
    hosts = []

    async def refuse(_, request, **__):
        hosts.append(request.url.host)
        raise httpx2.ConnectError("no network")

    def forbid(*_, **__):
        raise AssertionError("a name was looked up, or a connection opened")

    monkeypatch.setattr(httpx2.AsyncClient, "send", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", forbid)
    monkeypatch.setattr(socket.socket, "connect", forbid)
    return hosts


COMMANDS = [
    ["deploy", "-s", "{}"],
    ["exec", "--agent", URN, "--args", "{}"],
    ["functions", "delete", NAME],
]


@pytest.mark.parametrize(
    "server",
    ["31180", " 80 ", "0", "http://31180/", "8080:80", "0x1f90", "3.5", "\uff18\uff10", "9" * 99],
)
def test_a_bare_number_is_no_server(attempts, server):
    for command in COMMANDS:
        for done in ar(*command, "--server", server), ar(*command, PURRA_SERVER=server):
            assert (done.returncode, "127.0.0.1:PORT" in done.stderr) == (2, True)
    assert attempts == []


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1", "0", "localhost"])
def test_this_machine_is_still_a_server(attempts, host):
    assert ar(*COMMANDS[0], "--server", f"{host}:31180").returncode == 3
    assert attempts == [host]


def test_a_missing_server_names_its_variable():
    for command in COMMANDS:
        done = ar(*command, PURRA_SERVER="")
        assert (done.returncode, "'PURRA_SERVER')" in done.stderr) == (2, True)
