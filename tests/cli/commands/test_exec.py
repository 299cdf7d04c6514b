"""`ar exec` through pipes, against a server that sends openYuanrong's replies as literal bytes."""

import json
import re
import socket
import subprocess
import threading

import pytest

from tests.cli.command import AR, ar
from tests.faas import wire
from tests.faas.wire import BOOM, DONE, URN, Server, bytewise, chunk, frames, head, reply

OK = reply(frames(b'"ok"'), DONE)


def exec_(server: Server, *options: str, **more: str):
    return ar("exec", "--agent", URN, "--server", server.address, *options, **more)


@pytest.mark.parametrize(
    ("answer", "code", "printed", "said"),
    [
        (bytewise(b'data: hi\n\ndata: "ok"\n\ndata: [DONE]\n\n'), 0, 'hi\n"ok"\n', ""),
        (bytewise(frames(b"hi", BOOM) + DONE), 1, "hi\n", "err: boom."),
        (bytewise(frames(BOOM, b"1") + DONE), 0, f"{BOOM.decode()}\n1\n", ""),
        *[
            (bytewise(frames(error) + DONE, status=status), 1, "", json.loads(error)["message"])
            for status, error in wire.EARLY_ERRORS
        ],
        (bytewise(b'{"error":"Authentication failed: no"}', status=401), 1, "", "YR_JWT_TOKEN"),
        (bytewise(b'"ok"', content_type="application/json"), 1, "", "not an event stream"),
        (bytewise(b"<html>"), 1, "", "not an event stream"),
        (bytewise(frames(b"hi")), 3, "hi\n", "no end marker"),
        ([head(), chunk(frames(b"hi") + b"data: ha")], 3, "hi\n", "reply_cut"),
        ([], 3, "", "not repeated"),
    ],
)
def test_replies(answer: wire.Reply, code: int, printed: str, said: str) -> None:
    with Server(answer) as server:
        done = exec_(server, "--args", "{}")
    assert (done.returncode, done.stdout, len(server.requests)) == (code, printed, 1)
    assert said in done.stderr
    assert bool(said) == bool(done.stderr)


@pytest.mark.slow
def test_bytes_go_out_and_come_back_whole() -> None:
    args = ' { "b":1.50,\n "a": "你好\\u4e16" } '
    payloads = [" 你好\n世界 ".encode(), b"a\n\n\nb\n", b"\r\x1b[0m\xff\x00"]
    with Server(bytewise(frames(*payloads) + DONE)) as server:
        command = [AR, "exec", "--agent", URN, "--server", server.address, "--args", args]
        printed = subprocess.check_output(command, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"})
    assert printed == b"".join(each + b"\n" for each in payloads)
    [request] = server.requests
    assert request.body == args.encode()
    assert (request.method, request.path) == ("POST", f"/serverless/v1/functions/{URN}/invocations")
    assert request.headers["accept"] == "text/event-stream"


CONTEXT = {"sessionCtx": '会话"\r\nX: y'}


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        (["--session-ttl", "-5", "--concurrency", "3"], {}),
        (
            ["--session-ctx", CONTEXT["sessionCtx"]],
            {"x-agent-session": CONTEXT, "x-session-context": CONTEXT},
        ),
        (
            ["--session-id", "s"],
            {"x-instance-session": {"sessionID": "s", "sessionTTL": 90, "concurrency": 1}},
        ),
        (
            ["--session-id", "s", "--session-ttl", "0", "--concurrency", "-1"],
            {"x-instance-session": {"sessionID": "s", "sessionTTL": 0, "concurrency": -1}},
        ),
    ],
)
def test_session_headers(options: list[str], sent: dict[str, object]) -> None:
    with Server(OK) as server:
        assert exec_(server, "--args", "{}", *options, YR_JWT_TOKEN="").returncode == 0
    headers = server.requests[0].headers
    assert {name: json.loads(headers[name]) for name in headers if name[0] == "x"} == sent


def test_an_odd_urn_stays_in_its_segment() -> None:
    with Server(OK) as server:
        exec_(server, "--args", "{}", "--agent", "../a b?%:$latest")
    assert server.requests[0].path.split("/")[4:] == ["..%2Fa%20b%3F%25:$latest", "invocations"]


@pytest.mark.parametrize(
    "options",
    [
        ["--args", "{"],
        ["--args", ""],
        ["--agent", ""],
        ["--output", "xml"],
        ["--session-id", "s", "--session-ttl", "-1"],
    ],
)
def test_a_usage_error_exits_2_and_sends_nothing(options: list[str]) -> None:
    with Server() as server:
        done = exec_(server, *options, stdin="hi\n")
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])


def test_agent_and_server_are_required() -> None:
    assert ar("exec", "--agent", URN).returncode == 2
    assert ar("exec", "--server", "127.0.0.1:1").returncode == 2


def test_silence_exits_3() -> None:
    with Server([threading.Event()]) as server:
        done = exec_(server, "--args", "{}", "--idle-timeout", "0.05")
    assert done.returncode == 3
    assert "server_timeout" in done.stderr


def test_a_connection_that_is_never_accepted_exits_3() -> None:
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        options = ["--server", f"127.0.0.1:{full.getsockname()[1]}", "--connect-timeout", "0.1"]
        done = ar("exec", "--agent", URN, "--args", "{}", "--idle-timeout", "5", *options)
    assert done.returncode == 3
    assert "no answer within 0.1 s" in done.stderr


@pytest.mark.slow
def test_a_payload_is_printed_at_once_and_the_reader_may_leave() -> None:
    gate = threading.Event()
    with Server([head(), chunk(frames(b"one")), gate, chunk(frames(b"two") + DONE)]) as server:
        command = [AR, "exec", "--agent", URN, "--server", server.address, "--args", "{}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"one\n"
            process.stdout.close()
            gate.set()
            assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("ending", ["", "\n/exit\nunsent\n", "\n /quit\r\nunsent\n"])
def test_piped_lines_share_one_context(ending: str) -> None:
    with Server(OK, OK) as server:
        done = exec_(server, stdin=f'你好\r\n\n say "hi"\\{ending}')
    assert (done.returncode, done.stdout) == (0, '"ok"\n"ok"\n')
    assert server.bodies == [{"message": "你好"}, {"message": ' say "hi"\\'}]
    [context] = {request.headers["x-agent-session"] for request in server.requests}
    assert re.fullmatch(r"ar-[0-9a-f]{32}", json.loads(context)["sessionCtx"])


def test_a_failed_turn_shows_in_the_exit_code() -> None:
    with Server(reply(frames(BOOM), DONE, status=500), OK) as server:
        done = exec_(server, "--session-ctx", "mine", stdin="one\ntwo\n")
    assert (done.returncode, done.stdout) == (1, '"ok"\n')
    assert server.requests[1].headers["x-agent-session"] == '{"sessionCtx":"mine"}'


def test_verbose_logs_a_request_that_gets_no_reply() -> None:
    with Server([]) as server:
        options = ["--agent", URN, "--server", server.address, "--args", '{"a": 1}']
        done = ar("--verbose", "exec", *options, YR_JWT_TOKEN="hush.hush")
    assert server.requests[0].headers["x-auth"] == "hush.hush"
    for shown in f"{URN}/invocations", "Accept: text/event-stream", "X-Auth: ***", '{"a": 1}':
        assert shown in done.stderr
    assert "hush" not in done.stderr
